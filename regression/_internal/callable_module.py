"""Lets one name be both a function and the package that documents it."""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any


def make_callable(module_name: str, function: Callable[..., Any]) -> None:
    """Make calling the module call `function`, so that `portable()` and `portable.VERSION` both work."""
    methods = {"__call__": staticmethod(function)}
    sys.modules[module_name].__class__ = type("CallableModule", (ModuleType,), methods)
