"""Lists files, writes them atomically, and locates `.regress`, the folder for data that is not committed."""

import os
import shutil
import uuid
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

FOLDER = ".regress"
_ATTEMPTS = 100


def partial_name(path: Path) -> str:
    """Return a hidden name to use while `path` is being written. It is short, and the same in every run."""
    return f".partial-{zlib.crc32(os.fsencode(path.name)):08x}"


def write_atomically(path: Path, data: bytes) -> None:
    """Write `data` to `path` so that no reader sees a partial file.

    This also removes what a killed writer of `path` left behind. A concurrent writer that loses its temporary file to
    that cleanup tries again.
    """
    # The temporary file has a folder of its own, so that leftovers are found without listing `path.parent`.
    partial = path.with_name(partial_name(path)) / uuid.uuid4().hex
    try:
        for _ in range(_ATTEMPTS):
            path.parent.mkdir(parents=True, exist_ok=True)
            with suppress(FileExistsError):
                partial.parent.mkdir()
            with suppress(FileNotFoundError):
                partial.write_bytes(data)
                partial.replace(path)
                return
        raise OSError(f"cannot write {path}: {partial.parent} keeps being removed")
    finally:
        shutil.rmtree(partial.parent, ignore_errors=True)


def stamp(path: Path) -> tuple[int, int] | None:
    """Return the size of a file and the time of its last change, or None if there is no such file."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


def files_under(root: Path) -> dict[str, Path]:
    """Return every file by its name relative to `root`, sorted. Linked folders are entered, and broken links listed."""

    def walk(folder: Path, ancestors: frozenset[Path]) -> Iterator[Path]:
        for path in sorted(folder.iterdir()):
            if not path.is_dir():
                if path.is_file() or not path.exists():  # Reading a pipe or a device may never end.
                    yield path
            elif (real := path.resolve()) not in ancestors:
                yield from walk(path, ancestors | {real})

    return {path.relative_to(root).as_posix(): path for path in walk(root, frozenset([root.resolve()]))}


def work_folder(root: Path) -> Path:
    """Return the `.regress` folder under `root`. On first use, create it with a .gitignore that hides it."""
    if not (ignore := root / FOLDER / ".gitignore").exists():
        write_atomically(ignore, b"*\n")
    return ignore.parent


def find_root(start: Path) -> Path:
    """Return the folder that pytest would take as its root directory, for a command that is run in `start`."""
    markers = (FOLDER, "pytest.toml", "pytest.ini", "pyproject.toml", "tox.ini", "setup.cfg", "setup.py", ".git")
    for folder in (start, *start.parents):
        if any((folder / marker).exists() for marker in markers):
            return folder
    return start
