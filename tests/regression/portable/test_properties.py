"""The primitives against exact arithmetic, and the invariances that exactness buys."""

import math
from fractions import Fraction

import mpmath
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

from regression import digest, portable
from regression.portable.ops import attention, functions
from regression.portable.ops.products import product, quantize_rows

quick = settings(derandomize=True, max_examples=40, deadline=None, database=None)
SEEDS = st.integers(0, 2**32 - 1)
SPREADS = st.sampled_from([0, 3, 12, 30])
attend = F.scaled_dot_product_attention


def values(seed, *shape, spread=0):
    """Normal values, each scaled by a power of two within `spread`."""
    stream = np.random.RandomState(seed % 2**32)
    return torch.from_numpy(np.ldexp(stream.standard_normal(shape), stream.randint(-spread, spread + 1, shape))).float()


def exact(x):
    return [Fraction(value) for value in x.flatten().tolist()]


def dot(a, b):
    return sum(x * y for x, y in zip(exact(a), exact(b), strict=True))


def shuffled(seed, count):
    return torch.from_numpy(np.random.RandomState(seed).permutation(count))


@quick
@given(SEEDS, st.sampled_from([1, 2, 7, 8, 32, 512, 2047]), st.booleans())
def test_the_gemm_of_slices_makes_no_rounding_error(seed, length, worst_case):
    a, b = values(seed, 2, length), values(seed + 1, 2, length)
    if worst_case:  # Every entry is near the top of the grid, and nothing cancels.
        a, b = 1.9999 - a.abs() / 1000, 1.9999 - b.abs() / 1000
    a, b = quantize_rows(a)._replace(low=None), quantize_rows(b)._replace(low=None)
    assert exact(product(a, b)) == [dot(row, column) for row in a.high for column in b.high]


@quick
@given(SEEDS, st.integers(1, 300), SPREADS)
def test_a_dot_product_is_within_its_bound(seed, length, spread):
    a, b = values(seed, length, spread=spread), values(seed + 1, length, spread=spread)
    with portable():
        result = Fraction(float(a @ b))
    step = 2.0 ** -((53 - (length - 1).bit_length()) // 2)
    rounding = step * float(a.abs().max() * b.abs().double().sum() + b.abs().max() * a.abs().double().sum())
    assert abs(result - dot(a, b)) <= Fraction(1.01 * rounding) + abs(dot(a, b)) / 2**24


@pytest.mark.parametrize("length", [3, 100, 5000])
def test_an_outlier_does_not_swamp_its_row(length):
    a, b = values(0, length).abs() + 1, values(1, length).abs() + 1
    a[0], b[0], a[1], b[1] = 1e6, 0, 0, 1e6
    with portable():
        assert float(a @ b) == pytest.approx(float(dot(a, b)), rel=1e-5)


@quick
@given(SEEDS, st.integers(1, 400), SPREADS)
def test_sums_are_exact_to_52_bits_below_the_largest_term(seed, length, spread):
    x, bins = values(seed, length, spread=spread), shuffled(seed, length) % 3
    with portable():
        results = [x.sum(), x.mean(), x.cumsum(0)[length // 2], torch.zeros(3).index_add(0, bins, x)[0]]
    truths = [sum(exact(x)), sum(exact(x)) / length, sum(exact(x[: length // 2 + 1])), sum(exact(x[bins == 0]))]
    for result, truth in zip(results, truths, strict=True):
        assert (
            abs(Fraction(float(result)) - truth) <= (abs(truth) * 1.001) / 2**24 + length * max(exact(x.abs())) / 2**52
        )


def nearest_float32(value):
    if abs(value) >= 2.0**128 - 2.0**103:
        return math.copysign(math.inf, value)
    step = mpmath.ldexp(1, max(mpmath.frexp(value)[1] - 24, -149))
    return float(mpmath.nint(value / step) * step)


ANY, POSITIVE, UNIT = (-100, 100), (2.0**-149, 2.0**127), (-1 + 2.0**-24, 1 - 2.0**-24)
FUNCTIONS = {
    **{
        name: (getattr(torch, name), getattr(mpmath, name), ANY)
        for name in "exp expm1 erf erfc tanh sinh cosh atan asinh".split()
    },
    **{name: (getattr(torch, name), getattr(mpmath, name), (-(2.0**100), 2.0**100)) for name in ("sin", "cos", "tan")},
    **{name: (getattr(torch, name), getattr(mpmath, name), POSITIVE) for name in ("log", "log10", "log1p", "sqrt")},
    **{name: (getattr(torch, name), getattr(mpmath, name), UNIT) for name in ("asin", "acos", "atanh", "erfinv")},
    "rsqrt": (torch.rsqrt, lambda x: 1 / mpmath.sqrt(x), POSITIVE),
    "cube": (lambda x: x**3, lambda x: x**3, ANY),
    "pow": (lambda x: 10000.0**x, lambda x: 10000**x, ANY),
    "sigmoid": (torch.sigmoid, mpmath.sigmoid, ANY),
    "silu": (F.silu, lambda x: x * mpmath.sigmoid(x), ANY),
    "gelu": (F.gelu, lambda x: x * mpmath.ncdf(x), ANY),
}


@pytest.mark.parametrize("name", FUNCTIONS)
@settings(quick, max_examples=15)
@given(data=st.data())
def test_functions_are_correctly_rounded(name, data):
    function, truth, bounds = FUNCTIONS[name]
    x = torch.tensor(data.draw(st.lists(st.floats(*bounds, width=32), min_size=10, max_size=20)))
    with portable():
        result = function(x)
    with mpmath.workprec(400):
        assert result.tolist() == [nearest_float32(truth(mpmath.mpf(value))) for value in x.tolist()]


@pytest.mark.parametrize("error", [-(2.0**-47), 2.0**-47])
def test_a_sloppy_math_library_changes_nothing(error):
    """The first inputs land within 2^-47 of a point where rounding flips, so only mpmath can settle them."""
    x = torch.cat((torch.tensor([2.0**-24, -(2.0**-25), 3 * 2.0**-24]), values(0, 100_000))).double()
    assert not torch.equal((x.exp() * (1 + abs(error))).float(), (x.exp() * (1 - abs(error))).float())
    sloppy = functions.rounded(lambda m, x: m.exp(x), x, fast=lambda x: x.exp() * (1 + error))
    assert torch.equal(sloppy, functions.exp(x.float()))


def test_attention_weights_survive_a_sloppy_exp2(monkeypatch):
    halves = torch.arange(2**27, 2**27 + 500).double() + 0.5
    scores = torch.cat((torch.zeros(1), (halves / 2**28).log()))[None]
    stock, results = torch.exp2, []
    for error in (-(2.0**-50), 2.0**-50):
        monkeypatch.setattr(torch, "exp2", lambda x, out, error=error: stock(x) * (1 + error))
        results.append(attention._integer_weights_(scores.clone()))
    assert torch.equal(*results)


@quick
@given(SEEDS, st.integers(1, 12), st.sampled_from([0, 3]))
def test_attention_and_softmax_against_mpmath(seed, keys, spread):
    q, k, v = values(seed, 1, 4), values(seed + 1, keys, 4), values(seed + 2, keys, 3, spread=spread)
    with portable():
        result, shares = attend(q, k, v, scale=0.5)[0], (k @ q[0] / 2).softmax(0)
    with mpmath.workprec(100):
        weights = [mpmath.exp(mpmath.mpf(float(dot(q, key))) / 2) for key in k]
        truth = [float(mpmath.fdot(weights, column.tolist()) / sum(weights)) for column in v.T]
        assert shares.tolist() == pytest.approx([float(weight / sum(weights)) for weight in weights], rel=1e-5)
    assert result.tolist() == pytest.approx(truth, abs=2e-6 * float(v.abs().max()))


@quick
@given(SEEDS, st.integers(1, 5), st.integers(1, 3))
def test_convolution_against_rationals(seed, channels, stride):
    x, w = values(seed, 1, channels, 9), values(seed + 1, 1, channels, 3)
    with portable():
        result = F.conv1d(x, w, stride=stride).flatten()
    truth = [float(dot(x[..., start : start + 3], w)) for start in range(0, 7, stride)]
    assert result.tolist() == pytest.approx(truth, abs=3e-6)


@quick
@given(SEEDS, st.integers(2, 600), SPREADS)
def test_the_order_of_summation_does_not_matter(seed, length, spread):
    x, w, bins = (
        values(seed, 3, length, spread=spread),
        values(seed + 1, 4, length, spread=spread),
        shuffled(0, length) % 3,
    )
    q, k = values(seed + 2, 2, 8), values(seed + 3, length, 8)

    def results(order):
        a, b = x[:, order], w[:, order]
        scattered = torch.zeros(3, 3).index_add(1, bins[order], a)
        return digest(
            [a @ b.T, a.sum(1), a.var(1), scattered, attend(q, k[order], b.T), F.conv1d(a.T[None], b[..., None])]
        )

    with portable():
        assert results(torch.arange(length)) == results(shuffled(seed, length))


def test_control_stock_torch_depends_on_the_order():
    x, order = values(0, 30, 600, spread=12), shuffled(0, 600)
    assert not torch.equal(x.sum(1), x[:, order].sum(1))


@quick
@given(SEEDS, st.integers(2, 9), SPREADS)
def test_the_rest_of_a_batch_does_not_matter(seed, batch, spread):
    x, w = values(seed, batch, 4, 20, 20), values(seed + 1, 5, 4, 3, 20, spread=spread)
    x[1:] *= values(seed + 2, batch - 1, 4, 20, 20, spread=spread)

    def results(x):
        each = (
            F.linear(x, w[0, 0]),
            x @ x,
            F.conv2d(x, w),
            attend(x, x, x),
            F.layer_norm(x, (20,)),
            F.group_norm(x, 2),
        )
        return digest([y[:1] for y in (*each, x.softmax(2), x.cumsum(1), F.avg_pool2d(x, 3))])

    with portable():
        assert results(x) == results(x[:1])


@quick
@given(SEEDS, st.integers(1, 70), st.integers(1, 300), st.sampled_from(["bool", "-inf", "lowest"]))
def test_masked_padding_does_not_matter(seed, length, padding, kind):
    q, (k, v) = values(seed, 2, 5, 8), values(seed + 1, 2, 2, length + padding, 8, spread=3)
    real = shuffled(seed, length + padding) < length
    k[:, ~real], v[:, ~real] = k[:, ~real] * 1e6, v[:, ~real] * 1e20
    mask = real if kind == "bool" else torch.where(real, 0, -torch.inf if kind == "-inf" else torch.finfo().min)
    with portable():
        assert digest(attend(q, k, v, mask[None])) == digest(attend(q, k[:, real], v[:, real]))
        assert digest(F.pad(q, (0, padding)).sum(-1)) == digest(q.sum(-1))
        assert digest(F.pad(q, (0, padding), value=-torch.inf).softmax(-1)[..., :8]) == digest(q.softmax(-1))


@quick
@given(SEEDS, st.integers(2, 400), st.sampled_from([0, 3, 12]))
def test_cached_attention_equals_full(seed, length, spread):
    q, k, v = (
        values(seed, 1, 4, length, 8),
        values(seed + 1, 1, 2, length, 8),
        values(seed + 2, 1, 2, length, 8, spread=spread),
    )
    with portable():
        full = attend(q, k, v, is_causal=True, enable_gqa=True)
        for i in (0, length // 2, length - 1):
            step = attend(q[:, :, i : i + 1], k[:, :, : i + 1], v[:, :, : i + 1], enable_gqa=True)
            assert digest(step) == digest(full[:, :, i : i + 1])
        repeated = (x.repeat_interleave(2, 1) for x in (k, v))
        assert digest(attend(q, *repeated, torch.ones(length, length).tril() > 0)) == digest(full)


@settings(quick, max_examples=5)
@given(SEEDS)
def test_threads_do_not_matter(seed):
    x, before, results = values(seed, 300, 3000, spread=3), torch.get_num_threads(), set()
    try:
        for threads in (1, 2, 3):
            torch.set_num_threads(threads)
            with portable():
                results.add(digest([x @ x.T, x.sum(), x.tanh(), x.softmax(0), attend(*[x[:, :64]] * 3)]))
    finally:
        torch.set_num_threads(before)
    assert len(results) == 1
