"""Writes a result with its provenance, and tells whether a folder already holds that result."""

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
    """The outputs of one sample."""

    sample: Sample
    """The sample, with every default and the seed filled in."""
    outputs: dict[str, Any] = field(default_factory=dict)
    """The output tensors, on the CPU, and any text, by name. docs/inference.md lists them."""
    guardrails: list[str] = field(default_factory=list)
    """The names of the guardrails that ran on this sample."""
    sound_rate: int = 0
    """The sample rate of `outputs["sound"]` in Hz, or 0 if there is no sound."""


def is_current(folder: Path, sample: Sample, provenance: dict[str, Any]) -> bool:
    """Return whether `folder` holds a complete, unaltered result of this sample with this `provenance`."""
    fields = provenance | {"args": sample.model_dump(mode="json"), "status": "success"}
    wanted = json.loads(json.dumps(fields))  # As they would be read back: tuples become lists, for one.
    try:
        record = read_record(folder)
        return all(record[name] == value for name, value in wanted.items()) and not altered_files(folder, record)
    except (InputError, KeyError, TypeError):
        return False


def _encode_files(result: Result) -> dict[str, bytes]:
    sample, outputs = result.sample, result.outputs
    if "reasoner_text" in outputs:
        return {"reasoner_text.txt": outputs["reasoner_text"].encode()}
    if outputs["vision"].shape[1] == 1:
        return {"vision.jpg": jpeg(outputs["vision"], sample.image_save_quality)}
    sound = (outputs["sound"], result.sound_rate) if "sound" in outputs else ()
    return {"vision.mp4": mp4(outputs["vision"], sample.fps, sample.video_save_quality, *sound)}


def write_result(folder: Path, result: Result, provenance: dict[str, Any], debug: bool) -> dict[str, str]:
    """Write a result's files and its record, which includes `provenance`. Return the digest of each output."""
    outputs = result.outputs
    files = _encode_files(result)
    content = {name: x for name, x in outputs.items() if isinstance(x, str)}
    if debug:
        files[DEBUG_FILE] = save({name: x for name, x in outputs.items() if name not in content})
    if "action" in outputs:
        content["action"] = outputs["action"].tolist()
    digests = {name: digest(value) for name, value in outputs.items()}
    args = result.sample.model_dump(mode="json")
    write_folder(
        folder, args, files, content, status="success", md5=digests, guardrails=result.guardrails, **provenance
    )
    return digests


def write_failure(folder: Path, sample: Sample, message: str, stack_trace: str) -> None:
    write_folder(folder, sample.model_dump(mode="json"), {}, status="error", message=message, stack_trace=stack_trace)


def write_skip(folder: Path, message: str) -> None:
    write_folder(folder, {"name": folder.name}, {}, status="skip", message=message)
