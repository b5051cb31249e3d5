"""`regress accept`."""

import argparse
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from ..._internal.files import find_root, write_atomically
from ...environment import in_ci
from ...golden import pending
from ...golden.pending import Status
from ...golden.record import DamagedGolden, Record, is_golden, read_text

HELP = "make pending goldens the goldens, without running anything"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pending.add_arguments(parser)
    parser.add_argument("--dry-run", action="store_true", help="only say what would be accepted, and why it differs")
    parser.add_argument("--allow-ci", action="store_true", help="accept although the variable CI is set")


def _results(text: str | None) -> object:
    """Return the seed and digests in a golden's text, the text itself if it is damaged, or None for no golden."""
    try:
        record = None if text is None else Record.loads(text)
    except DamagedGolden:
        return text
    return record and (record.seed, record.results)


@dataclass
class _Candidate:
    """A golden that has one or more pending versions."""

    root: Path
    versions: list[pending.Pending]
    """One version for each machine that left this pending golden."""

    @property
    def best(self) -> pending.Pending:
        """The first version that is ready, or the first of all if none is."""
        return min(self.versions, key=lambda version: version.status is not Status.READY)

    @property
    def path(self) -> Path:
        return self.root / self.best.golden

    def _has_valid_path(self) -> bool:
        """Whether the path is `<folder>/<its test module>/<name>.json` under the root.

        A pending golden may be a download, which must not be able to write anywhere else.
        """
        module = PurePosixPath(self.best.test.partition("::")[0])
        module_parts = (module.with_suffix("") if module.suffix == ".py" else module).parts
        folder_parts = PurePosixPath(self.best.golden).parent.parts
        is_under_root = all(x.resolve().is_relative_to(self.root.resolve()) for x in (self.path, self.root / module))
        depth = len(module_parts)
        is_in_module_folder = len(folder_parts) > depth and folder_parts[-depth:] == module_parts
        return (
            is_under_root
            and self.path.suffix == ".json"
            and is_in_module_folder
            and module.suffix in (".py", ".toml")
            and (self.root / module).is_file()
        )

    def refusal(self) -> str | None:
        """Return why it cannot be accepted, or None if it can."""
        best = self.best
        if not self._has_valid_path():
            return f"it is not the golden of a test under {self.root}; see --root"
        for version in self.versions:
            if version.status is Status.REJECTED or (version.status is Status.UNCHECKED and version is best):
                return version.reason
        if any(_results(version.actual) != _results(best.actual) for version in self.versions):
            return "the sources disagree about it, so the case does not give one result everywhere"
        if (current := read_text(self.path)) is not None and not is_golden(self.path):
            return "the file there is not a golden; delete it first"
        if _results(current) not in (_results(best.expected), _results(best.actual)):
            return "the golden has changed since that run; run the test again"
        return None


def run(options: argparse.Namespace) -> int:
    if in_ci() and not (options.allow_ci or options.dry_run):
        raise ValueError("nothing is accepted in CI; download .regress/pending and accept it in a checkout")
    root = options.root or find_root(Path.cwd())
    candidates: dict[str, _Candidate] = {}
    for found in pending.find_all(root, options.sources, options.only):
        candidates.setdefault(found.pending.golden, _Candidate(root, [])).versions.append(found.pending)
    if not candidates and (options.sources or options.only):
        raise ValueError("no pending golden was found")
    refused = 0
    for golden, candidate in candidates.items():
        if (refusal := candidate.refusal()) is not None:
            print(f"REFUSED {golden}: {refusal}")
            refused += 1
        elif options.dry_run:
            print(f"would accept {golden}: {candidate.best.verdict}")
        else:
            write_atomically(candidate.path, Record.loads(candidate.best.actual).dumps().encode())
            pending.discard(pending.path_of(root, golden))
            print(f"accepted {golden}: {candidate.best.verdict.splitlines()[0]}")
    done = "would be accepted" if options.dry_run else "accepted"
    print(f"{len(candidates) - refused} {done}, {refused} refused" if candidates else "no golden is pending")
    return 1 if refused else 0
