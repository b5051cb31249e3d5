"""`--use-torch-compile` against the eager model, and the absence of host reads that CUDA graphs need."""

from dataclasses import replace

import pytest
import torch

from cosmos_ref import InputError, Settings
from cosmos_ref.generate.batching import run_batched
from cosmos_ref.generate.diffusion import denoise, run_tower
from cosmos_ref.generate.prompt_cache import PromptKVCache
from cosmos_ref.plan import resolve
from cosmos_ref.runtime.pipelines import DiffusionPipeline
from cosmos_ref.speed import compiled
from regression.trace import tracing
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


def logits(engine, samples):
    """Those of every token of a batch, and each reply."""
    seen = []
    with tracing() as trace:
        trace.on_stage = lambda name, value: seen.append(value.cpu()) if name.startswith("logits") else None
        replies = [result.outputs["token_ids"].tolist() for result in engine.run_batch(samples)]
    return torch.stack(seen), replies


def assert_decodes_alike(plain, fast, samples):
    (expected, replies), (actual, fast_replies) = logits(plain, samples), logits(fast, samples)
    assert fast_replies == replies and relative_error(actual, expected) < 1e-4, "compiled decoding differs from eager"


@pytest.mark.parametrize("checkpoint", FAMILIES)
def test_answers_of_mixed_length_come_from_one_graph(checkpoint, device, traced):
    batch = [question(prompt="red " * (i + 1), max_new_tokens=length) for i, length in enumerate((9, 1, 14, 3))]
    settings = {"dtype": "float32", "device": device}
    plain, fast = (engine_for(batch, checkpoint, use_torch_compile=x, **settings) for x in (False, True))
    for samples in (batch, batch[::-1]):  # The second batch takes over the slots of the first.
        assert_decodes_alike(plain, fast, samples)
    assert len(traced) == 1


def test_slots_grow_with_a_longer_prompt(device, traced):
    plain, fast = (engine_for([question()], dtype="float32", device=device, use_torch_compile=x) for x in (False, True))
    for words in (1, 118):  # The second reply crosses the 256th slot.
        assert_decodes_alike(plain, fast, [question(prompt="red " * words, max_new_tokens=24)])
    assert len(traced) == 2


@pytest.mark.gpu
@pytest.mark.parametrize("flag", ["use_torch_compile", "use_cuda_graphs"])
def test_generated_cuda_code_agrees(flag):
    pytest.importorskip("triton", reason="NOT RUN: needs Triton")
    plain, fast = (engine_for([], dtype="float32", device="cuda", **{flag: x}) for x in (False, True))
    assert_decodes_alike(plain, fast, [question(), question(prompt="red", max_new_tokens=5)])
    assert relative_error(*(engine.run(image()).outputs["latents"] for engine in (fast, plain))) < 1e-4


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_sizes_and_prompts_share_a_graph(dtype, traced):
    fast = engine_for([image()], dtype=dtype, use_torch_compile=True)
    for sample in (image(), image(prompt="a longer prompt than that", aspect_ratio="4,3")):
        assert torch.equal(fast.run(sample).outputs["latents"], run(sample, dtype=dtype)["latents"])
    assert len(traced) == 1


@pytest.mark.parametrize("mode", ["text2video", "image2video", "wam", "sound"])
def test_a_step_reads_nothing_back_to_the_host(mode, sample_of):
    """A tensor on the meta device has no values, so any read of one raises."""
    engine = engine_for([sample := sample_of(mode, normalize_cfg=True)], "tiny-nano")
    sample = resolve(sample, engine.plan.checkpoint)
    prompt, steps = engine.components.prompter(sample), []
    items = DiffusionPipeline(engine.components, PromptKVCache(engine.model)).conditioning_items(sample, prompt)
    items = [replace(item, given=item.given.to("meta")) for item in items]
    model = engine.model.to("meta")
    job = denoise(model, sample, prompt.ids, PromptKVCache(model), items, lambda: steps.append(1))
    (latents,) = run_batched([job], lambda asks: run_tower(model, asks, [[0], [1]]))
    assert len(steps) == sample.num_steps and latents[0].is_meta


def test_what_cannot_be_compiled_is_refused():
    with pytest.raises(ValueError, match="portable arithmetic cannot be compiled"):
        Settings(use_torch_compile=True, numerics="portable")
    with pytest.raises(InputError, match="--use-cuda-graphs needs a CUDA device"):
        engine_for([image()], use_cuda_graphs=True)
