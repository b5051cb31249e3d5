"""A user's project, for tests of the plugin and of `regress`."""

import sys
from importlib.util import find_spec

import pytest
from _pytest.pytester import SysModulesSnapshot

from tests.support import ROOT

# torch takes seconds to import in each fresh process, and only tracing and the environment record need it.
WITHOUT_TORCH = """
import os, pytest

@pytest.fixture(autouse=True)
def environment(monkeypatch):
    monkeypatch.setattr("regression.plugin.fixture.environment", lambda *_: {"threads": os.environ.get("THREADS", "1")})
"""
_XDIST = "-p xdist" if find_spec("xdist") else ""  # The gate must run without it.
OPTIONS = f"[pytest]\naddopts = -p syrupy {_XDIST} -p regression.plugin -p no:cacheprovider\n"


@pytest.fixture
def torch_project(pytester, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.delenv("CI", raising=False)

    def forget_the_project(_):  # pytester would forget parts of torch too, and those cannot be imported twice.
        for name, module in list(sys.modules.items()):
            if str(vars(module).get("__file__") if module else "").startswith(str(pytester.path)):
                del sys.modules[name]

    monkeypatch.setattr(SysModulesSnapshot, "restore", forget_the_project)
    pytester.makeini(OPTIONS)
    return pytester


@pytest.fixture
def project(torch_project):
    torch_project.makeini(f"{OPTIONS}golden_trace = false")
    torch_project.makeconftest(WITHOUT_TORCH)
    return torch_project


@pytest.fixture
def unchecked_project(project, monkeypatch):
    """A project whose results are not run again in a fresh process, which takes most of a second."""
    monkeypatch.setattr("regression.rerun.repeat.Repeater.check", lambda *_: None)
    return project


def run(project, *arguments, source=None):
    if source is not None:
        project.makepyfile(test_it=source)
    result = project.runpytest_inprocess(*arguments)
    return result.ret, result.stdout.str()


def goldens(project):
    return sorted(path.name for path in project.path.glob("golden/**/*") if path.is_file())


def fails(outcome, *messages):
    status, output = outcome
    assert status == 1 and all(message in output for message in messages), output
