"""`regress report`."""

import argparse
from pathlib import Path

from ..._internal.files import find_root, work_folder
from ...golden import pending

HELP = "write one HTML page that shows how each failed case differs from its golden"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pending.add_arguments(parser)
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="default: .regress/report.html")


def run(options: argparse.Namespace) -> int:
    from ... import report

    root = options.root or find_root(Path.cwd())
    sections = [report.case_section(found) for found in pending.find_all(root, options.sources, options.only)]
    output = options.output or work_folder(root) / "report.html"
    report.write(output, sections)
    print(f"{output}: {len(sections)} failed {'comparison' if len(sections) == 1 else 'comparisons'}")
    return 0
