"""Which changed lines and files `regress compare` counts as not checked."""

import runpy
import textwrap

import pytest
from coverage import Coverage

from regression.compare import reach, render
from regression.compare.cases import Case, Comparison, compare_results
from regression.compare.trees import Tree, changed_files
from tests.gate.judges.test_compare_table import passed

MODEL = '''\
def one_line(): return 1
LIMIT = 10


def used(
    x,
    scale=2,
):
    """A docstring."""
    if x > LIMIT:
        x = x - 100
        x = x - 101
    else:
        x = x + 200
    return sum([
        x * scale,
        300,
        (-400
         if x < 0
         else x + 500),
    ])


@staticmethod
def unused(eps=1e-5):
    return eps + 600  # pragma: no cover


def called(): return 700
square = lambda x: x * 800
def test_it(): return 900
'''


def side(root, name, files, opened):
    """A tree, and a run of one case that calls two functions of each Python file."""
    for file, text in files.items():
        (root / name / file).parent.mkdir(parents=True, exist_ok=True)
        (root / name / file).write_text(text)
    (folder := root / f"{name}-run").mkdir()
    with (tracer := Coverage(config_file=reach.write_settings(folder, [root / name]))).collect():
        module = runpy.run_path(str(root / name / "model.py"))
        for context, function in (("0", lambda: (module["used"](1), module["called"]())), ("1", module["unused"])):
            tracer.switch_context(context)
            function()
    tracer.save()
    facts = {
        "root": str(root / name),
        "selected": ["test_a.py::compared", "test_a.py::other"],
        "test_patterns": ["test_*.py"],
    }
    facts |= {"opened": {str(root / name / file): [context] for file, context in opened.items()}}
    activity = reach.Activity(folder, facts | {"coverage": reach.pack_data(folder)})
    return Tree(name, root / name, "", list(files)), [(activity, {"test_a.py::compared"})]


@pytest.fixture
def measured(tmp_path, monkeypatch):
    monkeypatch.setattr("coverage.control.apply_patches", lambda *_, **__: None)  # They would last for the process.

    def call(files, opened=(), links=()):
        base, head = (side(tmp_path, *each, dict(opened)) for each in (("base", {"model.py": MODEL}), ("head", files)))
        return reach.measure_reach(changed_files(base[0], head[0]), base, head, links)

    return lambda model=MODEL, files=(), **options: call({"model.py": model, **dict(files)}, **options)


@pytest.mark.parametrize(
    ("old", "new", "changed", "not_run", "removed"),
    [
        ("A docstring.", "Another\n    docstring.", 0, [], []),
        ("LIMIT = 10\n", "# A comment.\n\nLIMIT  =  10  # Another.\n", 0, [], []),
        ("LIMIT = 10", "LIMIT = 11", 1, [], []),
        ("scale=2", "scale=3", 1, [], []),
        ("x + 200", "x + 201", 1, [], []),
        ("300", "301", 1, [], []),
        ("return 700", "return 701", 1, [], []),
        ("    else:\n", "    elif x:\n", 1, [], []),
        ("x - 100", "x - 102", 1, [11], []),
        ("-400", "x - 400", 1, [18], []),
        ("eps=1e-5", "eps=1e-6", 1, [25], []),
        ("@staticmethod", "@(staticmethod)", 1, [24], []),
        ("600", "601", 1, [26], []),
        ("return 1\n", "return 2\n", 1, [1], []),
        ("x * 800", "x * 801", 1, [30], []),
        ("return 900", "return 901", 1, [31], []),
        ("        x = x - 101\n", "", 1, [], [12]),
        ("        x * scale,\n", "", 1, [], []),
        ("        x = x - 101\n    else:\n        x = x + 200\n", "    x = x - 101\n", 4, [], [12]),
    ],
)
def test_a_change(measured, old, new, changed, not_run, removed):
    found = measured(MODEL.replace(old, new))
    assert (found.not_run.get("model.py", []), found.removed_not_run.get("model.py", [])) == (not_run, removed)
    assert (found.changed, found.is_complete) == (changed, not (not_run or removed))


def comparison(found, require_coverage=False):
    return Comparison("a", "b", [Case("t", compare_results(*[passed()] * 3))], False, [], found, require_coverage)


def test_new_modules_count_and_tests_do_not(measured):
    tests = "def helper():\n    return 1\ndef test_new():\n    assert helper()\n"
    found = measured(MODEL.replace("200", "2"), {"new.py": tests, "test_a.py": tests, "unit/test_b.py": tests})
    assert found.not_run == {"new.py": [1, 2, 3, 4], "test_a.py": [1, 2]}
    text = render(comparison(found))
    assert text.startswith("## regress compare: no regression; the cases ran 1 of 7 changed lines (14%)\n")
    assert textwrap.indent("- `new.py:1-4`\n- `test_a.py:1-2`", "  ") in text.partition("### Not covered")[2]
    assert (comparison(found).status, comparison(found, True).status) == (0, 125)


def test_files_that_are_not_python(measured):
    kinds = {
        "compiled": ["CMakeLists.txt", "csrc/k.cu", "setup.py"],
        "dependencies": ["requirements.txt", "setup.py"],
        "opened": ["read.yaml", "template.md"],
        "unopened": ["broken.py", "other.yaml", "unread.yaml"],
        "prose": [".github/ci.yml", "README.md", "docs/a.png", "golden/a.json"],
    }
    files = {name: "(" for names in kinds.values() for name in names} | {
        "golden/a.json": '{"format": 2, "portable": 1}'
    }
    found = measured(files=files, opened={"read.yaml": "0", "template.md": "", "other.yaml": "1"})
    assert {kind: getattr(found, kind) for kind in kinds} == kinds
    assert all(f"`{name}`" in render(comparison(found)) for name in files)
    assert "; 7 changed files were not checked\n" in render(comparison(found))
    assert (comparison(found).status, comparison(found, True).status) == (0, 125)


@pytest.mark.parametrize(
    ("linked", "changed", "status"), [("k.so", "k.c", 125), ("w.bin", "k.c", 0), ("k.so", "a.md", 0)]
)
def test_a_linked_build_whose_source_changed_proves_nothing(measured, tmp_path, linked, changed, status):
    (tmp_path / "build").mkdir()
    (tmp_path / "build" / linked).touch()
    assert comparison(measured(files={changed: ""}, links=[tmp_path / "build"])).status == status
