"""Measures peak process memory on large work, in native and portable arithmetic, each in a fresh process.

It needs Linux, and 9 GB of disk.
"""

import argparse
import json
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch.nn import functional as F

from cosmos_ref.checkpoint import seeded
from cosmos_ref.model.config import EDGE
from regression import portable
from tests.support import DATA, image, python, question, run

MODULE = "benchmarks.portable_memory"


def arithmetic(numerics: str) -> AbstractContextManager[object]:
    return portable() if numerics == "portable" else nullcontext()


def attention(numerics: str, _: str) -> None:
    q, k = torch.randn(1, 16, 20_000, 128), torch.randn(1, 8, 20_000, 128)
    with arithmetic(numerics):
        F.scaled_dot_product_attention(q, k, k, enable_gqa=True)


def convolution(numerics: str, _: str) -> None:
    x, weight = torch.randn(1, 32, 121, 240, 416), torch.randn(32, 32, 3, 3, 3)
    with arithmetic(numerics):
        F.conv3d(x, weight, padding=1)


# Each is called with the arithmetic to use and the folder of a checkpoint of Edge's size.
WORK: dict[str, Callable[[str, str], object]] = {
    "attention over 20,000 tokens, Edge's heads (0.4 GiB in and out)": attention,
    "3D convolution of 121 frames of 416x240, 32 channels (2.9 GiB in and out)": convolution,
    "Edge size, bfloat16: load, 2 steps at the 256 tier, VAE": lambda numerics, edge: run(
        image(num_steps=2), edge, numerics=numerics, guardrails=False
    ),
    "Edge size, bfloat16: pruned load, 8 tokens": lambda numerics, edge: run(
        question(max_new_tokens=8), edge, numerics=numerics, guardrails=False
    ),
}


def measure(name: str, numerics: str, edge: str) -> None:
    """Do one row's work, and print this process's peak memory and the seconds taken. It runs in a child process."""
    start = time.perf_counter()
    WORK[name](numerics, edge)
    # VmHWM is reset at exec, so unlike getrusage it does not include the parent's peak.
    (peak,) = (line.split()[1] for line in Path("/proc/self/status").read_text().splitlines() if "VmHWM" in line)
    print(f"{int(peak) / 2**20:.1f} GiB, {time.perf_counter() - start:.0f} s")


def main() -> None:
    parser = argparse.ArgumentParser(prog=f"python -m {MODULE}", description=__doc__)
    parser.add_argument("-k", default="", help="only the rows whose name contains this")
    parser.add_argument("--numerics", nargs="+", default=["native", "portable"], choices=("native", "portable"))
    options = parser.parse_args()
    names = [name for name in WORK if options.k in name]
    with TemporaryDirectory() as edge:
        if any(name.startswith("Edge") for name in names):
            seeded.build(EDGE, Path(edge), "edge", json.loads((DATA / "edge.json").read_text())["vae/config.json"])
        print(f"| Work | {' | '.join(options.numerics)} |\n|---|{'---|' * len(options.numerics)}")
        for name in names:
            cells = [python("-m", MODULE, "--measure", name, n, edge).strip() for n in options.numerics]
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        measure(*sys.argv[2:])
    else:
        main()
