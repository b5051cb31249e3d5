"""Draws the pictures of docs/training.md: `python -m tools.draw_pico [CHECKPOINT [FOLDER]]`."""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image

from tests.support import ROOT
from tools.evaluate_pico import Studio, labels, scenes

CLIPS = ("a red circle moving right", "a green square moving up", "a blue triangle moving left")


def sheet(rows, path):
    """Rows of [3, height, width] pictures, with white between them."""
    padded = np.pad(np.array(rows), ((0, 0), (0, 0), (0, 0), (1, 1), (1, 1)), constant_values=255)
    Image.fromarray(np.block([[*row] for row in padded]).transpose(1, 2, 0).astype(np.uint8)).save(path, optimize=True)


def main(checkpoint="pico", folder=ROOT / "docs"):
    with TemporaryDirectory() as media:
        studio = Studio(checkpoint, Path(media))
        drawn = studio.clips({"model_mode": "text2image", "prompt": f"a {c} {s}"} for c, s, _ in labels(24))
        sheet(np.array(drawn)[:, :, 0].reshape(2, 12, 3, 64, 64), Path(folder, "pico-images.png"))
        made = studio.clips({"model_mode": "text2video", "prompt": text} for text in CLIPS)
        sheet([clip.swapaxes(0, 1) for clip in made], Path(folder, "pico-clips.png"))
        shown = scenes(2, wanders=True)
        made = studio.clips(map(studio.following, shown))
        rows = [x.swapaxes(0, 1) for scene, clip in zip(shown, made, strict=True) for x in (scene.render(), clip)]
        sheet(rows, Path(folder, "pico-actions.png"))


if __name__ == "__main__":
    main(*sys.argv[1:])
