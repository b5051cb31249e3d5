"""Stores the results of failed comparisons in `.regress/pending`, and passing outputs in `.regress/known`."""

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
    """Whether a pending golden has passed the checks that are made before a golden is recorded."""

    UNCHECKED = "unchecked"
    READY = "ready"
    REJECTED = "rejected"


def _from_format_1(stored: dict[str, Any]) -> dict[str, Any]:
    """Upgrade the fields of format 1, which had no status and stored the reason as `objection`."""
    reason = stored.pop("objection", None)
    if reason == _UNCHECKED:
        status = Status.UNCHECKED
    elif reason:
        status = Status.REJECTED
    else:
        status = Status.READY
    return stored | {"status": status, "reason": reason}


@dataclass
class Pending:
    """A result that did not match its golden, saved so that it can be reported or accepted."""

    test: str
    golden: str
    """The golden's path under the root directory."""
    verdict: str
    actual: str
    """The new result, as the text of a golden."""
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
    """Return the path of the pending file for this golden."""
    return root / FOLDER / "pending" / f"{_stem(golden)}{SUFFIX}"


def _values_folder(pending: str) -> str:
    return f"{pending.removesuffix(SUFFIX)}.values"


def discard(path: Path) -> None:
    """Delete a pending golden and the values saved with it."""
    shutil.rmtree(_values_folder(str(path)), ignore_errors=True)
    path.unlink(missing_ok=True)  # Delete this last, so that the next run can finish if this one is killed.


def _known_folder(root: Path, golden: str) -> Path:
    return root / FOLDER / "known" / _stem(golden)


def _save_values(folder: Path, record: Record, outputs: Mapping[str, Any]) -> None:
    """Save each output that is small enough as `<md5>.npy`, a name that cannot be mistaken for another value's."""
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
    folder = _known_folder(root, golden)
    _save_values(folder, record, outputs)
    for path in folder.glob("*.npy"):
        if path.stem not in record.outputs.values():
            path.unlink()


def save_pending(root: Path, pending: Pending, outputs: Mapping[str, Any]) -> None:
    """Save a pending golden with its actual outputs and, if they were cached, the expected ones."""
    folder = Path(_values_folder(str(path_of(root, pending.golden))))
    if (known := _known_folder(root, pending.golden)).is_dir():
        shutil.copytree(known, folder, dirs_exist_ok=True)
    _save_values(folder, Record.loads(pending.actual), outputs)
    pending.save(root)


@dataclass
class Found:
    """A pending golden that was found in a folder or a zip file, with access to the values saved beside it."""

    pending: Pending
    name: str
    _read: Callable[[str], bytes] = field(repr=False)

    def value(self, md5: str) -> Any:
        """Return the whole array or text with this digest, or None if it was not kept."""
        if not re.fullmatch("[0-9a-f]{32}", md5):
            return None
        try:
            array = np.load(io.BytesIO(self._read(f"{_values_folder(self.name)}/{md5}.npy")), allow_pickle=False)
        except (OSError, KeyError, ValueError, EOFError):
            return None
        if array.dtype.kind == "U":
            return str(array)
        return array if array.dtype.kind in "biuf" else None


def _read_member(archive: zipfile.ZipFile, name: str) -> bytes:
    try:
        if archive.getinfo(name).file_size > 2 * MAX_KEPT_BYTES:
            raise ValueError(f"{name} in {archive.filename} is too large")
        return archive.read(name)
    except zipfile.BadZipFile as error:
        raise ValueError(f"{archive.filename} is damaged: {error}") from None


def find(source: Path) -> Iterator[Found]:
    """Yield the pending goldens at any depth of a folder or a zip file. A zip file is read without extracting it."""
    read: Callable[[str], bytes]
    if source.is_dir():
        names, read = [str(path) for path in source.rglob(f"*{SUFFIX}")], lambda name: Path(name).read_bytes()
    elif zipfile.is_zipfile(source):
        try:
            archive = zipfile.ZipFile(source)  # It is closed when the last `Found` that uses it is freed.
        except zipfile.BadZipFile as error:
            raise ValueError(f"{source} is damaged: {error}") from None
        names, read = [name for name in archive.namelist() if name.endswith(SUFFIX)], partial(_read_member, archive)
    elif source.exists():
        raise ValueError(f"{source} is neither a folder nor a zip file")
    else:
        raise ValueError(f"{source} does not exist")
    for name in sorted(names):
        yield Found(Pending.loads(read(name), name), name, read)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command-line arguments whose values `find_all` takes."""
    where = "a folder or zip file from CI; default: .regress/pending"
    parser.add_argument("sources", nargs="*", type=Path, metavar="SOURCE", help=where)
    parser.add_argument("-k", "--only", default="", metavar="TEXT", help="only the tests whose name holds this")
    parser.add_argument("--root", type=Path, help="pytest's root directory; default: found from the current one")


def find_all(root: Path, sources: list[Path], only: str = "") -> list[Found]:
    """Return the pending goldens in `sources` whose test name contains `only`.

    With no `sources`, search this checkout's own `.regress/pending`.
    """
    if not root.is_dir():
        raise ValueError(f"{root} is not a folder")
    own = root / FOLDER / "pending"
    if not sources and own.exists():
        sources = [own]
    return [found for source in sources for found in find(source) if only in found.pending.test]
