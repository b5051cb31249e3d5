"""`regress compare`."""

import argparse
import signal
import sys
from pathlib import Path

HELP = "run the golden cases at a base revision and in this checkout, and print a table for the pull request"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exit status: 0 no regression, 1 head differs, 2 bad input, 125 cannot tell."
    parser.add_argument("--base", default="main", metavar="REV", help="the revision to compare with (default: main)")
    parser.add_argument("--output", type=Path, metavar="FILE", help="also write the Markdown here")
    parser.add_argument(
        "--link", action="append", default=[], metavar="PATH", help="an ignored path, such as weights, that both need"
    )
    parser.add_argument("--all-tests", action="store_true", help="also run the selected tests that use no golden")
    parser.add_argument("--no-native", action="store_true", help="do not run portable cases natively as well")
    parser.add_argument("--no-cache", action="store_true", help="run base even if its results are cached")
    parser.add_argument(
        "--require-coverage", action="store_true", help="exit with 125 if a changed line was run by no compared case"
    )
    parser.add_argument("pytest", nargs="*", help="arguments for pytest; put `--` before them if any is an option")


def run(options: argparse.Namespace) -> int:
    from ..._internal.files import write_atomically
    from ...compare import CannotCompare, compare, render
    from ...compare.markdown import block

    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the worktrees are removed.
    try:
        comparison = compare(
            options.base,
            options.pytest,
            links=options.link,
            native=not options.no_native,
            all_tests=options.all_tests,
            use_cache=not options.no_cache,
            require_coverage=options.require_coverage,
            progress=lambda line: print(line, file=sys.stderr, flush=True),
        )
        text, status = render(comparison), comparison.status
    except CannotCompare as error:
        text, status = f"## regress compare: cannot tell\n\n{block([str(error)], limit=80)}\n", 125
    finally:
        signal.signal(signal.SIGTERM, previous)
    print(text, end="")
    if options.output:
        write_atomically(options.output, text.encode())
    return status
