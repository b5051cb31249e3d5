"""`cosmos-ref`. Exit status: 0 all held, 1 a failed sample or check, 2 bad flags or input."""

import argparse
import logging
import sys
from collections.abc import Sequence
from pathlib import Path

from pydantic import ValidationError

from regression import CheckpointError

from .checkpoint.source import find_checkpoint
from .errors import InputError, explain
from .flags import add_flags, add_other_flags, given, unsupported_flags
from .plan import choose_parts
from .samples.files import load_samples
from .samples.schema import Sample
from .settings import Settings

_SAMPLE_FLAGS = [name for name in Sample.model_fields if name not in ("name", "extra")]
_KEYS_FLAGS = ("checkpoint_path", "config_file", "experiment_overrides", "use_ema_weights", "dtype")


def _infer(options: argparse.Namespace) -> int:
    if unsupported := unsupported_flags(options):
        raise InputError(f"not supported: {', '.join(unsupported)}")
    settings = Settings(**given(options, Settings.model_fields))
    flags = given(options, _SAMPLE_FLAGS)
    samples, skipped = load_samples(options.input_files, flags, skip_invalid=options.skip_invalid_samples)
    from .infer import infer  # Imports torch, so only once the input is known to be good.

    return 0 if infer(samples, settings, options.output_dir.expanduser(), skipped) else 1


def _keys(options: argparse.Namespace) -> int:
    from .checkpoint.load import match_network, match_vae

    settings = Settings(**given(options, _KEYS_FLAGS) | ({"checkpoint_path": options.path} if options.path else {}))
    checkpoint = find_checkpoint(settings.checkpoint_path, settings.config_file)
    samples = [Sample(model_mode="reasoner", prompt="any")] if options.reasoner_only else []
    parts = choose_parts(samples, settings, checkpoint)
    reports = {"network": match_network(checkpoint, parts, settings.dtype, settings.use_ema_weights).report}
    # A DCP that borrows the published VAE is checked without downloading it.
    if parts.load_vision_tokenizer and (isinstance(checkpoint.assets, Path) or checkpoint.assets is checkpoint.weights):
        reports["vae"] = match_vae(checkpoint, settings.dtype).report
    for name, report in reports.items():
        print(f"{name}: {report}")
    return 0 if all(reports.values()) else 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="cosmos-ref", description="A reference implementation of Cosmos3 inference.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    infer = commands.add_parser(
        "infer",
        help="generate images and text",
        allow_abbrev=False,
        usage="%(prog)s (-i FILE [FILE ...] | --prompt TEXT) -o DIR [flags]",
    )
    infer.add_argument(
        "-i", "--input-files", nargs="+", action="extend", default=[], metavar="FILE", help="files or globs"
    )
    infer.add_argument("-o", "--output-dir", type=Path, required=True, metavar="DIR")
    infer.add_argument("--skip-invalid-samples", action=argparse.BooleanOptionalAction, default=False)
    add_flags(infer, "setup", Settings, Settings.model_fields)
    add_flags(infer, "sample fields, which override those of every file", Sample, _SAMPLE_FLAGS)
    add_other_flags(infer)
    infer.set_defaults(run=_infer)

    keys = commands.add_parser("keys", help="check a checkpoint's keys against the model, reading no tensor")
    keys.add_argument("path", nargs="?", help="the same as --checkpoint-path")
    keys.add_argument("--reasoner-only", action="store_true", help="check against the pruned model")
    add_flags(keys, "setup", Settings, _KEYS_FLAGS)
    keys.set_defaults(run=_keys)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    log, console = logging.getLogger("cosmos_ref"), logging.StreamHandler()
    console.setLevel(logging.INFO)
    log.addHandler(console)
    try:
        return options.run(options)
    except (InputError, CheckpointError, ValidationError, OSError) as error:
        print(f"cosmos-ref: {explain(error) if isinstance(error, ValidationError) else error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    finally:
        log.removeHandler(console)
