"""Writes a result with all that it came from, and tells whether a folder holds that result already."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safetensors.torch import save

from regression import digest
from regression.outputs.upstream import DEBUG_FILE

from ..errors import InputError
from ..samples.schema import Sample
from .encode import jpeg, mp4
from .folder import altered_files, read_record, write_folder


@dataclass
class Result:
    """What one sample gave."""

    sample: Sample
    """The sample, with every default and the seed filled in."""
    outputs: dict[str, Any] = field(default_factory=dict)
    """Its tensors, on the host, and its text. docs/inference.md lists them."""
    guardrails: list[str] = field(default_factory=list)
    """The guardrails that passed it."""
    sound_rate: int = 0
    """Samples a second of `outputs["sound"]`, if there is one."""


def is_current(folder: Path, sample: Sample, source: dict[str, Any]) -> bool:
    """Whether `folder` holds a whole result of this sample and this `provenance`."""
    wanted = json.loads(json.dumps(source | {"args": sample.model_dump(mode="json"), "status": "success"}))
    try:
        record = read_record(folder)
        return all(record[name] == value for name, value in wanted.items()) and not altered_files(folder, record)
    except (InputError, KeyError, TypeError):
        return False


def _files(result: Result) -> dict[str, bytes]:
    sample, outputs = result.sample, result.outputs
    if "reasoner_text" in outputs:
        return {"reasoner_text.txt": outputs["reasoner_text"].encode()}
    if outputs["vision"].shape[1] == 1:
        return {"vision.jpg": jpeg(outputs["vision"], sample.image_save_quality)}
    sound = (outputs["sound"], result.sound_rate) if "sound" in outputs else ()
    return {"vision.mp4": mp4(outputs["vision"], sample.fps, sample.video_save_quality, *sound)}


def write_result(folder: Path, result: Result, source: dict[str, Any], debug: bool) -> dict[str, str]:
    """`source` is its `provenance`. Returns the digest of each output."""
    outputs = result.outputs
    files, content = _files(result), {name: x for name, x in outputs.items() if isinstance(x, str)}
    if debug:
        files[DEBUG_FILE] = save({name: x for name, x in outputs.items() if name not in content})
    if "action" in outputs:
        content["action"] = outputs["action"].tolist()
    digests, args = {name: digest(value) for name, value in outputs.items()}, result.sample.model_dump(mode="json")
    write_folder(folder, args, files, content, status="success", md5=digests, guardrails=result.guardrails, **source)
    return digests


def write_failure(folder: Path, sample: Sample, message: str, stack_trace: str) -> None:
    write_folder(folder, sample.model_dump(mode="json"), {}, status="error", message=message, stack_trace=stack_trace)


def write_skip(folder: Path, message: str) -> None:
    write_folder(folder, {"name": folder.name}, {}, status="skip", message=message)
