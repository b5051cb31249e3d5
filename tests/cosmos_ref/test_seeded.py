"""Promises about seeds that no output depends on. In the gate they would raise an alarm at a harmless change."""

import pytest
import torch
from safetensors.torch import load_file

from cosmos_ref.checkpoint import seeded
from cosmos_ref.checkpoint.source import EMBEDDED, find_checkpoint
from regression import digest
from tests.support import FAMILIES, question, run


@pytest.mark.parametrize("name", FAMILIES)
def test_embedded_weights_are_what_the_builder_makes(name, tmp_path):
    seeded.build(seeded.CONFIGS[name], tmp_path, name)
    assert find_checkpoint(tmp_path).config == find_checkpoint(name).config
    for part in ("transformer", "vae"):
        file = f"{part}/diffusion_pytorch_model.safetensors"
        stored = load_file(EMBEDDED / name / file)
        assert digest(load_file(tmp_path / file)) == digest(stored)
        assert all(len(tensor.unique()) > 1 for tensor in stored.values())


@pytest.mark.parametrize("numerics", ["native", "portable"])
def test_sampling_leaves_the_global_generator_alone(numerics):
    state = torch.get_rng_state()
    run(question(do_sample=True), numerics=numerics)
    assert torch.equal(state, torch.get_rng_state())
