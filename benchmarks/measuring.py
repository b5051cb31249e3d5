"""Clocks, tables and the machine's limits."""

import os
import subprocess
import sys
import time
from itertools import pairwise
from statistics import median

import torch

from tests.support import ROOT

GIB = 1 << 30


def now():
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def timed(call):
    start = now()
    result = call()
    return now() - start, result


def command(folder, *arguments, status=0, **variables):
    """The seconds that `python -m` takes."""
    variables |= {"PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "CI": ""}
    line = [sys.executable, "-m", *map(str, arguments)]
    seconds, done = timed(
        lambda: subprocess.run(line, cwd=folder, env=os.environ | variables, capture_output=True, text=True)
    )
    assert done.returncode == status, done.stdout[-2000:] + done.stderr[-2000:]
    return seconds


def in_turn(contenders, rounds, warm_up=False, after_round=int):
    """Each contender is given a function to call at each step. Returns, for each, its steps' and its calls' seconds."""
    times = {name: ([], []) for name in contenders}
    for counts in [False] * warm_up + [True] * rounds:
        for name, run in contenders.items():
            marks = []
            whole, _ = timed(lambda: run(lambda: marks.append(now())))  # noqa: B023
            if counts:
                times[name][0].extend(b - a for a, b in pairwise(marks))
                times[name][1].append(whole)
        after_round()
    return times


def header(title, *columns):
    print(f"\n## {title}\n")
    row(*columns)
    print("|---" * len(columns) + "|")


def row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def against(value, target, unit="x"):
    figure = f"{value:.0%}" if unit == "%" else f"{value:.2f}x"
    if target is None:
        return figure
    return f"{figure} (target {target * (100 if unit == '%' else 1):g}{unit}, {'met' if value >= target else 'missed'})"


def _seconds(call):
    return median(timed(call)[0] for _ in range(9))


def measure_gemm(device, rates):
    """Add the FLOP/s of the fastest square product that torch offers for bfloat16 numbers, which may be in float32."""
    sizes = (4096, 8192) if device == "cuda" else (1024, 2048)
    squares = [torch.randn(n, n, device=device) for n in sizes]
    squares += [square.bfloat16() for square in squares]
    rates.append(max(2 * len(x) ** 3 / _seconds(lambda x=x: x @ x.T) for x in squares))


def measure_reads(device, size, rates):
    """Add the bytes a second: the best of a sum, a float32 matrix-vector product, and on CPU our own bfloat16 one."""
    from cosmos_ref.speed import few_rows

    data = torch.ones(size // 16384 * 4, 1024, device=device)
    readers = [data.sum, lambda: data @ data[0]]
    if device == "cpu":
        readers.append(lambda: few_rows.product(data[:1].view(torch.bfloat16), data.view(torch.bfloat16)))
    rates.append(data.nbytes / min(map(_seconds, readers)))
