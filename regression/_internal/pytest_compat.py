"""Every private API of pytest that this package uses.

tests/repository/test_private_apis.py names any of them that a new version has dropped.
"""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import pytest


class ModuleWithoutPython(pytest.Module):
    """A collector whose tests get fixtures as those of a module do, though its file is never imported."""

    def _getobj(self) -> ModuleType:
        return ModuleType(self.path.name)


def fixture_definitions(item: pytest.Item, name: str) -> Sequence[Any]:
    """Return the definitions of a fixture that the test declares, the one in force last."""
    info = getattr(item, "_fixtureinfo", None)
    return info.name2fixturedefs.get(name, ()) if info else ()
