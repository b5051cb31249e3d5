"""A procedural world: one coloured shape that moves on plain grey. It draws the same pixels on every machine."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import torch
from numpy.random import RandomState
from torch import Tensor

SIZE, FRAMES, FPS = 64, 9, 12
GREY = (128, 128, 128)
COLOURS = {"red": (225, 40, 40), "green": (40, 200, 60), "blue": (40, 70, 230), "yellow": (235, 220, 40)}
SHAPES = ("circle", "square", "triangle")
DIRECTIONS = {"left": (-1, 0), "right": (1, 0), "up": (0, -1), "down": (0, 1)}
STRIDE = 2.5
"""The pixels that an action of 1 moves the shape by, from one frame to the next."""


@dataclass(frozen=True)
class Scene:
    """One shape and its motion over a clip."""

    colour: str
    shape: str
    radius: float
    start: tuple[float, float]
    """The shape's centre in the first frame, as (x, y) in pixels from the top left."""
    actions: np.ndarray
    """The (x, y) move after each frame, as [frames - 1, 2] with values from -1 to 1."""
    direction: str | None = None
    """A key of `DIRECTIONS`, or None if the shape wanders."""

    def path(self) -> np.ndarray:
        """Return the shape's centre in each frame, as [frames, 2]."""
        return _offsets(self.actions) + self.start

    def render(self) -> np.ndarray:
        """Draw the clip as uint8 [3, frames, SIZE, SIZE]. Edges are smoothed over one pixel."""
        x, y = ((np.arange(SIZE) + 0.5 - centre[:, None]).astype(np.float32) for centre in self.path().T)
        cover = np.clip(0.5 - _distance(self.shape, x[:, None, :], y[:, :, None], self.radius), 0, 1)
        ink, paper = (np.array(rgb, np.float32).reshape(3, 1, 1, 1) for rgb in (COLOURS[self.colour], GREY))
        return np.rint(paper + (ink - paper) * cover).astype(np.uint8)


def _offsets(actions: np.ndarray) -> np.ndarray:
    return np.concatenate((np.zeros((1, 2)), np.cumsum(actions * STRIDE, 0)))


def _distance(shape: str, x: np.ndarray, y: np.ndarray, radius: float) -> np.ndarray:
    """Return each point's signed distance outside the outline. Each shape fits in a square of twice the radius."""
    if shape == "circle":
        return np.sqrt(x * x + y * y) - radius
    if shape == "square":
        return np.maximum(abs(x), abs(y)) - 0.9 * radius
    return np.maximum((2 * abs(x) - y - radius) * 0.4472136, y - radius)


def choose(random: RandomState, options: Collection[str]) -> str:
    return list(options)[random.randint(len(options))]


def random_scene(random: RandomState, wanders: bool = False, direction: str | None = None) -> Scene:
    """Draw a scene whose shape stays in view. It moves along an axis, or `wanders` on any heading with one turn."""
    steps = FRAMES - 1
    if wanders:
        turn, direction = random.randint(2, steps + 1), None
        actions = np.repeat(random.uniform(-1, 1, (2, 2)), (turn, steps - turn), 0)
    else:
        direction = direction or choose(random, DIRECTIONS)
        actions = np.tile(np.multiply(DIRECTIONS[direction], random.uniform(0.7, 1)), (steps, 1))
    radius, offsets = random.uniform(11, 15), _offsets(actions)
    x, y = random.uniform(radius + 1 - offsets.min(0), SIZE - radius - 1 - offsets.max(0))
    return Scene(choose(random, COLOURS), choose(random, SHAPES), radius, (x, y), actions, direction)


def grid_scene(random: RandomState, direction: str) -> Scene:
    """Draw a scene whose fixed-size shape moves two cells on a 5x5 grid. These are few enough to learn in minutes."""
    heading = np.array(DIRECTIONS[direction])
    x, y = 16 + 8 * random.randint(np.maximum(-2 * heading, 0), 5 - np.maximum(2 * heading, 0))
    actions = np.tile(heading * (2 / STRIDE), (FRAMES - 1, 1))
    return Scene(choose(random, COLOURS), choose(random, SHAPES), 14, (x, y), actions, direction)


def as_pixels(clips: list[np.ndarray]) -> Tensor:
    """Stack rendered clips into one float32 batch with values from -1 to 1."""
    return torch.from_numpy(np.stack(clips).astype(np.float32) / np.float32(127.5) - 1)
