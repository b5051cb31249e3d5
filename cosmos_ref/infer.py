"""A whole run: plan, load, generate and write each sample, with a progress bar."""

import logging
import os
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from .checkpoint.source import find_checkpoint
from .engine import Engine
from .errors import InputError
from .outputs import write_failure, write_result, write_skip
from .parts import DESCRIPTIONS
from .plan import check_names, make_plan, with_seeds
from .samples.files import Invalid
from .samples.schema import Sample
from .settings import Settings

log = logging.getLogger("cosmos_ref")


@contextmanager
def _log_files(folder: Path) -> Iterator[None]:
    handlers = [logging.FileHandler(folder / name, "w", encoding="utf-8") for name in ("console.log", "debug.log")]
    handlers[0].setLevel(logging.INFO)
    level = log.level
    log.setLevel(logging.DEBUG)
    log.handlers += handlers
    try:
        yield
    finally:
        log.setLevel(level)
        for handler in handlers:
            log.removeHandler(handler)
            handler.close()


def _jobs(samples: Sequence[Sample], output_dir: Path) -> Iterator[tuple[Path, Sample]]:
    for sample in samples:
        assert sample.seed is not None
        if sample.num_outputs == 1:
            yield output_dir / sample.name, sample
        else:
            for i in range(sample.num_outputs):
                yield (
                    output_dir / sample.name / str(i),
                    sample.model_copy(update={"seed": sample.seed + i, "num_outputs": 1}),
                )


def infer(samples: Sequence[Sample], settings: Settings, output_dir: Path, skipped: Sequence[Invalid] = ()) -> bool:
    """Write each sample's folder under `output_dir`. Returns whether all succeeded; bad input raises `InputError`."""
    if not samples:
        raise InputError("\n".join(["there is no sample to run", *(invalid.message for invalid in skipped)]))
    check_names([sample.name for sample in samples] + [invalid.name for invalid in skipped])
    checkpoint = find_checkpoint(settings.checkpoint_path, settings.config_file)
    plan = make_plan(with_seeds(samples), settings, checkpoint, int(os.environ.get("WORLD_SIZE") or 1))
    output_dir.mkdir(parents=True, exist_ok=True)
    with _log_files(output_dir):
        left_out = ", ".join(DESCRIPTIONS[flag] for flag in plan.parts.dropped)
        log.info("loading %s%s", checkpoint.name, f" without: {left_out}" if left_out else "")
        log.debug("settings: %s", settings.model_dump_json())
        engine = Engine(plan)
        for invalid in skipped:
            log.warning("skipped %s", invalid.message)
            write_skip(output_dir / invalid.name, invalid.message)
        succeeded = True
        for folder, sample in _jobs(plan.samples, output_dir):
            if not _run_one(engine, sample, folder):
                succeeded = False
                if not settings.keep_going:
                    break
        return succeeded


def _run_one(engine: Engine, sample: Sample, folder: Path) -> bool:
    console = Console(stderr=True)
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    try:
        with Progress(*columns, console=console) as progress:
            total = sample.max_new_tokens if sample.model_mode == "reasoner" else sample.num_steps
            result = engine.run(sample, partial(progress.advance, progress.add_task(sample.name, total=total)))
    except Exception as error:
        log.error("%s failed with seed %d: %s", folder, sample.seed, error)
        log.debug("%s", traceback.format_exc())
        write_failure(folder, sample, f"{type(error).__name__}: {error}", traceback.format_exc())
        return False
    md5 = write_result(folder, result, engine)
    log.info("%s: seed %d, %s", folder, sample.seed, ", ".join(f"{name} {value}" for name, value in md5.items()))
    return True
