"""Writes a result with all that it came from, and tells whether a folder holds that result already."""

import json
from collections.abc import Sequence
from functools import cache
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from safetensors.torch import save

import regression
from regression import digest
from regression.decoding import file_md5
from regression.digest import dtype_name
from regression.portable import VERSION

from ..engine import Engine, Result
from ..errors import InputError
from ..plan import Job
from ..samples.schema import Sample
from .encode import jpeg, mp4
from .folder import altered_files, read_record, write_folder

_LIBRARIES = ("av", "diffusers", "numba", "pillow", "tokenizers", "transformers")


def _source_digest(root: Path) -> str:
    return digest({path.relative_to(root).as_posix(): path.read_text(encoding="utf-8") for path in root.rglob("*.py")})


@cache
def code_identity() -> dict[str, str]:
    """A digest of each package's source, and the versions of the libraries that it leans on."""
    roots = (Path(__file__).parents[1], Path(regression.__file__).parent)
    libraries = {name: version(name) for name in _LIBRARIES if name != "numba" or find_spec(name)}  # CPU runs use it.
    return {root.name: _source_digest(root) for root in roots} | libraries


def _setup(engine: Engine) -> dict[str, Any]:
    settings, checkpoint, dims = engine.plan.settings, engine.plan.checkpoint, engine.plan.dims
    effective = {
        "checkpoint_path": checkpoint.name,
        "config_file": str(settings.config_file.expanduser().absolute()) if settings.config_file else None,
        "device": str(engine.device),
        "dtype": dtype_name(engine.model.embed_tokens.weight.dtype),
        **{f"{axis}_size": getattr(dims, axis) for axis in ("dp_shard", "dp_replicate", "cp", "cfgp")},
    }
    return {
        "weights": {
            "checkpoint": checkpoint.name,
            "revision": getattr(checkpoint.weights, "revision", None),
            "cast": settings.dtype,
            "md5": engine.weights | {"config": engine.description},
        },
        "settings": settings.model_dump(mode="json", exclude={"resume", "keep_going", "skip_invalid_samples"})
        | effective,
        "portable_version": VERSION if settings.numerics == "portable" else None,
        "pruned": engine.plan.parts.dropped,
        "code": code_identity(),
    }


def origin(job: Job, batch: Sequence[Job], engine: Engine) -> dict[str, Any]:
    """The fields of a record that say what its outputs came from."""
    return {
        "seed": job.sample.seed,
        "input_md5": {name: file_md5(Path(media)) for name, media in job.sample.media.items()},
        "batch": [other.folder.as_posix() for other in batch],
        **_setup(engine),
        "environment": engine.environment(),
    }


def is_current(folder: Path, sample: Sample, source: dict[str, Any]) -> bool:
    """Whether `folder` holds a whole result of this sample and this `origin`."""
    wanted = json.loads(json.dumps(source | {"args": sample.model_dump(mode="json"), "status": "success"}))
    try:
        record = read_record(folder)
        return all(record[name] == value for name, value in wanted.items()) and not altered_files(folder, record)
    except (InputError, KeyError, TypeError):
        return False


def _files(result: Result, engine: Engine) -> dict[str, bytes]:
    sample, outputs = result.sample, result.outputs
    if "reasoner_text" in outputs:
        return {"reasoner_text.txt": outputs["reasoner_text"].encode()}
    if outputs["vision"].shape[1] == 1:
        return {"vision.jpg": jpeg(outputs["vision"], sample.image_save_quality)}
    sound = (outputs["sound"], engine.sound_tokenizer.rate) if "sound" in outputs else ()
    return {"vision.mp4": mp4(outputs["vision"], sample.fps, sample.video_save_quality, *sound)}


def write_result(folder: Path, result: Result, engine: Engine, source: dict[str, Any]) -> dict[str, str]:
    """`source` is its `origin`. Returns the digest of each output."""
    outputs = result.outputs
    files, content = _files(result, engine), {name: x for name, x in outputs.items() if isinstance(x, str)}
    if engine.plan.settings.debug:
        files["output.safetensors"] = save({name: x for name, x in outputs.items() if name not in content})
    if "action" in outputs:
        content["action"] = outputs["action"].tolist()
    digests, args = {name: digest(value) for name, value in outputs.items()}, result.sample.model_dump(mode="json")
    write_folder(folder, args, files, content, status="success", md5=digests, guardrails=result.guardrails, **source)
    return digests


def write_failure(folder: Path, sample: Sample, message: str, stack_trace: str) -> None:
    write_folder(folder, sample.model_dump(mode="json"), {}, status="error", message=message, stack_trace=stack_trace)


def write_skip(folder: Path, message: str) -> None:
    write_folder(folder, {"name": folder.name}, {}, status="skip", message=message)
