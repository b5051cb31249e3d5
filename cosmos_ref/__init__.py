"""A small reference implementation of NVIDIA Cosmos3 inference. The public names are imported on first use."""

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
_MODULES = ("errors", "samples.files", "settings", "outputs.results", "runtime.engine", "api")
"""The modules that define the public names, in the order in which they are searched."""


def __getattr__(name: str) -> Any:
    if name in __all__:
        for module_name in _MODULES:
            module = import_module(f".{module_name}", __name__)
            if hasattr(module, name):
                return getattr(module, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
