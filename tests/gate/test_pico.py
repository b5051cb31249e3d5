"""Portable goldens of the trained checkpoint. Each case also checks that the output is what was asked for."""

import numpy as np
import pytest

from cosmos_ref.train.world import Scene
from tests import pixels
from tools.evaluate_pico import Studio, ends_near

SCENE = Scene("blue", "square", 13, (22.5, 39), np.repeat([[1, 0], [0.4, -1]], 4, 0))


@pytest.fixture
def studio(golden, device, tmp_path):
    studio = Studio("pico", tmp_path, device=device, numerics="portable")
    golden.inputs(weights=studio.engine.weights)
    return studio


def generated(golden, studio, **fields):
    (outputs,) = studio.run([{"seed": golden.seed(0), **fields}])
    assert outputs == golden
    return outputs["vision"].numpy() * 255


def test_image(golden, studio):
    picture = generated(golden, studio, model_mode="text2image", prompt="a red circle")[:, 0]
    assert (pixels.colour(picture), pixels.shape(picture)) == ("red", "circle")


def test_clip(golden, studio):
    clip = generated(golden, studio, model_mode="text2video", prompt="A green square moving up.")
    assert (pixels.colour(clip[:, -1]), pixels.direction(clip)) == ("green", "up")


def test_actions(golden, studio):
    assert ends_near(generated(golden, studio, **studio.following(SCENE)), SCENE)


def test_reasoner(golden, studio):
    asked = {"model_mode": "reasoner", "prompt": "What is this?", "vision_path": studio.image(SCENE.render())}
    (outputs,) = studio.run([asked])
    assert outputs == golden
    assert outputs["reasoner_text"] == "a blue square"
