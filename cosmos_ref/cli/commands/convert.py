"""`cosmos-ref convert`."""

import argparse
from pathlib import Path

from ...errors import InputError
from ...settings import Settings
from ..flags import add_flags, given

HELP = "write a checkpoint in another layout"
_FLAGS = ("checkpoint_path", "config_file", "use_ema_weights", "dtype")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", nargs="?", help="the same as --checkpoint-path")
    parser.add_argument(
        "-o", "--output-dir", "--output-path", type=Path, required=True, metavar="DIR", help="a new or empty folder"
    )
    parser.add_argument(
        "--to",
        choices=("dcp", "published", "export", "transformers"),
        required=True,
        help="published is the diffusers pipeline, export is upstream's export layout, transformers the reasoner alone",
    )
    parser.add_argument(
        "--add-generator",
        metavar="CHECKPOINT",
        help="give a language model an untrained generation tower, and the VAE of this checkpoint",
    )
    add_flags(parser, "source", Settings, _FLAGS)


def run(options: argparse.Namespace) -> int:
    if bool(options.path) == hasattr(options, "checkpoint_path"):
        raise InputError("name the checkpoint to convert once: as an argument, or with --checkpoint-path")
    settings = Settings(**{"checkpoint_path": options.path} | given(options, _FLAGS))
    from ...convert import convert

    report = convert(
        settings.checkpoint_path,
        options.output_dir,
        options.to,
        config_file=settings.config_file,
        use_ema_weights=settings.use_ema_weights,
        dtype=settings.dtype,
        add_generator=options.add_generator,
    )
    print(f"wrote {options.output_dir}\n{report}")
    return 0
