"""Notes from the fixture to the rest of the plugin. They travel on the test's report, which xdist passes on."""

from dataclasses import asdict, dataclass, field

import pytest

_ATTRIBUTE = "golden_notes"


@dataclass
class Notes:
    uses_golden: bool = True
    pending_goldens: list[str] = field(default_factory=list)
    """The paths of the goldens for which the test wrote a pending golden."""
    written: int = 0
    """How many golden files the test wrote."""
    is_stale: bool = False
    """Whether a golden matched, but has an outdated call trace or lacks the properties of media files."""
    lacks_native_golden: bool = False

    def attach_to(self, report: pytest.TestReport) -> None:
        setattr(report, _ATTRIBUTE, asdict(self))


def notes_of(report: pytest.TestReport) -> Notes:
    return Notes(**getattr(report, _ATTRIBUTE, {"uses_golden": False}))
