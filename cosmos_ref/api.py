"""The Python API: `load` returns a model to run in memory, and `infer` does what `cosmos-ref infer` does."""

import logging
import os
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import torch.distributed as dist

from .errors import InputError
from .outputs.protect import check_inputs_survive
from .outputs.results import write_skip
from .parallel.ranks import all_gather_objects, process_group, world_size
from .parts import DESCRIPTIONS
from .plan import Plan, plan_run
from .runtime.device import pick_device
from .runtime.engine import Engine
from .runtime.runner import Runner, log_files
from .samples.download import with_local_media
from .samples.files import Invalid, check_names
from .samples.schema import Sample
from .settings import Settings

log = logging.getLogger("cosmos_ref")


def load(settings: Settings | None = None, samples: Sequence[Sample] = ()) -> Engine:
    """Load a model in this process, without any parallelism.

    Pass the `samples` that you will run to leave out the parts that they do not need: if all are reasoner samples,
    nothing that only generation uses is loaded.
    """
    return Engine(plan_run(samples, settings or Settings()))


def infer(
    samples: Sequence[Sample],
    output_dir: str | os.PathLike[str],
    settings: Settings | None = None,
    skipped: Sequence[Invalid] = (),
) -> bool:
    """Run the samples and write each one's folder under `output_dir`. Return whether all succeeded.

    `skipped` lists invalid samples to record as skipped. Bad input raises `InputError`. Under torchrun, every rank must
    call this with the same arguments.
    """
    output_dir = Path(output_dir).expanduser()
    names = [sample.name for sample in samples] + [invalid.name for invalid in skipped]
    check_names((name, f"index {index}") for index, name in enumerate(names))
    plan = plan_run(samples, settings or Settings(), world_size())
    skipped = [*skipped, *plan.skipped]
    if not plan.samples:
        raise InputError("\n".join(["there is no sample to run", *(invalid.message for invalid in skipped)]))
    folders = [job.folder for job in plan.jobs()] + [Path(invalid.name) for invalid in skipped]
    check_inputs_survive(samples, output_dir, folders)
    output_dir.mkdir(parents=True, exist_ok=True)
    world = plan.dims.world_size
    with process_group(world, pick_device(plan.settings.device, world)):
        is_rank_zero = world == 1 or dist.get_rank() == 0
        with log_files(output_dir) if is_rank_zero else nullcontext():
            # Only rank 0 downloads media. All ranks then take its samples, so that they share its random seeds.
            local = []
            if is_rank_zero:
                local = [with_local_media(sample, output_dir / sample.name / "inputs") for sample in plan.samples]
            plan = replace(plan, samples=tuple(all_gather_objects(local, world)[0]))
            if is_rank_zero:
                _log_plan(plan)
            engine = Engine(plan, prune_to_samples=True)
            if is_rank_zero:
                for invalid in skipped:
                    log.warning("skipped %s", invalid.message)
                    write_skip(output_dir / invalid.name, invalid.message)
            return Runner(engine, output_dir).run()


def _log_plan(plan: Plan) -> None:
    for warning in plan.warnings:
        log.warning("%s", warning)
    left_out = ", ".join(DESCRIPTIONS[flag] for flag in plan.parts.dropped)
    log.info("loading %s%s", plan.checkpoint.name, f" without: {left_out}" if left_out else "")
    log.debug("settings: %s", plan.settings.model_dump_json())
