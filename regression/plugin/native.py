"""Handles a missing native golden. Each belongs to one exact environment, and another's is never compared."""

import glob
from contextlib import suppress
from pathlib import Path

import pytest

from ..environment import Environment, differences, environment_id, matches
from ..golden import store
from ..golden.record import DamagedGolden
from ..golden.verdict import Kind, Verdict

NOT_RUN = "NOT RUN: no native golden for this environment"


def is_pinned(config: pytest.Config, environment: Environment) -> bool:
    """Whether the `golden_pinned` option requires native goldens for this environment."""
    try:
        # The list makes every line be parsed, so that a malformed one is reported even after a match.
        return any([matches(environment, line) for line in config.getini("golden_pinned")])  # noqa: C419
    except ValueError as error:
        raise pytest.fail.Exception(f"golden_pinned: {error}", pytrace=False) from None


def _differences_from_nearest(path: Path, environment: Environment) -> list[str]:
    """List how this environment differs from the most similar one that has the golden."""
    found = []
    for other in sorted(path.parent.glob(f"{glob.escape(store.in_any_environment(path))}*.json")):
        with suppress(DamagedGolden):
            if record := store.read(other):
                found.append(differences(record.environment, environment))
    return min(found, key=len, default=[])


def not_run(path: Path, environment: Environment) -> str:
    """Return the reason to skip a test whose native golden is missing in an environment that is not pinned."""
    lines = _differences_from_nearest(path, environment)
    detail = f" ({'; '.join(lines)})" if lines else ""
    return f"{NOT_RUN}{detail}; to require and record one, add id={environment_id(environment)} to golden_pinned"


def missing(path: Path, environment: Environment) -> Verdict:
    """Return the verdict for a native golden that is missing in a pinned environment."""
    advice = "this environment is pinned, and has no native golden; record one with `pytest --snapshot-update`"
    lines = _differences_from_nearest(path, environment)
    return Verdict(Kind.ENVIRONMENT if lines else Kind.NO_GOLDEN, (*lines, advice))
