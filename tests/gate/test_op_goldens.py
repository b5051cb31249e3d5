"""The bits of the portable arithmetic itself, forward and backward. If one moves, its version must rise."""

import pytest
import torch

from regression import portable
from tests.regression.portable.cases import CASES, DTYPES, Inputs, draws, evaluate


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("group", CASES)
def test_ops(golden, device, group, dtype):
    seed = golden.seed(0)
    with portable():
        results = {
            name: evaluate(case, Inputs(DTYPES[dtype], device, seed, grad=True)) for name, case in CASES[group].items()
        }
    assert {name: torch.cat([x.flatten().float() for x in parts]) for name, parts in results.items()} == golden


def test_random(golden, device):
    with portable():
        assert draws(device, golden.seed(0)) == golden
