"""Runs a plan's batches and writes each sample's folder, with a progress bar."""

import logging
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from regression._internal.files import write_atomically
from regression.outputs.upstream import BENCHMARK, PROFILE

from ..generate.prompt_cache import PromptKVCache
from ..outputs.results import Result, is_current, write_failure, write_result
from ..parallel.ranks import SampleError, all_gather_objects
from ..plan import Job
from .benchmark import Benchmark, Stopwatch, peak_memory, reset_peak_memory
from .engine import Engine
from .provenance import provenance

log = logging.getLogger("cosmos_ref")


@contextmanager
def log_files(folder: Path) -> Iterator[None]:
    """Copy the package's log to `console.log` (INFO and up) and `debug.log` (everything) in `folder`."""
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


class Runner:
    """Runs this replica's share of an engine's plan, and writes the results under `output_dir`."""

    def __init__(self, engine: Engine, output_dir: Path) -> None:
        self._engine, self._settings, self._output_dir = engine, engine.plan.settings, output_dir
        self._replica = engine.components.replica
        self._benchmark = Benchmark(self._settings.warmup > 0)
        # A benchmark shares no prompt cache, so that every timed pass encodes its own prompts.
        self._prompt_cache = None if self._settings.benchmark else PromptKVCache(engine.model)

    def run(self) -> bool:
        """Run the batches, and return whether every sample succeeded on every rank."""
        engine, replica = self._engine, self._replica
        succeeded = self._run_all(engine.plan.batches(replica.index, replica.count))
        if engine.components.shards:
            engine.components.shards.finish()
        timings = self._benchmark.batches if replica.is_leader else []
        by_rank = all_gather_objects((succeeded, timings), engine.plan.dims.world_size)
        if self._settings.benchmark and replica.rank == 0:
            self._benchmark.batches = [batch for _, batches in by_rank for batch in batches]
            write_atomically(self._output_dir / BENCHMARK, self._benchmark.dumps().encode())
        return all(succeeded for succeeded, _ in by_rank)

    def _run_all(self, batches: Sequence[Sequence[Job]]) -> bool:
        succeeded = True
        for batch in batches:
            succeeded &= self._run_batch(batch)
            if not (succeeded or self._settings.keep_going):
                break
        return succeeded

    def _run_batch(self, batch: Sequence[Job]) -> bool:
        """Run a batch and write its folders. Return whether it succeeded. A failed batch is retried job by job."""
        try:
            with self._replica.sharing_errors():
                provenances = []
                if self._replica.is_leader:
                    provenances = [provenance(job, batch, self._engine) for job in batch]
            if self._is_done(batch, provenances):
                return True
            results = self._run_passes(batch)
        except Exception as error:
            # All ranks of a replica raise these two errors together. Any other may have hit this rank alone, in the
            # middle of a collective, so it must end the run.
            if self._replica.size > 1 and not isinstance(error, SampleError | FloatingPointError):
                raise
            if len(batch) > 1:
                log.warning("a batch failed (%s), so its samples run one by one", error)
                return self._run_all([[job] for job in batch])
            if self._replica.is_leader:
                folder, sample = self._output_dir / batch[0].folder, batch[0].sample
                log.error("%s failed with seed %d: %s", folder, sample.seed, error)
                log.debug("%s", traceback.format_exc())
                message = str(error) if isinstance(error, SampleError) else f"{type(error).__name__}: {error}"
                write_failure(folder, sample, message, traceback.format_exc())
            return False
        if self._replica.is_leader:
            for job, result, job_provenance in zip(batch, results, provenances, strict=True):
                folder = self._output_dir / job.folder
                digests = write_result(folder, result, job_provenance, self._settings.debug)
                listed = ", ".join(f"{name} {md5}" for name, md5 in digests.items())
                log.info("%s: seed %d, %s", folder, job.sample.seed, listed)
        return True

    def _is_done(self, batch: Sequence[Job], provenances: list[dict[str, Any]]) -> bool:
        """Return whether an earlier run already wrote this batch's results. A benchmark or a profile always runs."""
        settings = self._settings
        folders = [self._output_dir / job.folder for job in batch]
        may_skip = self._replica.is_leader and settings.resume and not (settings.benchmark or settings.profile)
        done = may_skip and all(map(is_current, folders, (job.sample for job in batch), provenances))
        if done:
            for folder in folders:
                log.info("%s: kept, as nothing that it came from has changed; --no-resume runs it again", folder)
        return self._replica.broadcast(done)

    def _run_passes(self, batch: Sequence[Job]) -> list[Result]:
        """Run the batch once for each warm-up and each iteration, and return the first pass's results."""
        settings, device = self._settings, self._engine.device
        samples = [job.sample for job in batch]
        count = settings.warmup + settings.num_iterations
        profiled_pass = (settings.warmup or count) - 1  # The last warm-up or, if there is none, the last pass.
        steps = sum(s.max_new_tokens if s.model_mode == "reasoner" else s.num_steps for s in samples)
        title = str(batch[0].folder) + (f" and {len(batch) - 1} more" if len(batch) > 1 else "")
        columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
        first_results: list[Result] = []
        passes = []
        if settings.benchmark:
            reset_peak_memory(device)
        with Progress(*columns, console=Console(stderr=True), disable=self._replica.rank > 0) as progress:
            advance = partial(progress.advance, progress.add_task(title, total=steps * count))
            for index in range(count):
                is_profiled = settings.profile and self._replica.is_leader and index == profiled_pass
                profiler = self._profiler(batch[0]) if is_profiled else nullcontext()
                stopwatch = Stopwatch(device)
                with profiler, stopwatch("OmniInference.generate_batch"):
                    results = self._engine.run_batch(samples, advance, stopwatch, self._prompt_cache)
                first_results = first_results or results
                del results  # Free a later pass's outputs before the next one runs.
                passes.append(stopwatch.seconds)
        if settings.benchmark:
            self._benchmark.add([job.folder.as_posix() for job in batch], passes, settings.warmup, peak_memory(device))
        return first_results

    @contextmanager
    def _profiler(self, job: Job) -> Iterator[None]:
        with torch.profiler.profile() as profile:
            yield
        folder = self._output_dir / job.folder
        folder.mkdir(parents=True, exist_ok=True)
        profile.export_chrome_trace(str(folder / PROFILE))
