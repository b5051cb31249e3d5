"""Finds which modules hold memory, and which of them a run never reads. Importing this does not import torch."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, TypeAlias

from .._internal.callable_module import make_callable
from .report import Balance, Reading, Residency, size

if TYPE_CHECKING:
    from torch import nn

__all__ = ["Balance", "Reading", "Residency", "bytes_by_module", "memory_in_use", "residency", "size"]

Modules: TypeAlias = "nn.Module | Mapping[str, nn.Module]"


def memory_in_use() -> Reading:
    """Return the memory now in use on each device. Call it before loading, and pass it to `residency` as `since`."""
    from .measure import in_use

    return in_use()


@contextmanager
def residency(
    modules: "Modules | Callable[[], Modules]", since: Reading | None = None, may_be_unused: Iterable[str] = ()
) -> Iterator[Residency]:
    """Watch which weights this thread reads in the block. The report is filled when the block ends.

    `modules` is a module, several by name, or a function that returns either once the block has run. With `since`,
    which is `memory_in_use()` from before they were loaded, the report also accounts for all memory added since.
    `may_be_unused` holds regular expressions for the whole names of tensors that need not be read.
    """
    from .measure import fill
    from .reads import watching

    report, excuses = Residency(), [re.compile(pattern) for pattern in may_be_unused]
    with watching() as reads:
        yield report
    fill(report, modules, reads, since)
    report.unread = [name for name in report.unread if not any(excuse.fullmatch(name) for excuse in excuses)]


def bytes_by_module(modules: Modules, depth: int = 2) -> dict[str, int]:
    """Return the bytes that each module holds, as `Residency.modules` does, without watching a run."""
    with residency(modules) as report:
        pass
    return report.modules(depth)


make_callable(__name__, residency)
