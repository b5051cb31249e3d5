"""Writing files safely, and the folder that holds what is not committed."""

import os
import uuid
import zlib
from contextlib import suppress
from pathlib import Path

FOLDER = ".regress"


def partial_name(path: Path) -> str:
    """A hidden name for `path` while it is being written. Every run finds the same one, and it is never too long."""
    return f".partial-{zlib.crc32(os.fsencode(path.name)):08x}"


def write_atomically(path: Path, data: bytes) -> None:
    """Also removes what a killed writer of `path` left. A live writer that loses its file to that writes it again."""
    path.parent.mkdir(parents=True, exist_ok=True)
    for abandoned in path.parent.glob(f"{partial_name(path)}-*"):
        with suppress(OSError):
            abandoned.unlink()
    partial = path.with_name(f"{partial_name(path)}-{uuid.uuid4().hex}")
    try:
        while True:
            partial.write_bytes(data)
            with suppress(FileNotFoundError):
                partial.replace(path)
                return
    finally:
        partial.unlink(missing_ok=True)


def work_folder(root: Path) -> Path:
    """Made on first use. It hides itself from git."""
    if not (ignore := root / FOLDER / ".gitignore").exists():
        write_atomically(ignore, b"*\n")
    return ignore.parent


def find_root(start: Path) -> Path:
    """Where pytest would have its root directory, for a command that is run in `start`."""
    marks = (FOLDER, "pytest.toml", "pytest.ini", "pyproject.toml", "tox.ini", "setup.cfg", "setup.py", ".git")
    return next((folder for folder in (start, *start.parents) if any((folder / x).exists() for x in marks)), start)
