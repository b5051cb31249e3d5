"""`regress compare` on a small repository, as a user runs it."""

import os
import subprocess
import sys
import time

import pytest
from filelock import FileLock

from regression.cli import main
from regression.compare.trees import changed_files, git, worktrees
from tests.support import ROOT

LIBRARY = """
import torch

SCALE, PARTS = 2, {"encoder": 4096, "decoder": 1024}

def fast(x):
    return x.sum(0)
"""
TESTS = """
import os, pathlib, pytest, torch, mylib
from regression import portable

X = torch.tensor([[2.0**24, 3.0], [1.0, 5.0], [-(2.0**24), 7.0]])

def test_scaled(golden):
    assert X * mylib.SCALE == golden

def test_pruned(golden):
    golden.memory(mylib.PARTS)
    golden.keys({f"{part}.weight": X for part in mylib.PARTS})
    assert pathlib.Path("weights/data").read_text() == golden

def test_fast_path(golden):
    with portable():
        assert mylib.fast(X) == golden

def test_drifts(golden):
    assert os.getpid() == golden

def test_skipped(golden):
    pytest.skip("needs a GPU")

def test_plain():
    assert False
"""


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def commit(folder, files):
    write(folder, files)
    git(folder, "add", "--all")
    git(folder, "-c", "user.name=t", "-c", "user.email=t@localhost", "commit", "-m", "change")


def snapshot(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and "regress-compare" not in path.parts)
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in files}


def listed(folder):
    return len(git(folder, "worktree", "list").splitlines())


@pytest.fixture
def project(tmp_path, monkeypatch):
    folder = tmp_path.resolve() / "my project"
    git(tmp_path, "init", "--initial-branch=main", folder)
    commit(folder, {"pytest.ini": "[pytest]\naddopts = -p regression.plugin -x\n", ".gitignore": "weights/\n"})
    monkeypatch.chdir(folder)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    return folder


def row(text, test):
    return next(line for line in text.splitlines() if line.startswith(f"| `test_it.py::{test}`"))


def test_base_against_uncommitted_changes(project, tmp_path, monkeypatch, capsys):
    commit(project, {"src/mylib/__init__.py": LIBRARY, "test_it.py": TESTS})
    # What an editable install does: every interpreter finds the user's checkout.
    write(tmp_path, {"site/sitecustomize.py": f"import sys; sys.path.append({str(project / 'src')!r})"})
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(ROOT), str(tmp_path / "site")]))
    monkeypatch.syspath_prepend(project / "src")
    monkeypatch.syspath_prepend(tmp_path)
    edited = LIBRARY.replace('2, {"encoder": 4096, ', "3, {").replace("x.sum(0)", "x[[0, 2, 1]].sum(0)")
    write(project, {"src/mylib/__init__.py": edited, "tool.py": "x = 1", "weights/data": "ignored by git"})
    before = snapshot(project)

    assert main(["compare", "--link", "weights", "--output", str(tmp_path / "table.md")]) == 1
    text = capsys.readouterr().out
    assert "**changed**" in row(text, "test_scaled")
    assert "identical" in row(text, "test_pruned") and "| 5.00 KiB → 1.00 KiB | 1 removed |" in row(text, "test_pruned")
    assert "| `encoder` | 4,096 | 0 | -4,096 |" in text
    portable, native = row(text, "test_fast_path").split(" | ")[1:3]
    assert portable.startswith("identical") and native.startswith("**changed**")
    assert "base does not repeat" in row(text, "test_drifts") and "Base repeats itself in 3 of 4" in text
    uncovered = text.partition("### Not covered")[2]
    assert all(words in uncovered for words in ("needs a GPU", "test_drifts", "no golden, 1 in all"))
    assert text == (tmp_path / "table.md").read_text() and str(tmp_path) not in text
    assert snapshot(project) == before and listed(project) == 1

    assert "; the cases ran 2 of 3 changed lines (66%)" in text and "`tool.py:1`" in uncovered


WITHOUT_TORCH = "import regression.plugin.fixture as f\nf.environment = lambda *_: {}\n"


@pytest.fixture
def compare(project, capsys):
    """The exit status, the table and the progress lines, in a project that spares itself the import of torch."""
    options = "[pytest]\naddopts = -p regression.plugin\npythonpath = .\ngolden_trace = false\n"
    commit(project, {"pytest.ini": options, "conftest.py": WITHOUT_TORCH})
    return lambda *flags: (main(["compare", *flags]), *capsys.readouterr())


def test_the_cache_is_used_and_never_decides_a_difference(compare, project, tmp_path):
    (seen := tmp_path / "seen").write_text("1")
    (unseen := tmp_path / "unseen").write_text("1")
    reads = f"[open({str(seen)!r}).read(), subprocess.getoutput('cat {unseen}')]"
    commit(project, {"test_it.py": f"import subprocess\ndef test_a(golden): assert {reads} == golden"})
    assert compare()[0] == 0
    status, _, progress = compare()
    assert status == 0 and progress.count("from the cache") == 2 and "confirm" not in progress
    unseen.write_text("2")
    status, _, progress = compare()
    assert status == 0 and progress.count("to confirm what was cached") == 2
    seen.write_text("22")  # Head ignores the file, and so agrees with what base gave before.
    write(project, {"test_it.py": "def test_a(golden): assert ['1', '2'] == golden"})
    assert compare()[0] == 1


def test_lines_count_only_for_compared_cases_and_in_the_commands_that_they_start(compare, project):
    model = "def a():\n    return 1\ndef b():\n    return 2\ndef c():\n    return 3\n"
    tests = "import model\ndef test_a(request): assert model.a() == request.getfixturevalue('golden')\n"
    command = '[cases.b]\ncommand = ["{python}", "-c", "import model; print(model.b())"]\nstdout = true'
    commit(project, {"model.py": model, "test_it.py": tests, "regress.toml": command})
    write(project, {"model.py": model.replace("return", "return 0 +", 2), "README.md": "new"})
    status, text, _ = compare("--require-coverage")
    assert status == 0 and "no regression; the cases ran 2 of 2 changed lines (100%)" in text
    new_case = "def test_c(golden): assert model.c() == golden\n"
    write(project, {"model.py": model.replace("return", "return 0 +"), "test_it.py": tests + new_case})
    status, text, _ = compare("--require-coverage")
    assert status == 125 and "cannot tell; the cases ran 2 of 3" in text and "`model.py:6`" in text


def test_a_case_that_head_no_longer_selects_is_no_pass(compare, project):
    commit(project, {"test_it.py": "def test_a(golden): assert 1 == golden\ndef test_b(golden): assert 2 == golden"})
    write(project, {"conftest.py": f"{WITHOUT_TORCH}def pytest_collection_modifyitems(items): del items[1:]"})
    status, text, _ = compare()
    assert status == 125 and "**checks less on head**" in row(text, "test_b")


def test_a_command_that_runs_the_users_checkout_is_refused(compare, project):
    command = f'[cases.a]\ncommand = ["{{python}}", "{project}/tool.py"]\nstdout = true'
    commit(project, {"tool.py": "print(1)", "regress.toml": command})
    write(project, {"tool.py": "print(2)"})
    status, text, _ = compare()
    assert status == 125 and "tool.py, in a process that a test started" in text


def test_an_import_that_cannot_be_redirected_is_refused(project, capsys):
    hard_wired = f"import sys; sys.path.insert(0, {str(project / 'lib')!r}); import mylib\ndef test_a(golden): assert 0"
    commit(project, {"lib/mylib.py": "", "test_it.py": hard_wired})
    assert main(["compare"]) == 125
    assert "base imported code that is not its own:\n  mylib from" in capsys.readouterr().out


def test_a_head_that_crashes_is_bad_and_one_that_cannot_be_imported_is_undecided(project, capsys):
    commit(project, {"test_it.py": "import os\ndef test_a(): pass\ndef test_b(): pass"})
    write(project, {"test_it.py": "import os\ndef test_a(): os._exit(3)\ndef test_b(): pass"})
    assert main(["compare", "--all-tests"]) == 1
    text = capsys.readouterr().out
    assert "fails on head" in row(text, "test_a") and "status 3" in text and "checks less" in row(text, "test_b")
    write(project, {"test_it.py": "import absent"})
    assert main(["compare", "--all-tests"]) == 125
    assert "No module named 'absent'" in capsys.readouterr().out


def test_bad_input(project, tmp_path, monkeypatch, capsys):
    assert main(["compare", "--base=--all"]) == main(["compare", "--link", "pytest.ini"]) == 2
    assert "no commit '--all'" in capsys.readouterr().err and listed(project) == 1
    monkeypatch.chdir(tmp_path)
    assert main(["compare"]) == 2


def test_head_is_the_files_as_they_are_and_no_hook_runs(project, tmp_path, monkeypatch):
    git(tmp_path, "init", project / "vendor")
    commit(project / "vendor", {"inner": "old"})
    commit(project, {"gone": "", "staged": "old"})
    commit(project / "vendor", {"inner": "new"})
    write(
        project,
        {"staged": "new", "new file": "", "env/pyvenv.cfg": "", ".git/hooks/post-checkout": "#!/bin/sh\nexit 1"},
    )
    (project / ".git/hooks/post-checkout").chmod(0o755)
    (project / "gone").unlink()
    git(project, "add", "staged")
    monkeypatch.setenv("GIT_INDEX_FILE", str(project / ".git/index"))
    before = snapshot(project)
    with worktrees(project, "main", []) as (base, head):
        assert changed_files(base, head) == ["gone", "new file", "staged", "vendor/inner"]
        assert (base.root / "vendor/inner").read_text() == "old"
        with worktrees(project, "main", []):
            assert listed(project) == 5
        assert listed(project) == 3 and (head.root / "staged").read_text() == "new"
    assert snapshot(project) == before


def test_a_kill_leaves_no_process_and_the_next_run_no_worktree(project, tmp_path):
    lock, started = tmp_path / "held by the test", tmp_path / "started"
    hangs = (
        f"import filelock, time\nwith filelock.FileLock({str(lock)!r}): open({str(started)!r}, 'w'); time.sleep(300)"
    )
    commit(project, {"test_it.py": hangs})
    git(project, "worktree", "add", "--detach", tmp_path / "base")
    with subprocess.Popen([sys.executable, "-m", "regression", "compare"]) as process:
        while not started.exists() and process.poll() is None:
            time.sleep(0.05)
        process.kill()
    with FileLock(lock, timeout=120):
        assert listed(project) == 4
    with worktrees(project, "main", []):
        pass
    assert listed(project) == 2 and (tmp_path / "base/test_it.py").exists()
