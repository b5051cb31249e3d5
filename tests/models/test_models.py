"""Real weights under portable arithmetic. The four that download, 1 GB in all, need `--download`."""

import pytest
import torch

from regression import portable
from tests.models.cases import CASES, SEEDED
from tests.regression.portable.cases import Inputs
from tests.support import relative_error

NAMES = [pytest.param(name, marks=() if name.startswith("diffusers") else pytest.mark.download) for name in CASES]


@pytest.mark.parametrize("name", NAMES)
def test_golden(golden, device, name):
    with portable(), torch.no_grad():
        model, run = CASES[name](torch.float32, device)
        golden.inputs(weights=model)
        assert run(golden.seed(0) if name in SEEDED else 0) == golden


@pytest.mark.parametrize("name", NAMES)
@torch.no_grad()
def test_close_to_float64(name, device, record_property):
    def outputs(dtype):
        # The two arithmetics draw different random values, so the noise is given and sampled text is left out.
        noise = [Inputs(torch.float32, device)(1, 16, 2, 4, 6).to(dtype)] if name.startswith("diffusers") else []
        return {key: x for key, x in CASES[name](dtype, device)[1](0, *noise).items() if "sampled" not in key}

    expected = outputs(torch.float64)
    with portable():
        actual = outputs(torch.float32)
    for key, value in actual.items():
        if isinstance(value, str):
            assert value == expected[key]
        else:
            record_property(key, error := relative_error(value, expected[key]))
            assert error < 1e-4, key
