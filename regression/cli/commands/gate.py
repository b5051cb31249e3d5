"""`regress gate`."""

import argparse
from importlib.metadata import entry_points
from pathlib import Path

from ..._internal.files import find_root

HELP = "run the commands of a regress.toml, and compare the files that they write with their goldens"
_PLUGIN = "regression.plugin"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", nargs="?", default="regress.toml", type=Path, help="regress.toml or *.regress.toml")
    parser.add_argument("--update", action="store_true", help="record the goldens")
    parser.add_argument("--case", action="append", default=[], help="run only this case; may be repeated")


def run(options: argparse.Namespace) -> int:
    from ...plugin.command import NAME, is_config, read_cases
    from ...rerun.launch import run_pytest

    config = options.config.absolute()
    if not is_config(config):
        raise ValueError(f"{options.config} must be called {NAME} or *.{NAME}")
    try:
        cases = read_cases(config)
    except ValueError as error:
        raise ValueError(f"{options.config}: {error}") from None
    if unknown := set(options.case) - cases.keys():
        raise ValueError(f"there is no case {min(unknown)!r}; choose from {', '.join(cases)}")
    targets = [f"{config}::{case}" for case in options.case] or [str(config)]
    flags = [f"--rootdir={find_root(config.parent)}", "-rfEs"]
    if options.update:
        flags.append("--snapshot-update")
    if not entry_points(group="pytest11", name=_PLUGIN):
        flags += ["-p", _PLUGIN]
    status = run_pytest([*targets, *flags]).status
    return {0: 0, 1: 1, 5: 1}.get(status, 2)  # pytest exits with 5 if it checked nothing, which fails the gate.
