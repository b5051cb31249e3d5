"""What a failed comparison leaves in `.regress/pending`, and the outputs of passing ones in `.regress/known`."""

import argparse
import io
import json
import re
import shutil
import zipfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from .._internal.files import FOLDER, work_folder, write_atomically
from ..values.preview import as_array
from .record import Record, has_types

FORMAT = 2
SUFFIX = ".pending.json"
MAX_KEPT_BYTES = 64 << 20
"""Larger outputs are not kept whole."""
_UNCHECKED = "it was not run again in a fresh process; run the test again, without --golden-no-recheck"


class Status(StrEnum):
    """How a pending golden fared in the checks that recording makes."""

    UNCHECKED = "unchecked"
    READY = "ready"
    REJECTED = "rejected"


def _from_format_1(stored: dict[str, Any]) -> dict[str, Any]:
    """Format 1 had no status, only the reason, which it called the objection."""
    reason = stored.pop("objection", None)
    status = Status.UNCHECKED if reason == _UNCHECKED else Status.REJECTED if reason else Status.READY
    return stored | {"status": status, "reason": reason}


@dataclass
class Pending:
    test: str
    golden: str
    """The golden's path under the root directory."""
    verdict: str
    actual: str
    expected: str | None
    """The golden's text when the test ran."""
    status: Status = Status.UNCHECKED
    reason: str = _UNCHECKED
    """Why it must not be accepted. It is empty once the status is `READY`."""

    def save(self, root: Path) -> None:
        work_folder(root)
        write_atomically(path_of(root, self.golden), json.dumps({"format": FORMAT, **asdict(self)}, indent=2).encode())

    @classmethod
    def loads(cls, data: bytes, name: object) -> "Pending":
        try:
            stored = json.loads(data)
            version = stored.pop("format", None) if isinstance(stored, dict) else None
            if version not in (1, FORMAT):
                raise ValueError(f"it is not of format 1 or {FORMAT}")
            stored = _from_format_1(stored) if version == 1 else stored | {"status": Status(stored.get("status", ""))}
            if stored.keys() != cls.__dataclass_fields__.keys() or not has_types(cls, stored):
                raise ValueError("it does not have the fields of one")
            Record.loads(stored["actual"])
        except ValueError as error:
            raise ValueError(f"{name} is a damaged pending golden: {error}") from None
        return cls(**stored)


def _stem(golden: str) -> str:
    return "/".join(part for part in PurePosixPath(golden.removesuffix(".json")).parts if part not in ("..", "/"))


def path_of(root: Path, golden: str) -> Path:
    return root / FOLDER / "pending" / f"{_stem(golden)}{SUFFIX}"


def _values_folder(pending: str) -> str:
    return f"{pending.removesuffix(SUFFIX)}.values"


def discard(path: Path) -> None:
    shutil.rmtree(_values_folder(str(path)), ignore_errors=True)
    path.unlink(missing_ok=True)  # Last, so that the next run finds what is left if this one is killed.


def _known(root: Path, golden: str) -> Path:
    return root / FOLDER / "known" / _stem(golden)


def _keep(folder: Path, record: Record, outputs: Mapping[str, Any]) -> None:
    """Each file is named by its value's digest, so it cannot be taken for another value."""
    for name, md5 in record.outputs.items():
        if not (path := folder / f"{md5}.npy").exists():
            value = outputs[name]
            array = np.array(value) if isinstance(value, str) else as_array(value)
            if array is not None and array.nbytes <= MAX_KEPT_BYTES:
                np.save(buffer := io.BytesIO(), array, allow_pickle=False)
                write_atomically(path, buffer.getvalue())


def cache_outputs(root: Path, golden: str, record: Record, outputs: Mapping[str, Any]) -> None:
    """Keep the outputs that match a golden, so that a later failure on this machine can be shown in full."""
    work_folder(root)
    _keep(folder := _known(root, golden), record, outputs)
    for path in folder.glob("*.npy"):
        if path.stem not in record.outputs.values():
            path.unlink()


def save_pending(root: Path, pending: Pending, outputs: Mapping[str, Any]) -> None:
    folder = Path(_values_folder(str(path_of(root, pending.golden))))
    if (known := _known(root, pending.golden)).is_dir():
        shutil.copytree(known, folder, dirs_exist_ok=True)
    _keep(folder, Record.loads(pending.actual), outputs)
    pending.save(root)


@dataclass
class Found:
    pending: Pending
    name: str
    _read: Callable[[str], bytes] = field(repr=False)

    def value(self, md5: str) -> Any:
        """The whole array or text with this digest; None if it was not kept."""
        if not re.fullmatch("[0-9a-f]{32}", md5):
            return None
        try:
            array = np.load(io.BytesIO(self._read(f"{_values_folder(self.name)}/{md5}.npy")), allow_pickle=False)
        except (OSError, KeyError, ValueError, EOFError):
            return None
        return str(array) if array.dtype.kind == "U" else array if array.dtype.kind in "biuf" else None


def _read_member(archive: zipfile.ZipFile, name: str) -> bytes:
    try:
        if archive.getinfo(name).file_size > 2 * MAX_KEPT_BYTES:
            raise ValueError(f"{name} in {archive.filename} is too large")
        return archive.read(name)
    except zipfile.BadZipFile as error:
        raise ValueError(f"{archive.filename} is damaged: {error}") from None


def find(source: Path) -> Iterator[Found]:
    """The pending goldens at any depth of a folder or a zip file, which is never unpacked."""
    read: Callable[[str], bytes]
    if source.is_dir():
        names, read = [str(path) for path in source.rglob(f"*{SUFFIX}")], lambda name: Path(name).read_bytes()
    elif zipfile.is_zipfile(source):
        try:
            archive = zipfile.ZipFile(source)  # It closes itself with the last result that can read from it.
        except zipfile.BadZipFile as error:
            raise ValueError(f"{source} is damaged: {error}") from None
        names, read = [name for name in archive.namelist() if name.endswith(SUFFIX)], partial(_read_member, archive)
    else:
        raise ValueError(
            f"{source} is neither a folder nor a zip file" if source.exists() else f"{source} does not exist"
        )
    for name in sorted(names):
        yield Found(Pending.loads(read(name), name), name, read)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The arguments of `gather`."""
    where = "a folder or zip file from CI; default: .regress/pending"
    parser.add_argument("sources", nargs="*", type=Path, metavar="SOURCE", help=where)
    parser.add_argument("-k", "--only", default="", metavar="TEXT", help="only the tests whose name holds this")
    parser.add_argument("--root", type=Path, help="pytest's root directory; default: found from the current one")


def gather(root: Path, sources: list[Path], only: str = "") -> list[Found]:
    """With no `sources`, what this checkout's own runs left."""
    if not root.is_dir():
        raise ValueError(f"{root} is not a folder")
    own = root / FOLDER / "pending"
    return [x for source in sources or [own] * own.exists() for x in find(source) if only in x.pending.test]
