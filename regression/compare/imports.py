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
    """Whether a path lies in the standard library or among the installed packages."""
    return any(map(path.is_relative_to, _libraries())) or "site-packages" in path.parts


@cache
def _local_installs() -> tuple[list[Path], set[str]]:
    """Return the local paths that packages were installed from, and the top-level names of those packages."""
    folders, names = [], set()
    for distribution in metadata.distributions():
        url = urlparse(json.loads(distribution.read_text("direct_url.json") or "{}").get("url", ""))
        if url.scheme == "file":
            folders.append(Path(url2pathname(url.path)).resolve())
            names.update((distribution.read_text("top_level.txt") or "").split())
            names.update(file.parts[0].removesuffix(".py") for file in distribution.files or ())
    return folders, names


def _packages(tree: Tree) -> dict[str, str]:
    """Map each top-level name in the tree to the folder that it is imported from.

    In `.` and `src`, any module or folder counts. Elsewhere, only a package with an `__init__.py` does.
    """
    sources = [PurePosixPath(name) for name in tree.files if name.endswith(".py")]
    packages = {path.parent for path in sources if path.name == "__init__.py"}
    outermost = [package for package in sorted(packages) if package.name and packages.isdisjoint(package.parents)]
    found = {package.name: str(package.parent) for package in outermost}
    for path in sources:
        folder, first = ("src", path.parts[1]) if path.parts[0] == "src" else (".", path.parts[0])
        found[first.removesuffix(".py")] = folder
    return found


def search_path(tree: Tree, checkout: Path) -> list[str]:
    """Return the side's PYTHONPATH. It takes precedence over every install, and child processes inherit it."""
    folders, installed = _local_installs()

    def in_tree(entries: Iterable[str], homes: list[Path]) -> list[Path]:
        """Map each entry that lies in one of `homes` to the same place in the side's tree, and drop the others."""
        paths = [path for entry in entries if entry and not is_library(path := Path(entry).resolve())]
        return [tree.root / path.relative_to(home) for path in paths for home in homes if path.is_relative_to(home)]

    inherited = [entry for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
    packages = _packages(tree)
    package_folders = [tree.root / folder for folder in packages.values()]
    own = [
        *in_tree([*inherited, *sys.path[1:]], [checkout]),
        tree.root,
        *(tree.root / folder for name, folder in packages.items() if name in installed),
        *(path for path in in_tree(sys.path[1:], folders) if path in package_folders),
    ]
    resolved = [Path(entry).resolve() for entry in inherited]
    others = [path for path in resolved if not in_tree([str(path)], [checkout])]
    return list(dict.fromkeys(map(str, (*own, *others))))


def strays(
    modules: Mapping[str, str], tree: Tree, both: Iterable[Tree], checkout: Path, links: Iterable[str]
) -> list[str]:
    """Describe each of `modules` (name -> file) that belongs to the project but came from outside the side's tree."""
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
        if is_library(path):  # An installed library is no stray just because the project vendors a copy of it.
            is_stray = has_own and (packages[top] in roots or top in _local_installs()[1])
        else:
            is_stray = has_own or path.is_relative_to(checkout)
        if is_stray:
            found.append(f"{name} from {file}")
    return found
