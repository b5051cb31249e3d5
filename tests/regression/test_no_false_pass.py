"""A run that checked nothing, or broke off, must not look green or cost a golden."""

import errno
import os
from pathlib import Path

import pytest

from regression.cli import main
from tests.project import fails, goldens, run
from tests.support import python

CASE = "def test_case(golden):\n    assert [1, 2] == golden\n"


def test_no_case_collected_is_a_failure(project):
    assert run(project, "--snapshot-update", source=CASE)[0] == 0
    assert run(project, "-k", "misspelt")[0] == pytest.ExitCode.NO_TESTS_COLLECTED
    assert run(project, source="")[0] != 0
    fails(run(project, source="def test_other(): ..."), "unused goldens")
    assert goldens(project) == ["test_case.json"]


@pytest.mark.parametrize("flags", [[], ["--snapshot-update"]])
def test_a_worker_that_dies_with_status_0_fails_the_run(project, flags):
    run(project, "--snapshot-update", source=CASE)
    project.makepyfile(test_it=CASE.replace("assert", "import os; os._exit(0); assert"))
    result = project.runpytest_subprocess("-n1", "--max-worker-restart=0", *flags)
    assert result.ret == 1 and "crashed" in result.stdout.str() and goldens(project) == ["test_case.json"]


@pytest.mark.parametrize("fault", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()], ids=repr)
@pytest.mark.parametrize("command", ["record", "accept"])
def test_a_write_that_breaks_off_leaves_the_golden_whole(project, monkeypatch, command, fault):
    run(project, "--snapshot-update", source=CASE)
    before = (path := project.path / "golden/test_it/test_case.json").read_bytes()
    fails(run(project, source=CASE.replace("2", "3")), "code changed")

    def replace(source, target, *, real=os.replace, **options):
        if Path(target) == path:
            raise fault
        real(source, target, **options)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", replace)
        if command == "accept":
            assert main(["accept"]) in (2, 130)
        else:
            assert project.inline_run("--snapshot-update", no_reraise_ctrlc=True).ret != 0
    assert path.read_bytes() == before and goldens(project) == ["test_case.json"]


def test_regression_needs_nothing_that_only_the_reference_does():
    program = """
import importlib, pkgutil, sys
sys.modules.update(dict.fromkeys(["cosmos_ref", "diffusers", "transformers", "pydantic", "huggingface_hub", "rich"]))
import regression, regression.plugin, regression.cli
assert "torch" not in sys.modules
names = [found.name for found in pkgutil.walk_packages(regression.__path__, "regression.")]
print(len([importlib.import_module(name) for name in names if not name.endswith("__main__")]))
"""
    assert int(python("-c", program)) > 50
