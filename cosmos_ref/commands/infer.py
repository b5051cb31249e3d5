"""`cosmos-ref infer`."""

import argparse
from pathlib import Path

from ..errors import InputError
from ..flags import add_flags, add_other_flags, given, unsupported_flags
from ..samples.files import load_samples
from ..samples.schema import Sample
from ..settings import Settings

HELP = "generate images and text"
_SAMPLE_FLAGS = [name for name in Sample.model_fields if name not in ("name", "extra")]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s (-i FILE [FILE ...] | --prompt TEXT) -o DIR [flags]"
    parser.add_argument(
        "-i", "--input-files", nargs="+", action="extend", default=[], metavar="FILE", help="files or globs"
    )
    parser.add_argument("-o", "--output-dir", type=Path, required=True, metavar="DIR")
    parser.add_argument("--skip-invalid-samples", action=argparse.BooleanOptionalAction, default=False)
    add_flags(parser, "setup", Settings, Settings.model_fields)
    add_flags(parser, "sample fields, which override those of every file", Sample, _SAMPLE_FLAGS)
    add_other_flags(parser)


def run(options: argparse.Namespace) -> int:
    if unsupported := unsupported_flags(options):
        raise InputError(f"not supported: {', '.join(unsupported)}")
    settings = Settings(**given(options, Settings.model_fields))
    flags = given(options, _SAMPLE_FLAGS)
    samples, skipped = load_samples(options.input_files, flags, skip_invalid=options.skip_invalid_samples)
    from ..infer import infer

    return 0 if infer(samples, settings, options.output_dir.expanduser(), skipped) else 1
