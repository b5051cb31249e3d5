"""`regress`. Exit status: 0 all held, 1 a regression, 2 bad flags or input."""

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
    """Each module of `package` is a subcommand, with `HELP`, `add_arguments(parser)` and `run(options)`.

    If `arguments` start with one, the others are not imported.
    """
    parser = argparse.ArgumentParser(prog=program, description=description)
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    names = [found.name for found in pkgutil.iter_modules(package.__path__)]
    for name in [name for name in names if name in arguments[:1]] or names:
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
