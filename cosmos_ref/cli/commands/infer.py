"""`cosmos-ref infer`."""

import argparse
from pathlib import Path

from ...errors import InputError
from ...samples.files import Invalid, load_samples
from ...samples.schema import UNSUPPORTED, Sample
from ...settings import Settings
from ..flags import add_flags, add_other_flags, flag, given, unsupported_flags

HELP = "generate images, video, sound, actions and text"
_SAMPLE_FLAGS = [name for name in Sample.model_fields if name not in ("name", "extra")]
_FILE_FLAGS = {"defaults_file": "a JSON file of fields", "negative_prompt_file": "JSON or text"}
_REFUSED = {name: feature for feature, fields in UNSUPPORTED.items() for name in fields}


def add_input_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags that `read_input` reads."""
    parser.add_argument(
        "-i", "--input-files", nargs="+", action="extend", default=[], metavar="FILE", help="files or globs"
    )
    add_flags(parser, "setup", Settings, Settings.model_fields)
    group = add_flags(parser, "sample fields, which override those of every file", Sample, _SAMPLE_FLAGS)
    for name, text in _FILE_FLAGS.items():
        group.add_argument(flag(name), default=argparse.SUPPRESS, metavar="FILE", help=text)
    for name in _REFUSED:
        group.add_argument(flag(name), nargs="*", default=argparse.SUPPRESS, help=argparse.SUPPRESS)
    add_other_flags(parser)


def read_input(options: argparse.Namespace) -> tuple[Settings, list[Sample], list[Invalid]]:
    """Return the settings, the valid samples, and the invalid samples that are to be skipped."""
    refused = [f"{flag(name)} ({_REFUSED[name]})" for name in given(options, _REFUSED)]
    if unsupported := unsupported_flags(options) + refused:
        raise InputError(f"not supported: {', '.join(unsupported)}")
    settings = Settings(**given(options, Settings.model_fields))
    flags = given(options, [*_SAMPLE_FLAGS, *_FILE_FLAGS])
    return settings, *load_samples(options.input_files, flags, skip_invalid=settings.skip_invalid_samples)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s (-i FILE [FILE ...] | --prompt TEXT) -o DIR [flags]"
    parser.add_argument("-o", "--output-dir", type=Path, required=True, metavar="DIR")
    add_input_flags(parser)


def run(options: argparse.Namespace) -> int:
    settings, samples, skipped = read_input(options)
    from ...api import infer

    return 0 if infer(samples, options.output_dir, settings, skipped) else 1
