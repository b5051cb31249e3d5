"""Trains all of pico in DIR, and leaves it in DIR/pico. Run again, it goes on from where it stopped."""

import argparse
import logging
from pathlib import Path
from tempfile import TemporaryDirectory

from ...convert import convert
from ..settings import TrainSettings
from ..trainer import train
from .build import build

VAE_STEPS, ENCODER_STEPS, NETWORK_STEPS = 4000, 2000, 10000


def make_pico(folder: Path, fraction: float = 1.0) -> Path:
    vae_steps, encoder_steps, steps = (max(round(n * fraction), 1) for n in (VAE_STEPS, ENCODER_STEPS, NETWORK_STEPS))
    start, result = folder / "untrained", folder / "pico"
    folder.mkdir(parents=True, exist_ok=True)
    if not start.exists():
        with TemporaryDirectory(prefix=".partial-", dir=folder) as staging:
            build(built := Path(staging, "untrained"), vae_steps, encoder_steps)
            built.rename(start)
    rates = {"learning_rate": 2e-3, "muon_rate": 5e-3, "weight_decay": 0.02}
    settings = TrainSettings(checkpoint_path=start, steps=steps, dtype="float32", device="cpu", log_every=200, **rates)  # type: ignore[arg-type]
    trained = train(settings, folder / "run")
    if not result.exists():
        convert(trained.checkpoint, result, "published", config_file=start)
    return result


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m cosmos_ref.train.pico", description=__doc__)
    parser.add_argument("folder", type=Path, metavar="DIR")
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("cosmos_ref").setLevel(logging.INFO)
    print(make_pico(parser.parse_args().folder.expanduser().absolute()))
