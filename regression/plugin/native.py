"""A native golden belongs to one exact environment. Another environment's golden is never compared."""

import glob
from contextlib import suppress
from pathlib import Path

import pytest

from ..environment import Environment, differences, identity, matches
from ..golden import store
from ..golden.record import DamagedGolden
from ..golden.verdict import Kind, Verdict

NOT_RUN = "NOT RUN: no native golden for this environment"


def is_pinned(config: pytest.Config, environment: Environment) -> bool:
    try:
        return any([matches(environment, line) for line in config.getini("golden_pinned")])  # noqa: C419
    except ValueError as error:
        raise pytest.fail.Exception(f"golden_pinned: {error}", pytrace=False) from None


def _moved(path: Path, environment: Environment) -> list[str]:
    """How this environment differs from the most similar one that has the golden."""
    found = []
    for other in sorted(path.parent.glob(f"{glob.escape(store.in_any_environment(path))}*.json")):
        with suppress(DamagedGolden):
            if record := store.read(other):
                found.append(differences(record.environment, environment))
    return min(found, key=len, default=[])


def not_run(path: Path, environment: Environment) -> str:
    moved = f" ({'; '.join(lines)})" if (lines := _moved(path, environment)) else ""
    return f"{NOT_RUN}{moved}; to require and record one, add id={identity(environment)} to golden_pinned"


def missing(path: Path, environment: Environment) -> Verdict:
    advice = "this environment is pinned, and has no native golden; record one with `pytest --snapshot-update`"
    moved = _moved(path, environment)
    return Verdict(Kind.ENVIRONMENT if moved else Kind.NO_GOLDEN, (*moved, advice))
