"""The `golden` fixture, exercised by running pytest as a user would."""

import json

import pytest

from regression.plugin.store import Listings
from tests.unit.project import fails, goldens, run

CASE = """
from regression import stage

def test_case(golden):
    golden.inputs(size=3)
    stage("first", 1)
    stage("second", 2)
    assert {"numbers": [golden.seed(4), 9]} == golden
"""


def test_a_missing_golden_fails_and_a_recorded_one_passes(project):
    fails(run(project, source=CASE), "no golden", "golden/test_it/test_case.json")
    assert not goldens(project)
    assert run(project, "--snapshot-update")[0] == run(project)[0] == 0
    record = json.loads((project.path / "golden/test_it/test_case.json").read_text())
    assert (record["format"], record["seed"], list(record["stages"])) == (2, 4, ["first", "second"])


def test_verdicts(project, monkeypatch):
    monkeypatch.setenv("PYTEST_ADDOPTS", "--golden-no-recheck")
    run(project, "--snapshot-update", source=CASE)
    fails(run(project, source=CASE.replace(", 9]", ", 8]")), "code changed", "output 'numbers'", "was 2 items: 4, 9")
    fails(run(project, source=CASE.replace('d", 2', 'd", 0')), "code changed", "first stage that differs: 'second'")
    fails(run(project, source=CASE.replace("size=3", "size=2")), "inputs or weights changed", "input 'size'")
    fails(run(project, source=CASE.replace(", 9]", ", 8]").replace("assert ", "")), "code changed")
    monkeypatch.setenv("THREADS", "2")
    fails(run(project, source=CASE.replace(", 9]", ", 8]")), "environment changed", "threads: 1 -> 2")
    before = (path := project.path / "golden/test_it/test_case.json").read_bytes()
    assert run(project, "--snapshot-update", source=CASE)[0] == 0
    assert path.read_bytes() == before  # Equal digests pass, and are not rewritten, in any environment.


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("os.getpid()", "neither the global RNG"),
        ("hash('salted')", "not repeatable"),
        ("random.random()", "the global RNG was used"),
        ("os.urandom(8)", "state that the test does not reset"),
        ("[golden.seed() * 0, 1]", "the seed does not reach them"),
        ("[1, 1 // (1 - golden.seed()) + 1]", "did not finish in a fresh process with another seed"),
        ("[1.0, float('nan')]", "is NaN"),
        ("[2, 2, 2]", "is constant"),
        ("{'text': ''}", "text is empty"),
    ],
)
def test_recording_is_refused(project, value, message):
    fails(
        run(
            project,
            "--snapshot-update",
            source=f"import os, random\ndef test_case(golden):\n    assert {value} == golden",
        ),
        message,
    )
    assert not goldens(project)


def test_a_result_that_depends_on_an_earlier_test_is_refused(project):
    source = "seen = []\n" + "".join(
        f"def test_{name}(golden):\n    seen.append(1)\n    assert len(seen) == golden\n" for name in "ab"
    )
    fails(run(project, "--snapshot-update", source=source), "not repeatable", "2 failed")


def test_a_check_that_cannot_fail_fails(project):
    fails(run(project, source="def test_case(golden): pass"), "never compares")
    fails(run(project, source="def test_case(golden): assert 1 != golden"), "only be compared with ==")


MANY = """
import pytest

@pytest.mark.parametrize("name", ["a/b", "ab", "a@1", "x" * 300, "x" * 301, *range(15)])
def test_each(golden, name):
    assert name == golden

class TestGroup:
    def test_several(self, golden):
        assert 1 == golden
        assert 2 == golden("named")
        assert 3 == golden
"""


def test_parallel_workers_lose_nothing(project):
    fails(run(project, "-n2", source=MANY), "takes 21 of 21")
    assert run(project, "-n2", "--snapshot-update")[0] == run(project)[0] == 0
    assert len(goldens(project)) == 23
    fails(run(project, "-n2", source=MANY.replace('"ab", ', "")), "unused goldens", "test_each[ab].json")


def test_unused_goldens_fail(project):
    assert run(project, "--snapshot-update", source=MANY)[0] == 0
    fewer = MANY.replace("assert 3 == golden", "")
    fails(run(project, source=MANY.replace('"ab", ', "")), "unused goldens", "test_each[ab].json")
    fails(run(project, source=fewer), "unused golden", "test_several@1.json")
    assert run(project, "--snapshot-update", source=fewer.replace('"ab", ', ""))[0] == 0
    assert len(goldens(project)) == 21
    (project.path / "test_it.py").unlink()
    project.makepyfile(test_other="def test_plain(): pass")
    fails(run(project, "test_other.py"), "unused goldens", "test_several@named.json")


def test_tests_that_did_not_run_keep_their_goldens(project):
    run(project, "--snapshot-update", source=MANY)
    (project.path / "golden/foreign.json").write_text("{}")
    for arguments in (["-k", "ab"], ["test_it.py::TestGroup"], ["--deselect", "test_it.py::test_each"]):
        assert run(project, "--snapshot-update", *arguments)[0] == 0
    for source in (
        MANY.replace("assert name", "pytest.skip(); assert name"),
        MANY.replace("assert 2", "assert False; assert 2"),
        "import pytest\npytest.importorskip('absent')\n",
        "syntax error",
    ):
        run(project, "--snapshot-update", source=source)
    assert len(goldens(project)) == 24


def test_damaged_goldens_fail_clearly_and_crlf_is_not_damage(project):
    run(project, "--snapshot-update", source=CASE)
    path = project.path / "golden/test_it/test_case.json"
    text = path.read_text()
    for damaged, message in (
        (text[:50], "not JSON"),
        (f"<<<<<<< HEAD\n{text}", "merge-conflict"),
        (text.replace('"format": 2', '"format": 3'), "upgrade"),
        ('{"format": 2}', "fields of a golden"),
        (text.replace('"memory": {}', '"memory": {"a": "b"}'), "wrong type"),
    ):
        path.write_text(damaged)
        fails(run(project, "--golden-no-recheck"), "damaged golden", message)
    path.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert run(project)[0] == 0


NATIVE = """
def test_case(golden):
    assert [1, 2] == golden.native()
"""


def test_a_native_golden_holds_in_its_own_environment_only(project, monkeypatch):
    pinned = ("-o", "golden_pinned=threads=[12]", "--golden-no-recheck")
    status, output = run(project, "--snapshot-update", source=NATIVE)
    assert (status, goldens(project)) == (0, []) and "1 skipped" in output and "NOT RUN" in output
    fails(run(project, *pinned), "no golden", "this environment is pinned")
    assert run(project, *pinned, "--snapshot-update")[0] == 0
    assert "1 passed" in run(project)[1]
    fails(run(project, "--golden-no-recheck", source=NATIVE.replace("2]", "3]")), "code changed")
    monkeypatch.setenv("THREADS", "2")
    status, output = run(project, "-rs", source=NATIVE)  # The bytes are equal, and still it is no pass.
    assert status == 0 and "1 skipped" in output and "threads: 1 -> 2" in output
    fails(run(project, *pinned), "environment changed", "threads: 1 -> 2")
    assert run(project, *pinned, "--snapshot-update")[0] == 0
    assert len(goldens(project)) == 2
    monkeypatch.setenv("THREADS", "3")
    fails(run(project, "-o", "golden_pinned=thraeds=3"), "'thraeds=3' is not FIELD=PATTERN")


def test_ci_records_nothing_unasked(project, monkeypatch):
    monkeypatch.setenv("CI", "true")
    monkeypatch.setenv("PYTEST_ADDOPTS", "--snapshot-update")
    assert run(project, source=CASE)[0] == pytest.ExitCode.USAGE_ERROR
    assert not goldens(project)


def test_listings_give_each_test_its_own_files_and_see_what_an_earlier_run_of_it_added(tmp_path):
    def names(test):
        return sorted(path.name for path in listings.files(tmp_path / f"{test}.json", ".json"))

    listings = Listings()
    for name in ("a[0].json", "a[0]@1.json", "a[0]@1.txt", "a[0]b@1.json"):
        (tmp_path / name).touch()
    assert (names("a[0]"), names("a[0]b"), names("a0")) == (["a[0].json", "a[0]@1.json"], ["a[0]b@1.json"], [])
    (tmp_path / "a0@late.json").touch()
    assert names("a0") == ["a0@late.json"]
