"""What the fixture tells the rest of the plugin about a test. It travels on the test's report, as xdist requires."""

from dataclasses import asdict, dataclass, field

import pytest

_ATTRIBUTE = "golden_notes"


@dataclass
class Notes:
    uses_golden: bool = True
    pending_paths: list[str] = field(default_factory=list)
    """The goldens for which the test left a pending one."""
    written: int = 0
    """How many golden files it wrote."""
    is_stale: bool = False
    """Whether a golden held, though its module calls have changed or it lacks the properties of files."""
    lacks_native_golden: bool = False

    def attach_to(self, report: pytest.TestReport) -> None:
        setattr(report, _ATTRIBUTE, asdict(self))


def notes_of(report: pytest.TestReport) -> Notes:
    return Notes(**getattr(report, _ATTRIBUTE, {"uses_golden": False}))
