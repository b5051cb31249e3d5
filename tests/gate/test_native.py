"""The fast path: close to portable arithmetic on every machine, and equal to its own golden where there is one."""

import pytest
import torch

from regression import check_native
from tests.support import FAMILIES, engine_for, image, question

SAMPLES = {"text2image": image(), "reasoner": question()}
pytestmark = [pytest.mark.parametrize("mode", SAMPLES), pytest.mark.parametrize("checkpoint", FAMILIES)]


@pytest.fixture
def one_thread():
    """The thread count is part of the environment, and would follow the number of workers."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def test_native_golden(golden, one_thread, device, checkpoint, mode):
    engine = engine_for([sample := SAMPLES[mode]], checkpoint, device=device, dtype="float32")
    golden.inputs(weights=engine.weights, prompt=sample.prompt)
    assert engine.run(sample).outputs == golden.native(device)


def test_native_is_within_tolerance_of_portable(device, checkpoint, mode):
    engine = engine_for([sample := SAMPLES[mode]], checkpoint, device=device, dtype="float32")
    report = check_native(lambda: engine.run(sample).outputs, tolerance=1e-4)
    assert report.ok, str(report)
    assert report.error > 0  # Otherwise one arithmetic ran twice.
