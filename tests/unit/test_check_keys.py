import itertools
import json
import os
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

from regression import CheckpointError, Rule, check_keys, digest
from regression.checkpoint import read_contents
from regression.checkpoint.entries import Chunk, Entry
from regression.checkpoint.tensors import read_tensor
from regression.cli import main
from tests.support import python, save_dcp

STATE = {
    "a.weight": torch.arange(12.0).view(4, 3),
    "a.bias": torch.ones(4).bfloat16(),
    "n": torch.tensor(3),
    "e": torch.ones(0, 2),
}


def save_sharded(state, folder):
    folder.mkdir()
    places = {key: f"part-{index % 2}.safetensors" for index, key in enumerate(state)}
    for name in set(places.values()):
        save_file({key: state[key] for key in state if places[key] == name}, folder / name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return folder


@pytest.fixture(params=[save_dcp, save_sharded])
def saved(request, tmp_path):
    return request.param(STATE, tmp_path / "saved")


def test_a_match(saved):
    report = check_keys({key: value.to("meta") for key, value in STATE.items()}, saved)
    assert report.ok and report.matched == 4
    assert digest({key: read_tensor(entry) for key, entry in read_contents(saved).entries.items()}) == digest(STATE)


def test_every_difference_is_named(saved):
    report = check_keys(
        {"a.weight": torch.ones(3, 4), "a.bias": torch.ones(4), "new": torch.ones(1), "e": STATE["e"]}, saved
    )
    assert not report.ok and not report
    assert [list(keys) for keys in (report.shape, report.dtype, report.missing, report.unexpected)] == [
        ["a.weight"],
        ["a.bias"],
        ["new"],
        ["n"],
    ]
    assert "a.bias: expected float32, stored bfloat16" in str(report)


def test_rules_excuse_only_their_kind_and_must_match(saved):
    layer, rest = torch.nn.ModuleDict({"a": torch.nn.Linear(3, 4)}), Rule("bookkeeping", "n|e")
    assert check_keys(layer, saved, rules=[rest, Rule("widened", r"a\.bias", "dtype")]).ok
    assert not check_keys(layer, saved, rules=[rest, Rule("wrong kind", r"a\.bias")]).ok
    stale = check_keys(STATE, saved, rules=[Rule("stale", "gone.*")])
    assert not stale.ok and "rule 'stale' matches no unexpected key" in str(stale)
    assert not check_keys({}, saved, rules=[Rule("everything", ".*")]).ok


def test_missing_and_short_files(saved):
    file = next(chunk.file for chunk in read_contents(saved).entries["a.weight"].chunks)
    file.write_bytes(file.read_bytes()[:-1])
    assert f"{file} is short" in str(report := check_keys(STATE, saved)) and not report.ok
    file.unlink()
    assert f"{file} is missing" in str(report := check_keys(STATE, saved)) and not report.ok


def test_nested_state_and_objects_are_named_as_dcp_names_them(tmp_path):
    state = {
        "net": {"w": torch.ones(2), "list": [torch.ones(1), {"x": torch.ones(3)}]},
        "step": 4,
        "betas": [0.9, 0.99],
    }
    assert check_keys(state, save_dcp(state, tmp_path)).matched == 5
    assert check_keys(state, tmp_path).ok


def test_chunks_of_several_ranks_are_joined_and_a_gap_is_found(tmp_path):
    program = f"""
import torch, torch.distributed as dist, torch.distributed.checkpoint as dcp, torch.multiprocessing as mp
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
def rank(index):
    dist.init_process_group("gloo", init_method={(tmp_path / "meet").as_uri()!r}, rank=index, world_size=2)
    w = distribute_tensor(torch.arange(15.0).view(5, 3), init_device_mesh("cpu", (2,)), [Shard(0)])
    dcp.save({{"w": w}}, checkpoint_id={str(tmp_path / "dcp")!r})
    dist.destroy_process_group()
mp.start_processes(rank, nprocs=2, start_method="fork")
"""
    python("-c", program)
    entry, state = read_contents(tmp_path / "dcp").entries["w"], {"w": torch.arange(15.0).view(5, 3)}
    assert len(entry.chunks) == 2 and torch.equal(read_tensor(entry), state["w"])
    path = tmp_path / "dcp/.metadata"
    metadata = pickle.loads(path.read_bytes())
    metadata.state_dict_metadata["w"].chunks.pop()
    path.write_bytes(pickle.dumps(metadata))
    assert list(check_keys(state, path.parent).gaps) == ["w"]


SPANS = st.sampled_from([(start, stop - start) for start, stop in itertools.combinations(range(4), 2)])


@given(st.sets(st.tuples(SPANS, SPANS), max_size=5))
@settings(derandomize=True, max_examples=500, deadline=None)
def test_tiling_agrees_with_painting_the_boxes(boxes):
    painted = np.zeros((3, 3))
    for (top, height), (left, width) in boxes:
        painted[top : top + height, left : left + width] += 1
    if painted.max() == 1 and len(boxes) % 2:  # Complete some of them, so that true tilings are common.
        boxes |= {((int(row), 1), (int(column), 1)) for row, column in np.argwhere(painted == 0)}
        painted[:] = 1
    chunks = tuple(Chunk(*zip(*box, strict=True), None, 0, 0, True) for box in boxes)
    assert Entry((3, 3), "float32", chunks).is_tiled() == (painted == 1).all()


def test_metadata_cannot_run_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / ".metadata").write_bytes(pickle.dumps(Payload()))
    with pytest.raises(CheckpointError, match="mkdir"):
        check_keys({}, tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["../other.safetensors", "/other.safetensors", "..\\other.safetensors"])
def test_an_index_cannot_point_outside(tmp_path, name):
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": name}}))
    with pytest.raises(CheckpointError, match="outside"):
        check_keys({}, tmp_path)


def test_an_index_that_disagrees_with_its_shards_fails(tmp_path):
    index = save_sharded(STATE, tmp_path / "saved") / "model.safetensors.index.json"
    index.write_text(index.read_text().replace('"n": "part-0', '"n": "part-1'))
    assert "places n in part-1.safetensors" in str(check_keys(STATE, index))


def test_damaged_metadata_never_crashes(saved):
    file = saved / ".metadata" if (saved / ".metadata").exists() else saved / "part-0.safetensors"
    whole = file.read_bytes()
    for length in range(0, len(whole), 7):
        file.write_bytes(whole[:length])
        try:
            assert not check_keys(STATE, saved).ok
        except CheckpointError as error:
            assert str(file) in str(error)


def test_the_command(tmp_path, capsys):
    plain = str(save_sharded(STATE, tmp_path / "plain"))
    nested = str(save_dcp({"net": STATE, "step": 1}, tmp_path / "run/model").parent)
    assert main(["keys", plain, nested, "--prefix", "net."]) == 1
    assert "step: object" in capsys.readouterr().out
    assert main(["keys", plain, nested, "--prefix", "net.", "--allow-unexpected", "trainer state=step"]) == 0
    assert (
        main(["keys", plain, nested, "--allow-missing", "bad=("]) == main(["keys", plain, str(tmp_path / "none")]) == 2
    )
