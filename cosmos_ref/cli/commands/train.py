"""`cosmos-ref train`."""

import argparse
import logging
import os
import sys
from pathlib import Path

from ...train.settings import TrainSettings
from ..flags import add_flags, given

HELP = "train a checkpoint on a world of moving shapes, or resume a run"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output-dir", type=Path, required=True, metavar="DIR", help="empty, or a run to resume")
    add_flags(parser, "training", TrainSettings, TrainSettings.model_fields)


def run(options: argparse.Namespace) -> int:
    settings = TrainSettings(**given(options, TrainSettings.model_fields))
    from ...train.trainer import log, train

    level = log.level
    log.setLevel(logging.INFO)
    try:
        trained = train(settings, options.output_dir.expanduser())
    except FloatingPointError as error:
        print(f"cosmos-ref: {error}", file=sys.stderr)
        return 1
    finally:
        log.setLevel(level)
    if os.environ.get("RANK", "0") == "0":
        print(trained.checkpoint)
    return 0
