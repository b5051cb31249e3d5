"""Models are built on the meta device, so a tensor that is in no checkpoint would be left without values."""

import pytest
from torch import nn

from regression import find_unfilled
from tests.support import FAMILIES, engine_for


@pytest.mark.parametrize("checkpoint", FAMILIES)
def test_loading_fills_every_tensor(device, sample_of, checkpoint):
    samples = [sample_of("reasoner_image"), sample_of("sound" if checkpoint == "tiny-nano" else "text2video")]
    unfilled = find_unfilled(lambda: nn.ModuleDict(engine_for(samples, checkpoint, device=device).resident()))
    assert not unfilled, unfilled
