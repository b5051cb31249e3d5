"""Times portable arithmetic against stock float32, in turn, and prints the medians."""

import argparse
import platform
import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from cosmos_ref import Sample
from cosmos_ref.model.attention import Branch
from cosmos_ref.model.config import EDGE
from cosmos_ref.model.network import Cosmos3
from cosmos_ref.model.rope import text_positions
from cosmos_ref.parts import Parts
from cosmos_ref.samples.files import load_samples
from regression import portable
from regression.environment import environment
from tests.support import DATA, decoded, engine_for, image, question

from .measuring import now

KINDS = ("native", "portable", "passthrough")
Run = Callable[[str], object]
"""Does one row's work in "native" or "portable" arithmetic."""
Rows = Iterator[tuple[str, int | None, Run]]
"""Each row's name, its target (the most that portable may take, as a multiple of native), and its work."""


class Passthrough(TorchDispatchMode):
    """A torch mode that changes nothing. No arithmetic that is written as a mode can be faster."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        return func(*args, **(kwargs or {}))


def edge_width(device: str) -> Rows:
    """Yield work on three of Edge's 28 layers, with a small vocabulary and PyTorch's initial weights."""
    torch.manual_seed(0)
    model = Cosmos3(EDGE.model_copy(update={"num_hidden_layers": 3, "vocab_size": 2048}), Parts(action_gen=False))
    model.embed_tokens.weight.data.normal_()
    model.to(device)
    ids, patches = torch.randint(2048, (512,), device=device), torch.randn(400, 192, device=device)

    def denoise() -> None:
        branch = Branch(model.encode_text(ids[:30]), model.rope(text_positions(400)))
        for _ in range(4):
            model.vision.proj_out(model(model.vision.proj_in(patches), [branch]))

    def with_numerics(work: Callable[[], object]) -> Run:
        def run(numerics: str) -> None:
            with torch.inference_mode(), portable() if numerics == "portable" else nullcontext():
                work()

        return run

    yield "Edge width: 4 denoising forwards of 400 tokens", 2, with_numerics(denoise)
    yield "Edge width: a prompt of 512 tokens", 2, with_numerics(lambda: model.encode_text(ids))
    yield "Edge width: decoding 32 tokens", 2, with_numerics(lambda: decoded(model, question(max_new_tokens=32), [1]))


def embedded(device: str) -> Rows:
    """Yield whole samples on the embedded checkpoint tiny-edge."""
    (example,), _ = load_samples([DATA / "inputs/omni/t2i.json"], {"seed": 0})
    samples = {
        "text2image, 256 tier, 50 steps": image(num_steps=50),
        "text2image, 480 tier, 50 steps": image(num_steps=50, resolution="480"),
        "text2image, upstream's long prompt": example,
        "decoding 256 tokens": question(max_new_tokens=256),
    }
    engines = {n: engine_for([image()], device=device, dtype="float32", numerics=n) for n in ("native", "portable")}

    def run(sample: Sample, numerics: str) -> None:
        engines[numerics].run(sample)

    for name, sample in samples.items():
        yield f"tiny-edge: {name}", 4, partial(run, sample)


def gemm(device: str) -> Rows:
    """Yield the least that a portable product can cost: a bare float64 GEMM, with no quantizing of its operands."""

    def run(operands: dict[str, tuple[torch.Tensor, torch.Tensor]], numerics: str) -> None:
        F.linear(*operands[numerics])

    for rows in (400, 1):
        x, weight = torch.randn(rows, 2048, device=device), torch.randn(9216, 2048, device=device)
        operands = {"native": (x, weight), "portable": (x.double(), weight.double())}
        yield f"Floor: a bare float64 GEMM, {rows}x2048x9216", None, partial(run, operands)


def seconds(run: Run, kind: str) -> float:
    """Time one run in one of `KINDS`. "passthrough" is native arithmetic under a mode that does nothing."""
    start = now()
    with Passthrough() if kind == "passthrough" else nullcontext():
        run("portable" if kind == "portable" else "native")
    return now() - start


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.portable_speed", description=__doc__)
    parser.add_argument("--device", default="cpu", choices=("cpu", "cuda"))
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("-k", default="", help="only the rows whose name contains this")
    options = parser.parse_args()
    record = environment()
    where = torch.cuda.get_device_name() if options.device == "cuda" else record["processor"] or platform.machine()
    print(f"{where}, {record['instruction_set']}, {record['threads']} threads, torch {record['torch']}\n")
    print("| Work | Stock float32 | Portable | Ratio | Target | A mode that does nothing |\n|---|---|---|---|---|---|")
    for rows in (edge_width, embedded, gemm):
        for name, target, run in rows(options.device):
            if options.k in name:
                rounds = [[seconds(run, kind) for kind in KINDS] for _ in range(options.repeats + 1)]
                stock, exact, idle = map(statistics.median, zip(*rounds[1:], strict=True))  # The first round warms up.
                outcome = f"{target}x, {'met' if exact <= target * stock else 'missed'}" if target else ""
                ratios = f"{exact / stock:.2f}x | {outcome} | {idle / stock:.2f}x"
                print(f"| {name} | {stock:.3f} s | {exact:.3f} s | {ratios} |", flush=True)


if __name__ == "__main__":
    main()
