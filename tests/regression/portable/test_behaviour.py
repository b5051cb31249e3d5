"""Special values, refusals, the weight cache, random values, and what a block leaves behind."""

import math
import threading

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from regression import UnsupportedOp, digest, portable
from regression.portable import CompiledCodeBypassed, register, register_exact, scratch
from regression.portable.ops import random
from tests.regression.portable.cases import ACTIVATIONS, FUNCTIONS, Inputs, attend
from tests.support import python, relative_error

INF, NAN = math.inf, math.nan
SPECIAL = torch.tensor(
    [[1, INF, 2], [-INF, INF, 0], [NAN, 1, 1], [-INF, -INF, -INF], [0, -0.0, 0], [-INF, 1e-30, 3], [1, 2, 3]]
)
ROW_OPS = {
    "linear": lambda x: F.linear(x, torch.tensor([[1, 1e-12, 1], [0, 0, -1], [1, -1, 0]])),
    "as-weight": lambda x: torch.tensor([[1, 1e-12, 1], [0, 0, -1]]) @ x.T,
    "convolution": lambda x: F.conv1d(x[:, None], torch.tensor([[[1.0, -2]]])),
    "sum": lambda x: x.sum(1),
    "cumsum": lambda x: x.cumsum(1),
    "scatter-add": lambda x: torch.zeros(7, 2).index_add(1, torch.tensor([0, 0, 1]), x),
    "norm": lambda x: x.norm(dim=1),
    "variance": lambda x: x.var(1),
    "softmax": lambda x: x.softmax(1),
    "log-softmax": lambda x: x.log_softmax(1),
    "logsumexp": lambda x: x.logsumexp(1),
    "layer-norm": lambda x: F.layer_norm(x, (3,)),
    "pooling": lambda x: F.avg_pool1d(x, 2, 1, 1),
    "sort": lambda x: x.sort(1).values,
    "as-values": lambda x: attend(torch.ones(1, 2), torch.eye(2), x[[0, 6]]),
    "as-mask": lambda x: attend(torch.ones(7, 2), torch.ones(3, 2), torch.eye(3), x),
    **{name: getattr(torch, name) for name in (*FUNCTIONS.split(), "log", "sqrt", "rsqrt", "reciprocal")},
    **{name: getattr(F, name) for name in ACTIVATIONS.split()},
}


@pytest.mark.parametrize("name", ROW_OPS)
def test_infinities_and_nans_go_where_torch_puts_them(name):
    expected = ROW_OPS[name](SPECIAL)
    if name == "gelu":  # oneDNN and torch's own kernel disagree at infinity.
        expected = F.gelu(SPECIAL.double()).float()
    with portable():
        actual = ROW_OPS[name](SPECIAL)
    torch.testing.assert_close(actual, expected, equal_nan=True)


def test_subnormals_and_the_largest_values_survive():
    tiny, huge = torch.tensor([1e-45, 3e-42, 1e-39]), torch.tensor([3e38, -3e38, 1e38])
    with portable():
        results = [
            tiny.sum(),
            tiny @ torch.ones(3),
            torch.tensor(-100.0).exp(),
            huge.sum(),
            huge.abs().sum(),
            tiny @ huge,
        ]
    assert [float(x) for x in results] == pytest.approx(
        [float(tiny.sum())] * 2 + [3.78e-44, 1e38, INF, 0.0991], rel=1e-2, abs=0
    )


def test_zero_has_one_sign_and_ties_go_to_the_first():
    zeros = torch.tensor([-0.0, 0.0] * 20)
    with portable():
        results = [zeros.relu(), zeros.amax(), zeros.minimum(-zeros), zeros[::2].sum(), zeros[:1] @ torch.ones(1)]
        assert zeros.sort().indices.tolist() == [*range(40)] and zeros.topk(3).indices.tolist() == [0, 1, 2]
        written = torch.zeros(2).index_put((torch.zeros(100_000, dtype=torch.int64),), torch.arange(100_000.0))
    assert not any(x.signbit().any() for x in results)
    assert written.tolist() == [99_999, 0]


EMPTY = {
    "rows": lambda e: F.linear(e(0, 4), e(3, 4), e(3)),
    "terms": lambda e: F.linear(e(2, 0), e(3, 0), e(3)),
    "batch": lambda e: e(0, 2, 3) @ e(0, 3, 2),
    "sum": lambda e: e(2, 0).sum(1),
    "mean": lambda e: e(2, 0).mean(1),
    "softmax": lambda e: e(2, 0).softmax(1),
    "exp": lambda e: e(0).exp(),
    "layer-norm": lambda e: F.layer_norm(e(0, 4), (4,)),
    "batch-norm": lambda e: F.batch_norm(e(0, 2), e(2), e(2)),
    "convolution": lambda e: F.conv2d(e(0, 2, 5, 5), e(3, 2, 3, 3)),
    "no-keys": lambda e: attend(e(1, 2, 4), e(1, 0, 4), e(1, 0, 4)),
    "no-queries": lambda e: attend(e(1, 0, 4), e(1, 2, 4), e(1, 2, 4)),
    "scatter": lambda e: e(3).index_add(0, e(0).long(), e(0)),
    "random": lambda e: torch.randn(0, 3),
}


@pytest.mark.parametrize("name", EMPTY)
def test_empty_tensors(name):
    with portable():
        actual = EMPTY[name](torch.ones)
    torch.testing.assert_close(actual, EMPTY[name](torch.ones), equal_nan=True)


def test_a_row_that_may_see_nothing_is_zero_with_a_zero_gradient():
    r = Inputs(torch.float32, grad=True)
    with portable():
        y = attend(r(1, 2, 4), r(1, 3, 4), r(1, 3, 4), torch.tensor([[False] * 3, [True] * 3]))
        y.sum().backward()
    assert not y[0, 0].any() and y[0, 1].all()
    assert not r.made[0].grad[0, 0].any() and all(x.grad.isfinite().all() for x in r.made)


def test_very_long_rows_keep_their_precision():
    r = Inputs(torch.float32)
    a, b, keys = r(2, 3_000_000), r(3_000_000), r(300_000, 4)
    with portable():
        results = [a @ b, a.sum(1), (a * 8).softmax(1), attend(keys[:2], keys, keys)]
    a, b, keys = a.double(), b.double(), keys.double()
    for result, truth in zip(results, [a @ b, a.sum(1), (a * 8).softmax(1), attend(keys[:2], keys, keys)], strict=True):
        assert relative_error(result, truth) < 1e-5


@pytest.mark.parametrize(
    ("compute", "message"),
    [
        (torch.linalg.svdvals, "_linalg_svd"),
        (torch.lgamma, "lgamma"),
        (lambda x: x.double() @ x.double(), "mm.*float64"),
        (lambda x: x.cauchy_().lgamma(), "lgamma"),
        (lambda x: torch.poisson(x), "poisson"),
        (lambda x: x.to_sparse() @ x, "sparse"),
    ],
)
def test_an_op_that_is_not_covered_raises_and_names_the_module(compute, message):
    class Odd(nn.Module):
        def forward(self, x):
            return compute(x)

    model = nn.Sequential(nn.Identity(), nn.Sequential(Odd()))
    with portable(), pytest.raises(UnsupportedOp, match=message) as caught:
        model(torch.ones(2, 2))
    assert "in module 1.0 (Odd)" in str(caught.value)


def test_users_can_cover_their_own_ops():
    @torch.library.custom_op("portable_tests::total", mutates_args=())
    def total(x: torch.Tensor) -> torch.Tensor:
        return x[0] + x[1] + x[2]

    x, op = torch.tensor([1e8, 1, -1e8]), torch.ops.portable_tests.total
    with portable():
        with pytest.raises(UnsupportedOp, match=r"portable_tests\.total"):
            total(x)
        register(op)(lambda x: x.sum())
        assert total(x) == 1
        register_exact(op)
        assert total(x) == 0


def in_thread(function):
    results = []
    thread = threading.Thread(target=lambda: results.append(function()))
    thread.start()
    thread.join()
    return results[0]


WRITES = {
    "in-place": lambda w: w.mul_(2),
    "data": lambda w: w.data.mul_(2),
    "view": lambda w: w.data[1:2].zero_(),
    "out": lambda w: torch.neg(w, out=w.data),
    "assigned": lambda w: setattr(w, "data", w.data * 2),
    "foreach": lambda w: torch._foreach_mul_([w], 2),
    "numpy": lambda w: w.detach().numpy().fill(3),
    "thread": lambda w: in_thread(lambda: w.detach().mul_(2)),
    "thread-data": lambda w: in_thread(lambda: w.data.mul_(2)),
    "dlpack": lambda w: torch.from_dlpack(w.detach()).numpy().fill(3),
    "storage": lambda w: w.untyped_storage().fill_(0),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("kind", ["linear", "convolution"])
def test_a_changed_weight_is_never_served_from_the_cache(kind, write):
    layer, x = nn.Linear(4, 3) if kind == "linear" else nn.Conv1d(4, 3, 2), torch.rand(2, 4, 4)
    with torch.no_grad(), portable():
        before = layer(x)
        assert torch.equal(layer(x), before) and scratch.cached_bytes() > 0
        WRITES[write](layer.weight)
        after = layer(x)
    assert scratch.cached_bytes() == 0
    with torch.no_grad(), portable():
        assert torch.equal(after, layer(x)) and not torch.equal(after, before)


def test_the_cache_keeps_to_its_budget_and_changes_no_bit(monkeypatch):
    model, x = nn.Sequential(nn.Linear(70, 90), nn.Linear(90, 70)), torch.rand(3, 70)
    with torch.no_grad(), portable():
        expected = [model(x) for _ in range(2)]
    monkeypatch.setattr(scratch, "BUDGET", 80_000)
    with torch.no_grad(), portable():
        assert digest([model(x) for _ in expected]) == digest(expected)
        assert scratch.cached_bytes() == 70 * 90 * 12


def test_random_values_have_the_right_distributions():
    torch.manual_seed(0)
    with portable():
        normal, uniform, coarse = torch.randn(200_000), torch.rand(200_000), torch.rand(200_000, dtype=torch.bfloat16)
        kept = F.dropout(torch.ones(200_000), 0.25)
        shares = torch.tensor([0, 0.1, 0.6, 0.3, 0])
        chosen = torch.multinomial(shares, 200_000, True), torch.multinomial(shares.expand(200_000, 5), 2)[:, 0]
    quantiles = (torch.arange(200_000) + 0.5) / 200_000
    for cumulative in (torch.special.ndtr(normal), uniform):  # Kolmogorov-Smirnov, at a level of 0.001.
        assert (cumulative.sort().values - quantiles).abs().max() < 1.95 / 200_000**0.5
    assert coarse.max() < 1
    assert kept.unique().tolist() == pytest.approx([0, 4 / 3]) and float(kept.mean()) == pytest.approx(1, abs=0.005)
    for picks in chosen:
        assert (picks.bincount(minlength=5) / 200_000).tolist() == pytest.approx(shares.tolist(), rel=0.02)


def test_a_device_generator_draws_what_the_host_generator_with_its_seed_does():
    class OnDevice:
        """The part of a CUDA generator's interface that is used."""

        device, offset = torch.device("cuda"), 0

        def initial_seed(self):
            return 5

        def get_offset(self):
            return self.offset

        def set_offset(self, offset):
            self.offset = offset

    host, device = torch.Generator().manual_seed(5), OnDevice()
    expected = [random.normal_(torch.empty(count), generator=host) for count in (3, 10, 7)]
    assert digest([random.normal_(torch.empty(count), generator=device) for count in (3, 10, 7)]) == digest(expected)
    device.set_offset(3 * 4)  # As restoring a saved state would.
    assert torch.equal(random.normal_(torch.empty(10), generator=device), expected[1])


def test_a_block_affects_neither_other_threads_nor_what_follows():
    x = Inputs(torch.float32)(30, 500)

    def state():
        return torch.backends.mha.get_fastpath_enabled(), compute()

    def compute():
        return digest([F.linear(x, x), attend(x, x, x), F.rms_norm(x, (500,)), F.conv1d(x[None], x.view(100, 30, 5))])

    before = state()
    with pytest.raises(KeyError), portable():
        inside = compute()
        with portable():
            assert compute() == inside
        assert compute() == inside != before[1] == in_thread(compute)
        raise KeyError
    assert state() == before


def test_a_compiled_model_runs_eagerly_and_gives_the_same_bits():
    layer, x = nn.Sequential(nn.Linear(300, 5), nn.GELU()), torch.rand(4, 300)
    compiled = torch.compile(layer)
    with portable(), pytest.warns(CompiledCodeBypassed):
        assert torch.equal(compiled(x), layer(x))


def test_so_does_one_that_is_first_compiled_inside_the_block():
    program = """
import sys, warnings, torch, regression
stock = torch.compile
with warnings.catch_warnings(record=True) as seen, regression.portable():
    assert "torch._dynamo" not in sys.modules
    torch.compile(lambda x: x.sin(), backend=lambda *_: 1 / 0)(torch.ones(2))
print(torch.compile is stock, [x.category.__name__ for x in seen].count("CompiledCodeBypassed"))
"""
    assert python("-c", program).split() == ["True", "1"]


@pytest.mark.parametrize("source", [torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_a_float_out_of_an_integer_types_range_converts_alike_everywhere(source):
    x = torch.tensor([math.nan, math.inf, -math.inf, 1e30, 2.0**32, -1.5, 384], dtype=source).repeat(9)
    expected = {
        torch.int64: [-(2**63)] * 4 + [2**32, -1, 384],
        torch.int32: [-(2**31)] * 5 + [-1, 384],
        torch.int8: [0] * 5 + [-1, -128],
        torch.uint8: [0] * 5 + [255, 128],
    }
    with portable():
        for dtype, values in expected.items():
            assert x.to(dtype).tolist() == torch.empty_like(x, dtype=dtype).copy_(x).tolist() == values * 9


def test_flushing_subnormals_is_refused():
    if not torch.set_flush_denormal(True):
        pytest.skip("NOT RUN: this processor cannot flush subnormals")
    try:
        with pytest.raises(RuntimeError, match="set_flush_denormal"), portable():
            pass
    finally:
        torch.set_flush_denormal(False)


@pytest.mark.parametrize("antialias", [True, False])
@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize("size", [(13, 20), (224, 352), (45, 31)])
def test_uint8_images_are_resized_to_stock_torchs_levels(size, mode, antialias):
    x = torch.randint(256, (2, 3, 45, 70), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    expected = torch.nn.functional.interpolate(x, size, mode=mode, antialias=antialias)
    with portable():
        assert torch.equal(torch.nn.functional.interpolate(x, size, mode=mode, antialias=antialias), expected)


def test_a_float_sum_over_many_ranks_is_refused():
    import torch.distributed as dist
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=3)
    try:
        with portable():
            dist.all_reduce(torch.ones(2, dtype=torch.int64))
            dist.broadcast(torch.ones(2), 0)
            with pytest.raises(UnsupportedOp, match="more than two ranks"):
                dist.all_reduce(torch.ones(2))
    finally:
        dist.destroy_process_group()
