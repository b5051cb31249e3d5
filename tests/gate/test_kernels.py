"""The faster forms compute what the plain ones do, on processors with and without bfloat16 instructions."""

import copy
from functools import cache

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from cosmos_ref.checkpoint.seeded import seed_weights
from cosmos_ref.speed import attention, few_rows, layers
from regression import digest, portable
from regression.portable import is_active
from tests.support import engine_for, image, relative_error, run

pytestmark = pytest.mark.usefixtures("no_gradients")
HAS_INSTRUCTIONS = layers.has_bfloat16_instructions()


@pytest.fixture
def no_gradients():
    with torch.no_grad():
        yield


def in_float32(function):
    """What bfloat16 instructions compute: a float32 sum that is rounded once."""

    def call(*arguments, out=None):
        if arguments[0].dtype is not torch.bfloat16 or is_active() or torch.is_grad_enabled():
            return function(*arguments, **({} if out is None else {"out": out}))
        result = function(*(x.float() if torch.is_tensor(x) else x for x in arguments)).bfloat16()
        return result if out is None else out.copy_(result)

    return call


@pytest.fixture(params=["real"] * HAS_INSTRUCTIONS + ["emulated", "absent"])
def instructions(request, monkeypatch):
    """Each branch runs on any processor. Where it needs instructions, stand-ins compute what they would."""
    pytest.importorskip("numba", reason="NOT RUN: needs numba")
    monkeypatch.setattr(layers, "has_bfloat16_instructions", lambda: request.param != "absent")
    monkeypatch.setattr(attention, "_is_faster", lambda: request.param != "absent")
    if request.param == "emulated":
        for owner, name in ((F, "linear"), (F, "conv2d"), (F, "conv3d"), (torch, "mm")):
            monkeypatch.setattr(owner, name, in_float32(getattr(owner, name)))
    if not torch.backends.mkldnn.is_available():
        monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", lambda x, keys, *_: x @ keys.T, raising=False)
    return request.param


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


@cache
def linear_pair(inputs, outputs, bias):
    return faster(plain := nn.Linear(inputs, outputs, bias)), plain.double()


@pytest.mark.parametrize(
    ("shape", "takes_kernel"),
    [
        ((1030, 1028, False), True),
        ((1024, 4100, True), True),  # It is widened in two blocks.
        ((1025, 1028, False), False),
        ((1024, 1026, False), False),
        ((64, 48, True), False),
    ],
    ids=str,
)
def test_linear(instructions, shape, takes_kernel, monkeypatch):
    (fast, plain), seen, product = linear_pair(*shape), [], few_rows.product
    monkeypatch.setattr(few_rows, "product", lambda x, weight: seen.append(len(x)) or product(x, weight))
    counts = [0, 1, 2, 5, 8, 9, 16, 17, 32, 1030 if shape[0] == 64 else 64]
    for rows in counts:
        x = noise(rows, shape[0] + 1)[:, 1:]
        actual = fast(x)
        assert actual.shape == (rows, shape[1]) and actual.is_contiguous()
        if rows:
            assert_rounded_once(actual, plain(x.double()))
    assert seen == [rows for rows in counts if takes_kernel and rows <= (16 if instructions == "absent" else 8)]


@pytest.mark.usefixtures("instructions")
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


@pytest.mark.usefixtures("instructions")
def test_conv2d():
    fast, x = faster(plain := nn.Conv2d(8, 6, 3, 2, 1)), noise(2, 8, 9, 7)
    assert_rounded_once(fast(x), plain.double()(x.double()))


@pytest.mark.usefixtures("instructions")
@pytest.mark.parametrize(("frames", "cached"), [(1, 0), (1, 1), (1, 2), (2, 0), (4, 1), (4, 2)])
@pytest.mark.parametrize(("kernel", "padding"), [(3, 1), ((3, 1, 1), (1, 0, 0)), (1, 0)])
def test_causal_convolution(frames, cached, kernel, padding):
    from diffusers.models.autoencoders.autoencoder_kl_wan import WanCausalConv3d

    fast = faster(plain := WanCausalConv3d(8, 6, kernel, padding=padding))
    given = [noise(1, 8, count, 5, 7) for count in (frames, cached) if count]
    assert_rounded_once(fast(*given), plain.double()(*(x.double() for x in given)))


@pytest.mark.parametrize(("queries", "keys"), [(70, 600), (300, 333), (50, 17_000), (20, 30)])
def test_attention_is_as_exact_as_the_fused_kernel(instructions, queries, keys):
    q, (k, v) = 4 * noise(queries, 6, 32).transpose(0, 1), noise(2, 2, keys, 32)  # Sharp, so that scores' bits count.
    exact, fused = attention.attention(q.double(), k.double(), v.double()), attention.attention(q, k, v)
    is_in_blocks = instructions != "absent" and keys > 30
    assert torch.equal(ours := attention.blockwise_attention(q, k, v), fused) != is_in_blocks
    assert (ours - exact).norm() < 1.5 * (fused - exact).norm()
    if keys < 1000:
        with portable():
            assert torch.equal(attention.blockwise_attention(q, k, v), attention.attention(q, k, v))


def test_attention_from_one_token():
    q, (k, v) = 4 * noise(6, 1, 32), noise(2, 2, 50, 32)
    exact = attention.attention(q.double(), k.double(), v.double())
    assert (attention.attention(q, k, v) - exact).norm() < 2**-7 * exact.norm()


def test_the_engine_reaches_each_fast_layer(instructions, monkeypatch):
    engine, lengths, blockwise_attention = engine_for([image()]), [], attention.blockwise_attention
    monkeypatch.setattr(
        attention, "blockwise_attention", lambda q, k, v: lengths.append(k.shape[1]) or blockwise_attention(q, k, v)
    )
    sample = image(num_steps=1, guidance=1, prompt="a red circle " * 100)
    assert relative_error(engine.run(sample).outputs["vision"], run(sample, dtype="float32")["vision"]) < 0.1
    assert 64 * min(lengths) > attention.MIN_SCORES
    kinds = {type(module) for part in engine.resident().values() for module in part.modules()}
    assert {layers.Linear, layers.Conv2d} <= kinds and not kinds & {nn.Linear, nn.Conv2d}
    assert {kind.__name__ for kind in kinds if "Conv3d" in kind.__name__} == {"CausalConv3d"}


@pytest.mark.usefixtures("instructions")
def test_portable_arithmetic_sees_the_plain_ops():
    fast, x = faster(plain := nn.Linear(1024, 1024)), noise(2, 1024)
    native = engine_for([image()], dtype="bfloat16")
    with portable():
        assert torch.equal(fast(x), plain(x))
        outputs = native.run(image(resolution="64")).outputs
    assert digest(outputs) == digest(
        engine_for([image()], dtype="bfloat16", numerics="portable").run(image(resolution="64")).outputs
    )
