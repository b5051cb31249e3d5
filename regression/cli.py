"""`regress`. Exit status: 0 all held, 1 a regression, 2 bad flags or input."""

import argparse
import pkgutil
import sys
from collections.abc import Sequence
from importlib import import_module
from types import ModuleType

from . import commands


def parser_for(package: ModuleType, program: str, description: str) -> argparse.ArgumentParser:
    """Each module of `package` is a subcommand, with `HELP`, `add_arguments(parser)` and `run(options)`."""
    parser = argparse.ArgumentParser(prog=program, description=description)
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for found in pkgutil.iter_modules(package.__path__):
        command = import_module(f"{package.__name__}.{found.name}")
        subparser = subparsers.add_parser(found.name, help=command.HELP, description=command.HELP, allow_abbrev=False)
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = parser_for(commands, "regress", "Regression checks for any PyTorch model.").parse_args(arguments)
    try:
        return options.run(options)
    except (ValueError, OSError) as error:
        print(f"regress: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
