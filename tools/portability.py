"""Checks the committed portable goldens on a matrix of machines, and that native arithmetic does differ among them."""

import argparse
import json
import os
import platform
import re
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from tempfile import TemporaryDirectory
from typing import Any

from tests.support import ROOT
from tools import machines

X86 = platform.machine() in ("x86_64", "AMD64")


@dataclass
class Row:
    """One machine of the matrix."""

    name: str
    expects: dict[str, object]
    """The facts that `describe` must report on it. If they differ, the row would prove nothing, and is not run."""
    variables: dict[str, str] = field(default_factory=dict)
    """Environment variables to set."""
    python: Callable[[], machines.Command] = lambda: [sys.executable]
    """Returns the command that starts its interpreter, which it installs if need be."""
    quick: bool = False
    """Whether --quick includes it."""
    device: str = "cpu"


def portable_goldens() -> Counter[str]:
    """Count the committed portable goldens of each test module."""
    records = (path for path in (ROOT / "golden").rglob("*.json") if json.loads(path.read_bytes())["portable"])
    return Counter(f"{path.parent.relative_to(ROOT / 'golden').as_posix()}.py" for path in records)


def rows() -> Iterator[Row]:
    """Yield each instruction set with one and two threads, then CUDA, the oldest torch and the emulators."""
    # torch, oneDNN and MKL each choose their kernels on their own.
    levels: dict[str, tuple[str | None, dict[str, str]]] = {
        "AVX-512": ("AVX512", {}),
        "AVX2": ("AVX2", {"ATEN_CPU_CAPABILITY": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2", "MKL_CBWR": "AVX2"}),
        "scalar": (
            "DEFAULT",
            {"ATEN_CPU_CAPABILITY": "default", "ONEDNN_MAX_CPU_ISA": "SSE41", "MKL_CBWR": "COMPATIBLE"},
        ),
    }
    if not X86:
        levels = {"host": (None, {}), "scalar": levels["scalar"]}
    for name, (level, variables) in levels.items():
        for threads in (1, 2):
            counts = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(threads))
            counts["OMP_WAIT_POLICY"] = "passive"  # Threads that spin make a busy machine ten times as slow.
            expects: dict[str, object] = {"threads": threads}
            if level:
                expects["instruction_set"] = level
            quick = threads == (1 if name == "scalar" else 2)
            unit = "thread" if threads == 1 else "threads"
            yield Row(f"{name}, {threads} {unit}", expects, variables | counts, quick=quick)
    yield Row("CUDA", {"cuda": True}, quick=True, device="cuda")
    yield Row("oldest torch", {"torch": machines.OLDEST_TORCH}, python=machines.oldest_torch)
    yield Row("emulated Haswell", {"instruction_set": "AVX2"}, python=machines.haswell)
    yield Row("emulated Arm", {"system": "Linux aarch64"}, python=machines.arm)


def describe(device: str) -> None:
    """Print, as JSON, this machine's environment and a digest of one sample and some sums in native arithmetic.

    `check` runs this in a child process, on the machine under test.
    """
    import torch

    from regression import digest
    from regression.environment import environment
    from tests.regression.portable.cases import Inputs
    from tests.support import image, run

    if not torch.cuda.is_available():
        device = "cpu"
    # Long sums are split by thread count, so they differ even on a processor that has only one set of kernels.
    sums = [row.sum() for row in Inputs(torch.float32, device)(8, 100_003)]
    native = digest([run(image(num_steps=1), dtype="float32", device=device), sums])
    facts = {"torch": torch.__version__.partition("+")[0], "cuda": torch.cuda.is_available(), "native": native}
    print(json.dumps(environment() | facts))


def check(row: Row, pytest_options: list[str]) -> tuple[dict[str, Any], str, bool]:
    """Run the goldens on one machine.

    Return its facts, a summary for the table, and whether every golden held, apart from those that need a download.
    """
    python = list(map(str, row.python()))

    def call(*arguments: str) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            [*python, *arguments], cwd=ROOT, env=os.environ | row.variables, capture_output=True, text=True
        )

    done = call("-m", "tools.portability", "--describe", row.device)
    if done.returncode:
        raise RuntimeError(done.stderr[-3000:])
    facts = json.loads(done.stdout.splitlines()[-1])
    for name, value in row.expects.items():
        if facts[name] != value:
            raise machines.Unavailable(f"{name} is {facts[name]}")
    with TemporaryDirectory() as cache:
        done = call("-m", "pytest", "-q", f"-ocache_dir={cache}", f"--device={row.device}", *pytest_options)
    last_line = done.stdout.strip().rpartition("\n")[2]  # Such as "3 passed, 1 skipped in 2.0s".
    counts = {word: int(count) for count, word in re.findall(r"(\d+) (\w+)", last_line)}
    passed, total = counts.get("passed", 0), portable_goldens().total()
    held = not done.returncode and passed + done.stdout.count("needs --download") == total
    if not held:
        print(done.stdout[-6000:], done.stderr[-2000:], file=sys.stderr)
    return facts, f"{passed} of {total} held" if held else f"FAILED: {passed} of {total}", held


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.portability", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="one row for each set of kernels")
    parser.add_argument("--download", action="store_true", help="also the goldens of real models")
    parser.add_argument("--rows", default=[""], nargs="+", help="only the rows whose name contains one of these")
    options = parser.parse_args()
    print("| Machine | torch | Portable goldens | Native md5 | Seconds |\n|---|---|---|---|---|")
    tests = [*sorted(portable_goldens()), "-m", "golden"]
    if options.download:
        tests.append("--download")
    natives, outcomes, not_run = set(), [], 0
    for row in rows():
        start = time.monotonic()
        try:
            if (options.quick and not row.quick) or not any(part in row.name for part in options.rows):
                raise machines.Unavailable("not selected")
            facts, summary, held = check(row, tests)
        except machines.Unavailable as reason:
            print(f"| {row.name} | | not run: {reason} | | |", flush=True)
            not_run += 1
            continue
        natives.add(facts["native"])
        outcomes.append(held)
        seconds = time.monotonic() - start
        print(f"| {row.name} | {facts['torch']} | {summary} | `{facts['native'][:8]}` | {seconds:.0f} |", flush=True)
    print(f"\nThe goldens held on {sum(outcomes)} of {len(outcomes)} machines; {not_run} rows did not run.")
    ending = "." if len(natives) > 1 else ", so nothing was shown."
    print(f"Control: native arithmetic gave {len(natives)} different results{ending}")
    return 0 if all(outcomes) and len(natives) > 1 else 1


if __name__ == "__main__":
    if sys.argv[1:2] == ["--describe"]:
        describe(sys.argv[2])
    else:
        sys.exit(main())
