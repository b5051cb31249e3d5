"""A gated command that failed, wrote nothing or read other inputs never passes."""

import json

import pytest

from tests.project import fails, goldens, run


def gate(project, script, *flags, **options):
    fields = {"command": ["{python}", "-S", "-c", f"import sys, os; {script}", "{out}"]} | options
    project.makefile(".toml", regress="[cases.a]\n" + "\n".join(f"{k} = {json.dumps(v)}" for k, v in fields.items()))
    return run(project, *flags)


def writes(**fields):
    return f"open(sys.argv[1] + '/sample_outputs.json', 'w').write({json.dumps(fields)!r})"


@pytest.mark.parametrize(
    ("script", "options", "message"),
    [
        ("pass", {}, "wrote no file"),
        ("print('said'); sys.exit('why')", {"stdout": True}, "exited with 1:\nsaid\nwhy"),
        ("import time; time.sleep(60)", {"timeout": 0.05}, "timed out"),
        ("print(1)", {"stdout": True, "inputs": ["absent"]}, "absent"),
        (writes(status="error", message="why", outputs=[]), {}, "sample . ended as error: why"),
        (writes(status="success", outputs=[{"files": ["a.png"]}]), {}, "a.png is in its sample's record"),
        (writes(status="success", outputs=3), {}, "is not a sample's record"),
    ],
)
def test_nothing_is_recorded(unchecked_project, script, options, message):
    fails(gate(unchecked_project, script, "--snapshot-update", **options), message)
    assert not goldens(unchecked_project)


@pytest.mark.parametrize(
    ("file", "counts"),
    [("one.txt", True), ("data/deep/a.txt", True), ("data/.hidden", False), ("data/__pycache__/a.pyc", False)],
)
def test_inputs_are_files_and_the_visible_files_of_folders(unchecked_project, file, counts):
    for name in ("one.txt", "data/deep/a.txt", file):
        (path := unchecked_project.path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text("a")
    options = {"stdout": True, "inputs": ["one.txt", "data"]}
    assert gate(unchecked_project, "print(1)", "--snapshot-update", **options)[0] == 0
    path.write_text("b")
    status, output = gate(unchecked_project, "print(1)", **options)
    assert status == counts == ("inputs or weights changed" in output)
