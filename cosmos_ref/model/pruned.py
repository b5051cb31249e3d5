"""Pruning: a module that is left out is replaced by a `Pruned` placeholder, whose error says why."""

from typing import Any, NoReturn

from torch import nn

from ..errors import PrunedError


class Pruned(nn.Module):
    """A placeholder with no weights. Calling it or reading a public attribute raises `PrunedError(reason)`."""

    def __init__(self, reason: str) -> None:
        super().__init__()
        self._reason = reason

    def extra_repr(self) -> str:
        return self._reason

    def forward(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise PrunedError(self._reason)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # torch, copy and pickle probe for private names.
            return super().__getattr__(name)
        return self.forward()


def prune_unused(root: nn.Module, name: str) -> None:
    """Replace the submodule `name`, which no planned sample uses, with a `Pruned`. If it is None, it stays None."""
    parent_name, _, child = name.rpartition(".")
    parent = root.get_submodule(parent_name)
    if isinstance(getattr(parent, child), nn.Module):
        setattr(parent, child, Pruned(f"{name} was left out, since no planned sample needs it; pass --no-prune"))
