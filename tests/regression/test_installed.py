"""Being installed harms no other project, and the `media` extra is needed only for the files that need it."""

import sys
from importlib.metadata import entry_points

import numpy as np
import pytest
from PIL import Image

from regression.cli import main
from tests import media

PASSES = "def test_a():\n    assert sum([1, 2]) == 3\n"
GOLDEN = "def test_b(golden):\n    assert [1, 2] == golden\n"


@pytest.fixture
def other_project(pytester, monkeypatch):
    if not entry_points(group="pytest11", name="regression.plugin"):
        pytest.skip("NOT RUN: this package is not installed")
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.delenv("CI", raising=False)
    pytester.makeini("[pytest]\ngolden_trace = false")
    return pytester


@pytest.mark.parametrize("folder", ["tests/regression", "regression"])
def test_a_project_may_keep_its_tests_in_a_package_called_regression(other_project, folder):
    other_project.makepyfile(**{f"{folder}/__init__": "", f"{folder}/test_a": PASSES})
    other_project.runpytest_subprocess().assert_outcomes(passed=1)


def test_a_project_may_have_a_module_called_regression(other_project):
    other_project.makepyfile(regression="SLOPE = 2", test_a="import regression\ndef test_a(): assert regression.SLOPE")
    other_project.runpytest_subprocess().assert_outcomes(passed=1)


def test_such_a_project_can_still_use_the_fixture(other_project):
    other_project.makepyfile(**{"tests/regression/__init__": "", "tests/regression/test_b": GOLDEN})
    other_project.runpytest_subprocess("--snapshot-update").assert_outcomes(passed=1)
    other_project.runpytest_subprocess().assert_outcomes(passed=1)
    other_project.makepyfile(**{"tests/regression/test_b": GOLDEN.replace("2", "33")})
    result = other_project.runpytest_subprocess("--golden-no-recheck")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["*code changed*"])


@pytest.mark.parametrize("flags", [(), ("-p", "regression.plugin")])
def test_the_plugin_and_the_tests_share_one_copy_of_the_package(other_project, flags):
    source = (
        "import regression.plugin.fixture as m\ndef test_a(golden): assert golden == 1 and type(golden) is m.Golden"
    )
    other_project.makepyfile(source)
    other_project.runpytest_subprocess("--snapshot-update", *flags).assert_outcomes(passed=1)


def without_media_extra(monkeypatch):
    for name in ("av", "skimage", "skimage.metrics"):
        monkeypatch.setitem(sys.modules, name, None)


def folders(tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
    return tmp_path / "a", tmp_path / "b"


def test_pictures_are_compared_without_the_extra(tmp_path, monkeypatch, capsys):
    a, b = folders(tmp_path)
    for folder, level in ((a, 10), (b, 11)):
        Image.fromarray(np.full((16, 16, 3), level, np.uint8)).save(folder / "x.png")
    without_media_extra(monkeypatch)
    assert main(["diff", str(a), str(b)]) == 1 and "PSNR" in capsys.readouterr().out


def test_a_video_without_the_extra_gets_an_error_that_names_it(tmp_path, monkeypatch, capsys):
    a, b = folders(tmp_path)
    for folder, count in ((a, 3), (b, 4)):
        media.write_video(folder / "x.mp4", count)
    without_media_extra(monkeypatch)
    assert main(["diff", str(a), str(b)]) == 2
    error = capsys.readouterr().err
    assert "x.mp4" in error and "PyAV" in error and "[media]" in error
