"""Measures what only a fresh process can show: peak memory, and the time to start. Needs Linux."""

import time
from collections.abc import Callable
from statistics import median
from tempfile import TemporaryDirectory

from cosmos_ref import load
from tests.support import python, question

from .measuring import GIB, header, row
from .models import Bench

# Code for `python -c`. PEAK is appended to a program, to print its peak resident memory in KiB.
PEAK = "\nprint(open('/proc/self/status').read().partition('VmHWM:')[2].split()[0])"
OURS = "from cosmos_ref.__main__ import main; assert not main()"
TRANSFORMERS = """
import sys; from benchmarks.reasoning import model_of, run_peer
run_peer(model_of(sys.argv[1], "cpu"), [[*range(30)]], [32], lambda: None)
"""
DIFFUSERS = """
import sys; from benchmarks.generation import image, pipeline_of, run_peer
run_peer(pipeline_of(sys.argv[1], "cpu"), image(resolution="480", num_steps=2), lambda: None)
"""
FIRST_TOKEN = """
import time, cosmos_ref.generate.reasoner as reasoner
reasoner.stage = lambda name, _: name == "logits" and print("ready at", time.monotonic())
"""


def _infer(code: str, *flags: object) -> str:
    """Run `code` with the arguments of `cosmos-ref infer`, and return what it printed."""
    with TemporaryDirectory() as out:
        return python("-c", code, "infer", "--device", "cpu", "--prompt", "What is red?", "-o", out, *flags)


def _gib(printed: str) -> float:
    """Return the peak memory that `PEAK` printed, in GiB."""
    return int(printed.split()[-1]) * 1024 / GIB


def memory(bench: Bench) -> None:
    """Print the table of memory, for the peers and for `cosmos-ref infer`."""
    header("Memory on CPU: GiB, mapped files included", "Work", "Peer", "`cosmos-ref infer`", "Target")

    def show(name: str, theirs: float | None, ours: float, most: float) -> None:
        peer = "" if theirs is None else f"{theirs:.2f}"
        row(name, peer, f"{ours:.2f}", f"{most:.2f}, {'met' if ours <= most else 'missed'}")

    modules = load(bench.settings().model_copy(update={"device": "cpu"}), [question()]).resident().values()
    weight_bytes = sum(parameter.nbytes for module in modules for parameter in module.parameters())
    show("text reasoner, weights", None, round(weight_bytes / GIB, 2), 3.63)
    del modules  # Free them before the child processes load their own.
    flags = ("--checkpoint-path", bench.checkpoint, "--no-guardrails")
    theirs = _gib(python("-c", TRANSFORMERS + PEAK, bench.converted("transformers")))
    ours = _gib(_infer(OURS + PEAK, *flags, "--model-mode", "reasoner", "--max-new-tokens", 32))
    show("text reasoner, peak, beside transformers", theirs, ours, 4.5)
    theirs = _gib(python("-c", DIFFUSERS + PEAK, bench.checkpoint))
    ours = _gib(_infer(OURS + PEAK, *flags, "--resolution", 480, "--num-steps", 2))
    show("text2image at the 480 tier, peak, beside diffusers", theirs, ours, theirs / 2)


def start(bench: Bench) -> None:
    """Print how much longer `cosmos-ref infer` takes to reach its first token than Python takes to import torch."""

    def until_ready(run: Callable[[], str]) -> float:
        begin = time.monotonic()
        return float(run().partition("ready at")[2].split()[0]) - begin

    import_torch = "import time, torch; print('ready at', time.monotonic())"
    one_token = ("--model-mode", "reasoner", "--max-new-tokens", 1)
    bare_times, our_times = [], []
    for _ in range(3 * bench.rounds):
        bare_times.append(until_ready(lambda: python("-c", import_torch)))
        our_times.append(until_ready(lambda: _infer(FIRST_TOKEN + OURS, *one_token)))
    bare, ours = median(bare_times), median(our_times)
    header("Start: seconds", "`import torch`", "`cosmos-ref infer` to its first token", "Difference")
    row(f"{bare:.2f}", f"{ours:.2f}", f"{ours - bare:.2f} (target 1.5, {'met' if ours - bare <= 1.5 else 'missed'})")
