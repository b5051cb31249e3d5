"""Writing files safely, and the folder that holds what is not committed."""

import uuid
from pathlib import Path

FOLDER = ".regress"


def write_atomically(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".partial-{uuid.uuid4().hex}")
    try:
        partial.write_bytes(data)
        partial.replace(path)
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
