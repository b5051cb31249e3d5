"""Gating a command, with real processes."""

from regression.cli import main
from tests.project import fails, goldens, run

SCRIPT = """
import json, pathlib, sys
out, seed, word = pathlib.Path(sys.argv[1]), sys.argv[2], pathlib.Path("word.txt").read_text()
(out / "run.log").write_text(str(out))
(out / "a.json").write_text(json.dumps({"seed": seed, "n": 1}))
print(word, out)
"""
CONFIG = """
[cases.words]
command = ["{python}", "script.py", "{out}", "{seed}"]
inputs = ["word.txt"]
stdout = true
"""


def test_a_command_is_gated_without_python(project):
    project.makepyfile(script=SCRIPT)
    project.maketxtfile(word="red")
    project.makefile(".toml", regress=CONFIG)
    assert main(["gate", "--update"]) == 0
    assert goldens(project) == ["words.json"] and run(project)[0] == 0
    quick = "--golden-no-recheck"
    project.makepyfile(script=SCRIPT.replace('"n": 1})', '"n": 1}, indent=4)'))
    assert run(project)[0] == 0
    project.makepyfile(script=SCRIPT.replace('"n": 1', '"n": 2'))
    fails(run(project), "code changed", "output 'a.json'")
    assert main(["accept"]) == 0 == run(project)[0]
    project.maketxtfile(word="blue")
    fails(run(project, quick), "inputs or weights changed", "input 'word.txt'", "output 'stdout'")
    project.makepyfile(script="raise SystemExit('out of memory')")
    fails(run(project, quick), "exited with 1", "out of memory")
    project.makefile(".toml", regress=CONFIG.replace("cases.words", "cases.other"))
    assert "unused goldens" in run(project, quick)[1]
