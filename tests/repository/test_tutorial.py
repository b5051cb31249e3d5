"""Follows docs/tutorial.md from top to bottom, with the installed `pytest` and `regress`, as a reader would.

A `console` block is a shell session. Any other block names a file in a comment on its first line: a `diff` block
edits that file, and the others are its contents.
"""

import os
import re
import subprocess
import sysconfig

import yaml

from tests.support import ROOT

PAGE = (ROOT / "docs/tutorial.md").read_text("utf-8")
ACTION = ROOT / ".github/actions/gate"


def readers_environment():
    """Return this process's variables, without those that tie it to this test run, to CI or to a git setup."""
    ours = ("PYTEST_", "PYTHONPATH", "GIT_", "COVERAGE_", "FORCE_COLOR", "PY_COLORS")
    variables = {name: value for name, value in os.environ.items() if name != "CI" and not name.startswith(ours)}
    for role in ("AUTHOR", "COMMITTER"):
        variables |= {f"GIT_{role}_NAME": "Reader", f"GIT_{role}_EMAIL": "reader@example.com"}
    path = sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]
    return variables | {"PATH": path, "COLUMNS": "80", "GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}


def shell(command, folder, **variables):
    """Return the exit status of a command, and what a terminal would show."""
    done = subprocess.run(
        ["bash", "-c", command],
        cwd=folder,
        env=readers_environment() | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
    )
    return done.returncode, done.stdout


def run_session(session, folder):
    """Each command must print what is shown, where `...` is any text within a line.

    It must also exit with 0, unless the page shows another status with `echo $?`.
    """
    steps = re.findall(r"(?m)^\$ (.*)\n((?:(?!\$ ).*\n)*)(?:\$ echo \$\?\n(\d+)\n)?", session)
    assert steps and session.startswith("$ "), session
    for command, shown, shown_status in steps:
        status, printed = shell(command, folder)
        assert status == int(shown_status or 0), f"$ {command}\n{printed}"
        assert re.fullmatch(".+".join(map(re.escape, shown.split("..."))), printed), f"$ {command}\n{printed}"


def apply_diff(diff, path):
    old, new = ("".join(line[1:] for line in diff.splitlines(keepends=True) if line[0] == sign) for sign in "-+")
    text = path.read_text("utf-8")
    assert text.count(old) == 1, diff
    path.write_text(text.replace(old, new), "utf-8")


def run_action(workflow, folder, summary):
    """Run the action's script with the workflow's inputs, as for a push, which has no base to compare with."""
    action = yaml.safe_load((ACTION / "action.yml").read_text("utf-8"))
    step = workflow["jobs"]["gate"]["steps"][-1]
    assert step["uses"] == f"OWNER/REPOSITORY/{ACTION.relative_to(ROOT).as_posix()}@COMMIT"
    assert step["with"].keys() <= action["inputs"].keys()
    given = {name: field["default"] for name, field in action["inputs"].items()} | step["with"]
    script = action["runs"]["steps"][0]
    # Each variable is `${{ inputs.NAME }}`, or a field of the event, which is empty here.
    variables = {name: given.get(text.split()[1].removeprefix("inputs."), "") for name, text in script["env"].items()}
    variables |= {"GITHUB_ACTION_PATH": str(ACTION), "GITHUB_STEP_SUMMARY": str(summary), "GITHUB_EVENT_NAME": "push"}
    status, printed = shell(script["run"], folder, CI="true", **variables)
    assert status == 0 and "1 passed" in printed and "The gate passed" in summary.read_text("utf-8"), printed


def test_the_tutorial_runs_as_it_is_printed(tmp_path):
    folder = tmp_path / "project"
    folder.mkdir()
    for language, block in re.findall(r"(?ms)^```(\w*)\n(.*?)^```$", PAGE):
        if language == "console":
            run_session(block, folder)
            continue
        comment, _, body = block.partition("\n")
        assert re.fullmatch(r"# \S+", comment), f"this block names no file:\n{block}"
        path = folder / comment.removeprefix("# ")
        if language == "diff":
            apply_diff(body, path)
        else:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(block, "utf-8")

    report = (folder / ".regress/report.html").read_text("utf-8")
    assert all(text in report for text in ("Classifier.act", "Expected", "Actual", "Difference"))
    workflow = yaml.safe_load((folder / ".github/workflows/regression.yml").read_text("utf-8"))
    run_action(workflow, folder, tmp_path / "summary.md")
