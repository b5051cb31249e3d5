"""A portable golden for every mode, in each family that has it. Media is lossless, so it decodes alike everywhere."""

import pytest

from regression.residency import bytes_by_module
from tests.media import EVERY_MODE
from tests.support import FAMILIES, distilled, engine_for


def check(golden, device, checkpoint, sample, **settings):
    engine = engine_for([sample], checkpoint, device=device, numerics="portable", dtype="float32", **settings)
    golden.inputs(weights=engine.weights, prompt=sample.prompt)
    golden.keys(engine.model)
    golden.memory(bytes_by_module(engine.resident()))
    assert engine.run(sample).outputs == golden


@pytest.mark.parametrize(("checkpoint", "mode"), EVERY_MODE)
def test_mode(golden, device, sample_of, checkpoint, mode):
    check(golden, device, checkpoint, sample_of(mode, seed=0 if "reasoner" in mode else golden.seed(0)))


@pytest.mark.parametrize("checkpoint", FAMILIES)
def test_distilled(golden, device, sample_of, checkpoint, tmp_path):
    check(golden, device, distilled(checkpoint, tmp_path), sample_of("image2video", seed=golden.seed(0)))


def test_diffusion_cache(golden, device, sample_of):
    sample = sample_of("wam", seed=golden.seed(0), num_steps=10)
    check(golden, device, "tiny-edge", sample, diffusion_cache=True)
