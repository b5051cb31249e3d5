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
    write(project, {"src/mylib/__init__.py": edited, "tool.py": "", "weights/data": "ignored by git"})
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
    assert all(words in uncovered for words in ("needs a GPU", "test_drifts", "`tool.py`", "no golden, 1 in all"))
    assert text == (tmp_path / "table.md").read_text() and str(tmp_path) not in text
    assert snapshot(project) == before and listed(project) == 1

    write(project, {"src/mylib/__init__.py": LIBRARY, "test_it.py": TESTS.replace("def test_drifts", "def drifts")})
    assert main(["compare", "--link", "weights"]) == 0
    assert capsys.readouterr().err.count("from the cache") == 4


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
    assert "fails on head" in row(text, "test_a") and "status 3" in text and "not run" in row(text, "test_b")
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
