"""`cosmos-ref keys`."""

import argparse
from pathlib import Path

from ...checkpoint.source import find_checkpoint
from ...plan import choose_parts
from ...samples.schema import Sample
from ...settings import Settings
from ..flags import add_flags, given

HELP = "check a checkpoint's keys against the model, reading no tensor"
_FLAGS = ("checkpoint_path", "config_file", "experiment_overrides", "use_ema_weights", "dtype")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", nargs="?", help="the same as --checkpoint-path")
    parser.add_argument("--reasoner-only", action="store_true", help="check against the pruned model")
    add_flags(parser, "setup", Settings, _FLAGS)


def run(options: argparse.Namespace) -> int:
    from ...checkpoint.load import match_network, match_vae

    settings = Settings(**given(options, _FLAGS) | ({"checkpoint_path": options.path} if options.path else {}))
    checkpoint = find_checkpoint(settings.checkpoint_path, settings.config_file)
    samples = [Sample(model_mode="reasoner", prompt="any")] if options.reasoner_only else []
    parts = choose_parts(samples, settings, checkpoint)
    reports = {"network": match_network(checkpoint, parts, settings.dtype, settings.use_ema_weights).report}
    # If a DCP borrows the published VAE, only its network is checked, so that the VAE is not downloaded.
    has_own_vae = isinstance(checkpoint.assets, Path) or checkpoint.assets is checkpoint.weights
    if parts.load_vision_tokenizer and has_own_vae:
        reports["vae"] = match_vae(checkpoint, settings.dtype).report
    for name, report in reports.items():
        print(f"{name}: {report}")
    return 0 if all(reports.values()) else 1
