"""Training on several ranks, on gloo."""

import shutil

import pytest

from regression import digest
from tests.support import relative_error
from tests.training import on_ranks, run, stored

SECOND, THIRD, LAST = (f"checkpoints/iter_{step:09d}" for step in (2, 3, 4))


def tensors(checkpoint):
    return {key: digest(x) for key, x in stored(checkpoint).items() if key.startswith(("model/", "optim/"))}


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    folder = tmp_path_factory.mktemp("two")
    on_ranks(
        2,
        {"folder": folder / "unbroken"},
        {"folder": folder / "resumed", "stop_after": 2},
        {"folder": folder / "resumed"},
        {"folder": folder / "alike", "stop_after": 2, "twist": "alike"},
    )
    return folder


def test_a_resumed_run_gives_the_bytes_of_an_unbroken_one(two):
    assert tensors(two / "resumed" / LAST) == tensors(two / "unbroken" / LAST) != tensors(two / "resumed" / SECOND)


def test_two_ranks_with_one_batch_train_as_one_rank(two, tmp_path):
    one = stored(run(tmp_path, stop_after=2).checkpoint)

    def error(name):
        many = stored(two / name / SECOND)
        return max(relative_error(many[key], x) for key, x in one.items() if x.any())

    assert error("alike") < 1e-3 and error("resumed") > 0.1


def test_what_two_ranks_saved_loads_on_one_and_on_four(two, tmp_path):
    assert len([*(two / "resumed" / SECOND).glob("model/*.distcp")]) == 2
    for name in ("one", "four", "replicas"):
        shutil.copytree(two / "resumed", tmp_path / name, ignore=shutil.ignore_patterns("iter_000000004"))
    idle = {"stop_after": 3, "twist": "idle"}
    run(tmp_path / "one", **idle)
    on_ranks(
        4,
        {"folder": tmp_path / "four", **idle},
        {"folder": tmp_path / "four"},
        {"folder": tmp_path / "replicas", "dp_replicate_size": 2, **idle},
        {"folder": tmp_path / "replicas", "dp_replicate_size": 2},
    )
    for name in ("one", "four", "replicas"):
        assert tensors(tmp_path / name / THIRD) == tensors(two / "resumed" / SECOND)
    assert len([*(tmp_path / "four" / LAST).glob("model/*.distcp")]) == 4
    sharded, replicated = (stored(tmp_path / name / LAST) for name in ("four", "replicas"))
    assert max(relative_error(replicated[key], x) for key, x in sharded.items() if x.any()) < 1e-3
