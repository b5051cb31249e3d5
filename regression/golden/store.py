"""Maps tests to golden files. Each golden is `<golden_dir>/<path of the test module>/<test name>.json`."""

import hashlib
import os
from collections import defaultdict
from pathlib import Path
from urllib.parse import quote

import pytest

from .record import Record, read_text

MAX_NAME = 100
PART = "@"
"""The separator between a test's name and the name or number of a further golden. It is escaped everywhere else."""
NATIVE = f"{PART}native{PART}"
"""The separator before the environment identity in the file name of a native golden."""


def _escape(name: str) -> str:
    """Turn `name` into a file name that is valid on every system. Different names stay different."""
    escaped = quote(name, safe="[]=,+ ")
    if len(escaped) <= MAX_NAME:
        return escaped
    return f"{escaped[: MAX_NAME - 33]}~{hashlib.md5(escaped.encode(), usedforsecurity=False).hexdigest()}"


def root(config: pytest.Config) -> Path:
    """Return the folder that holds all goldens."""
    return config.rootpath / config.getini("golden_dir")


def folder_of(config: pytest.Config, module: Path) -> Path:
    """Return the folder that holds the goldens of one test module."""
    if not module.is_relative_to(config.rootpath):
        raise pytest.UsageError(f"{module} is outside the root directory {config.rootpath}; pass --rootdir")
    inside = module.relative_to(config.rootpath)
    return root(config) / (inside.with_suffix("") if module.suffix == ".py" else inside)


def module_of(config: pytest.Config, golden: Path) -> Path:
    """Return the test module, or the TOML file of cases, to which a golden belongs."""
    inside = golden.parent.relative_to(root(config))
    return config.rootpath / (inside if inside.suffix == ".toml" else f"{inside}.py")


def relative(config: pytest.Config, golden: Path) -> str:
    return Path(os.path.relpath(golden, config.rootpath)).as_posix()


def stem_of(item: pytest.Item) -> str:
    """Return the test's escaped name, with which the file names of all its goldens begin."""
    classes = [node.name for node in item.listchain() if isinstance(node, pytest.Class)]
    return _escape(".".join([*classes, item.name]))


def owner_of(golden: Path) -> Path:
    """Return the path of the test's first golden, which identifies the test that owns `golden`."""
    return golden.with_name(f"{golden.stem.partition(PART)[0]}.json")


def suffix_of(index: int | str, environment: str = "") -> str:
    """Return what follows the test's name in a file name: the golden's name or number, and a native environment."""
    part = f"{PART}{_escape(str(index))}" if index else ""
    native = f"{NATIVE}{environment}" if environment else ""
    return part + native


def is_native(golden: Path) -> bool:
    return NATIVE in golden.name


def in_any_environment(golden: Path) -> str:
    """Return the file name without its environment identity, so all files of one native golden compare equal."""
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
        """Return `first`, which is named `<test><ending>`, and each `<test>@...<ending>` beside it, if they exist."""
        folder, stem = first.parent, first.name.removesuffix(ending)
        if folder not in self._folders or (folder, stem) in self._asked:  # A test that runs again may have added some.
            self._folders[folder] = defaultdict(list)
            for path in folder.glob(f"*{PART}*"):
                self._folders[folder][path.name.partition(PART)[0]].append(path)
        self._asked.add((folder, stem))
        return [path for path in (first, *self._folders[folder][stem]) if path.name.endswith(ending) and path.exists()]


def read(path: Path) -> Record | None:
    """Return the golden at `path`, or None if there is no such file."""
    text = read_text(path)
    return None if text is None else Record.loads(text)
