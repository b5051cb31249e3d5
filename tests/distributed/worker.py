"""Runs on each rank: `infer` once for each of several settings, in one process group, since starting one is slow."""

import json
import os
import signal
import sys
from pathlib import Path

import torch.distributed as dist

from cosmos_ref import Engine, Sample, Settings, infer
from cosmos_ref.cli import main
from cosmos_ref.model.tower import Layer


def run_each(request):
    """Also writes down what this rank held and did, to show that the work was really shared out."""
    dist.init_process_group("gloo")
    samples, rows, engines = [Sample(**fields) for fields in request["samples"]], [], []
    forward, build = Layer.forward, Engine.__init__
    Layer.forward = lambda layer, x, attend: rows.append(len(x)) or forward(layer, x, attend)
    Engine.__init__ = lambda engine, plan, **options: engines.append(engine) or build(engine, plan, **options)
    for folder, settings in request["runs"].items():
        rows.clear()
        succeeded = infer(samples, folder, Settings(**settings))
        held = sum((p.to_local() if hasattr(p, "to_local") else p).numel() for p in engines[-1].model.parameters())
        facts = {"succeeded": succeeded, "rows": sum(rows), "held": held}
        Path(folder, f"rank{dist.get_rank()}.json").write_text(json.dumps(facts))
    dist.destroy_process_group()


def die_during(name, arguments):
    run_batch = Engine.run_batch

    def run_or_die(engine, samples, on_step, *rest):
        doomed = samples[0].name == name and os.environ["RANK"] == "1"
        return run_batch(engine, samples, (lambda: os.kill(os.getpid(), signal.SIGKILL)) if doomed else on_step, *rest)

    Engine.run_batch = run_or_die
    return main(arguments)


if __name__ == "__main__":
    sys.exit(die_during(sys.argv[2], sys.argv[3:]) if sys.argv[1] == "die" else run_each(json.loads(sys.argv[1])))
