"""`--use-torch-compile` on CPU, and the absence of host reads that CUDA graphs need."""

import shutil
from dataclasses import replace

import pytest
import torch

from cosmos_ref import InputError, Settings
from cosmos_ref.generate.batching import together
from cosmos_ref.generate.diffusion import denoise, run_tower
from cosmos_ref.generate.texts import Texts
from cosmos_ref.plan import resolve
from cosmos_ref.speed import compiled
from tests.support import FAMILIES, engine_for, image, question, relative_error, run

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:torch", "ignore::FutureWarning:torch")


@pytest.fixture
def traced(monkeypatch):
    """The graphs that were traced. They run without generated code, which takes a minute to build."""
    graphs, compile_ = [], torch.compile

    def backend(graph, _):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    monkeypatch.setattr(compiled.torch, "compile", lambda f, options, **how: compile_(f, backend=backend, **how))
    return graphs


@pytest.mark.parametrize("checkpoint", FAMILIES)
def test_answers_of_mixed_length_come_from_one_graph(checkpoint, traced):
    batch = [question(prompt="red " * (i + 1), max_new_tokens=length) for i, length in enumerate((9, 1, 14, 3))]
    plain, fast = (engine_for(batch, checkpoint, dtype="float32", use_torch_compile=x) for x in (False, True))
    for samples in (batch, batch[::-1]):  # The second batch takes over the slots of the first.
        for expected, actual in zip(plain.run_batch(samples), fast.run_batch(samples), strict=True):
            assert torch.equal(actual.outputs["token_ids"], expected.outputs["token_ids"])
    assert len(traced) == 1


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_sizes_and_prompts_share_a_graph(dtype, traced):
    fast = engine_for([image()], dtype=dtype, use_torch_compile=True)
    for sample in (image(), image(prompt="a longer prompt than that", aspect_ratio="4,3")):
        assert torch.equal(fast.run(sample).outputs["latents"], run(sample, dtype=dtype)["latents"])
    assert len(traced) == 1


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
def test_generated_code_agrees():
    fast = engine_for([image()], dtype="float32", use_torch_compile=True)
    assert relative_error(fast.run(image()).outputs["latents"], run(image(), dtype="float32")["latents"]) < 1e-4


@pytest.mark.parametrize("mode", ["text2video", "image2video", "wam", "sound"])
def test_a_step_reads_nothing_back_to_the_host(mode, sample_of):
    """A tensor on the meta device has no values, so any read of one raises."""
    engine = engine_for([sample := sample_of(mode, normalize_cfg=True)], "tiny-nano")
    sample = resolve(sample, engine.plan.checkpoint)
    prompt, steps = engine.prompter(sample), []
    items = [replace(item, given=item.given.to("meta")) for item in engine._items(sample, prompt)]
    model = engine.model.to("meta")
    job = denoise(model, sample, prompt.ids, Texts(model), items, lambda: steps.append(1))
    (latents,) = together([job], lambda asks: run_tower(model, asks, [[0], [1]]))
    assert len(steps) == sample.num_steps and latents[0].is_meta


def test_what_cannot_be_compiled_is_refused():
    with pytest.raises(ValueError, match="portable arithmetic cannot be compiled"):
        Settings(use_torch_compile=True, numerics="portable")
    with pytest.raises(InputError, match="--use-cuda-graphs needs a CUDA device"):
        engine_for([image()], use_cuda_graphs=True)
