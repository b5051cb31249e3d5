"""A real SIGKILL, SIGINT or full disk in the middle of a write costs no result, and the next run leaves no trace."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from cosmos_ref.cli import main
from cosmos_ref.outputs.folder import PREVIOUS, RECORD, altered_files, read_record
from regression import digest
from regression._internal.files import write_atomically
from regression.cli import main as regress
from tests import victim
from tests.project import fails, run
from tests.training import fork_server, stored

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the faults need POSIX")

TRAIN = "train --checkpoint-path tiny-edge --steps 2 --scenes 1 --dtype float32 --device cpu"
INFER = "infer --checkpoint-path tiny-edge --seed 0 --resolution 64 --num-steps 1 --dtype float32 --device cpu --debug"
CASES = "def test_a(golden):\n    assert [1, 2] == golden\ndef test_b(golden):\n    assert [2, 3] == golden\n"


def words(command, *more):
    return [*command.split(), *map(str, more)]


def strike(fault, pattern, nth, arguments):
    server = fork_server()
    heard, said = server.Pipe(duplex=False)
    process = server.Process(target=victim.forked, args=(said, fault, pattern, nth, "cosmos_ref.cli", *arguments))
    process.start()
    process.join(300)
    process.kill()
    assert process.exitcode == victim.STATUS[fault]
    if process.exitcode == 2:
        assert "File too large" in heard.recv().splitlines()[-1]


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def names(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*")}


@pytest.mark.parametrize(
    ("to", "fault", "pattern", "nth"),
    [
        ("published", "tear", r"open .*transformer/.*\.safetensors", 1),
        ("export", "kill", r"rename .*/out$", 1),
        ("dcp", "kill", r"open .*\.distcp", 9),
        ("dcp", "interrupt", r"open .*\.distcp", 9),
        ("dcp", "filling", r"open .*\.distcp", 9),
        ("transformers", "full", r"open .*\.safetensors", 1),
    ],
)
def test_convert(tmp_path, to, fault, pattern, nth):
    command = words(f"convert tiny-edge --to {to} -o")
    assert main([*command, str(tmp_path / "earlier")]) == 0
    before = contents(tmp_path / "earlier")
    strike(fault, pattern, nth, [*command, str(tmp_path / "out")])
    left = sorted(path.name[:9] for path in tmp_path.iterdir())
    assert left == [".partial-"] * (fault in ("kill", "tear")) + ["earlier"]
    assert main([*command, str(tmp_path / "out")]) == 0
    assert len([*tmp_path.iterdir()]) == 2 and contents(tmp_path / "earlier") == before
    assert contents(tmp_path / "out") | {"model/.metadata": b""} == before | {"model/.metadata": b""}  # It has a UUID.


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """One that stopped after its first step, and the same one finished."""
    folder = tmp_path_factory.mktemp("runs")
    assert main(words(TRAIN, "--stop-after", 1, "-o", folder / "half")) == 0
    assert main(words(TRAIN, "-o", shutil.copytree(folder / "half", folder / "whole"))) == 0
    return folder / "half", folder / "whole"


@pytest.mark.parametrize(
    ("fault", "pattern", "nth"),
    [
        ("tear", r"open .*optim/.*\.distcp", 1),
        ("kill", r"rename .*latest_checkpoint", 1),
        ("filling", r"open .*optim/.*\.distcp", 1),
        ("interrupt", r"open .*optim/.*\.distcp", 1),
    ],
)
def test_train(runs, tmp_path, fault, pattern, nth):
    half, whole = runs
    folder, first, last = tmp_path / "run", "checkpoints/iter_000000001", "checkpoints/iter_000000002"
    strike(fault, pattern, nth, words(TRAIN, "-o", shutil.copytree(half, folder)))
    assert contents(folder / first) == contents(half / first)
    assert not (folder / last).exists() or names(folder / last) == names(whole / last)
    assert (folder / "checkpoints" / (folder / "checkpoints/latest_checkpoint.txt").read_text().strip()).is_dir()
    assert fault in ("kill", "tear") or names(folder) <= names(whole)
    assert main(words(TRAIN, "-o", folder)) == 0
    assert names(folder) == names(whole) and digest(stored(folder / last)) == digest(stored(whole / last))
    assert (folder / "checkpoints/latest_checkpoint.txt").read_text() == "iter_000000002\n"


@pytest.mark.parametrize(
    ("fault", "pattern", "nth"),
    [
        ("tear", r"open .*output\.safetensors", 1),
        ("kill", r"rename .*sample_outputs\.json$", 1),
        ("full", r"open .*vision\.jpg", 1),
        ("interrupt", r"rename .*output\.safetensors$", 1),
    ],
)
def test_infer(tmp_path, fault, pattern, nth):
    def prompts():
        places = [place for place in (tmp_path / "sample", tmp_path / "sample" / PREVIOUS) if (place / RECORD).exists()]
        assert not any(altered_files(place, read_record(place)) for place in places)
        return [read_record(place)["args"]["prompt"] for place in places]

    assert main(words(INFER, "-o", tmp_path, "--prompt", "old")) == 0
    before, command = names(tmp_path), words(INFER, "-o", tmp_path, "--prompt", "new")
    strike(fault, pattern, nth, command)
    assert prompts()
    assert main(command) == 0
    assert prompts() == ["new"] and names(tmp_path) == before


@pytest.mark.parametrize("command", ["pytest --snapshot-update", "regression.cli accept"])
@pytest.mark.parametrize(
    ("fault", "pattern", "nth"),
    [
        ("tear", r"open (?!.*\.regress).*golden/test_it", 2),
        ("kill", r"rename .*golden/test_it/test_b\.json", 1),
        ("full", r"open (?!.*\.regress).*golden/test_it", 2),
        ("interrupt", r"rename .*golden/test_it/test_b\.json", 1),
    ],
)
def test_record_and_accept(project, monkeypatch, command, fault, pattern, nth):
    monkeypatch.setattr("regression.rerun.repeat.Repeater.check", lambda *_: None)  # Saves this process's reruns.
    assert run(project, "--snapshot-update", source=CASES)[0] == 0
    old = contents(project.path / "golden")
    fails(run(project, source=CASES.replace("2", "4")), "takes 2 of 2")
    arguments = words(f"-m tests.victim {fault}", pattern, nth, *command.split())
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=300)
    if "pytest" in command and fault in ("full", "interrupt"):  # pytest ends with a status of its own.
        assert done.returncode and ("File too large" if fault == "full" else "KeyboardInterrupt") in done.stdout
    else:
        assert done.returncode == victim.STATUS[fault], done.stdout + done.stderr
    left = {name: data for name, data in contents(project.path / "golden").items() if name.endswith(".json")}
    assert (run(project, "--snapshot-update")[0] if "pytest" in command else regress(["accept"])) == 0
    new = contents(project.path / "golden")
    assert left.keys() == old.keys() and all(data in (old[name], new[name]) for name, data in left.items())
    assert not [*project.path.glob(".regress/pending/**/test_?.*")] and run(project)[0] == 0
    assert new.keys() == old.keys()


def test_a_writer_that_is_taken_for_a_killed_one_still_succeeds(tmp_path, monkeypatch):
    def overtaken(partial, path):
        monkeypatch.undo()
        write_atomically(path, b"second")
        assert not partial.exists()
        partial.replace(path)

    monkeypatch.setattr(Path, "replace", overtaken)
    write_atomically(tmp_path / "a", b"first")
    assert contents(tmp_path) == {"a": b"first"}
