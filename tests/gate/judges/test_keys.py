"""`check_keys` and `find_unfilled` must not pass a model that would load wrong."""

import json
from argparse import Namespace

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from regression import Rule, check_keys, find_unfilled, save_digests
from tests.support import save_dcp

STATE = {"a": torch.arange(6.0).view(2, 3), "b": torch.ones(2)}


@pytest.mark.parametrize(
    ("model", "kind", "key"),
    [
        (STATE | {"c": torch.ones(1)}, "missing", "c"),
        ({"a": STATE["a"]}, "unexpected", "b"),
        (STATE | {"b": torch.ones(3)}, "shape", "b"),
        (STATE | {"b": torch.ones(2).half()}, "dtype", "b"),
        (STATE | {"b": torch.zeros(2)}, "values", "b"),
    ],
)
def test_each_kind_of_difference_fails_unless_its_own_rule_excuses_it(tmp_path, model, kind, key):
    folder, options = save_dcp(STATE, tmp_path), {"values": kind == "values"}
    assert (report := check_keys(STATE, folder, **options)).ok and report.matched == 2
    report = check_keys(model, folder, **options)
    assert (
        not report
        and list(getattr(report, kind)) == [key]
        and report.matched == (2 if kind in ("missing", "values") else 1)
    )
    for allows in ("missing", "unexpected", "dtype"):
        assert check_keys(model, folder, rules=[Rule("meant", key, allows)], **options).ok == (allows == kind)
        assert not check_keys(STATE, folder, rules=[Rule("stale", key, allows)])
    assert not check_keys({"z": STATE["a"]}, folder, rules=[Rule("all", ".*"), Rule("all", ".*", "missing")])


def sharded(folder, stem="model"):
    save_file(STATE, folder / f"{stem}-00001-of-00001.safetensors")
    index = {"weight_map": dict.fromkeys(STATE, f"{stem}-00001-of-00001.safetensors")}
    (folder / f"{stem}.safetensors.index.json").write_text(json.dumps(index))
    return folder / f"{stem}.safetensors.index.json"


def single(folder, name="model.safetensors", keys="ab"):
    save_file({key: STATE[key] for key in keys}, folder / name)


def named_in_the_config(folder):
    single(folder, "other.safetensors")
    (folder / "config.json").write_text('{"transformers_weights": "other.safetensors"}')


@pytest.mark.parametrize(
    ("meant", "rival"),
    [
        (sharded, single),
        (lambda x: sharded(x, "weights"), lambda x: single(x, "weights.safetensors")),
        (sharded, named_in_the_config),
        (lambda x: save_dcp(STATE, x) / ".metadata", single),
        (lambda x: save_dcp(STATE, x / "model"), single),
        (lambda x: save_dcp(STATE, x) / ".metadata", lambda x: save_dcp(STATE, x / "model")),
    ],
)
def test_a_folder_with_two_sets_of_weights_fails_until_one_is_named(tmp_path, meant, rival):
    path = meant(tmp_path)
    assert check_keys(STATE, tmp_path)
    rival(tmp_path)
    assert "a loader may read either" in str(report := check_keys(STATE, tmp_path)) and not report
    assert check_keys(STATE, path, values=True)


def test_keys_in_a_file_that_the_loader_passes_over_do_not_count(tmp_path):
    single(tmp_path, keys="a"), single(tmp_path, "extra.safetensors", "b")
    assert not check_keys(STATE, tmp_path)
    (tmp_path / "model.safetensors").rename(tmp_path / "first.safetensors")
    assert check_keys(STATE, tmp_path)


@pytest.mark.parametrize(
    ("value", "other"),
    [(0.1, 99.0), (5, 0), ("a", "b"), (None, False), ((0.9, 0.99), (0.9, 0.9)), (Namespace(a=1), Namespace(a=2))],
    ids=repr,
)
def test_entries_that_are_not_tensors_have_values_too(tmp_path, value, other):
    state, changed = (STATE | {"group": {"lr": x}} for x in (value, other))
    saved, digests = save_dcp(state, tmp_path / "saved"), tmp_path / "digests.json"
    wrong = save_dcp(changed, tmp_path / "wrong")
    assert (report := check_keys(state, saved, values=True)).ok and report.verified == 3
    assert check_keys(changed, saved) and check_keys(saved, saved, values=True)
    recorded = save_digests(saved, digests)
    for report in (
        check_keys(changed, saved, values=True),
        check_keys(wrong, saved, values=True),
        check_keys(wrong, wrong, digests=digests),
    ):
        assert list(report.values) == ["group.lr"]
    older = check_keys(saved, saved, digests={key: recorded[key] for key in STATE})
    assert older.ok and "not checked: group" in str(older)
    assert not check_keys(saved, saved, digests={"a": recorded["a"]})


def test_tied_keys_must_be_stored_alike(tmp_path):
    model = {"a": (tied := torch.ones(2)), "b": tied}
    assert check_keys(model, save_dcp({"b": torch.ones(2)}, tmp_path / "one")).tied == {"a": "b"}
    apart = save_dcp({"a": torch.ones(2), "b": torch.zeros(2)}, tmp_path / "two")
    assert "one would overwrite the other" in check_keys(model, apart, values=True).values["a"]


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int32, torch.int64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("written_rows", [0, 3, 4])
@pytest.mark.parametrize("value", [0, 1])
def test_a_buffer_is_unfilled_until_all_of_it_is_written(dtype, written_rows, value):
    def load():
        module = nn.Module()
        module.register_buffer("mask", torch.ones(4, 16, dtype=dtype, device="meta"), persistent=False)
        module.to_empty(device="cpu").mask[:written_rows] = value
        module.mask = module.mask.T.clone(memory_format=torch.contiguous_format).T
        return module

    assert list(find_unfilled(load)) == (["mask"] if written_rows < 4 else [])
    assert not torch.are_deterministic_algorithms_enabled()
