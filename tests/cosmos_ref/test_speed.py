"""The checks of the fast path that are too slow for the gate, since they compile or start a process."""

import shutil

import pytest

from tests.gate.test_compiled import assert_decodes_alike
from tests.support import engine_for, image, python, question, relative_error


def test_the_kernel_leaves_the_thread_count_and_ignores_it():
    code = """import torch; from cosmos_ref.speed.few_rows import product
torch.set_num_threads(1); x = torch.randn(64, 512).bfloat16(); one = product(x[:3], x)
assert torch.get_num_threads() == 1; torch.set_num_threads(64); print(torch.equal(one, product(x[:3], x)))"""
    assert python("-c", code).strip() == "True"


@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch", "ignore::FutureWarning:torch")
@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
def test_generated_code_agrees():
    plain, fast = (engine_for([], dtype="float32", use_torch_compile=x) for x in (False, True))
    assert relative_error(*(engine.run(image()).outputs["latents"] for engine in (fast, plain))) < 1e-4
    assert_decodes_alike(plain, fast, [question()])
