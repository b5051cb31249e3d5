"""Lists what a DCP or safetensors checkpoint holds, from its metadata alone. Nothing that is read can run code."""

import json
import os
from contextlib import suppress
from pathlib import Path

from . import dcp, safetensors
from .entries import CheckpointError, Contents, Entry

__all__ = ["CheckpointError", "Contents", "Entry", "read_contents"]
_USUAL_NAMES = ("model.safetensors", "diffusion_pytorch_model.safetensors")


def _loaded_by_name(folder: Path) -> list[Path]:
    """Return the files that transformers or diffusers would pick by name, ignoring the rest of the folder."""
    names: tuple[str, ...] = _USUAL_NAMES
    with suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
        names = (str(json.loads((folder / "config.json").read_bytes())["transformers_weights"]), *names)
    return [folder / name for name in dict.fromkeys(names) if os.path.isfile(folder / name)]  # noqa: PTH113


def _flag_rivals(contents: Contents, chosen: Path, rivals: list[Path]) -> Contents:
    """Add a fault if the folder holds a second set of weights, since loaders disagree on which one to read."""
    if rivals:
        contents.faults.append(
            f"{chosen} lies beside {rivals[0].name}, and a loader may read either; "
            "delete the one that is stale, or name the one that is meant"
        )
    return contents


def read_contents(path: str | os.PathLike[str]) -> Contents:
    """Read the metadata of a checkpoint.

    `path` is a DCP folder, a folder with one in `model/`, a safetensors file or index, or a folder of those.
    """
    path = Path(path).expanduser()
    if path.is_file():
        if path.name == dcp.METADATA:
            return dcp.read(path.parent)
        return safetensors.read_index(path) if path.suffix == ".json" else safetensors.read_files([path])
    if not path.is_dir():
        raise CheckpointError(f"{path} does not exist")
    dcp_folders = [folder for folder in (path, path / "model") if (folder / dcp.METADATA).is_file()]
    indexes, files = sorted(path.glob("*.safetensors.index.json")), sorted(path.glob("*.safetensors"))
    if len(indexes) > 1 and not dcp_folders:
        raise CheckpointError(f"{path} has several index files; name one of {', '.join(i.name for i in indexes)}")
    if dcp_folders:
        chosen, *others = dcp_folders
        return _flag_rivals(dcp.read(chosen), chosen / dcp.METADATA, [*others, *_loaded_by_name(path)])
    if indexes:
        contents = safetensors.read_index(indexes[0])
        rivals = [path / indexes[0].name.removesuffix(".index.json"), *_loaded_by_name(path)]
        rivals = [file for file in rivals if file.is_file() and file != indexes[0] and file not in contents.stamps]
        return _flag_rivals(contents, indexes[0], rivals)
    if files:
        named = _loaded_by_name(path)
        contents = safetensors.read_files(files)
        if not named:
            return contents
        return _flag_rivals(contents, named[0], [file for file in files if file != named[0]])
    if any(path.glob(f"__*{dcp.METADATA}")):
        raise CheckpointError(f"{path} has metadata for each rank, from use_collectives=False, which is not supported")
    if any(path.glob("*.distcp")):
        raise CheckpointError(f"{path} has .distcp files but no {dcp.METADATA}; the save or the copy did not finish")
    raise CheckpointError(f"{path} holds neither a DCP checkpoint ({dcp.METADATA}) nor safetensors files")
