"""Runs the tests at a base revision and at head on one machine, and compares them without golden files.

docs/compare.md describes the command.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from ..rerun.probe import ProbeResult
from .cases import Case, Comparison, Finding, State, compare_results
from .markdown import code, render
from .reach import Side, measure_reach
from .runs import CannotCompare, RevisionRunner, Run
from .trees import changed_files, commit_of, git, listed, worktrees

__all__ = ["CannotCompare", "Comparison", "compare", "render"]


def _link_in_checkout(checkout: Path, path: str) -> str:
    """Return a `--link` path relative to the checkout, or raise if it does not exist there."""
    absolute = Path(os.path.normpath(Path.cwd().resolve() / path))
    if not absolute.exists() or checkout not in absolute.parents:
        raise ValueError(f"--link takes a path that exists in {checkout}, not {path!r}")
    return absolute.relative_to(checkout).as_posix()


def _is_portable(result: ProbeResult) -> bool:
    return any(record.portable is not None for record in result.records.values())


def _findings(base: Run, again: Run, head: Run) -> dict[str, Finding]:
    """Judge each test, and each file that could not be collected. `again` is base's second run."""
    broken = {
        name: f"{side}: {why}" for side, run in (("base", base), ("head", head)) for name, why in run.broken.items()
    }
    findings = {}
    for name, why in broken.items():
        is_alike = base.broken.get(name) == head.broken.get(name)
        findings[name] = Finding(State.FAILS_ALIKE if is_alike else State.BROKEN, None, None, [why])
    for test in {**head.results, **base.results}:
        if not any(test.startswith((f"{name}::", f"{name}/")) for name in broken):
            findings[test] = compare_results(*(run.results.get(test) for run in (base, again, head)))
    return findings


def _gaps(head: Run, native: bool) -> Iterator[tuple[str, list[str]]]:
    """Yield what the comparison did not cover, each as a phrase and the names to list after it."""
    if not native:
        yield "the native arithmetic of portable cases (`--no-native`)", []
    if head.without_golden:
        yield f"the tests that use no golden, {head.without_golden} in all (`--all-tests` runs them)", []
    environments = [record.environment for result in head.results.values() for record in result.records.values()]
    gpus = sorted({str(environment["gpu"]) for environment in environments if "gpu" in environment})
    if environments:
        yield "speed: the seconds are those of one traced run, and include any import that came first in it", []
        machine = [f"{environments[0].get('system')}, torch {environments[0].get('torch')}", *gpus]
        any_gpu = "" if gpus else "any GPU, and "
        yield f"{any_gpu}the native bits of any machine but this one", machine


def _describe_base(revision: str, commit: str, commits_head_lacks: int) -> str:
    text = f"`{commit[:12]}`"
    if not commit.startswith(revision):
        text = f"{code(revision)} at {text}"
    if commits_head_lacks:
        text += f", with {commits_head_lacks} {'commits' if commits_head_lacks > 1 else 'commit'} that head lacks"
    return text


def _describe_head(commit: str, uncommitted: int) -> str:
    text = f"`{commit[:12]}`"
    if uncommitted:
        text += f" with {uncommitted} uncommitted {'files' if uncommitted > 1 else 'file'}"
    return text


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
    """Run the tests at the revision `base` and in the current checkout, and return how their results compare.

    `arguments` go to pytest. `links` are paths that git ignores and that both sides need, such as weights.
    """
    checkout = Path(git(Path.cwd(), "rev-parse", "--show-toplevel")).resolve()
    commit = commit_of(checkout, base)
    shared = [_link_in_checkout(checkout, path) for path in links]
    with worktrees(checkout, commit, shared) as (base_tree, head_tree):
        uncommitted = len(listed(checkout, "status", "--porcelain", "--no-renames", "--untracked-files=all"))
        changed = changed_files(base_tree, head_tree)
        start = Path.cwd().resolve().relative_to(checkout)
        trees = base_tree, head_tree
        runner = RevisionRunner(checkout, start, trees, list(arguments), shared, all_tests, use_cache, progress)
        first, again, head = runner.both_sides()
        cases = {test: Case(test, finding) for test, finding in _findings(first, again, head).items()}
        # Base alone decides which tests also run natively, so that its cached runs serve every head.
        portable = [test for test, result in first.results.items() if native and _is_portable(result)]
        # For each arithmetic: base's run, head's run, and the tests that were compared between the two.
        compared = [(first, head, {test for test, case in cases.items() if case.written.was_compared})]
        if portable:
            native_runs = runner.both_sides(portable, native=True)
            for test in portable:
                if test in cases and test in head.results:
                    cases[test].native = compare_results(*(run.results.get(test) for run in native_runs))
            native_base, _, native_head = native_runs
            native_tests = {case.test for case in cases.values() if case.native and case.native.was_compared}
            compared.append((native_base, native_head, native_tests))
        base_side: Side = base_tree, [(run.activity, tests) for run, _, tests in compared]
        head_side: Side = head_tree, [(run.activity, tests) for _, run, tests in compared]
        reach = measure_reach(changed, base_side, head_side, [checkout / link for link in shared])
    commits_head_lacks = int(git(checkout, "rev-list", "--count", f"{head_tree.commit}..{commit}"))
    return Comparison(
        base=_describe_base(base, commit, commits_head_lacks),
        head=_describe_head(head_tree.commit, uncommitted),
        cases=list(cases.values()),
        cached=first.cached and again.cached,
        gaps=list(_gaps(head, native)),
        reach=reach,
        require_coverage=require_coverage,
    )
