"""The `regress` command. It exits with 0 if every check passed, 1 for a regression, and 2 for bad flags or input."""

import argparse
import pkgutil
import sys
from collections.abc import Sequence
from importlib import import_module
from types import ModuleType

from . import commands


def parser_for(
    package: ModuleType, program: str, description: str, arguments: Sequence[str] = ()
) -> argparse.ArgumentParser:
    """Build a parser with one subcommand for each module of `package`.

    Such a module defines `HELP`, `add_arguments(parser)` and `run(options)`. If `arguments` start with the name of a
    subcommand, only that module is imported.
    """
    parser = argparse.ArgumentParser(prog=program, description=description)
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    names = [found.name for found in pkgutil.iter_modules(package.__path__)]
    if arguments and arguments[0] in names:
        names = [arguments[0]]
    for name in names:
        command = import_module(f"{package.__name__}.{name}")
        subparser = subparsers.add_parser(name, help=command.HELP, description=command.HELP, allow_abbrev=False)
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    parser = parser_for(commands, "regress", "Regression checks for any PyTorch model.", arguments)
    options = parser.parse_args(arguments)
    try:
        return options.run(options)
    except (ValueError, OSError) as error:
        print(f"regress: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
