"""Where goldens live: `<golden_dir>/<path of the test module>/<test name>.json`, one file each."""

import hashlib
import os
from collections import defaultdict
from pathlib import Path
from urllib.parse import quote

import pytest

from .record import Record, read_text

MAX_NAME = 100
PART = "@"
"""Joins a test's name to the name or number of a further golden. It is escaped everywhere else."""
NATIVE = f"{PART}native{PART}"
"""Comes before the identity of a native golden's environment."""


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
    inside = module.relative_to(config.rootpath)
    return root(config) / (inside.with_suffix("") if module.suffix == ".py" else inside)


def module_of(config: pytest.Config, golden: Path) -> Path:
    inside = golden.parent.relative_to(root(config))
    return config.rootpath / (inside if inside.suffix == ".toml" else f"{inside}.py")


def relative(config: pytest.Config, golden: Path) -> str:
    return Path(os.path.relpath(golden, config.rootpath)).as_posix()


def stem_of(item: pytest.Item) -> str:
    classes = [node.name for node in item.listchain() if isinstance(node, pytest.Class)]
    return _escape(".".join([*classes, item.name]))


def owner_of(golden: Path) -> Path:
    """The same for all of one test's goldens: the path of its first."""
    return golden.with_name(f"{golden.stem.partition(PART)[0]}.json")


def suffix_of(index: int | str, environment: str = "") -> str:
    return (f"{PART}{_escape(str(index))}" if index else "") + (f"{NATIVE}{environment}" if environment else "")


def is_native(golden: Path) -> bool:
    return NATIVE in golden.name


def in_any_environment(golden: Path) -> str:
    """The same for the files of one native golden."""
    before, separator, _ = golden.name.rpartition(NATIVE)
    return before + separator if separator else golden.name


def path_of(item: pytest.Item, suffix: str = "") -> Path:
    return folder_of(item.config, item.path) / f"{stem_of(item)}{suffix}.json"


class Listings:
    """Finds the files of each test's further goldens, reading a folder once for all of its tests."""

    def __init__(self) -> None:
        self._folders: dict[Path, dict[str, list[Path]]] = {}
        self._asked: set[tuple[Path, str]] = set()

    def files(self, first: Path, ending: str) -> list[Path]:
        """`first`, which is called `<test><ending>`, and each `<test>@...<ending>` beside it, if they exist."""
        folder, stem = first.parent, first.name.removesuffix(ending)
        if folder not in self._folders or (folder, stem) in self._asked:  # A test that runs again may have added some.
            self._folders[folder] = defaultdict(list)
            for path in folder.glob(f"*{PART}*"):
                self._folders[folder][path.name.partition(PART)[0]].append(path)
        self._asked.add((folder, stem))
        return [path for path in (first, *self._folders[folder][stem]) if path.name.endswith(ending) and path.exists()]


def read(path: Path) -> Record | None:
    text = read_text(path)
    return None if text is None else Record.loads(text)
