"""A sample's output folder, in upstream's layout. `sample_outputs.json` is written last and vouches for the rest."""

import io
import json
import os
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from safetensors.torch import save

from regression import digest
from regression.digest import file_md5
from regression.portable import VERSION

from .engine import Engine, Result
from .samples.schema import Sample

FORMAT = 1
RECORD = "sample_outputs.json"
_PRODUCTS = ("vision.jpg", "reasoner_text.txt", "output.safetensors")


def _write(path: Path, data: bytes) -> Path:
    """The file appears whole or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        partial.write_bytes(data)
        return partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _jpeg(pixels: torch.Tensor, quality: int) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray((pixels[:, 0] * 255).to(torch.uint8).permute(1, 2, 0).numpy()).save(buffer, "JPEG", quality=quality)
    return buffer.getvalue()


def _replace(folder: Path, args: dict[str, Any], files: dict[str, bytes], **fields: Any) -> None:
    """An earlier record goes first, so that it never stands beside files which it does not describe."""
    for name in (RECORD, *(name for name in _PRODUCTS if name not in files)):
        (folder / name).unlink(missing_ok=True)
    _write(folder / "sample_args.json", json.dumps(args).encode())
    paths = [_write(folder / name, data).absolute() for name, data in files.items()]
    record = {"format": FORMAT, "args": args, "status": None, "message": None, "stack_trace": None, "outputs": []}
    if files:
        record["outputs"] = [{"content": fields.pop("content"), "files": list(map(str, paths))}]
        record["file_md5"] = {path.name: file_md5(path) for path in paths}
    _write(folder / RECORD, json.dumps(record | fields, indent=2).encode())


def write_result(folder: Path, result: Result, engine: Engine) -> dict[str, str]:
    """Returns the digest of each output."""
    outputs, settings, checkpoint = result.outputs, engine.plan.settings, engine.plan.checkpoint
    content = {name: value for name, value in outputs.items() if isinstance(value, str)}
    files = {f"{name}.txt": text.encode() for name, text in content.items()}
    if "vision" in outputs:
        files["vision.jpg"] = _jpeg(outputs["vision"], result.sample.image_save_quality)
    if settings.debug:
        files["output.safetensors"] = save({name: value for name, value in outputs.items() if name not in content})
    md5 = {name: digest(value) for name, value in outputs.items()}
    effective = {"device": str(engine.device), "dtype": str(engine.model.lm_head.weight.dtype).removeprefix("torch.")}
    _replace(
        folder,
        result.sample.model_dump(mode="json"),
        files,
        status="success",
        content=content,
        md5=md5,
        seed=result.sample.seed,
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
    return md5


def write_failure(folder: Path, sample: Sample, message: str, stack_trace: str) -> None:
    _replace(folder, sample.model_dump(mode="json"), {}, status="error", message=message, stack_trace=stack_trace)


def write_skip(folder: Path, message: str) -> None:
    _replace(folder, {"name": folder.name}, {}, status="skip", message=message)
