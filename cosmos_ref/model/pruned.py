"""What stands where a module was left out."""

from typing import Any, NoReturn

from torch import nn

from ..errors import PrunedError
from ..parts import why_absent


class Pruned(nn.Module):
    """Holds no weights. Calling it, or reaching into it, says which flag removed it."""

    def __init__(self, flag: str) -> None:
        super().__init__()
        self._flag = flag

    def forward(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise PrunedError(why_absent(self._flag))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # torch, copy and pickle probe for private names.
            return super().__getattr__(name)
        return self.forward()

    def extra_repr(self) -> str:
        return f"{self._flag}=False"
