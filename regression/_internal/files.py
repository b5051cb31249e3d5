"""Listing files, writing them safely, and the folder that holds what is not committed."""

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
    """A hidden name for `path` while it is being written. Every run finds the same one, and it is never too long."""
    return f".partial-{zlib.crc32(os.fsencode(path.name)):08x}"


def write_atomically(path: Path, data: bytes) -> None:
    """Also removes what a killed writer of `path` left. A live writer that loses its file to that writes it again."""
    partial = path.with_name(partial_name(path)) / uuid.uuid4().hex  # In a folder, so that no other is searched.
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

    def walk(folder: Path, above: frozenset[Path]) -> Iterator[Path]:
        for path in sorted(folder.iterdir()):
            if not path.is_dir():
                if path.is_file() or not path.exists():  # Reading a pipe or a device may never end.
                    yield path
            elif (real := path.resolve()) not in above:
                yield from walk(path, above | {real})

    return {path.relative_to(root).as_posix(): path for path in walk(root, frozenset([root.resolve()]))}


def work_folder(root: Path) -> Path:
    """Made on first use. It hides itself from git."""
    if not (ignore := root / FOLDER / ".gitignore").exists():
        write_atomically(ignore, b"*\n")
    return ignore.parent


def find_root(start: Path) -> Path:
    """Where pytest would have its root directory, for a command that is run in `start`."""
    marks = (FOLDER, "pytest.toml", "pytest.ini", "pyproject.toml", "tox.ini", "setup.cfg", "setup.py", ".git")
    return next((folder for folder in (start, *start.parents) if any((folder / x).exists() for x in marks)), start)
