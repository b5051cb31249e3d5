"""Base against head on one machine, with nothing stored. docs/compare.md describes it."""

import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from ..rerun.probe import Result
from .cases import Case, Comparison, Finding, State, judge
from .markdown import code, render
from .reach import Side, measure_reach
from .runs import CannotCompare, Run, Runner
from .trees import changed_files, commit_of, git, listed, worktrees

__all__ = ["CannotCompare", "Comparison", "compare", "render"]


def _link(checkout: Path, path: str) -> str:
    absolute = Path(os.path.normpath(Path.cwd().resolve() / path))
    if not absolute.exists() or checkout not in absolute.parents:
        raise ValueError(f"--link takes a path that exists in {checkout}, not {path!r}")
    return absolute.relative_to(checkout).as_posix()


def _is_portable(result: Result) -> bool:
    return any(record.portable is not None for record in result.records.values())


def _findings(base: Run, again: Run, head: Run) -> dict[str, Finding]:
    broken = {
        name: f"{side}: {why}" for side, run in (("base", base), ("head", head)) for name, why in run.broken.items()
    }
    findings = {}
    for name, why in broken.items():
        alike = base.broken.get(name) == head.broken.get(name)
        findings[name] = Finding(State.FAILS_ALIKE if alike else State.BROKEN, None, None, [why])
    for test in {**head.results, **base.results}:
        if not any(test.startswith((f"{name}::", f"{name}/")) for name in broken):
            findings[test] = judge(*(run.results.get(test) for run in (base, again, head)))
    return findings


def _gaps(head: Run, native: bool) -> Iterator[tuple[str, list[str]]]:
    if not native:
        yield "the native arithmetic of portable cases (`--no-native`)", []
    if head.without_golden:
        yield f"the tests that use no golden, {head.without_golden} in all (`--all-tests` runs them)", []
    environments = [record.environment for result in head.results.values() for record in result.records.values()]
    gpus = sorted({str(environment["gpu"]) for environment in environments if "gpu" in environment})
    if environments:
        yield "speed: the seconds are those of one traced run, and include any import that came first in it", []
        machine = [f"{environments[0].get('system')}, torch {environments[0].get('torch')}", *gpus]
        yield f"{'' if gpus else 'any GPU, and '}the native bits of any machine but this one", machine


def compare(
    base: str,
    arguments: Sequence[str] = (),
    *,
    links: Sequence[str] = (),
    native: bool = True,
    all_tests: bool = False,
    use_cache: bool = True,
    require_coverage: bool = False,
    progress: Callable[[str], object] = lambda _: None,
) -> Comparison:
    """Run the tests that `arguments` select for pytest, at the revision `base` and in the working folder's checkout."""
    checkout = Path(git(Path.cwd(), "rev-parse", "--show-toplevel")).resolve()
    commit, shared = commit_of(checkout, base), [_link(checkout, path) for path in links]
    with worktrees(checkout, commit, shared) as (old, new):
        edits = len(listed(checkout, "status", "--porcelain", "--no-renames", "--untracked-files=all"))
        changed, start = changed_files(old, new), Path.cwd().resolve().relative_to(checkout)
        runner = Runner(checkout, start, (old, new), list(arguments), shared, all_tests, use_cache, progress)
        first, again, head = runner.both_sides()
        cases = {test: Case(test, finding) for test, finding in _findings(first, again, head).items()}
        # Base's selection does not depend on head, so that its cached runs serve every head.
        portable = [test for test, result in first.results.items() if native and _is_portable(result)]
        compared = [(first, head, {test for test, case in cases.items() if case.written.was_compared})]
        if portable:
            runs = runner.both_sides(portable, native=True)
            for test in portable:
                if test in cases and test in head.results:
                    cases[test].native = judge(*(run.results.get(test) for run in runs))
            compared.append((runs[0], runs[2], {x.test for x in cases.values() if x.native and x.native.was_compared}))
        base_side: Side = old, [(run.activity, tests) for run, _, tests in compared]
        head_side: Side = new, [(run.activity, tests) for _, run, tests in compared]
        reach = measure_reach(changed, base_side, head_side, [checkout / link for link in shared])
    behind = int(git(checkout, "rev-list", "--count", f"{new.commit}..{commit}"))
    return Comparison(
        base=(f"{code(base)} at " * (not commit.startswith(base)))
        + f"`{commit[:12]}`"
        + f", with {behind} commit{'s' * (behind > 1)} that head lacks" * bool(behind),
        head=f"`{new.commit[:12]}`" + f" with {edits} uncommitted file{'s' * (edits > 1)}" * bool(edits),
        cases=list(cases.values()),
        cached=first.cached and again.cached,
        gaps=list(_gaps(head, native)),
        reach=reach,
        require_coverage=require_coverage,
    )
