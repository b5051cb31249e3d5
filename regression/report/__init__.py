"""One HTML page that needs no other file, no network and no script."""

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
    title: str
    verdict: str
    details: str
    note: str = ""
    plot: Plot | None = None
    views: list[View] = field(default_factory=list)
    memory: list[tuple[str, int, int]] = field(default_factory=list)
    environment: list[str] = field(default_factory=list)


def folder_section(title: str, result: FolderDiff) -> Section:
    views = [of_values(line.name, *line.values) for line in result.lines if line.values]
    return Section(title, "no difference that counts" if result.ok else "the folders differ", str(result), views=views)


def _view(name: str, found: Found, then: Record, now: Record) -> View:
    expected, actual = found.value(then.outputs.get(name, "")), found.value(now.outputs.get(name, ""))
    if expected is not None and actual is not None:
        return of_values(name, expected, actual)
    try:
        return of_sketch(name, then.sketches.get(name), now.sketches.get(name), actual)
    except ValueError:
        return View(name, "what the golden keeps of it is damaged")


def case_section(found: Found) -> Section:
    left, now = found.pending, Record.loads(found.pending.actual)
    verdict, _, details = left.verdict.partition("\n")
    try:
        then = Record.loads(left.expected or "")
    except DamagedGolden:
        then = Record(None, None, {}, {}, {})
    note = f"It cannot be accepted: {left.reason}"
    if left.status is Status.READY:
        note = "If this is meant, `regress accept` takes it."
    before, after = then.sketches | then.outputs, now.sketches | now.outputs  # What is only shown has no digest.
    names = [name for name in now.sketches | then.sketches if before.get(name) != after.get(name)]
    memory = [(name, then.memory.get(name, 0), now.memory.get(name, 0)) for name in then.memory | now.memory]
    return Section(
        left.test,
        verdict,
        f"{details}\n  golden: {left.golden}".lstrip("\n"),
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
