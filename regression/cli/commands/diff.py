"""`regress diff`."""

import argparse
from pathlib import Path

from ...outputs.diff import FolderDiff
from ...outputs.folders import Folder

HELP = "compare two output folders: pictures, videos, text, actions and tensors"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", metavar="A", type=Path, help="the folder that is expected")
    parser.add_argument("b", metavar="B", type=Path, help="the folder to compare with it")
    parser.add_argument("--tolerance", type=float, help="let numbers differ by this share of the largest one")
    parser.add_argument("--min-psnr", type=float, metavar="DB", help="let pictures and videos differ down to this")
    parser.add_argument("--ignore", action="append", default=[], metavar="PATTERN", help="leave these files out")
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write a page that shows the differences")


def run(options: argparse.Namespace) -> int:
    for flag, value in (("--tolerance", options.tolerance), ("--min-psnr", options.min_psnr)):
        if value is not None and not 0 <= value < float("inf"):
            raise ValueError(f"{flag} must be finite and not negative")
    folders = [Folder.read(path, options.ignore) for path in (options.a, options.b)]
    if not any(folder.files or folder.records for folder in folders):
        raise ValueError(f"neither {options.a} nor {options.b} holds a file to compare")
    result = FolderDiff(folders[0], folders[1], options.tolerance, options.min_psnr)
    print(result)
    if options.html:
        from ... import report

        report.write(options.html, [report.folder_section(f"{options.a} against {options.b}", result)])
    return 0 if result.ok else 1
