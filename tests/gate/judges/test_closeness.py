"""The rule for closeness, through both of its users: `check_native` and `regress diff --tolerance`."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from regression import check_native, stage
from regression.cli import main
from regression.portable import is_active
from regression.values import closeness
from regression.values.closeness import error_between, relative_error, scale_of

NORMAL = np.random.default_rng(0).standard_normal(4000).astype(np.float32)


def with_values(value, where):
    return np.where(where, np.float32(value), NORMAL)


def nudged(values, by):
    return np.concatenate([values[:-1], values[-1:] + by]).astype(values.dtype)


INDEX = np.arange(len(NORMAL))
SWAMPING = {
    "one outlier": with_values(1e9, INDEX == 0),
    "a mask over nearly all": with_values(np.finfo(np.float32).min, INDEX < 3980),
    "two masks": np.where(INDEX < 1900, np.float32(-2e9), with_values(-1e9, INDEX < 3900)),
    "a mask that is added": NORMAL - np.float32(1e4) * (INDEX < 2400),
    "infinities": with_values(-np.inf, INDEX < 3000),
    "three values": np.array([1e9, 2e9, 1], np.float32),
}
PAIRS = {
    **{f"{name}, wrong": (values, nudged(values, 0.01), False) for name, values in SWAMPING.items()},
    **{f"{name}, rounded": (values, values * np.float32(1 - 2e-7), True) for name, values in SWAMPING.items()},
    "within the largest": (NORMAL, nudged(NORMAL, 0.9e-4 * np.abs(NORMAL).max()), True),
    "beyond the largest": (NORMAL, nudged(NORMAL, 1.1e-4 * np.abs(NORMAL).max()), False),
    "mostly zeros": (NORMAL * (INDEX > 3900), nudged(NORMAL * (INDEX > 3900), 1e-5), True),
    "a new NaN": (NORMAL, nudged(NORMAL, np.nan), False),
    "a new infinity": (NORMAL, nudged(NORMAL, np.inf), False),
    "an infinity that is gone": (nudged(NORMAL, np.inf), NORMAL, False),
    "another shape": (NORMAL, NORMAL[None], False),
    "token ids": (np.array([100_000, 500, 7]), np.array([100_000, 501, 7]), False),
    "ids beyond float64": (np.array([2**60, 2]), np.array([2**60 + 1, 2]), False),
    "ids as floats": (np.array([100_000, 7]), np.array([100_001.0, 7]), False),
    "bools": (np.array([True, False]), np.array([True, True]), False),
    "complex": (NORMAL.view(np.complex64), nudged(NORMAL, 1e-5).view(np.complex64), True),
}


def natively(native, exact, **options):
    def run():
        torch.ones(1)
        return exact if is_active() else native

    return check_native(run, **options)


@pytest.mark.parametrize(("expected", "actual", "is_close"), PAIRS.values(), ids=PAIRS)
def test_both_users_agree(tmp_path, expected, actual, is_close):
    assert natively(actual, expected).ok == is_close
    for name, values in (("a", expected), ("b", actual)):
        (tmp_path / name).mkdir()
        np.save(tmp_path / name / "x.npy", values)
    assert main(["diff", str(tmp_path / "a"), str(tmp_path / "b"), "--tolerance", "1e-4"]) == (not is_close)


def test_the_scale_and_the_error_are_the_documented_ones():
    assert scale_of(np.array([0, -3.0, 2, np.nan])) == 3 and scale_of(np.zeros(2)) == 0
    assert scale_of(np.array([*range(1, 14), 1e3, 1e4, 1e5, 1e6])) == 16 * 4
    assert relative_error(np.array([1.0, 4]), np.array([1.5, 4])) == 0.125
    assert relative_error(np.array([1.0, 1000]), np.array([1.0, 1500])) == 0.5
    assert relative_error(np.zeros(2), np.array([0, 1e-30])) == math.inf
    assert relative_error(*[np.array([np.nan, np.inf, 1])] * 2) == 0
    long = np.ones(2**22 + 2, np.float32)
    assert relative_error(long, nudged(long, 0.5)) == relative_error(long, nudged(long, 0.5)[::-1]) == 0.5


def test_each_part_of_a_nest_is_judged_by_its_own_kind_and_scale():
    ids, scores = torch.tensor([100_000, 7]), torch.tensor([0.5, 0.25])
    assert error_between((ids, scores), (ids + 1, scores)) == error_between([10**6, 0.5], [10**6 + 1, 0.5]) == math.inf
    assert error_between([scores * 8, scores], [scores * 8, scores * 1.5]) == 0.5
    assert error_between({"a": [[1.0, 4.0]], "b": "x"}, {"b": "x", "a": [[1.5, 4]]}) == 0.125
    assert error_between(*(np.array([255, level], np.uint8) for level in (3, 4))) == math.inf
    for other in ({"a": 1.0}, {"b": 1.0, "c": 1.0}, [1.0], "text", None):
        assert error_between({"b": 1.0}, other) == math.inf
    assert error_between([1.0], [1.0, 1.0]) == math.inf


@pytest.mark.parametrize(
    "wrap", [lambda x: x, lambda x: x.numpy(), lambda x: {"a": [x[:2]]}], ids=["tensor", "array", "nest"]
)
def test_results_that_share_memory_are_not_compared_with_themselves(wrap):
    buffer = torch.empty(4)
    assert check_native(lambda: wrap(buffer.copy_(torch.arange(4.0)))).ok
    assert not check_native(lambda: wrap(buffer.copy_(torch.arange(4.0) * (1 if is_active() else 2)))).ok


@pytest.mark.parametrize("wrong_step", [0, 69])
@pytest.mark.parametrize("values", [torch.arange(1.0, 70_000), torch.tensor([5, 10**9])], ids=["long", "ids"])
def test_every_value_of_every_stage_counts(values, wrong_step):
    def run():
        for step in range(72 if wrong_step else 1):
            state.copy_(values)
            state[1] += 100 * (step == wrong_step and not is_active())
            stage("state", state)
        return state.copy_(values)

    state = values.clone()
    assert "first stage beyond it: 'state'" in str(report := check_native(run)) and not report.ok


def test_a_check_that_could_not_fail_does_not_pass():
    model, x = torch.nn.Linear(3, 3), torch.arange(3.0)
    cached = model(x)
    assert "no torch op ran" in str(report := check_native(lambda: cached)) and not report
    with ThreadPoolExecutor() as pool:
        report = check_native(lambda: pool.submit(model, x + 1).result())
    assert "Linear ran natively in another thread" in str(report) and not report
    assert not natively({"a": x, "b": None}, {"a": x}) and not natively({"a": x}, {"a": x, "b": x})
    assert natively(x, x, tolerance=0).ok
    for tolerance in (-1e-9, math.inf, math.nan):
        with pytest.raises(ValueError, match="finite and not negative"):
            natively(x, x, tolerance=tolerance)


@pytest.mark.parametrize(("count", "quartile"), [(4, 1), (5, 2), (8, 2), (9, 3)])
def test_the_scale_is_capped_by_the_lower_quartile_of_the_ordinary_values(count, quartile):
    masks = [-1e30 * (level + 1) for level in range(closeness._MASK_LEVELS)]
    values = np.array([0, np.inf, np.nan, *range(1, count + 1), *masks])
    assert closeness.scale_of(values) == closeness.SPREAD * quartile
