"""The `golden` fixture, exercised by running pytest as a user would."""

import json

import pytest

from tests.support import ROOT

CASE = """
from regression import stage

def test_case(golden):
    golden.inputs(size=3)
    stage("first", 1)
    stage("second", 2)
    assert {"numbers": [golden.seed(4), 9]} == golden
"""


@pytest.fixture
def project(pytester, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    pytester.makeini(
        "[pytest]\naddopts = -p syrupy -p xdist -p regression.plugin -p no:cacheprovider\ngolden_trace = false"
    )
    # torch takes seconds to import in each of these many processes, and only the environment record needs it.
    pytester.makeconftest("""
        import os, regression.plugin.fixture as fixture
        fixture.environment = lambda *_: {"threads": os.environ.get("THREADS", "1")}
    """)
    return pytester


def run(project, *arguments, source=None):
    if source is not None:
        project.makepyfile(test_it=source)
    result = project.runpytest_subprocess(*arguments)
    return result.ret, result.stdout.str()


def goldens(project):
    return sorted(path.name for path in project.path.glob("golden/**/*") if path.is_file())


def fails(outcome, *messages):
    status, output = outcome
    assert status == 1 and all(message in output for message in messages), output


def test_a_missing_golden_fails_and_a_recorded_one_passes(project):
    fails(run(project, source=CASE), "no golden", "golden/test_it/test_case.json")
    assert not goldens(project)
    assert run(project, "--snapshot-update")[0] == run(project)[0] == 0
    record = json.loads((project.path / "golden/test_it/test_case.json").read_text())
    assert (record["format"], record["seed"], list(record["stages"])) == (2, 4, ["first", "second"])


def test_verdicts(project, monkeypatch):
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
        ("os.getpid()", "not repeatable"),
        ("hash('salted')", "not repeatable"),
        ("[golden.seed() * 0, 1]", "the seed does not reach them"),
        ("[1, 1 // (1 - golden.seed()) + 1]", "did not finish in a fresh process with another seed"),
        ("[1.0, float('nan')]", "is NaN"),
        ("[2, 2, 2]", "is constant"),
        ("{'text': ''}", "text is empty"),
    ],
)
def test_recording_is_refused(project, value, message):
    fails(
        run(project, "--snapshot-update", source=f"import os\ndef test_case(golden):\n    assert {value} == golden"),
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


@pytest.mark.parametrize("workers", ["-n0", "-n2"])
def test_nothing_is_lost_and_unused_goldens_fail(project, workers):
    assert run(project, workers, "--snapshot-update", source=MANY)[0] == run(project, workers)[0] == 0
    assert len(goldens(project)) == 23
    fails(run(project, workers, source=MANY.replace('"ab", ', "")), "unused goldens", "test_each[ab].json")
    fails(run(project, workers, source=MANY.replace("assert 3 == golden", "")), "unused golden", "test_several@1.json")
    assert (
        run(project, workers, "--snapshot-update", source=MANY.replace('"ab", ', "").replace("assert 3 == golden", ""))[
            0
        ]
        == 0
    )
    assert len(goldens(project)) == 21
    (project.path / "test_it.py").unlink()
    project.makepyfile(test_other="def test_plain(): pass")
    fails(run(project, workers, "test_other.py"), "unused goldens", "test_several@named.json")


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
    ):
        path.write_text(damaged)
        fails(run(project), "damaged golden", message)
    path.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert run(project)[0] == 0
