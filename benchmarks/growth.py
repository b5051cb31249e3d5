"""Times each command and call on an input, and on one ten times as large."""

from pathlib import Path
from tempfile import TemporaryDirectory

from . import growth_cosmos, growth_regress
from .measuring import Work, header, row
from .models import Bench


def growth(_: Bench) -> None:
    """Print the table of growth. It runs on small models on CPU, whatever the options are."""

    def seconds(work: Work, n: int) -> float:
        with TemporaryDirectory() as folder:
            return work(n, Path(folder))

    header("Growth on CPU: seconds, from one run", "Work, and what grows", "n", "At n", "At 10 n", "Ratio")
    for name, (n, work) in (growth_cosmos.WORK | growth_regress.WORK).items():
        small, large = seconds(work, n), seconds(work, 10 * n)
        row(name, f"{n:,}", f"{small:.2f}", f"{large:.2f}", f"{large / small:.1f}x")
