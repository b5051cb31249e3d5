"""Train every part of pico in DIR, and write the result to DIR/pico. A second run resumes where the first stopped."""

import argparse
import logging
from math import ceil
from pathlib import Path
from typing import Any

from ...checkpoint.export import staged
from ...convert import convert
from ..settings import TrainSettings
from ..trainer import train
from .build import build

VAE_STEPS, ENCODER_STEPS = 4000, 2000
ROUNDS: dict[str, dict[str, Any]] = {  # Each starts from the EMA weights of the one before, and has scenes of its own.
    "draft": {"steps": 10000, "learning_rate": 2e-3, "muon_rate": 5e-3},
    "pico": {"steps": 3000, "learning_rate": 1e-3, "muon_rate": 2.5e-3, "seed": 1, "image_share": 0},
}
_SHARED: dict[str, Any] = {"weight_decay": 0.02, "dtype": "float32", "device": "cpu", "log_every": 200}


def make_pico(folder: Path, fraction: float = 1.0) -> Path:
    """Run each unfinished stage, and return the final checkpoint's folder. `fraction` scales every stage's steps."""
    start = folder / "untrained"
    if not start.exists():
        with staged(start) as built:
            build(built, ceil(VAE_STEPS * fraction), ceil(ENCODER_STEPS * fraction))
    for name, fields in ROUNDS.items():
        if not (result := folder / name).exists():
            options = _SHARED | fields | {"steps": ceil(fields["steps"] * fraction)}
            settings = TrainSettings(checkpoint_path=str(start), **options)
            convert(train(settings, folder / f"{name}-run").checkpoint, result, "published", config_file=start)
        start = result
    return start


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m cosmos_ref.train.pico", description=__doc__)
    parser.add_argument("folder", type=Path, metavar="DIR")
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("cosmos_ref").setLevel(logging.INFO)
    print(make_pico(parser.parse_args().folder.expanduser().absolute()))
