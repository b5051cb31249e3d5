"""What only a fresh process shows: peak memory, and the time to start. Needs Linux."""

import time
from statistics import median
from tempfile import TemporaryDirectory

from cosmos_ref import load
from tests.support import python, question

from .measuring import GIB, header, row

PEAK = "\nprint(open('/proc/self/status').read().partition('VmHWM:')[2].split()[0])"
OURS = "from cosmos_ref.__main__ import main; assert not main()"
TRANSFORMERS = """
import sys; from benchmarks.reasoning import model_of, run_peer
run_peer(model_of(sys.argv[1], "cpu"), [[*range(30)]], [32], int)
"""
DIFFUSERS = """
import sys; from benchmarks.generation import image, pipeline_of, run_peer
run_peer(pipeline_of(sys.argv[1], "cpu"), image(resolution="480", num_steps=2), int)
"""
FIRST_TOKEN = """
import time, cosmos_ref.generate.reasoner as reasoner
reasoner.stage = lambda name, _: name == "logits" and print("ready at", time.monotonic())
"""


def _infer(code, *flags):
    with TemporaryDirectory() as out:
        return python("-c", code, "infer", "--device", "cpu", "--prompt", "What is red?", "-o", out, *flags)


def _gib(printed):
    return int(printed.split()[-1]) * 1024 / GIB


def memory(bench):
    header("Memory on CPU: GiB, mapped files included", "Work", "Peer", "`cosmos-ref infer`", "Target")

    def show(name, theirs, ours, most):
        row(name, theirs and f"{theirs:.2f}", f"{ours:.2f}", f"{most:.2f}, {'met' if ours <= most else 'missed'}")

    held = load(bench.settings().model_copy(update={"device": "cpu"}), [question()]).resident().values()
    show("text reasoner, weights", "", round(sum(p.nbytes for m in held for p in m.parameters()) / GIB, 2), 3.63)
    del held
    flags = ("--checkpoint-path", bench.checkpoint, "--no-guardrails")
    theirs = _gib(python("-c", TRANSFORMERS + PEAK, bench.converted("transformers")))
    ours = _gib(_infer(OURS + PEAK, *flags, "--model-mode", "reasoner", "--max-new-tokens", 32))
    show("text reasoner, peak, beside transformers", theirs, ours, 4.5)
    theirs = _gib(python("-c", DIFFUSERS + PEAK, bench.checkpoint))
    ours = _gib(_infer(OURS + PEAK, *flags, "--resolution", 480, "--num-steps", 2))
    show("text2image at the 480 tier, peak, beside diffusers", theirs, ours, theirs / 2)


def start(bench):
    def until_ready(run):
        begin = time.monotonic()
        return float(run().partition("ready at")[2].split()[0]) - begin

    runs = (
        lambda: python("-c", "import time, torch; print('ready at', time.monotonic())"),
        lambda: _infer(FIRST_TOKEN + OURS, "--model-mode", "reasoner", "--max-new-tokens", 1),
    )
    bare, ours = map(median, zip(*([*map(until_ready, runs)] for _ in range(3 * bench.rounds)), strict=True))
    header("Start: seconds", "`import torch`", "`cosmos-ref infer` to its first token", "Difference")
    row(f"{bare:.2f}", f"{ours:.2f}", f"{ours - bare:.2f} (target 1.5, {'met' if ours - bare <= 1.5 else 'missed'})")
