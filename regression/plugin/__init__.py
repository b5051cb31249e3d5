"""The pytest plugin. Loading it imports no torch."""

from collections.abc import Generator, Iterator
from pathlib import Path

import pytest

from ..environment import in_ci
from ..golden.store import Listings
from ..rerun.probe import Probe
from ..rerun.repeat import Repeater
from . import command
from .all_skipped import AllSkipped
from .comparer import Comparer, UpdateFlags, declares_golden
from .failures import Failures
from .fixture import Golden
from .notes import Notes
from .recorder import recording
from .unused import UnusedGoldens

__all__ = ["Golden"]

_REPEATER = pytest.StashKey[Repeater]()
_LISTINGS = pytest.StashKey[Listings]()
_PROBE = pytest.StashKey[Probe]()
_FIXTURE = pytest.StashKey[Golden]()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addini("golden_dir", "folder of the golden files, relative to the root directory", default="golden")
    parser.addini("golden_trace", "trace module calls, so that a failure can name one", type="bool", default=True)
    parser.addini("golden_pinned", "environments that need native goldens: FIELD=PATTERN; ...", type="linelist")
    parser.addoption(
        "--golden-no-recheck",
        action="store_true",
        help="do not run failed cases again in a fresh process; their pending goldens cannot be accepted",
    )


def pytest_configure(config: pytest.Config) -> None:
    # This warning only says what was checked, so it must not fail a project that turns warnings into errors.
    config.addinivalue_line("filterwarnings", r"always:portable\(\) ran compiled code eagerly")
    config.stash[_REPEATER] = Repeater(config)
    config.stash[_LISTINGS] = Listings()
    if probe := Probe.from_environment():
        config.stash[_PROBE] = probe
        config.pluginmanager.register(probe)
        return
    config.pluginmanager.register(UnusedGoldens(config))
    if not hasattr(config, "workerinput"):  # Only xdist's workers have that attribute.
        config.pluginmanager.register(Failures(config))
        config.pluginmanager.register(AllSkipped())


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    return command.CommandFile.from_parent(parent, path=file_path) if command.is_config(file_path) else None


def _refuse_unasked_update(config: pytest.Config) -> None:
    """Raise in CI if an update flag comes from the configuration and not from the command line."""
    is_on_command_line = any(
        str(argument).startswith("--snapshot-update") for argument in config.invocation_params.args
    )
    flags = UpdateFlags.of(config)
    if in_ci() and (flags.update_all or flags.update_new) and not is_on_command_line and _PROBE not in config.stash:
        raise pytest.UsageError("in CI, goldens are not recorded because of addopts: the gate could never fail")


def pytest_collection_finish(session: pytest.Session) -> None:
    if any(map(declares_golden, session.items)):
        _refuse_unasked_update(session.config)


@pytest.fixture
def golden(request: pytest.FixtureRequest) -> Iterator[Golden]:
    """Compare a value with its stored digests: `assert value == golden`. Record with `--snapshot-update`."""
    _refuse_unasked_update(request.config)
    stash = request.config.stash
    probe = stash.get(_PROBE, None)
    traced = request.config.getini("golden_trace") and (not probe or probe.variant.traced)
    comparer = Comparer(request.node, stash[_REPEATER], stash[_LISTINGS])
    with recording(traced and not command.is_config(request.path)) as recorder:
        fixture = request.node.stash[_FIXTURE] = Golden(request.node, recorder, comparer, probe)
        yield fixture
        fixture.raise_swallowed()  # Another fixture may have made a comparison in its teardown.


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    """Make the fixture's final checks after the test's body. A skip or an xfail must not hide a mismatch."""
    __tracebackhide__ = True
    try:
        yield
    except (pytest.skip.Exception, pytest.xfail.Exception):
        if _FIXTURE in item.stash:
            item.stash[_FIXTURE].raise_swallowed()
        raise
    if _FIXTURE in item.stash:
        item.stash[_FIXTURE].finish()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    fixture = item.stash.get(_FIXTURE, None)
    if fixture is not None and call.excinfo and (report.failed or hasattr(report, "wasxfail")):
        fixture.forget_error()
    if fixture is not None and report.when == "call":
        fixture.comparer.notes.attach_to(report)
    elif declares_golden(item):
        Notes().attach_to(report)
    return report
