"""The logic in .github/, run as the runner would run it."""

import itertools
import json
import os
import re
import subprocess
import sys
import tomllib
from unittest.mock import Mock

import pytest
import yaml

import noxfile
from regression.compare.trees import git
from tests.support import ROOT

WORKFLOW = yaml.safe_load((ROOT / ".github/workflows/gate.yml").read_text())
NEWEST = yaml.safe_load((ROOT / ".github/workflows/newest.yml").read_text())
FOLDER = ROOT / ".github/actions/gate"
ACTION = yaml.safe_load((FOLDER / "action.yml").read_text())
RESULTS = ("success", "failure", "cancelled", "skipped")
# Stands for the interpreter: notes its arguments, and fails at the steps named in FAILING.
INTERPRETER = """#!/bin/sh
echo "$* [$PYTEST_ADDOPTS]" >>"$CALLS"
case "$*" in *compare*) echo "| the table |" ;; esac
for step in $FAILING; do case "$*" in *"$step"*) exit 1 ;; esac; done
"""


def test_the_summary_is_green_only_if_every_job_that_was_due_succeeded(monkeypatch, tmp_path):
    (step,) = WORKFLOW["jobs"]["all-green"]["steps"]
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path / "summary"))

    def is_green(due, **results):
        monkeypatch.setenv("NEEDS", json.dumps({job: {"result": result} for job, result in results.items()}))
        monkeypatch.setenv("GPU_IS_DUE", due)
        with pytest.raises(SystemExit) as ended:
            exec(step["run"], {})
        return not ended.value.code

    every = itertools.product(("true", "false", ""), RESULTS, RESULTS)
    green = {(due, cpu, gpu) for due, cpu, gpu in every if is_green(due, cpu=cpu, gpu=gpu)}
    assert green == {(due, "success", "success") for due in ("true", "false", "")} | {("false", "success", "skipped")}
    assert not is_green("false") and not is_green("true", cpu="success", gpu="success", added="skipped")


def test_the_workflow_keeps_its_promises():
    jobs, triggers = WORKFLOW["jobs"], WORKFLOW[True]  # YAML reads `on` as true.
    assert triggers["pull_request"] is None and "merge_group" in triggers and WORKFLOW["permissions"] == {}
    assert jobs["all-green"]["if"] == "${{ always() }}"
    assert {*jobs["all-green"]["needs"]} == jobs.keys() - {"all-green"}
    assert jobs["all-green"]["steps"][0]["env"]["GPU_IS_DUE"] == jobs["gpu"]["if"]
    steps = [step for job in (*jobs.values(), *NEWEST["jobs"].values(), ACTION["runs"]) for step in job["steps"]]
    assert all(re.fullmatch(r"\./.*|.*@[0-9a-f]{40}", step["uses"]) for step in steps if "uses" in step)


def test_the_rows_cover_the_supported_versions_and_a_schedule_tries_the_newest():
    rows = WORKFLOW["jobs"]["cpu"]["strategy"]["matrix"]["include"]
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    (oldest,) = (name.removeprefix("torch>=") for name in project["dependencies"] if name.startswith("torch"))
    assert f"{oldest}.0" in {row["torch"] for row in rows}
    assert {row["python"] for row in rows} == {"3.11", "3.12", "3.13"} and sum(row["main"] for row in rows) == 1
    commands = "".join(step.get("run", "") for step in NEWEST["jobs"]["newest"]["steps"])
    assert "schedule" in NEWEST[True] and NEWEST["permissions"] == {} and "torch==" not in commands


@pytest.mark.parametrize(("ci", "ending"), [("", "skip"), ("true", "error")])
def test_gpu_regression_gives_torchs_reason(tmp_path, monkeypatch, ci, ending):
    (tmp_path / "torch.py").write_text("def ones(*_, device):\n    raise RuntimeError('The driver is too old')")
    monkeypatch.setenv("CI", ci)
    monkeypatch.setattr(noxfile, "_pytest", gate := Mock())
    probe = lambda _, *words, silent: subprocess.check_output([sys.executable, *words], cwd=tmp_path, text=True)  # noqa: E731
    monkeypatch.setattr(noxfile, "_python", probe)
    noxfile.gpu_regression(session := Mock())
    ((name, (message,), _),) = session.method_calls
    assert name == ending and message.endswith("The driver is too old") and gate.call_args.args[-1] == "cpu"


@pytest.fixture
def act(tmp_path):
    """Runs the action's script in a shallow clone of a pull request's merge commit."""
    origin, clone, interpreter = tmp_path / "origin", tmp_path / "clone", tmp_path / "an interpreter"
    git(tmp_path, "init", origin)
    for message in ("base", "merged"):
        git(origin, "-c", "user.name=t", "-c", "user.email=t@localhost", "commit", "--allow-empty", "-m", message)
    git(tmp_path, "clone", "--depth=1", origin.as_uri(), clone)
    interpreter.write_text(INTERPRETER)
    interpreter.chmod(0o755)

    def run(failing="", event="pull_request", **inputs):
        step = ACTION["runs"]["steps"][0]
        given = {name: field["default"] for name, field in ACTION["inputs"].items()} | {"python": str(interpreter)}
        given |= {name.replace("_", "-"): value for name, value in inputs.items()}
        base = {"pull_request": "moved-since", "merge_group": run.base}.get(event, "")
        variables = {
            name: given.get(text.split()[1].removeprefix("inputs."), base) for name, text in step["env"].items()
        }
        variables |= {"GITHUB_EVENT_NAME": event, "GITHUB_SHA": git(clone, "rev-parse", "HEAD"), "FAILING": failing}
        files = {"CALLS": tmp_path / "calls", "GITHUB_STEP_SUMMARY": tmp_path / "summary"}
        for file in files.values():
            file.write_text("")
        variables |= files | {"GITHUB_ACTION_PATH": FOLDER, "PATH": os.environ["PATH"]}
        done = subprocess.run(["bash", "-eo", "pipefail", "-c", step["run"]], cwd=clone, env=variables)
        return done.returncode, *(file.read_text() for file in files.values())

    run.base = git(origin, "rev-parse", "HEAD~")
    return run


@pytest.mark.parametrize("event", ["pull_request", "merge_group"])
def test_the_action_gates_reports_and_compares(act, event):
    status, calls, summary = act(event=event, pytest_args="tests -k 'a $(b)'", link="my weights\ndata\n")
    assert status == 0 and "The gate passed" in summary and "| the table |" in summary
    assert "-m pytest [ tests -k 'a $(b)']" in calls and "-m regression report" in calls and "pip" not in calls
    assert f"-m regression compare --base={act.base} --link=my weights --link=data [" in calls


def test_the_action_fails_with_the_gate_and_still_explains(act):
    for options in ({"failing": "pytest"}, {"command": "false; true"}):
        status, calls, summary = act(**options)
        assert status == 1 and "regression report" in calls and "The gate failed" in summary and "the table" in summary
        assert "accept" not in calls


def test_the_action_fails_on_a_difference_only_if_asked(act):
    assert act("compare")[0] == 0 and act("compare", compare="require")[0] == 1 and act(compare="yes")[0] == 2
    status, _, summary = act(compare="require", base="no-such-branch")
    assert status == 1 and "could not be fetched" in summary
    for options in ({"event": "push"}, {"compare": "skip"}):
        status, calls, summary = act(**options)
        assert status == 0 and "compare" not in calls and "Not compared" in summary


def test_the_action_installs_the_gate_where_it_is_absent(act):
    assert f"-m pip install {FOLDER}/../../.." in act("import")[1]
    assert act("import pip")[0] != 0
