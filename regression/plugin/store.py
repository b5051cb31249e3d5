"""Where goldens live: `<golden_dir>/<path of the test module>/<test name>.json`, one file each, written by syrupy."""

import glob
import hashlib
import re
from pathlib import Path
from typing import Any
from urllib.parse import quote

import pytest
from syrupy.data import SnapshotCollections
from syrupy.extensions.single_file import SingleFileSnapshotExtension, WriteMode

from ..record import DamagedGolden, Record
from ..verdict import Kind, judge

MAX_NAME = 100
PART = "@"
"""Joins a test's name to the name or number of a further golden. It is escaped everywhere else."""


def _escape(name: str) -> str:
    """A file name that is valid on every system. Different names stay different."""
    escaped = quote(name, safe="[]=,+ ")
    if len(escaped) <= MAX_NAME:
        return escaped
    return f"{escaped[: MAX_NAME - 33]}~{hashlib.md5(escaped.encode(), usedforsecurity=False).hexdigest()}"


def root(config: pytest.Config) -> Path:
    return config.rootpath / config.getini("golden_dir")


def folder_of(config: pytest.Config, module: Path) -> Path:
    if not module.is_relative_to(config.rootpath):
        raise pytest.UsageError(f"{module} is outside the root directory {config.rootpath}; pass --rootdir")
    return root(config) / module.relative_to(config.rootpath).with_suffix("")


def module_of(config: pytest.Config, golden: Path) -> Path:
    return config.rootpath / f"{golden.parent.relative_to(root(config))}.py"


def stem_of(item: pytest.Item) -> str:
    classes = [node.name for node in item.listchain() if isinstance(node, pytest.Class)]
    return _escape(".".join([*classes, item.name]))


def owner_of(golden: Path) -> Path:
    """The same for all of one test's goldens: the path of its first."""
    return golden.with_name(f"{golden.stem.partition(PART)[0]}.json")


def path_of(item: pytest.Item, index: int | str = 0) -> Path:
    suffix = f"{PART}{_escape(str(index))}" if index else ""
    return folder_of(item.config, item.path) / f"{stem_of(item)}{suffix}.json"


def goldens_of(item: pytest.Item) -> list[Path]:
    first = path_of(item)
    return [first] * first.exists() + list(first.parent.glob(f"{glob.escape(first.stem)}{PART}*.json"))


def read(path: Path) -> Record | None:
    try:
        return Record.loads(path.read_text(encoding="utf-8"))
    except FileNotFoundError:
        return None
    except UnicodeDecodeError:
        raise DamagedGolden("it is not UTF-8 text") from None


def is_golden(path: Path) -> bool:
    """Whether this file is one of ours, even a damaged one."""
    with path.open("rb") as file:
        return re.search(rb'"format": \d+,\s+"portable":', file.read(256)) is not None


class GoldenExtension(SingleFileSnapshotExtension):
    """Syrupy replaces each file atomically, and no two tests share one, so parallel workers cannot collide."""

    file_extension = "json"
    _write_mode = WriteMode.BINARY  # The same line endings on every system.

    def serialize(self, data: Any, **_: Any) -> bytes:
        return data.dumps().encode()

    def matches(self, *, serialized_data: Any, snapshot_data: Any) -> bool:
        try:
            stored = Record.loads(snapshot_data.decode())
        except (DamagedGolden, UnicodeDecodeError):
            return False
        return judge(stored, Record.loads(serialized_data.decode())).kind is Kind.IDENTICAL

    @classmethod
    def get_location(cls, *, test_location: Any, index: Any) -> str:
        return str(path_of(test_location.item, index))

    @classmethod
    def matches_test_location(cls, *, test_location: Any, snapshot_location: str) -> bool:
        return owner_of(Path(snapshot_location)) == path_of(test_location.item)

    def discover_snapshots(self, **_: Any) -> SnapshotCollections:
        """None: syrupy would delete the golden of a test that failed early. `unused.py` does this job."""
        return SnapshotCollections()
