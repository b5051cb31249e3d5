"""`check_keys` on sharded checkpoints and on fuzzed metadata."""

import itertools
import pickle

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from regression import CheckpointError, check_keys
from regression.checkpoint import read_contents
from regression.checkpoint.entries import Chunk, Entry
from regression.checkpoint.tensors import read_tensor
from tests.gate.judges.test_checkpoints import STATE, saved  # noqa: F401
from tests.support import python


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


def test_damaged_metadata_never_crashes(saved):  # noqa: F811
    file = saved / ".metadata" if (saved / ".metadata").exists() else saved / "part-0.safetensors"
    whole = file.read_bytes()
    for length in range(0, len(whole), 7):
        file.write_bytes(whole[:length])
        try:
            assert not check_keys(STATE, saved).ok
        except CheckpointError as error:
            assert str(file) in str(error)
