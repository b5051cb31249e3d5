"""Runs the samples of an output folder again, and says whether the bytes and the files are the same."""

import glob
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from pydantic import BaseModel, ValidationError

from regression import digest
from regression._internal.files import files_under
from regression.environment import differences
from regression.golden.record import Record
from regression.golden.verdict import Kind, judge
from regression.outputs.diff import FolderDiff, State
from regression.outputs.folders import Folder
from regression.outputs.upstream import SampleRecord

from ..errors import InputError, explain
from ..guardrails import Blocked
from ..outputs.folder import ARGS, PREVIOUS, PRODUCTS, RECORD, altered_files, read_record
from ..outputs.results import Result, write_result
from ..plan import Job, plan_run
from ..samples.schema import MEDIA_FIELDS, Sample
from ..settings import Settings
from .device import pick_device
from .engine import Engine
from .provenance import provenance

# These choose where and how often a sample runs, and not what it computes. Every other setting is replayed.
_NOT_REPLAYED = """
    device dtype max_num_seqs max_model_len benchmark warmup num_iterations profile resume keep_going
    skip_invalid_samples parallelism_preset dp_shard_size dp_replicate_size cp_size cfgp_size
""".split()


class _Weights(BaseModel):
    cast: str
    md5: dict[str, str]


class _Provenance(BaseModel):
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


class _Stored(_Provenance):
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


def _differing_files(folder: Path, result: Result, engine: Engine) -> list[str]:
    """Say how the folder's files and the content of its record differ from what writing `result` gives."""
    with TemporaryDirectory() as name:
        write_result(again := Path(name), result, {}, engine.plan.settings.debug)
        stored = Folder(records={"": SampleRecord.read(folder / RECORD)})
        listed = {*stored.records[""].files, *PRODUCTS}
        stored.files = {name: folder / name for name in sorted(listed) if (folder / name).is_file()}
        stored.absent = [name for name in stored.records[""].files if name not in stored.files]
        try:
            lines = FolderDiff(stored, Folder.read(again), sides=("the folder", "the new run")).lines
        except ValueError as error:
            return [str(error)]
    return [f"{line.name}: {line.detail}" for line in lines if line.state in (State.DIFFERS, State.NOT_COMPARED)]


def _outcome(folder: Path, then: _Stored, now: _Provenance, result: Result, engine: Engine) -> Outcome:
    md5 = {name: digest(value) for name, value in result.outputs.items()}
    parts = then.weights.md5.keys() & now.weights.md5.keys()  # Other samples of either run may have loaded more.
    altered = [f"{name} is missing or is not the file that was written" for name in altered_files(folder, vars(then))]
    if md5 == then.md5:
        altered = altered or _differing_files(folder, result, engine)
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
        _outcome(job.folder, stored[job.folder], _Provenance(**provenance(job, jobs, engine)), result, engine)
        for job, result in zip(jobs, results, strict=True)
    ]


def _settings(then: _Stored, overrides: Mapping[str, Any]) -> Settings:
    fields = {
        name: then.settings[name] for name in Settings.model_fields.keys() - _NOT_REPLAYED if name in then.settings
    }
    fields |= {"dtype": then.weights.cast, "device": "cpu" if then.settings.get("device") == "cpu" else "auto"}
    fields |= overrides
    if fields.get("use_cuda_graphs") and pick_device(fields["device"]).type != "cuda":  # The verdict names the device.
        fields |= {"use_cuda_graphs": False, "use_torch_compile": True}
    return Settings(**fields)


def _is_set_aside(name: str) -> bool:
    return name == PREVIOUS or name.startswith(".partial-")


def reproduce(output_dir: Path, **overrides: Any) -> Iterator[Outcome]:
    """`overrides` are settings that replace the recorded ones, such as where the checkpoint lies on this machine."""
    files = files_under(output_dir) if output_dir.is_dir() else {}
    current = [path for name, path in files.items() if not any(map(_is_set_aside, name.split("/")))]
    if not (folders := sorted(path.parent for path in current if path.name == RECORD)):
        raise InputError(f"{output_dir} holds no {RECORD}")
    for folder in sorted({path.parent for path in current if path.name in (ARGS, *PRODUCTS)} - {*folders}):
        yield Outcome(folder, False, f"not run: it has no {RECORD}")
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
            runs[_settings(then, overrides)][(*then.batch,)].append(Job(folder, _sample(folder, then.args)))
        except ValidationError as error:
            raise InputError(f"{folder / RECORD}: {explain(error)}") from None
    for settings, batches in runs.items():
        engine = Engine(plan_run([job.sample for jobs in batches.values() for job in jobs], settings))
        for names, jobs in batches.items():
            jobs.sort(
                key=lambda job: next((i for i, name in enumerate(names) if job.folder.match(glob.escape(name))), 0)
            )
            yield from _run(engine, jobs, stored)
        del engine
