"""A sample's output folder, in upstream's layout. `sample_outputs.json` is written last and vouches for the rest."""

import json
from hashlib import file_digest, md5
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any

from safetensors.torch import save

from regression import digest
from regression.portable import VERSION

from .encode import jpeg, mp4
from .engine import Engine, Result
from .samples.schema import Sample

FORMAT = 1
RECORD, ARGS = "sample_outputs.json", "sample_args.json"
_PRODUCTS = ("vision.jpg", "vision.mp4", "reasoner_text.txt", "output.safetensors")


def _replace(folder: Path, args: dict[str, Any], files: dict[str, bytes], content: Any = None, **fields: Any) -> None:
    """Nothing earlier is touched until every new file is written, and no record stands beside another's files."""
    record = {"format": FORMAT, "args": args, "status": None, "message": None, "stack_trace": None, "outputs": []}
    if files:
        record["outputs"] = [{"content": content, "files": [str(folder.absolute() / name) for name in files]}]
        record["file_md5"] = {name: md5(data, usedforsecurity=False).hexdigest() for name, data in files.items()}
    texts = {ARGS: json.dumps(args), RECORD: json.dumps(record | fields, indent=2)}
    everything = files | {name: text.encode() for name, text in texts.items()}
    folder.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".partial-", dir=folder) as staging:
        for name, data in everything.items():
            Path(staging, name).write_bytes(data)
        earlier = [folder / name for name in (RECORD, ARGS, *_PRODUCTS) if (folder / name).exists()]
        if not files and any(path.name in _PRODUCTS for path in earlier):  # A failure must not cost a finished result.
            kept = Path(mkdtemp(prefix="previous-", dir=folder))
            for path in earlier:
                path.replace(kept / path.name)
        for path in earlier:
            path.unlink(missing_ok=True)
        for name in everything:
            Path(staging, name).replace(folder / name)


def file_md5(path: Path) -> str:
    with path.open("rb") as file:
        return file_digest(file, lambda: md5(usedforsecurity=False)).hexdigest()


def _files(result: Result, engine: Engine) -> dict[str, bytes]:
    sample, outputs = result.sample, result.outputs
    if "reasoner_text" in outputs:
        return {"reasoner_text.txt": outputs["reasoner_text"].encode()}
    if outputs["vision"].shape[1] == 1:
        return {"vision.jpg": jpeg(outputs["vision"], sample.image_save_quality)}
    sound = (outputs["sound"], engine.sound_tokenizer.rate) if "sound" in outputs else ()
    return {"vision.mp4": mp4(outputs["vision"], sample.fps, sample.video_save_quality, *sound)}


def write_result(folder: Path, result: Result, engine: Engine) -> dict[str, str]:
    """Returns the digest of each output."""
    outputs, settings, checkpoint = result.outputs, engine.plan.settings, engine.plan.checkpoint
    files, content = _files(result, engine), {name: x for name, x in outputs.items() if isinstance(x, str)}
    if settings.debug:
        files["output.safetensors"] = save({name: x for name, x in outputs.items() if name not in content})
    if "action" in outputs:
        content["action"] = outputs["action"].tolist()
    digests = {name: digest(value) for name, value in outputs.items()}
    effective: dict[str, Any] = {
        "device": str(engine.device),
        "dtype": str(engine.model.lm_head.weight.dtype).removeprefix("torch."),
    }
    dims = engine.plan.dims
    effective |= {f"{axis}_size": getattr(dims, axis) for axis in ("dp_shard", "dp_replicate", "cp", "cfgp")}
    _replace(
        folder,
        result.sample.model_dump(mode="json"),
        files,
        status="success",
        content=content,
        md5=digests,
        seed=result.sample.seed,
        input_md5={name: file_md5(Path(media)) for name, media in result.sample.media.items()},
        weights={
            "checkpoint": checkpoint.name,
            "revision": getattr(checkpoint.weights, "revision", None),
            "md5": engine.weights,
        },
        settings=settings.model_dump(mode="json") | effective,
        portable_version=VERSION if settings.numerics == "portable" else None,
        pruned=engine.plan.parts.dropped,
        guardrails=result.guardrails,
        environment=result.environment,
    )
    return digests


def write_failure(folder: Path, sample: Sample, message: str, stack_trace: str) -> None:
    _replace(folder, sample.model_dump(mode="json"), {}, status="error", message=message, stack_trace=stack_trace)


def write_skip(folder: Path, message: str) -> None:
    _replace(folder, {"name": folder.name}, {}, status="skip", message=message)
