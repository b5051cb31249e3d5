"""The faster forms compute what the plain ones do, on processors with and without bfloat16 instructions."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from cosmos_ref.checkpoint.seeded import seed_weights
from cosmos_ref.speed import attention, few_rows, layers
from regression import digest, portable
from tests.support import engine_for, image, python

pytestmark = pytest.mark.usefixtures("no_gradients")
has_instructions = pytest.mark.skipif(
    not torch.cpu.get_capabilities().get("avx512_bf16"), reason="NOT RUN: needs AVX-512 with bfloat16"
)


@pytest.fixture
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(params=[pytest.param(True, marks=has_instructions), False], ids=["bfloat16", "widened"])
def either_processor(request, monkeypatch):
    monkeypatch.setattr(layers, "has_bfloat16_instructions", lambda: request.param)


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).bfloat16()


def faster(module):
    seed_weights(module.bfloat16().requires_grad_(False), "speed")
    layers.accelerate(result := copy.deepcopy(module))
    assert type(result) is not type(module)
    return result


def assert_rounded_once(actual, exact):
    """Half a unit in bfloat16's last place, and a float32 sum's error. A sum kept in bfloat16 is far outside."""
    assert actual.dtype is torch.bfloat16
    torch.testing.assert_close(actual.double(), exact, rtol=2**-8, atol=float(exact.abs().max()) * 1e-5)


@pytest.mark.usefixtures("either_processor")
@pytest.mark.parametrize("rows", [0, 1, 2, 5, 8, 9, 16, 17, 64])
@pytest.mark.parametrize(("inputs", "outputs", "bias"), [(1030, 1028, False), (1024, 4100, True), (1025, 1026, False)])
def test_linear(rows, inputs, outputs, bias):
    fast, x = faster(plain := nn.Linear(inputs, outputs, bias)), noise(rows, inputs + 1)[:, 1:]
    if rows:
        assert_rounded_once(fast(x), plain.double()(x.double()))
    assert fast(x).shape == (rows, outputs)


@pytest.mark.usefixtures("either_processor")
def test_a_changed_weight_counts_at_once():
    fast, x = faster(nn.Linear(1024, 1024, bias=False)), noise(1, 1024)
    before = fast(x)
    fast.weight.data *= 2
    assert torch.equal(fast(x), 2 * before)
    fast.weight.data = noise(1024 * 1024 + 1)[1:].view(1024, 1024)  # It does not start on a word.
    assert_rounded_once(fast(x), F.linear(x.double(), fast.weight.double()))


def test_gradients_still_flow():
    fast = faster(nn.Linear(1024, 1024)).requires_grad_()
    with torch.enable_grad():
        fast(x := noise(1, 1024)).sum().backward()
    assert torch.equal(fast.weight.grad[5], x[0])


def test_the_kernel_refuses_another_width():
    with pytest.raises(ValueError, match="cannot apply a weight of shape"):
        few_rows.product(noise(1, 8), noise(4, 16))


def test_the_kernel_leaves_the_thread_count_and_ignores_it():
    code = """import torch; from cosmos_ref.speed.few_rows import product
torch.set_num_threads(1); x = torch.randn(64, 512).bfloat16(); one = product(x[:3], x)
assert torch.get_num_threads() == 1; torch.set_num_threads(64); print(torch.equal(one, product(x[:3], x)))"""
    assert python("-c", code).strip() == "True"


@pytest.mark.usefixtures("either_processor")
def test_conv2d():
    fast, x = faster(plain := nn.Conv2d(8, 6, 3, 2, 1)), noise(2, 8, 9, 7)
    assert_rounded_once(fast(x), plain.double()(x.double()))


@pytest.mark.usefixtures("either_processor")
@pytest.mark.parametrize(("frames", "cached"), [(1, 0), (1, 1), (1, 2), (2, 0), (4, 1), (4, 2)])
@pytest.mark.parametrize(("kernel", "padding"), [(3, 1), ((3, 1, 1), (1, 0, 0)), (1, 0)])
def test_causal_convolution(frames, cached, kernel, padding):
    from diffusers.models.autoencoders.autoencoder_kl_wan import WanCausalConv3d

    fast = faster(plain := WanCausalConv3d(8, 6, kernel, padding=padding))
    given = [noise(1, 8, count, 5, 7) for count in (frames, cached) if count]
    assert_rounded_once(fast(*given), plain.double()(*(x.double() for x in given)))


@has_instructions
@pytest.mark.parametrize(("queries", "keys"), [(70, 600), (300, 333)])
def test_attention_is_as_exact_as_the_fused_kernel(queries, keys, monkeypatch):
    monkeypatch.setattr(attention, "_pays", lambda: True)
    q, (k, v) = 4 * noise(queries, 6, 32).transpose(0, 1), noise(2, 2, keys, 32)  # Sharp, so that scores' bits count.
    exact, fused = attention.attention(q.double(), k.double(), v.double()), attention.attention(q, k, v)
    assert not torch.equal(ours := attention.in_blocks(q, k, v), fused)
    assert (ours - exact).norm() < 1.5 * (fused - exact).norm()
    with portable():
        assert torch.equal(attention.in_blocks(q, k, v), attention.attention(q, k, v))


@pytest.mark.usefixtures("either_processor")
def test_portable_arithmetic_sees_the_plain_ops():
    fast, x = faster(plain := nn.Linear(1024, 1024)), noise(2, 1024)
    native = engine_for([image()], dtype="bfloat16")
    with portable():
        assert torch.equal(fast(x), plain(x))
        outputs = native.run(image(resolution="64")).outputs
    assert digest(outputs) == digest(
        engine_for([image()], dtype="bfloat16", numerics="portable").run(image(resolution="64")).outputs
    )
