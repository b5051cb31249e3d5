"""The pytest plugin. Loading it imports no torch."""

from collections.abc import Generator, Iterator
from pathlib import Path

import pytest

from ..environment import in_ci
from . import command
from .failures import DATED, PENDING, Failures
from .fixture import Golden
from .probe import Probe
from .recorder import recording
from .repeat import Repeater
from .store import Listings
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
    config.stash[_REPEATER] = Repeater(config)
    config.stash[_LISTINGS] = Listings()
    if probe := Probe.from_environment():
        config.stash[_PROBE] = probe
        config.pluginmanager.register(probe)
        return
    config.pluginmanager.register(UnusedGoldens(config))
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(Failures(config))


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    return command.CommandFile.from_parent(parent, path=file_path) if command.is_config(file_path) else None


def pytest_collection_finish(session: pytest.Session) -> None:
    config = session.config
    if _PROBE in config.stash or not any("golden" in getattr(item, "fixturenames", ()) for item in session.items):
        return
    typed = any(str(argument).startswith("--snapshot-update") for argument in config.invocation_params.args)
    if in_ci() and not typed and (config.option.update_snapshots or config.option.update_new_snapshots_only):
        raise pytest.UsageError("in CI, goldens are not recorded because of addopts: the gate could never fail")


@pytest.fixture
def golden(request: pytest.FixtureRequest) -> Iterator[Golden]:
    """Compare a value with its stored digests: `assert value == golden`. Record with `--snapshot-update`."""
    stash = request.config.stash
    probe = stash.get(_PROBE, None)
    traced = request.config.getini("golden_trace") and (not probe or probe.variant.traced)
    with recording(traced and not command.is_config(request.path)) as recorder:
        fixture = request.node.stash[_FIXTURE] = Golden(
            request.node, recorder, stash[_REPEATER], stash[_LISTINGS], probe
        )
        yield fixture


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    yield
    if _FIXTURE in item.stash:
        item.stash[_FIXTURE].finish()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if report.when == "call" and _FIXTURE in item.stash:
        vars(report).update({PENDING: item.stash[_FIXTURE].left, DATED: item.stash[_FIXTURE].dated})
    return report
