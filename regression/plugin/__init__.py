"""The pytest plugin. Loading it imports no torch."""

from collections.abc import Generator, Iterator

import pytest

from ..trace import tracing
from .fixture import Golden
from .repeat import Probe, Repeater
from .unused import UnusedGoldens

__all__ = ["Golden"]

_REPEATER = pytest.StashKey[Repeater]()
_PROBE = pytest.StashKey[Probe]()
_FIXTURE = pytest.StashKey[Golden]()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addini("golden_dir", "folder of the golden files, relative to the root directory", default="golden")


def pytest_configure(config: pytest.Config) -> None:
    config.stash[_REPEATER] = Repeater(config)
    if probe := Probe.from_environment():
        config.stash[_PROBE] = probe
        config.pluginmanager.register(probe)
    else:
        config.pluginmanager.register(UnusedGoldens(config))


@pytest.fixture
def golden(request: pytest.FixtureRequest) -> Iterator[Golden]:
    """Compare a value with its stored digests: `assert value == golden`. Record with `--snapshot-update`."""
    stash = request.config.stash
    with tracing() as trace:
        fixture = request.node.stash[_FIXTURE] = Golden(request.node, trace, stash[_REPEATER], stash.get(_PROBE, None))
        yield fixture


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    yield
    if _FIXTURE in item.stash:
        item.stash[_FIXTURE].finish()
