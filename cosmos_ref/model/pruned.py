"""The one form of pruning: a module that was left out is replaced by a `Pruned`, which can say why."""

from typing import Any, NoReturn

from torch import nn

from ..errors import PrunedError


class Pruned(nn.Module):
    """Holds no weights. Calling it, or reaching into it, raises a `PrunedError` with its `reason`."""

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
    """Replace a submodule that none of the planned samples reaches. One that the model lacks stays absent."""
    parent_name, _, child = name.rpartition(".")
    parent = root.get_submodule(parent_name)
    if isinstance(getattr(parent, child), nn.Module):
        setattr(parent, child, Pruned(f"{name} was left out, since no planned sample needs it; pass --no-prune"))
