"""The packages that only the `media` extra installs."""

from importlib import import_module
from typing import Any

MEDIA_ADVICE = "install this project with its [media] extra"
_PACKAGES = {"av": "PyAV (av)", "skimage": "scikit-image"}


class MissingExtra(ValueError):
    """A package of an extra is needed, and is not installed."""


def import_from_media_extra(module: str) -> Any:
    try:
        return import_module(module)
    except ImportError:
        raise MissingExtra(f"it needs {_PACKAGES[module.partition('.')[0]]}; {MEDIA_ADVICE}") from None
