"""No import runs back up, and the tree in the development page is the tree on disk."""

import ast
import re
from collections import defaultdict
from graphlib import TopologicalSorter
from importlib.util import resolve_name

import pytest

from tests.support import ROOT

PACKAGES = ("regression", "cosmos_ref")


def entries(folder):
    """The modules and packages directly in a folder."""
    paths = [path for path in (ROOT / folder).iterdir() if not path.name.startswith("__")]
    return {f"{x.name}/" if x.is_dir() else x.name for x in paths if x.suffix == ".py" or any(x.rglob("*.py"))}


def imported_by(path):
    package = ".".join(path.relative_to(ROOT).parent.parts)
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("package", PACKAGES)
def test_the_parts_of_a_package_import_each_other_in_no_cycle(package):
    parts, graph = {name.removesuffix(".py").rstrip("/") for name in entries(package)}, defaultdict(set)
    for path in (ROOT / package).rglob("*.py"):
        part = path.relative_to(ROOT / package).parts[0].removesuffix(".py")
        targets = {name.split(".")[1] for name in imported_by(path) if name.startswith(f"{package}.")}
        graph[part] |= (targets & parts) - {part}
    assert parts <= {*TopologicalSorter(graph).static_order()}  # A cycle raises, and is named.


@pytest.mark.parametrize(
    ("package", "above"),
    [("regression", {"cosmos_ref", "tests", "tools", "benchmarks"}), ("cosmos_ref", {"tests", "tools", "benchmarks"})],
)
def test_a_package_imports_nothing_above_it(package, above):
    names = {name.partition(".")[0] for path in (ROOT / package).rglob("*.py") for name in imported_by(path)}
    assert "torch" in names and not names & above


@pytest.mark.parametrize("folder", [*PACKAGES, "tests", "tools"])
def test_the_development_page_lists_the_folder(folder):
    page = (ROOT / "docs/development.md").read_text("utf-8")
    table = page.partition(f"| In `{folder}/` |")[2].partition("\n\n")[0]
    listed = re.findall(r"`([^`]+)`", "".join(re.findall(r"(?m)^\|([^|]*)\|", table)))
    assert sorted(listed) == sorted(entries(folder))
