"""What several test modules share."""

import csv
import json
import os
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

ROOT = Path(__file__).parents[1]
DATA = ROOT / "tests/data"
FAMILIES = ("tiny-edge", "tiny-nano")


def image(**fields):
    from cosmos_ref.samples.schema import Sample

    return Sample(**{"model_mode": "text2image", "prompt": "a red circle", "num_steps": 4, "seed": 0} | fields)


def question(**fields):
    from cosmos_ref.samples.schema import Sample

    defaults = {"name": "question", "model_mode": "reasoner", "prompt": "What is red?", "max_new_tokens": 16, "seed": 0}
    return Sample(**defaults | fields)


def engine_for(samples, checkpoint="tiny-edge", **settings):
    from cosmos_ref.checkpoint.source import find_checkpoint
    from cosmos_ref.plan import make_plan
    from cosmos_ref.runtime.engine import Engine
    from cosmos_ref.settings import Settings

    chosen = Settings(checkpoint_path=checkpoint, **{"device": "cpu"} | settings)
    return Engine(make_plan(samples, chosen, find_checkpoint(chosen.checkpoint_path, chosen.config_file)))


def run(sample, checkpoint="tiny-edge", **settings):
    return engine_for([sample], checkpoint, **settings).run(sample).outputs


def solve(sampler, velocity):
    """Drive a sampler with a velocity function of (x, timestep)."""
    from cosmos_ref.generate.batching import run_batched

    return run_batched([sampler], lambda asks: [velocity(*ask) for ask in asks])[0]


def decoded(model, sample, prompt, eos=-1):
    from cosmos_ref.generate import reasoner
    from cosmos_ref.generate.batching import run_batched

    return run_batched(
        [reasoner.generate_tokens(model, sample, prompt, {eos}, int)], lambda asks: reasoner.decode_step(model, asks)
    )[0]


def relative_error(actual, expected):
    """The largest difference, as a share of the largest expected value."""
    assert actual.shape == expected.shape
    return float((actual.double() - expected.double()).abs().max() / expected.double().abs().max())


def table(name):
    with (DATA / name).open() as file:
        return list(csv.DictReader(file, delimiter="\t"))


def save_dcp(state, folder, **options):
    import torch.distributed.checkpoint as dcp

    with warnings.catch_warnings(action="ignore"):  # It remarks that there is no process group.
        dcp.save(state, storage_writer=dcp.FileSystemWriter(folder, **options), no_dist=True)
    return folder


def python(*arguments, **variables):
    """Run a fresh interpreter in the project's root, with no rendezvous variables, and return what it printed."""
    inherited = {name: value for name, value in os.environ.items() if name not in ("RANK", "WORLD_SIZE", "MASTER_ADDR")}
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, cwd=ROOT, env=inherited | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


SIGMAS = [1, 0.9375, 0.8333333333333334, 0.625]


def distilled(checkpoint, folder):
    """A copy of an embedded checkpoint that asks for the 4-step sampler."""
    from cosmos_ref.checkpoint.source import EMBEDDED

    copy = shutil.copytree(EMBEDDED / checkpoint, folder / "distilled")
    sampler = {"fixed_step_sampler_config": {"t_list": SIGMAS, "sample_type": "sde"}}
    (copy / "scheduler/scheduler_config.json").write_text(json.dumps(sampler))
    return copy
