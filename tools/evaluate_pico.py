"""Measures a checkpoint on the shape world, through the inference engine.

The control is the same checkpoint with an untrained network. It keeps the trained VAE and vision encoder.
"""

import argparse
import json
import shutil
from collections.abc import Iterable, Iterator
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from numpy.random import RandomState
from PIL import Image

from cosmos_ref import Sample
from cosmos_ref.checkpoint.export import export_transformer
from cosmos_ref.checkpoint.seeded import seed_weights
from cosmos_ref.checkpoint.source import find_checkpoint
from cosmos_ref.model.network import Cosmos3
from cosmos_ref.outputs.encode import mp4
from cosmos_ref.train.world import COLOURS, DIRECTIONS, FPS, SHAPES, STRIDE, Scene, random_scene
from tests import pixels
from tests.support import engine_for

FIRST_SEED = 2_000_000
"""The trainer draws from other random streams: it seeds them with lists that start with its own seed."""
PUSHT = {"domain_name": "pusht"}
WORDINGS = ("A {} {}.", "{} {}", "Draw a {} {}", "please generate an image of a lovely {} {}!")
Request = dict[str, Any]
"""The fields of a `Sample`."""
Checks = Iterator[tuple[str, list[bool]]]
"""The name of each check, and whether each sample passed it."""


class Studio:
    """Runs samples on a checkpoint, with its own defaults, and writes their input media into `folder`."""

    def __init__(self, checkpoint: str | Path, folder: Path, **settings: Any) -> None:
        self.engine = engine_for([Sample.model_validate({"prompt": "any"})], checkpoint, **settings)
        self.folder = folder

    def run(self, requests: Iterable[Request]) -> list[dict[str, Any]]:
        """Return the outputs of each request. Each gets a seed of its own, unless it names one."""
        samples = [Sample.model_validate({"seed": FIRST_SEED + i} | fields) for i, fields in enumerate(requests)]
        batches = (self.engine.run_batch(samples[i : i + 25]) for i in range(0, len(samples), 25))
        return [result.outputs for batch in batches for result in batch]

    def clips(self, requests: Iterable[Request]) -> list[np.ndarray]:
        """Return the clip that each request generates: [3, frames, height, width], from 0 to 255."""
        return [(outputs["vision"] * 255).round().numpy() for outputs in self.run(requests)]

    def replies(self, question: str, paths: Iterable[Path]) -> list[str]:
        """Return the reasoner's reply to one question about each image or video."""
        asked = [{"model_mode": "reasoner", "prompt": question, "vision_path": path} for path in paths]
        return [outputs["reasoner_text"] for outputs in self.run(asked)]

    def _new_file(self, suffix: str) -> Path:
        return self.folder / f"{sum(1 for _ in self.folder.iterdir())}.{suffix}"

    def image(self, clip: np.ndarray) -> Path:
        """Save a clip's first frame as a PNG file."""
        path = self._new_file("png")
        Image.fromarray(clip[:, 0].transpose(1, 2, 0).astype(np.uint8)).save(path)
        return path

    def video(self, clip: np.ndarray) -> Path:
        """Save a clip as an MP4 file."""
        path = self._new_file("mp4")
        path.write_bytes(mp4((torch.from_numpy(clip) + 0.5) / 256, FPS, 10))
        return path

    def following(self, scene: Scene) -> Request:
        """Return the request to carry out a scene's actions from its first frame."""
        path = self._new_file("json")
        path.write_text(json.dumps(scene.actions.tolist()))
        return PUSHT | {
            "model_mode": "forward_dynamics",
            "vision_path": self.image(scene.render()),
            "action_path": path,
        }


def scenes(count: int, wanders: bool = False) -> list[Scene]:
    """Return random scenes, whose shapes have any size and place, unlike those of `grid_scene`."""
    return [random_scene(RandomState(FIRST_SEED + i), wanders) for i in range(count)]


def labels(count: int) -> list[tuple[str, str, str]]:
    """Return `count` triples of colour, shape and direction, cycling through every combination."""
    every = [(colour, shape, way) for way, shape, colour in product(DIRECTIONS, SHAPES, COLOURS)]
    return [every[i % len(every)] for i in range(count)]


def same(found: Iterable[object], wanted: Iterable[object]) -> list[bool]:
    """Compare two sequences item by item."""
    return [one == other for one, other in zip(found, wanted, strict=True)]


def ends_near(clip: np.ndarray, scene: Scene) -> bool:
    """Return whether the shape in a clip's last frame is within 4 pixels of where the scene ends."""
    place = pixels.centre(clip[:, -1])
    return place is not None and bool(np.linalg.norm(place - pixels.centre(scene.render()[:, -1])) <= 4)


def images(studio: Studio, count: int) -> Checks:
    """Check text2image, and that the reasoner can name what it drew."""
    colours, shapes, _ = zip(*labels(count), strict=True)
    kinds = [*zip(colours, shapes, strict=True)]
    drawn = studio.clips({"model_mode": "text2image", "prompt": "a {} {}".format(*kind)} for kind in kinds)
    yield "text2image: colour", same((pixels.colour(x[:, 0]) for x in drawn), colours)
    yield "text2image: shape", same((pixels.shape(x[:, 0]) for x in drawn), shapes)
    replies = studio.replies("What is in the picture?", map(studio.image, drawn))
    yield (
        "reasoner, on those images: the colour and shape asked for",
        same(replies, map("a {} {}".format, colours, shapes)),
    )
    texts = [WORDINGS[i // 12 % len(WORDINGS)].format(*kind) for i, kind in enumerate(kinds)]
    drawn = [x[:, 0] for x in studio.clips({"model_mode": "text2image", "prompt": text} for text in texts)]
    yield (
        "text2image, other wordings: colour and shape",
        same(((pixels.colour(x), pixels.shape(x)) for x in drawn), kinds),
    )


def clips(studio: Studio, count: int) -> Checks:
    """Check text2video."""
    colours, shapes, ways = zip(*labels(count), strict=True)
    made = studio.clips({"model_mode": "text2video", "prompt": "a {} {} moving {}".format(*x)} for x in labels(count))
    yield "text2video: direction", same(map(pixels.direction, made), ways)
    yield "text2video: colour of the last frame", same((pixels.colour(x[:, -1]) for x in made), colours)
    yield "text2video: shape of the last frame", same((pixels.shape(x[:, -1]) for x in made), shapes)


def answers(studio: Studio, count: int) -> Checks:
    """Check the reasoner on rendered images and videos."""
    shown = scenes(count)
    replies = studio.replies("What is in the picture?", (studio.image(scene.render()) for scene in shown))
    yield "reasoner, image: colour and shape", same(replies, (f"a {s.colour} {s.shape}" for s in shown))
    replies = studio.replies("Describe the video.", (studio.video(scene.render()) for scene in shown))
    named, ways = zip(*(reply.partition(" moving ")[::2] for reply in replies), strict=True)
    yield "reasoner, video: colour and shape", same(named, (f"a {s.colour} {s.shape}" for s in shown))
    yield "reasoner, video: direction", same(ways, (scene.direction for scene in shown))


def conditioned(studio: Studio, count: int) -> Checks:
    """Check the modes that are conditioned on an image, a video or actions."""
    shown, wandering = scenes(count), scenes(count, wanders=True)
    made = studio.clips({"vision_path": studio.image(s.render()), "prompt": f"moving {s.direction}"} for s in shown)
    yield "image2video: direction", same(map(pixels.direction, made), (scene.direction for scene in shown))
    made = studio.clips({"vision_path": studio.video(scene.render()[:, :5])} for scene in shown)
    yield "video2video: ends within 4 pixels", [*map(ends_near, made, shown)]
    made = studio.clips(map(studio.following, wandering))
    yield "forward_dynamics: ends within 4 pixels", [*map(ends_near, made, wandering)]
    read = studio.run(
        PUSHT | {"model_mode": "inverse_dynamics", "vision_path": studio.video(s.render())} for s in wandering
    )
    errors = ((x["action"].numpy() - s.actions).sum(0) * STRIDE for x, s in zip(read, wandering, strict=True))
    yield "inverse_dynamics: ends within 4 pixels", [bool(np.linalg.norm(error) <= 4) for error in errors]


CHECKS = {check.__name__: check for check in (images, clips, answers, conditioned)}


def untrained(checkpoint: str, folder: Path) -> Path:
    """Copy a checkpoint to `folder`, with seeded random weights in place of its trained network."""
    found = find_checkpoint(checkpoint)
    shutil.copytree(found.folder(), folder)
    network = Cosmos3(found.config)
    seed_weights(network, "untrained")
    export_transformer(network, folder / "transformer")
    return folder


def measure(checkpoint: str | Path, count: int, checks: Iterable[str] = CHECKS) -> dict[str, float]:
    """Return the share of `count` samples that pass each check."""
    with TemporaryDirectory() as media:
        studio = Studio(checkpoint, Path(media))
        return {name: float(np.mean(passed)) for check in checks for name, passed in CHECKS[check](studio, count)}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.evaluate_pico", description=__doc__)
    parser.add_argument("checkpoint", nargs="?", default="pico")
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--checks", nargs="+", choices=CHECKS, default=[*CHECKS])
    options = parser.parse_args()
    with TemporaryDirectory() as folder:
        both = (options.checkpoint, untrained(options.checkpoint, Path(folder, "untrained")))
        trained, control = (measure(checkpoint, options.count, options.checks) for checkpoint in both)
    print(f"| Check, on {options.count} seeds | Trained | Untrained |\n|---|---|---|")
    for name, share in trained.items():
        print(f"| {name} | {share:.1%} | {control[name]:.1%} |")


if __name__ == "__main__":
    main()
