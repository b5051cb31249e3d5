"""Compares speed and memory with diffusers, transformers and torch, and prints Markdown tables.

It needs 20 GiB of memory and 20 GB of disk.
"""

import argparse
import gc
import platform
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from regression.environment import environment
from tests.support import ROOT

from .generation import cfg, generation
from .growth import growth
from .keys import keys
from .models import Bench
from .processes import memory, start
from .reasoning import reasoning

SECTIONS = {section.__name__: section for section in (generation, reasoning, cfg, memory, keys, start, growth)}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS)
    parser.add_argument("--device", default="cpu", choices=("cpu", "cuda"))
    parser.add_argument("--compile", action="store_true", help="also time compiled models; always on with CUDA")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--checkpoint", type=Path, help="a published folder; by default Edge with seeded weights")
    parser.add_argument("--folder", type=Path, default=ROOT / ".nox/bench", help="where checkpoints are kept")
    options = parser.parse_args(arguments)
    folder = options.folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    given = options.checkpoint.resolve() if options.checkpoint else None
    compiles = options.compile or options.device == "cuda"
    bench = Bench(folder, given, options.device, options.rounds, compiles)
    record = environment(options.device)
    where = record.get("gpu") or record["processor"] or platform.machine()
    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "diffusers", "transformers"))
    print(f"{where}, {record['instruction_set']}, {record['threads']} threads; {libraries}")
    for name in options.only:
        SECTIONS[name](bench)
        gc.collect()


if __name__ == "__main__":
    main()
