"""Draws the pictures of docs/training.md."""

import argparse
from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image

from tests.support import ROOT
from tools.evaluate_pico import Studio, labels, scenes

CLIPS = ("a red circle moving right", "a green square moving up", "a blue triangle moving left")


def sheet(rows: Iterable[np.ndarray], path: Path) -> None:
    """Save a grid of pictures with white between them. Each row is [pictures, 3, height, width]."""
    padded = np.pad(np.array([*rows]), ((0, 0), (0, 0), (0, 0), (1, 1), (1, 1)), constant_values=255)
    grid = np.block([[*row] for row in padded])
    Image.fromarray(grid.transpose(1, 2, 0).astype(np.uint8)).save(path, optimize=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.draw_pico", description=__doc__)
    parser.add_argument("checkpoint", nargs="?", default="pico")
    parser.add_argument("folder", nargs="?", type=Path, default=ROOT / "docs", help="where to save; default: docs/")
    options = parser.parse_args()
    with TemporaryDirectory() as media:
        studio = Studio(options.checkpoint, Path(media))
        prompts = [f"a {colour} {shape}" for colour, shape, _ in labels(24)]
        drawn = studio.clips({"model_mode": "text2image", "prompt": text} for text in prompts)
        sheet(np.array(drawn)[:, :, 0].reshape(2, 12, 3, 64, 64), options.folder / "pico-images.png")
        made = studio.clips({"model_mode": "text2video", "prompt": text} for text in CLIPS)
        sheet([clip.swapaxes(0, 1) for clip in made], options.folder / "pico-clips.png")
        shown = scenes(2, wanders=True)
        made = studio.clips(map(studio.following, shown))
        rows = []
        for scene, clip in zip(shown, made, strict=True):  # The true clip goes above the generated one.
            rows += [scene.render().swapaxes(0, 1), clip.swapaxes(0, 1)]
        sheet(rows, options.folder / "pico-actions.png")


if __name__ == "__main__":
    main()
