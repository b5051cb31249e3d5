"""Makes each side import its own code, and checks afterwards that it did.

An editable install points at one checkout whatever the working folder is. Left alone, both sides would run the same
code and agree.
"""

import json
import os
import site
import sys
import sysconfig
from collections.abc import Iterable, Mapping
from functools import cache
from importlib import metadata
from pathlib import Path, PurePosixPath
from urllib.parse import urlparse
from urllib.request import url2pathname

from .trees import Tree


@cache
def _libraries() -> tuple[Path, ...]:
    folders = (*site.getsitepackages(), site.getusersitepackages(), *map(sysconfig.get_path, ("stdlib", "platstdlib")))
    return tuple(Path(folder).resolve() for folder in folders)


def is_library(path: Path) -> bool:
    return any(map(path.is_relative_to, _libraries())) or "site-packages" in path.parts


@cache
def _local_installs() -> tuple[list[Path], set[str]]:
    """The folders that something was installed from, and the top-level names that came from a folder or a file."""
    folders, names = [], set()
    for distribution in metadata.distributions():
        url = urlparse(json.loads(distribution.read_text("direct_url.json") or "{}").get("url", ""))
        if url.scheme == "file":
            folders.append(Path(url2pathname(url.path)).resolve())
            names.update((distribution.read_text("top_level.txt") or "").split())
            names.update(file.parts[0].removesuffix(".py") for file in distribution.files or ())
    return folders, names


def _packages(tree: Tree) -> dict[str, str]:
    """Top-level name -> the folder that it is imported from. In `.` and `src`, any module or folder counts."""
    sources = [PurePosixPath(name) for name in tree.files if name.endswith(".py")]
    packages = {path.parent for path in sources if path.name == "__init__.py"}
    found = {top.name: str(top.parent) for top in sorted(packages) if top.name and not packages & {*top.parents}}
    for path in sources:
        folder, (first, *_) = ("src", path.parts[1:]) if path.parts[0] == "src" else (".", path.parts)
        found[first.removesuffix(".py")] = folder
    return found


def search_path(tree: Tree, checkout: Path) -> list[str]:
    """The side's PYTHONPATH. It precedes every install, and the commands that tests start inherit it."""
    folders, installed = _local_installs()

    def moved(entries: Iterable[str], homes: list[Path]) -> list[Path]:
        paths = [path for entry in entries if entry and not is_library(path := Path(entry).resolve())]
        return [tree.root / path.relative_to(home) for path in paths for home in homes if path.is_relative_to(home)]

    inherited = [entry for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
    packages = _packages(tree)
    own = [
        *moved([*inherited, *sys.path[1:]], [checkout]),
        tree.root,
        *(tree.root / folder for name, folder in packages.items() if name in installed),
        *(path for path in moved(sys.path[1:], folders) if any(tree.root / x == path for x in packages.values())),
    ]
    others = [path for entry in inherited if not moved([str(path := Path(entry).resolve())], [checkout])]
    return list(dict.fromkeys(map(str, (*own, *others))))


def strays(
    modules: Mapping[str, str], tree: Tree, both: Iterable[Tree], checkout: Path, links: Iterable[str]
) -> list[str]:
    """Those of `modules` (name -> file) that are the project's, but came from outside the side's own tree."""
    packages = {name: folder for other in both for name, folder in _packages(other).items()}
    files = {name for other in both for name in other.files}
    shared = [tree.root, *((checkout / link).resolve() for link in links)]
    roots = (".",) if "src" in modules else (".", "src")  # Some projects import `src` itself.
    found = []
    for name, file in modules.items():
        top, path = name.partition(".")[0], Path(file)
        if not file or any(map(path.is_relative_to, shared)):
            continue
        stem = PurePosixPath(packages.get(top, "."), *name.split("."))
        has_own = top in packages and bool({f"{stem}.py", f"{stem}/__init__.py"} & files)
        if is_library(path):  # A copy that the project keeps of some library does not make that library its own.
            is_stray = has_own and (packages[top] in roots or top in _local_installs()[1])
        else:
            is_stray = has_own or path.is_relative_to(checkout)
        if is_stray:
            found.append(f"{name} from {file}")
    return found
