"""The examples that stand alone are run as they are printed."""

import re

from tests.support import ROOT, python


def example(page):
    return re.search(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)[1]


def test_the_readme_gates_a_model(pytester, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    pytester.makepyfile(test_readme=example("README.md"))
    options = ("-p", "regression.plugin")
    pytester.runpytest_subprocess(*options, "--snapshot-update").assert_outcomes(passed=1)
    monkeypatch.setenv("ATEN_CPU_CAPABILITY", "default")
    pytester.runpytest_subprocess(*options).assert_outcomes(passed=1)
    pytester.makepyfile(test_readme=example("README.md").replace("output ==", "output.nextafter(output + 1) =="))
    pytester.runpytest_subprocess(*options).stdout.fnmatch_lines(["code changed", "*1 failed*"])


def test_inference_from_python(tmp_path):
    python("-c", example("docs/inference.md").replace('"out"', repr(str(tmp_path))))
    assert (tmp_path / "sample/vision.jpg").exists()
