"""Timing, Markdown tables, and measurements of the machine's compute and memory bandwidth."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import NamedTuple, TypeVar

import torch

from tests.support import ROOT

GIB = 1 << 30
T = TypeVar("T")
OnStep = Callable[[], object]
Contender = Callable[[OnStep], object]
"""Does the work that is timed, and calls its argument after each denoising step or token."""
Work = Callable[[int, Path], float]
"""Builds an input of the given size in an empty folder, and returns the seconds that the work on it takes."""


class Times(NamedTuple):
    """The seconds that one contender took, over all rounds."""

    steps: list[float]
    """The time from each step to the next."""
    calls: list[float]
    """The time of each whole call."""


def now() -> float:
    """Read the clock, once the GPU has finished its queued work."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def timed(call: Callable[[], T]) -> tuple[float, T]:
    """Return the seconds that a call takes, and its result."""
    start = now()
    result = call()
    return now() - start, result


def command(folder: Path, *arguments: object, status: int = 0, **variables: str) -> float:
    """Return the seconds that `python -m ARGUMENTS` takes in `folder`. It must exit with `status`."""
    variables |= {"PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "CI": ""}
    line = [sys.executable, "-m", *map(str, arguments)]
    seconds, done = timed(
        lambda: subprocess.run(line, cwd=folder, env=os.environ | variables, capture_output=True, text=True)
    )
    assert done.returncode == status, done.stdout[-2000:] + done.stderr[-2000:]
    return seconds


def _time_steps(run: Contender) -> Times:
    """Time one call of a contender."""
    marks: list[float] = []
    whole, _ = timed(lambda: run(lambda: marks.append(now())))
    return Times([end - start for start, end in pairwise(marks)], [whole])


def in_turn(
    contenders: Mapping[str, Contender],
    rounds: int,
    warm_up: bool = False,
    after_round: Callable[[], object] = lambda: None,
) -> dict[str, Times]:
    """Time each contender once in each round. With `warm_up`, one more round comes first, and is not counted."""
    times = {name: Times([], []) for name in contenders}
    uncounted = 1 if warm_up else 0
    for number in range(uncounted + rounds):
        for name, run in contenders.items():
            steps, calls = _time_steps(run)
            if number >= uncounted:
                times[name].steps.extend(steps)
                times[name].calls.extend(calls)
        after_round()
    return times


def header(title: str, *columns: str) -> None:
    """Print a heading and the head of a Markdown table."""
    print(f"\n## {title}\n")
    row(*columns)
    print("|---" * len(columns) + "|")


def row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def against(value: float, target: float | None, unit: str = "x") -> str:
    """Format a ratio ("x") or a share ("%"), and say whether it reaches its target, if it has one."""
    figure = f"{value:.0%}" if unit == "%" else f"{value:.2f}x"
    if target is None:
        return figure
    shown_target = 100 * target if unit == "%" else target
    return f"{figure} (target {shown_target:g}{unit}, {'met' if value >= target else 'missed'})"


def _seconds(call: Callable[[], object]) -> float:
    return median(timed(call)[0] for _ in range(9))


def measure_gemm(device: str, rates: list[float]) -> None:
    """Append to `rates` the FLOP/s of torch's fastest square matrix product, in bfloat16 or in float32."""
    sizes = (4096, 8192) if device == "cuda" else (1024, 2048)
    squares = [torch.randn(n, n, device=device) for n in sizes]
    squares += [square.bfloat16() for square in squares]
    rates.append(max(2 * len(x) ** 3 / _seconds(partial(torch.matmul, x, x.T)) for x in squares))


def measure_reads(device: str, size: int, rates: list[float]) -> None:
    """Append to `rates` the bytes a second at which the device reads a tensor of `size` bytes.

    The rate is the best of a sum, a float32 matrix-vector product and, on CPU, our own bfloat16 product.
    """
    from cosmos_ref.speed import few_rows

    data = torch.ones(size // 16384 * 4, 1024, device=device)
    readers: list[Callable[[], object]] = [data.sum, lambda: data @ data[0]]
    if device == "cpu":
        readers.append(lambda: few_rows.product(data[:1].view(torch.bfloat16), data.view(torch.bfloat16)))
    rates.append(data.nbytes / min(map(_seconds, readers)))
