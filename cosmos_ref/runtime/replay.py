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
from regression.outputs.diff import FileState, FolderDiff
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
    """The fields that `provenance` returns, as far as a replay uses them."""

    seed: int
    input_md5: dict[str, str]
    batch: list[str]
    weights: _Weights
    settings: dict[str, Any]
    portable_version: int | None
    code: dict[str, str]
    environment: dict[str, Any]

    def record(self, md5: dict[str, str], parts: set[str]) -> Record:
        """Return a golden `Record` for `judge`, with the outputs `md5` and the weights of `parts` among its inputs."""
        inputs = self.input_md5 | {f"weights of {part}": self.weights.md5[part] for part in sorted(parts)}
        shape = {"samples in the batch": len(self.batch), "cp_size": self.settings.get("cp_size")}
        return Record(self.portable_version, self.seed, inputs, {}, md5, environment=self.environment | shape)


class _StoredRecord(_Provenance):
    """The record of a successful sample, as read from its folder."""

    args: dict[str, Any]
    md5: dict[str, str]
    file_md5: dict[str, str]


@dataclass(frozen=True)
class Outcome:
    """Whether one folder was reproduced, with the text to print for it."""

    folder: Path
    identical: bool
    text: str


def _recorded_sample(folder: Path, args: dict[str, Any]) -> Sample:
    """Rebuild a recorded sample. Downloaded media is looked for in its `inputs/`, since the folder may have moved."""
    moved = {}
    for name in MEDIA_FIELDS:
        if isinstance(media := args.get(name), str) and Path(media).parent.name == "inputs":
            copies = (place / "inputs" / Path(media).name for place in (folder, folder.parent))
            moved[name] = next((str(copy) for copy in copies if copy.is_file()), media)
    return Sample.model_validate(args | moved)


def _differing_files(folder: Path, result: Result, engine: Engine) -> list[str]:
    """Return a line for each way in which the folder's files or recorded content differ from writing `result` anew."""
    with TemporaryDirectory() as name:
        rewritten = Path(name)
        write_result(rewritten, result, {}, engine.plan.settings.debug)
        stored = Folder(records={"": SampleRecord.read(folder / RECORD)})
        listed = {*stored.records[""].files, *PRODUCTS}
        stored.files = {name: folder / name for name in sorted(listed) if (folder / name).is_file()}
        stored.absent = [name for name in stored.records[""].files if name not in stored.files]
        try:
            lines = FolderDiff(stored, Folder.read(rewritten), sides=("the folder", "the new run")).lines
        except ValueError as error:
            return [str(error)]
    return [
        f"{line.name}: {line.detail}" for line in lines if line.state in (FileState.DIFFERS, FileState.NOT_COMPARED)
    ]


def _outcome(folder: Path, recorded: _StoredRecord, current: _Provenance, result: Result, engine: Engine) -> Outcome:
    """Compare a replayed result with its record. If the outputs differ, name the cause as a golden's verdict does."""
    md5 = {name: digest(value) for name, value in result.outputs.items()}
    # Compare only the parts that both runs loaded, since the other samples of either run may have needed more.
    parts = recorded.weights.md5.keys() & current.weights.md5.keys()
    altered = [
        f"{name} is missing or is not the file that was written" for name in altered_files(folder, vars(recorded))
    ]
    if md5 == recorded.md5:
        altered = altered or _differing_files(folder, result, engine)
        text = "\n  ".join(["files altered", *altered]) if altered else f"identical ({digest(md5)})"
        return Outcome(folder, not altered, text)
    verdict = judge(recorded.record(recorded.md5, parts), current.record(md5, parts))
    code_changes = differences(recorded.code, current.code)
    kind = Kind.NOT_REPEATABLE if verdict.kind is Kind.CODE and not code_changes else verdict.kind
    # The indented lines are about previews, which a sample's record does not hold.
    details = [line for line in verdict.details if not line.startswith(" ")]
    return Outcome(folder, False, "\n  ".join([kind, *details, *code_changes, *altered]))


def _replay_batch(engine: Engine, jobs: list[Job], stored: Mapping[Path, _StoredRecord]) -> list[Outcome]:
    try:
        results = engine.run_batch([job.sample for job in jobs])
    except (Blocked, FloatingPointError) as error:
        return [Outcome(job.folder, False, f"failed: {error}") for job in jobs]
    return [
        _outcome(job.folder, stored[job.folder], _Provenance(**provenance(job, jobs, engine)), result, engine)
        for job, result in zip(jobs, results, strict=True)
    ]


def _replay_settings(recorded: _StoredRecord, overrides: Mapping[str, Any]) -> Settings:
    """Return the recorded settings that affect the outputs, with `overrides` applied."""
    replayed = Settings.model_fields.keys() - _NOT_REPLAYED
    fields = {name: recorded.settings[name] for name in replayed if name in recorded.settings}
    fields |= {"dtype": recorded.weights.cast, "device": "cpu" if recorded.settings.get("device") == "cpu" else "auto"}
    fields |= overrides
    if fields.get("use_cuda_graphs") and pick_device(fields["device"]).type != "cuda":
        # Without a GPU, compile instead. If the outputs then differ, the verdict names the change of device.
        fields |= {"use_cuda_graphs": False, "use_torch_compile": True}
    return Settings(**fields)


def _is_set_aside(name: str) -> bool:
    """Return whether a folder of this name holds an earlier result or an unfinished write."""
    return name == PREVIOUS or name.startswith(".partial-")


def _index_in_batch(job: Job, names: tuple[str, ...]) -> int:
    """Return the index of the job's folder among the `names` of its recorded batch, or 0 if it is not among them."""
    return next((index for index, name in enumerate(names) if job.folder.match(glob.escape(name))), 0)


def reproduce(output_dir: Path, **overrides: Any) -> Iterator[Outcome]:
    """Run each sample under `output_dir` again, in its recorded batch, and yield an outcome for each folder.

    `overrides` are settings that replace the recorded ones, such as the checkpoint's path if it has moved.
    """
    files = files_under(output_dir) if output_dir.is_dir() else {}
    current = [path for name, path in files.items() if not any(map(_is_set_aside, name.split("/")))]
    if not (folders := sorted(path.parent for path in current if path.name == RECORD)):
        raise InputError(f"{output_dir} holds no {RECORD}")
    for folder in sorted({path.parent for path in current if path.name in (ARGS, *PRODUCTS)} - {*folders}):
        yield Outcome(folder, False, f"not run: it has no {RECORD}")
    stored: dict[Path, _StoredRecord] = {}
    # The jobs, grouped by their settings and then by the folder names of the batch that they ran in.
    runs: dict[Settings, dict[tuple[str, ...], list[Job]]] = defaultdict(lambda: defaultdict(list))
    for folder in folders:
        if (record := read_record(folder)).get("status") != "success":
            yield Outcome(folder, False, f"not run: its status is {record.get('status')}, so it has no output")
            continue
        if "md5" not in record:
            raise InputError(f"{folder / RECORD} has no md5. For upstream's outputs, run infer and then `regress diff`")
        try:
            recorded = stored[folder] = _StoredRecord.model_validate(record)
            settings = _replay_settings(recorded, overrides)
            runs[settings][tuple(recorded.batch)].append(Job(folder, _recorded_sample(folder, recorded.args)))
        except ValidationError as error:
            raise InputError(f"{folder / RECORD}: {explain(error)}") from None
    for settings, batches in runs.items():
        engine = Engine(plan_run([job.sample for jobs in batches.values() for job in jobs], settings))
        for names, jobs in batches.items():
            jobs.sort(key=lambda job: _index_in_batch(job, names))
            yield from _replay_batch(engine, jobs, stored)
        del engine  # Free its weights before the next engine loads.
