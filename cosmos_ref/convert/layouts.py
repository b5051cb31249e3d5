"""Writes each checkpoint layout. Each function in `LAYOUTS` fills a folder and returns the tensors that it wrote."""

import shutil
from collections.abc import Callable, Mapping
from pathlib import Path

from regression.checkpoint import read_contents

from ..checkpoint.export import write_json
from ..checkpoint.names import Layout, stored_name
from .collect import Source
from .configs import language_model_config, pipeline_configs, root_config, upstream_config
from .writers import Lazy, write_dcp, write_index, write_safetensors

Written = dict[Path, dict[str, Lazy]]
"""For each folder of weights, the tensors that it must hold, by key."""


def _copy(files: Mapping[str, Path], folder: Path) -> None:
    """Copy files and folders into `folder`.

    Symlinks are followed and permissions are not copied, as a Hugging Face cache is made of links and may be read-only.
    """
    for name, path in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        if path.is_dir():
            (folder / name).mkdir(exist_ok=True)
            _copy({child.name: child for child in path.iterdir()}, folder / name)
        else:
            shutil.copyfile(path, folder / name)


def _network(source: Source, layout: Layout) -> dict[str, Lazy]:
    """Return the network's tensors under the keys that `layout` stores them by."""
    nemotron = source.checkpoint.config.is_nemotron
    tensors = {stored_name(key, layout, nemotron): tensor for key, tensor in source.network.items()}
    if layout in (Layout.DCP, Layout.EXPORT) and not nemotron:  # Upstream keeps this family's encoder in the network.
        prefix = "model.net" if layout is Layout.EXPORT else "net"
        tensors |= {key.replace("model", f"{prefix}.language_model", 1): t for key, t in source.encoder.items()}
    return tensors


def _write_assets(source: Source, folder: Path) -> Written:
    """Write everything in the published layout except the network's weights."""
    _copy(source.files, folder)
    configs = pipeline_configs(source) if source.checkpoint.has_generator else {}
    for name, fields in (configs | {"config.json": root_config(source)}).items():
        if fields:
            write_json(folder / name, fields)
    if not source.encoder:
        return {}
    prefix = "" if source.checkpoint.config.is_nemotron else "model.visual."
    encoder = {key.removeprefix(prefix): tensor for key, tensor in source.encoder.items()}
    write_safetensors(folder / "vision_encoder", "model", encoder)
    if (config := source.root / "vision_encoder/config.json").is_file():
        _copy({config.name: config}, folder / "vision_encoder")
    elif prefix:
        write_json(folder / "vision_encoder/config.json", root_config(source).get("vision_config", {}))
    return {folder / "vision_encoder": encoder}


def _published(source: Source, folder: Path) -> Written:
    written = _write_assets(source, folder) | {folder / "transformer": _network(source, Layout.PUBLISHED)}
    write_safetensors(folder / "transformer", "diffusion_pytorch_model", written[folder / "transformer"])
    if source.encoder:  # The root index is what lets transformers load the folder.
        entries = {key: entry for place in written for key, entry in read_contents(place).entries.items()}
        files = {key: entry.chunks[0].file.relative_to(folder).as_posix() for key, entry in entries.items()}
        tensors = {key: tensor for held in written.values() for key, tensor in held.items()}
        write_index(folder / "model.safetensors.index.json", files, tensors)
    return written


def _dcp(source: Source, folder: Path) -> Written:
    written = _write_assets(source, folder) | {folder / "model": _network(source, Layout.DCP)}
    write_dcp(folder / "model", written[folder / "model"])
    if source.checkpoint.has_generator:
        write_json(folder / "model/config.json", upstream_config(source))
    return written


def _tokenizer_at_root(source: Source, folder: Path) -> None:
    """Copy the files of `text_tokenizer/` to the root of `folder`, unless the source has a tokenizer at its root."""
    if "text_tokenizer" in source.files and "tokenizer_config.json" not in source.files:
        _copy({path.name: path for path in source.files["text_tokenizer"].iterdir()}, folder)


def _export(source: Source, folder: Path) -> Written:
    written = _write_assets(source, folder) | {folder: _network(source, Layout.EXPORT)}
    _tokenizer_at_root(source, folder)
    write_safetensors(folder, "model", written[folder])
    write_json(folder / "config.json", root_config(source) | upstream_config(source))
    manifest = dict.fromkeys(("vision_tower_source", "processor_source", "framework_commit"))
    write_json(folder / "export_manifest.json", manifest | {"export_args": {"vit": bool(source.encoder)}})
    if "checkpoint.json" not in source.files:  # Upstream takes this file as the mark of a finished export.
        write_json(folder / "checkpoint.json", {})
    return written


def _transformers(source: Source, folder: Path) -> Written:
    if source.encoder:
        config, tensors = root_config(source, "qwen3_vl"), _network(source, Layout.TRANSFORMERS) | source.encoder
    else:
        config, tensors = language_model_config(source), _network(source, Layout.LANGUAGE_MODEL)
    _copy({name: path for name, path in source.files.items() if name != "text_tokenizer"}, folder)
    _tokenizer_at_root(source, folder)
    write_json(folder / "config.json", config)
    write_safetensors(folder, "model", tensors)
    return {folder: tensors}


LAYOUTS: dict[str, Callable[[Source, Path], Written]] = {
    "dcp": _dcp,
    "published": _published,
    "export": _export,
    "transformers": _transformers,
}
