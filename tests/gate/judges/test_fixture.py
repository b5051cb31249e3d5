"""The `golden` fixture, exercised by running pytest as a user would."""

import json

import pytest

from regression.golden.store import Listings
from tests.project import fails, goldens, run

pytestmark = pytest.mark.usefixtures("unchecked_project")

CASE = """
from regression import stage

def test_case(golden):
    golden.inputs(size=3)
    stage("first", 1)
    stage("second", 2)
    assert {"numbers": [golden.seed(4), 9]} == golden
"""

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

NATIVE = """
def test_case(golden):
    assert [1, 2] == golden.native()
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


def test_a_check_that_cannot_fail_fails(project):
    fails(run(project, source="def test_case(golden): pass"), "never compares")
    fails(run(project, source="def test_case(golden): assert 1 != golden"), "only be compared with ==")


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
        (text.replace('"format": 2', '"format": 99'), "upgrade"),
        ('{"format": 2}', "fields of a golden"),
        (text.replace('"memory": {}', '"memory": {"a": "b"}'), "wrong type"),
    ):
        path.write_text(damaged)
        fails(run(project, "--golden-no-recheck"), "damaged golden", message)
    path.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert run(project)[0] == 0


def test_a_native_golden_holds_in_its_own_environment_only(project, monkeypatch):
    pinned = ("-o", "golden_pinned=threads=[12]", "--golden-no-recheck")
    status, output = run(project, "--snapshot-update", source=NATIVE)
    assert (status, goldens(project)) == (5, []) and "1 skipped" in output and "NOT RUN" in output
    fails(run(project, *pinned), "no golden", "this environment is pinned")
    assert run(project, *pinned, "--snapshot-update")[0] == 0
    assert "1 passed" in run(project)[1]
    fails(run(project, "--golden-no-recheck", source=NATIVE.replace("2]", "3]")), "code changed")
    monkeypatch.setenv("THREADS", "2")
    status, output = run(project, "-rs", source=NATIVE)  # The bytes are equal, and still it is no pass.
    assert status == 5 and "1 skipped" in output and "threads: 1 -> 2" in output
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


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("[1.0, float('nan')]", "is NaN"),
        ("[2, 2, 2]", "is constant"),
        ("{'text': ''}", "text is empty"),
        ("{'a': [1, None]}", "a[1] is empty"),
        ("torch.tensor([1, torch.nan])", "holds NaN"),
        ("torch.ones(2)", "is constant"),
        ("torch.ones(0)", "is empty"),
    ],
)
def test_an_output_that_shows_nothing_is_not_recorded(project, value, message):
    source = f"import torch\ndef test_case(golden):\n    assert {value} == golden"
    fails(run(project, "--snapshot-update", source=source), "not recorded", message)
    assert not goldens(project)


SWALLOWING = """
import concurrent.futures, contextlib, os, threading, pytest

def check(golden):
    assert eval(os.environ.get("VALUE", "[1, 2]")) == golden

def test_case(golden, request):
    BODY
"""


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize("value", ["[1, 3]", "object()"])
@pytest.mark.parametrize(
    "body",
    [
        "thread = threading.Thread(target=check, args=[golden]); thread.start(); thread.join()",
        "with concurrent.futures.ThreadPoolExecutor() as pool: pool.submit(check, golden)",
        "with contextlib.suppress(BaseException): check(golden)",
        "try: check(golden)\n    except BaseException: pytest.skip()",
        "try: check(golden)\n    except BaseException: pytest.xfail()",
    ],
)
def test_a_swallowed_mismatch_still_fails(project, monkeypatch, body, value):
    assert run(project, "--snapshot-update", source=SWALLOWING.replace("BODY", body))[0] == run(project)[0] == 0
    monkeypatch.setenv("VALUE", value)
    fails(outcome := run(project), "1 failed", "has no digest" if "object" in value else "takes 1 of 1")
    assert "1 error" not in outcome[1]


def test_a_mismatch_that_is_swallowed_in_a_teardown_fails(project):
    source = """
import contextlib, pytest

@pytest.fixture
def late(golden):
    yield
    with contextlib.suppress(BaseException):
        [3, 4] == golden("never recorded")

def test_case(golden, late):
    assert [1, 2] == golden
"""
    fails(run(project, "--snapshot-update", source=source.replace("[3, 4]", "[3, 3]")), "is constant")


def test_a_run_in_which_every_golden_test_is_skipped_is_no_pass(project):
    skipped = "import pytest\n@pytest.mark.skip\ndef test_case(golden): ...\n"
    status, output = run(project, source=skipped)
    assert status == pytest.ExitCode.NO_TESTS_COLLECTED and "nothing was checked" in output
    assert run(project, source=f"{skipped}def test_other(): ...")[0] == 0
    assert run(project, source=skipped.replace("(golden)", "()"))[0] == 0


def test_a_golden_that_is_fetched_by_name_is_kept(project, monkeypatch):
    source = "def test_case(request):\n    assert [1, 2] == request.getfixturevalue('golden')\ndef test_other(): ..."
    for flags in (["--snapshot-update"], [], ["--snapshot-update"], ["--snapshot-update", "-k", "other"]):
        assert run(project, *flags, source=source)[0] == 0 and goldens(project) == ["test_case.json"]
    assert run(project, "--snapshot-update", source=source.replace("assert", "1 / 0; assert"))[0] == 1
    fails(run(project, source="def test_case(request): ..."), "unused goldens")
    monkeypatch.setenv("CI", "true")
    monkeypatch.setenv("PYTEST_ADDOPTS", "--snapshot-update")
    fails(run(project, source=source.replace("2]", "3]")), "in CI, goldens are not recorded")


def test_compiled_code_that_was_bypassed_is_noted_even_where_warnings_are_errors(project):
    source = """
import torch
from regression import portable

def test_case(golden):
    double = torch.compile(lambda x: 2 * x)
    with portable():
        assert double(torch.arange(3.0)) == golden
"""
    flags = ["--snapshot-update", "-o", "filterwarnings=error::UserWarning"]
    status, output = run(project, *flags, source=source)
    assert status == 0 and "portable() ran compiled code eagerly" in output
    assert "compiled code" not in run(project, *flags, source=source.replace("torch.compile", ""))[1]
