"""`cosmos-ref reproduce`."""

import argparse
from pathlib import Path

from ...settings import Settings
from ..flags import add_flags, given

HELP = "run the samples of an output folder again, and say whether the bytes are identical"
_FLAGS = ("checkpoint_path", "config_file", "device", "guardrails")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, help="what infer wrote, or one sample's folder; it is not changed")
    add_flags(parser, "setup, where it is not as recorded", Settings, _FLAGS)


def run(options: argparse.Namespace) -> int:
    from ...runtime.replay import reproduce

    identical = []
    for outcome in reproduce(options.folder.expanduser(), **given(options, _FLAGS)):
        print(f"{outcome.folder}: {outcome.text}", flush=True)
        identical.append(outcome.identical)
    print(f"{sum(identical)} of {len(identical)} identical")
    return 0 if all(identical) else 1
