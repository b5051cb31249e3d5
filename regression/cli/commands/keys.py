"""`regress keys`."""

import argparse
from collections.abc import Iterator

from ...keys import Allowance, Rule, check_keys, save_digests

HELP = "compare the keys, shapes, dtypes and, if asked, the values of two checkpoints"
_KINDS: tuple[Allowance, ...] = ("unexpected", "missing", "dtype")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("expected", help="a DCP folder, or a safetensors file, index or folder")
    parser.add_argument("checkpoint", nargs="?", help="the checkpoint that must hold the same keys")
    parser.add_argument("--prefix", default="", help="put this before each expected key")
    parser.add_argument(
        "--rename", action="append", default=[], metavar="REGEX=NEW", help="then replace this in each expected key"
    )
    for kind in _KINDS:
        parser.add_argument(
            f"--allow-{kind}",
            action="append",
            default=[],
            metavar="NAME=REGEX",
            help=f"a named rule that excuses {kind} findings on matching keys; it fails if it matches none",
        )
    parser.add_argument("--values", action="store_true", help="also read both checkpoints and compare their values")
    parser.add_argument("--digests", metavar="FILE", help="verify the last-named checkpoint's values against this file")
    parser.add_argument("--save-digests", metavar="FILE", help="if all holds, write that file for it")


def _split(flag: str, form: str, texts: list[str]) -> Iterator[tuple[str, str]]:
    """Split each value of a flag into the two parts of `form`, so that the regular expression may contain `=`."""
    for text in texts:
        first, separator, second = text.rpartition("=") if form.startswith("REGEX") else text.partition("=")
        if not (first and separator):
            raise ValueError(f"{flag} takes {form}, not {text!r}")
        yield first, second


def run(options: argparse.Namespace) -> int:
    if options.checkpoint is None and (options.values or not (options.digests or options.save_digests)):
        raise ValueError("name two checkpoints, or one with --digests or --save-digests")
    checkpoint = options.expected if options.checkpoint is None else options.checkpoint
    report = check_keys(
        options.expected,
        checkpoint,
        rules=[
            Rule(name, pattern, kind)
            for kind in _KINDS
            for name, pattern in _split(f"--allow-{kind}", "NAME=REGEX", getattr(options, f"allow_{kind}"))
        ],
        prefix=options.prefix,
        rename=dict(_split("--rename", "REGEX=NEW", options.rename)),
        values=options.values,
        digests=options.digests,
    )
    print(report)
    if report.ok and options.save_digests:
        print(f"wrote {len(save_digests(checkpoint, options.save_digests))} digests to {options.save_digests}")
    return 0 if report.ok else 1
