"""Renders a comparison as Markdown for a pull request. Names and messages are set as code, so none acts as markup."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from .._internal.names import by_module
from ..golden.call_trace import ranges
from ..residency.report import size
from .cases import REGRESSIONS, UNCHANGED, UNDECIDED, Case, Comparison, Finding, State, keys, md5, memory
from .reach import Reach

MAX_NAMES, MAX_DETAILS, MAX_LINES, MAX_WIDTH = 8, 20, 16, 200
MAX_FILES = 100
_HEADLINES = {0: "no regression", 1: "head differs from base", 125: "cannot tell"}
_UNCOVERED = (*UNDECIDED, State.FIXED, State.SKIPPED, State.NEW, State.REMOVED)


def _printable(text: str) -> str:
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def _fence(text: str, min_length: int) -> str:
    """Return a run of backticks that is longer than any in `text`."""
    return "`" * max([min_length, *(len(run) + 1 for run in re.findall("`+", text))])


def code(text: str) -> str:
    """Return `text` as inline code."""
    text = _printable(text) or " "
    space = " " if "`" in text else ""
    return f"{_fence(text, 1)}{space}{text}{space}{_fence(text, 1)}"


def block(texts: Iterable[str], limit: int = MAX_LINES) -> str:
    """Return the texts as one fenced code block, cut off after `limit` lines."""
    lines = [_printable(line[:MAX_WIDTH]) for text in texts for line in text.splitlines()]
    if len(lines) > limit:
        lines = [*lines[:limit], "..."]
    body = "\n".join(lines)
    return f"{_fence(body, 3)}text\n{body}\n{_fence(body, 3)}"


def _table(heads: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    first, *rest = ("| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in (heads, *rows))
    return "\n".join([first, "|---" * (first.count("|") - 1) + "|", *rest])


def _names(names: list[str]) -> str:
    shown = ", ".join(map(code, names[:MAX_NAMES]))
    return f"{shown} and {len(names) - MAX_NAMES} more" if len(names) > MAX_NAMES else shown


def _result(finding: Finding | None) -> str:
    """Return the table cell of a finding: its state and, where they say something, its md5s."""
    if finding is None:
        return "-"
    state = f"**{finding.state}**" if finding.state in (*REGRESSIONS, *UNDECIDED) else finding.state
    then, now = md5(finding.base), md5(finding.head)
    if finding.state is State.MORE:
        return f"{state} `{then}`"
    if finding.state not in (State.IDENTICAL, State.CHANGED, State.NEW) or not now:
        return state
    return f"{state} `{then[:8]}` → `{now[:8]}`" if then and then != now else f"{state} `{now}`"


def _key_changes(finding: Finding) -> dict[str, dict[str, list[str]]]:
    """Return the state-dict keys that differ, grouped by the kind of change and then by module."""
    then, now = keys(finding.base), keys(finding.head)
    if not (then and now):
        return {}
    kinds = {
        "removed": [key for key in then if key not in now],
        "added": [key for key in now if key not in then],
        "of another shape or dtype": [key for key in now if key in then and then[key] != now[key]],
    }
    return {kind: by_module(names, {*then, *now} - {*names}) for kind, names in kinds.items() if names}


def _row(case: Case) -> list[str]:
    sides = case.written.base, case.written.head
    totals = [size(sum(figures.values())) if (figures := memory(side)) else "-" for side in sides]
    resident = " → ".join(totals) if case.growth or len({*totals}) > 1 else totals[0]
    counts = [f"{sum(map(len, groups.values()))} {kind}" for kind, groups in _key_changes(case.written).items()]
    return [
        code(case.test),
        _result(case.written),
        _result(case.native),
        f"**{resident}**" if case.growth > 0 else resident,
        ", ".join(counts) or ("same" if all(map(keys, sides)) else "-"),
        " → ".join(f"{side.duration:.2f}" if side else "-" for side in sides),
    ]


def _tests_by_text(texts: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    """Group (text, test) pairs by their text. Empty texts are dropped."""
    groups = defaultdict(list)
    for text, test in texts:
        if text:
            groups[text].append(test)
    return groups


def _section(title: str, texts: Iterable[tuple[str, str]]) -> Iterator[str]:
    """Yield a heading and a paragraph for each distinct text of the (text, test) pairs, if there is any."""
    if groups := _tests_by_text(texts):
        yield f"### {title}"
    for text, tests in list(groups.items())[:MAX_DETAILS]:
        yield f"{_names(tests)}{text}"
    if len(groups) > MAX_DETAILS:
        yield f"{len(groups) - MAX_DETAILS} more are not shown; select them to see them."


def _details(cases: list[Case], *states: State) -> Iterator[tuple[str, str]]:
    """Yield (text, test) for each case that has a finding in one of `states`."""
    for case in cases:
        if finding := next((finding for finding in case.findings if finding.state in states), None):
            arithmetic = ", with native arithmetic" if finding is case.native else ""
            yield f"{arithmetic}:\n\n{block(finding.details)}", case.test


def _memory_table(case: Case) -> str:
    then, now = Counter(memory(case.written.base)), Counter(memory(case.written.head))
    if not (then and now) or then == now:
        return ""
    rows = [(code(name), then[name], now[name]) for name in {**then, **now} if then[name] != now[name]]
    same = sum(count for name, count in then.items() if now[name] == count)
    rows += [("unchanged", same, same), ("in all", then.total(), now.total())]
    cells = ([name, f"{old:,}", f"{new:,}", f"{new - old:+,}" if new != old else "0"] for name, old, new in rows)
    return ":\n\n" + _table(("Module", "Base, bytes", "Head, bytes", "Change"), cells)


def _key_list(case: Case) -> str:
    lines = [
        f"\n- {kind}: " + ", ".join(f"{code(module)} ({len(names)})" for module, names in groups.items())
        for kind, groups in _key_changes(case.written).items()
    ]
    return ":\n" + "".join(lines) if lines else ""


def _coverage_headline(reach: Reach) -> str:
    """Return the end of the headline, which says how much of the change the cases reached."""
    parts = []
    if reach.changed:
        percent = 100 * reach.run // reach.changed
        parts.append(f"the cases ran {reach.run} of {reach.changed} changed lines ({percent}%)")
    if count := len(reach.unchecked_files):
        parts.append(f"{count} changed files were not checked" if count > 1 else "1 changed file was not checked")
    return "".join(f"; {part}" for part in parts)


def _lines_not_run(reach: Reach) -> Iterator[str]:
    for title, files in (
        ("Changed lines that no compared case ran", reach.not_run),
        ("Removed lines that no compared case ran, as base numbers them", reach.removed_not_run),
    ):
        if files:
            yield f"- {title}:"
        for name, lines in list(files.items())[:MAX_FILES]:
            yield f"  - {code(f'{name}:{ranges(lines)}')}"
        if len(files) > MAX_FILES:
            yield f"  - and those of {len(files) - MAX_FILES} more files"


def _other_files(reach: Reach) -> Iterator[tuple[str, list[str]]]:
    build = "both sides ran the same linked build" if reach.has_linked_build else "nothing was built for either side"
    for sentence, names in (
        (f"changed sources of compiled code, as {build}", reach.compiled),
        ("any change of dependencies, as both sides used the packages installed now", reach.dependencies),
        ("other changed files, which no compared case was seen to read", reach.unopened),
        ("which parts count of the changed files that are not Python, and that a case read", reach.opened),
        ("changed documentation, hidden files and goldens", reach.prose),
    ):
        if names:
            yield sentence, names


def _uncovered(comparison: Comparison) -> Iterator[str]:
    """Yield the bullets of "Not covered" that follow the list of lines that did not run."""

    def reasons(case: Case) -> Iterator[str]:
        for finding in case.findings:
            is_native = finding is case.native
            if is_native and finding.state == case.written.state and finding.details == case.written.details:
                continue
            arithmetic = "with native arithmetic, " if is_native else ""
            if finding.state in _UNCOVERED:
                why = finding.details[0].partition("\n")[0][:MAX_WIDTH] if finding.details else ""
                shown = why and finding.state in (State.SKIPPED, State.FIXED)
                yield arithmetic + finding.state + (f" ({code(why)})" if shown else "")
            elif finding.state in (*UNCHANGED, State.PASSES):
                yield from (arithmetic + code(note) for note in finding.details)
        if not (memory(case.written.base) and memory(case.written.head)) and case.written.state is State.IDENTICAL:
            yield "memory, which these do not state on both sides"

    groups = _tests_by_text((reason, case.test) for case in comparison.cases for reason in reasons(case))
    for sentence, names in (*groups.items(), *_other_files(comparison.reach), *comparison.gaps):
        yield f"- {sentence[0].upper()}{sentence[1:]}" + (f": {_names(names)}" if names else ".")


def render(comparison: Comparison) -> str:
    """Return the whole report, with the worst cases first."""
    order = list(State)
    cases = sorted(
        comparison.cases, key=lambda case: (not case.regressed, order.index(case.written.state), case.growth)
    )
    findings = [finding for case in cases for finding in case.findings]
    unrepeatable = sum(any(finding.state is State.NOT_REPEATABLE for finding in case.findings) for case in cases)
    ran = sum(bool(case.written.base and case.written.base.outcome != "skipped") for case in cases)
    from_cache = " (from the cache)" if comparison.cached else ""
    summary = [
        f"Base is {comparison.base}. Head is {comparison.head}. Both ran on one machine, each with its own code.",
        f"Base repeats itself in {ran - unrepeatable} of {ran} cases{from_cache}.",
    ]
    for title, column in (
        ("Result", [x.written for x in cases]),
        ("Native", [x.native for x in cases if x.native]),
    ):
        if counts := Counter(finding.state for finding in column):
            summary.append(f"{title}: {', '.join(f'{counts[state]} {state}' for state in order if counts[state])}.")
    if moved := Counter("more" if case.growth > 0 else "less" for case in cases if case.growth):
        summary.append(f"Memory: {', '.join(f'{word} in {count}' for word, count in moved.items())}.")
    heads = ("Case", "Result", "Native", "Memory", "Keys", "Seconds")
    table = [_table(heads, map(_row, cases))] if findings else []
    parts = [
        f"## regress compare: {_HEADLINES[comparison.status]}{_coverage_headline(comparison.reach)}",
        "\n".join(f"- {line}" for line in summary),
        *table,
        *_section("Differences", _details(cases, *REGRESSIONS)),
        *_section("Head checks less than base", _details(cases, State.LESS)),
        *_section("Base does not repeat", _details(cases, State.NOT_REPEATABLE)),
        *_section("Not collected", _details(cases, State.BROKEN)),
        *_section("Failing the same way on both sides", _details(cases, State.FAILS_ALIKE)),
        *_section("Memory by module", ((_memory_table(case), case.test) for case in cases)),
        *_section("Keys", ((_key_list(case), case.test) for case in cases)),
        "### Not covered",
        "\n".join([*_lines_not_run(comparison.reach), *_uncovered(comparison)]),
    ]
    return "\n\n".join(parts) + "\n"
