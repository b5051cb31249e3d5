"""Runs the samples of an output folder again, in memory, and says whether the bytes are the same."""

import glob
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from regression import digest
from regression.environment import differences
from regression.record import Record
from regression.verdict import Kind, judge

from ..api import load
from ..engine import Engine, Result
from ..errors import InputError, explain
from ..guardrails import Blocked
from ..plan import Job
from ..samples.schema import MEDIA_FIELDS, Sample
from ..settings import Settings
from .folder import PREVIOUS, RECORD, altered_files, read_record
from .results import origin

# The other settings choose where and how often a sample runs, and not what it computes.
_REPLAYED = """
    checkpoint_path config_file experiment_overrides use_ema_weights numerics use_batched_cfg guardrails
    use_torch_compile diffusion_cache diffusion_cache_thresh diffusion_cache_residual_order
""".split()


class _Weights(BaseModel):
    cast: str
    md5: dict[str, str]


class _Origin(BaseModel):
    seed: int
    input_md5: dict[str, str]
    batch: list[str]
    weights: _Weights
    settings: dict[str, Any]
    portable_version: int | None
    code: dict[str, str]
    environment: dict[str, Any]

    def record(self, md5: dict[str, str], parts: set[str]) -> Record:
        inputs = self.input_md5 | {f"weights of {part}": self.weights.md5[part] for part in sorted(parts)}
        shape = {"samples in the batch": len(self.batch), "cp_size": self.settings.get("cp_size")}
        return Record(self.portable_version, self.seed, inputs, {}, md5, environment=self.environment | shape)


class _Stored(_Origin):
    args: dict[str, Any]
    md5: dict[str, str]
    file_md5: dict[str, str]


@dataclass(frozen=True)
class Outcome:
    folder: Path
    identical: bool
    text: str


def _sample(folder: Path, args: dict[str, Any]) -> Sample:
    """Media that was downloaded lies in the sample's `inputs/`, wherever the output folder has moved since."""
    moved = {}
    for name in MEDIA_FIELDS:
        if isinstance(media := args.get(name), str) and Path(media).parent.name == "inputs":
            copies = (place / "inputs" / Path(media).name for place in (folder, folder.parent))
            moved[name] = next((str(copy) for copy in copies if copy.is_file()), media)
    return Sample.model_validate(args | moved)


def _outcome(folder: Path, then: _Stored, now: _Origin, result: Result) -> Outcome:
    md5 = {name: digest(value) for name, value in result.outputs.items()}
    parts = then.weights.md5.keys() & now.weights.md5.keys()  # Other samples of either run may have loaded more.
    altered = [f"{name} is missing or is not the file that was written" for name in altered_files(folder, vars(then))]
    if md5 == then.md5:
        text = "\n  ".join(["files altered", *altered]) if altered else f"identical ({digest(md5)})"
        return Outcome(folder, not altered, text)
    verdict = judge(then.record(then.md5, parts), now.record(md5, parts))
    code = differences(then.code, now.code)
    kind = Kind.NOT_REPEATABLE if verdict.kind is Kind.CODE and not code else verdict.kind
    details = [line for line in verdict.details if not line.startswith(" ")]  # A record holds no previews.
    return Outcome(folder, False, "\n  ".join([kind, *details, *code, *altered]))


def _run(engine: Engine, jobs: list[Job], stored: Mapping[Path, _Stored]) -> list[Outcome]:
    try:
        results = engine.run_batch([job.sample for job in jobs])
    except (Blocked, FloatingPointError) as error:
        return [Outcome(job.folder, False, f"failed: {error}") for job in jobs]
    return [
        _outcome(job.folder, stored[job.folder], _Origin(**origin(job, jobs, engine)), result)
        for job, result in zip(jobs, results, strict=True)
    ]


def reproduce(output_dir: Path, **overrides: Any) -> Iterator[Outcome]:
    """`overrides` are settings that replace the recorded ones, such as where the checkpoint lies on this machine."""
    folders = sorted(path.parent for path in output_dir.rglob(RECORD))
    folders = [
        f
        for f in folders
        if not any(p == PREVIOUS or p.startswith(".partial-") for p in f.relative_to(output_dir).parts)
    ]
    if not folders:
        raise InputError(f"{output_dir} holds no {RECORD}")
    stored: dict[Path, _Stored] = {}
    runs: dict[Settings, dict[tuple[str, ...], list[Job]]] = defaultdict(lambda: defaultdict(list))
    for folder in folders:
        if (record := read_record(folder)).get("status") != "success":
            yield Outcome(folder, False, f"not run: its status is {record.get('status')}, so it has no output")
            continue
        if "md5" not in record:
            raise InputError(f"{folder / RECORD} has no md5. For upstream's outputs, run infer and then `regress diff`")
        try:
            then = stored[folder] = _Stored.model_validate(record)
            recorded = {name: then.settings[name] for name in _REPLAYED if name in then.settings}
            recorded |= {"dtype": then.weights.cast} | (
                {"device": "cpu"} if then.settings.get("device") == "cpu" else {}
            )
            runs[Settings(**recorded | overrides)][(*then.batch,)].append(Job(folder, _sample(folder, then.args)))
        except ValidationError as error:
            raise InputError(f"{folder / RECORD}: {explain(error)}") from None
    for settings, batches in runs.items():
        engine = load(settings, [job.sample for jobs in batches.values() for job in jobs])
        for names, jobs in batches.items():
            jobs.sort(
                key=lambda job: next((i for i, name in enumerate(names) if job.folder.match(glob.escape(name))), 0)
            )
            yield from _run(engine, jobs, stored)
        del engine
