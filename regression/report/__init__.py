"""Writes the report: one self-contained HTML page that needs no other file, no network and no script."""

from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import Path

import jinja2

from .._internal.files import write_atomically
from ..environment import differences
from ..golden.pending import Found, Status
from ..golden.record import DamagedGolden, Record
from ..outputs.diff import FolderDiff
from ..residency import size
from .plot import Plot, plot
from .views import View, of_sketch, of_values


@dataclass
class Section:
    """The part of the page for one failed test or one pair of folders."""

    title: str
    verdict: str
    details: str
    note: str = ""
    plot: Plot | None = None
    views: list[View] = field(default_factory=list)
    memory: list[tuple[str, int, int]] = field(default_factory=list)
    environment: list[str] = field(default_factory=list)


def folder_section(title: str, result: FolderDiff) -> Section:
    """Build the section for a comparison of two output folders."""
    views = [of_values(line.name, *line.values) for line in result.lines if line.values]
    return Section(title, "no difference that counts" if result.ok else "the folders differ", str(result), views=views)


def _view(name: str, found: Found, then: Record, now: Record) -> View:
    """Build the view of one output, from the whole values if both were kept, and otherwise from their sketches."""
    expected, actual = found.value(then.outputs.get(name, "")), found.value(now.outputs.get(name, ""))
    if expected is not None and actual is not None:
        return of_values(name, expected, actual)
    try:
        return of_sketch(name, then.sketches.get(name), now.sketches.get(name), actual)
    except ValueError:
        return View(name, "what the golden keeps of it is damaged")


def case_section(found: Found) -> Section:
    """Build the section for one pending golden."""
    pending = found.pending
    now = Record.loads(pending.actual)
    verdict, _, details = pending.verdict.partition("\n")
    try:
        then = Record.loads(pending.expected or "")
    except DamagedGolden:
        then = Record(None, None, {}, {}, {})
    note = f"It cannot be accepted: {pending.reason}"
    if pending.status is Status.READY:
        note = "If this is meant, `regress accept` takes it."
    # Compare by digest where there is one. A value that is shown but not asserted has only a sketch.
    before, after = then.sketches | then.outputs, now.sketches | now.outputs
    names = [name for name in now.sketches | then.sketches if before.get(name) != after.get(name)]
    memory = [(name, then.memory.get(name, 0), now.memory.get(name, 0)) for name in then.memory | now.memory]
    return Section(
        pending.test,
        verdict,
        f"{details}\n  golden: {pending.golden}".lstrip("\n"),
        note,
        plot(then, now) if then.outputs else None,
        [_view(name, found, then, now) for name in names],
        sorted(memory, key=lambda row: -max(row[1:])),
        differences(then.environment, now.environment) if then.environment else [],
    )


def write(path: Path, sections: list[Section]) -> None:
    templates = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    template = templates.from_string(files(__name__).joinpath("page.html").read_text("utf-8"))
    write_atomically(path, template.render(sections=sections, size=size).encode(errors="backslashreplace"))
