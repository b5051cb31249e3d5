"""`regress`. Exit status: 0 all held, 1 a regression, 2 bad flags or input."""

import argparse
import sys
from collections.abc import Sequence
from typing import get_args

from .keys import Allowance, Rule, check_keys


def _keys(options: argparse.Namespace) -> int:
    rules = []
    for kind in get_args(Allowance):
        for text in getattr(options, f"allow_{kind}"):
            name, separator, pattern = text.partition("=")
            if not (name and separator):
                raise ValueError(f"--allow-{kind} takes NAME=REGEX, not {text!r}")
            rules.append(Rule(name, pattern, kind))
    report = check_keys(options.expected, options.checkpoint, rules=rules, prefix=options.prefix)
    print(report)
    return 0 if report.ok else 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="regress", description="Regression checks for any PyTorch model.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    keys = commands.add_parser("keys", help="compare the keys, shapes and dtypes of two checkpoints")
    keys.add_argument("expected", help="a DCP folder, or a safetensors file, index or folder")
    keys.add_argument("checkpoint", help="the checkpoint that must hold the same keys")
    keys.add_argument("--prefix", default="", help="put this before each expected key")
    for kind in get_args(Allowance):
        keys.add_argument(
            f"--allow-{kind}",
            action="append",
            default=[],
            metavar="NAME=REGEX",
            help=f"a named rule that excuses {kind} findings on matching keys; it fails if it matches none",
        )
    keys.set_defaults(run=_keys)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        return options.run(options)
    except (ValueError, OSError) as error:
        print(f"regress: {error}", file=sys.stderr)
        return 2
