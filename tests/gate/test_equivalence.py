"""An optimisation changes no byte. Each check shows that it took effect, and has a control that must differ."""

import gc

import pytest
import torch

from cosmos_ref.model import attention
from regression import digest
from regression.trace import tracing
from tests.support import FAMILIES, engine_for, image, question, relative_error, run

pytestmark = pytest.mark.parametrize("checkpoint", FAMILIES)


def traced(engine, sample):
    with tracing() as trace:
        return digest(engine.run(sample).outputs), trace.stages


def size(engine):
    return sum(p.numel() for p in engine.model.parameters())


@pytest.mark.parametrize("numerics", ["native", "portable"])
@pytest.mark.parametrize("do_sample", [False, True])
def test_pruned_equals_full(checkpoint, device, numerics, do_sample):
    sample = question(do_sample=do_sample)
    pruned, full = (engine_for([sample], checkpoint, device=device, numerics=numerics, prune=p) for p in (True, False))
    assert size(pruned) < size(full) / 2
    assert list(pruned.weights) == ["reasoner"] and "vae" in full.weights
    assert traced(pruned, sample) == traced(full, sample)
    full.model.reasoner.norm.weight[0] *= 2
    assert traced(pruned, sample) != traced(full, sample)


def forwards(engine):
    """Filled with (tokens, text length of each branch) for every forward of the generation tower."""
    seen = []

    def note(_, arguments):
        tokens, attend = arguments
        seen.append((len(tokens), [branch.text.keys[0].shape[1] for branch in attend.branches]))

    engine.model.generator.register_forward_pre_hook(note)
    return seen


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_batched_cfg_equals_sequential(checkpoint, device, dtype):
    sample = image(guidance_interval=(500, 1000), normalize_cfg=True)  # The last of the four steps is not guided.
    settings = {"device": device, "numerics": "portable", "dtype": dtype}
    sequential, batched = (
        engine_for([sample], checkpoint, **settings),
        engine_for([sample], checkpoint, use_batched_cfg=True, **settings),
    )
    one_by_one, together = forwards(sequential), forwards(batched)
    assert traced(batched, sample) == traced(sequential, sample), "batched differs from sequential"
    (_, [long]), (_, [short]) = one_by_one[:2]
    assert long > short
    assert one_by_one == [(64, [long]), (64, [short])] * 3 + [(64, [long])]
    doubled = [(128, [long, short])] * 3 + [(64, [long])]
    assert together == doubled, "--use-batched-cfg changed nothing that it should have"


def test_control_a_batch_that_shares_one_prompt_differs(checkpoint, device, monkeypatch):
    settings = {"device": device, "numerics": "portable"}
    expected = digest(run(image(), checkpoint, **settings))
    joint = attention.JointAttention
    monkeypatch.setattr(
        "cosmos_ref.model.network.JointAttention", lambda branches: joint([branches[0]] * len(branches))
    )
    assert digest(run(image(), checkpoint, **settings)) == expected
    assert digest(run(image(), checkpoint, use_batched_cfg=True, **settings)) != expected


def test_text_is_encoded_once_for_each_prompt(checkpoint, device):
    engine, calls = engine_for([image()], checkpoint, device=device), []
    engine.model.reasoner.register_forward_hook(lambda *_: calls.append(1))
    engine.run(image(num_steps=5))
    assert len(calls) == 2


@pytest.mark.parametrize("batched", [False, True])
def test_native_is_close_to_portable(checkpoint, device, batched):
    native = run(image(), checkpoint, device=device, dtype="float32", use_batched_cfg=batched)
    exact = run(image(), checkpoint, device=device, dtype="float32", numerics="portable")
    rough = run(image(), checkpoint, device=device, dtype="bfloat16")
    for name in ("latents", "vision"):
        assert relative_error(native[name], exact[name]) < 1e-4 < relative_error(rough[name], exact[name])


@pytest.mark.gpu
@pytest.mark.parametrize("sample", [image(), question(do_sample=True)], ids=["image", "text"])
def test_cuda_gives_the_bytes_of_the_cpu(checkpoint, sample):
    on_gpu, on_cpu = (engine_for([sample], checkpoint, device=name, numerics="portable") for name in ("cuda", "cpu"))
    assert on_gpu.model.lm_head.weight.is_cuda
    assert traced(on_gpu, sample) == traced(on_cpu, sample)


@pytest.mark.gpu
def test_pruning_frees_gpu_memory(checkpoint):
    def allocated(prune):
        gc.collect()
        before = torch.cuda.memory_allocated()
        engine = engine_for([question()], checkpoint, device="cuda", prune=prune)
        return torch.cuda.memory_allocated() - before, engine

    (pruned, small), (full, large) = allocated(True), allocated(False)
    assert full - pruned >= 2 * (size(large) - size(small))  # Two bytes for each bfloat16 weight.


def test_a_batch_equals_its_samples_one_by_one(checkpoint, device, sample_of):
    samples = [
        sample_of("wam", num_steps=2),
        question(max_new_tokens=3),
        image(resolution="64", num_steps=3, guidance=1, seed=4),
        sample_of("reasoner_video", max_new_tokens=5, do_sample=True),
    ]
    engine = engine_for(samples, checkpoint, device=device, numerics="portable")
    alone, calls = [digest(engine.run(sample).outputs) for sample in samples], forwards(engine)
    tokens = []
    engine.model.lm_head.register_forward_hook(lambda _, x, __: tokens.append(len(x[0])))
    assert [digest(result.outputs) for result in engine.run_batch(samples)] == alone
    assert [len(texts) for _, texts in calls] == [2, 1, 2, 1, 1] and tokens == [1, 1, 2, 2, 1, 1]
