"""`regress keys`."""

import argparse
from typing import get_args

from ..keys import Allowance, Rule, check_keys

HELP = "compare the keys, shapes and dtypes of two checkpoints"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("expected", help="a DCP folder, or a safetensors file, index or folder")
    parser.add_argument("checkpoint", help="the checkpoint that must hold the same keys")
    parser.add_argument("--prefix", default="", help="put this before each expected key")
    for kind in get_args(Allowance):
        parser.add_argument(
            f"--allow-{kind}",
            action="append",
            default=[],
            metavar="NAME=REGEX",
            help=f"a named rule that excuses {kind} findings on matching keys; it fails if it matches none",
        )


def run(options: argparse.Namespace) -> int:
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
