"""What a DCP or safetensors checkpoint holds, from its metadata alone. Nothing that is read can run code."""

import json
import os
from contextlib import suppress
from pathlib import Path

from . import dcp, safetensors
from .entries import CheckpointError, Contents, Entry

__all__ = ["CheckpointError", "Contents", "Entry", "read_contents"]
_USUAL_NAMES = ("model.safetensors", "diffusion_pytorch_model.safetensors")


def _loaded_by_name(folder: Path) -> list[Path]:
    """Return the files that transformers or diffusers would load alone, whatever else lies beside them."""
    names: tuple[str, ...] = _USUAL_NAMES
    with suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
        names = (str(json.loads((folder / "config.json").read_bytes())["transformers_weights"]), *names)
    return [folder / name for name in dict.fromkeys(names) if os.path.isfile(folder / name)]  # noqa: PTH113


def _unless_ambiguous(contents: Contents, chosen: Path, rivals: list[Path]) -> Contents:
    """Loaders disagree on which of two sets of weights in one folder counts, so no check of either can pass."""
    if rivals:
        contents.faults.append(
            f"{chosen} lies beside {rivals[0].name}, and a loader may read either; "
            "delete the one that is stale, or name the one that is meant"
        )
    return contents


def read_contents(path: str | os.PathLike[str]) -> Contents:
    """Read a DCP folder (or the one above its `model/`), a safetensors file or index, or a folder of those."""
    path = Path(path).expanduser()
    if path.is_file():
        if path.name == dcp.METADATA:
            return dcp.read(path.parent)
        return safetensors.read_index(path) if path.suffix == ".json" else safetensors.read_files([path])
    if not path.is_dir():
        raise CheckpointError(f"{path} does not exist")
    dcps = [folder for folder in (path, path / "model") if (folder / dcp.METADATA).is_file()]
    indexes, files = sorted(path.glob("*.safetensors.index.json")), sorted(path.glob("*.safetensors"))
    if len(indexes) > 1 and not dcps:
        raise CheckpointError(f"{path} has several index files; name one of {', '.join(i.name for i in indexes)}")
    if dcps:
        return _unless_ambiguous(dcp.read(dcps[0]), dcps[0] / dcp.METADATA, [*dcps[1:], *_loaded_by_name(path)])
    if indexes:
        contents = safetensors.read_index(indexes[0])
        rivals = [path / indexes[0].name.removesuffix(".index.json"), *_loaded_by_name(path)]
        rivals = [file for file in rivals if file.is_file() and file != indexes[0] and file not in contents.stamps]
        return _unless_ambiguous(contents, indexes[0], rivals)
    if files:
        named = _loaded_by_name(path)[:1]
        rivals = [file for file in files if file not in named] if named else []
        return _unless_ambiguous(safetensors.read_files(files), (named or files)[0], rivals)
    if any(path.glob(f"__*{dcp.METADATA}")):
        raise CheckpointError(f"{path} has metadata for each rank, from use_collectives=False, which is not supported")
    if any(path.glob("*.distcp")):
        raise CheckpointError(f"{path} has .distcp files but no {dcp.METADATA}; the save or the copy did not finish")
    raise CheckpointError(f"{path} holds neither a DCP checkpoint ({dcp.METADATA}) nor safetensors files")
