"""A small reference implementation of NVIDIA Cosmos3 inference. Its names are imported when they are first used."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .api import infer, load
    from .errors import InputError
    from .outputs.results import Result
    from .runtime.engine import Engine
    from .samples.files import load_samples
    from .samples.schema import Sample
    from .settings import Settings

__all__ = ["Engine", "InputError", "Result", "Sample", "Settings", "infer", "load", "load_samples"]
_HOMES = ("errors", "samples.files", "settings", "outputs.results", "runtime.engine", "api")


def __getattr__(name: str) -> Any:
    for home in _HOMES if name in __all__ else ():
        if hasattr(module := import_module(f".{home}", __name__), name):
            return getattr(module, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
