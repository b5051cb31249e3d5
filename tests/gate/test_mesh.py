"""In one process, nothing but training may create a process group or ask for a rendezvous."""

import pkgutil

import pytest
import torch.distributed as dist

from cosmos_ref import Settings, load
from cosmos_ref.checkpoint import seeded
from cosmos_ref.cli import commands, main
from cosmos_ref.parallel.dims import ParallelDims
from tests.support import question


@pytest.fixture(autouse=True)
def groups(monkeypatch):
    """Every default group that is made, even one that is destroyed again."""
    for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"):
        monkeypatch.delenv(name, raising=False)
    made, update = [], dist.distributed_c10d._update_default_pg
    monkeypatch.setattr(dist.distributed_c10d, "_update_default_pg", lambda group: made.append(group) or update(group))
    return made


IMAGE = "infer --checkpoint-path tiny-edge --prompt a --num-steps 1 --resolution 64 -o out"
ENTRY_POINTS = {
    "text2image": [IMAGE],
    "reasoner": ["infer --prompt a --model-mode reasoner --max-new-tokens 1 --parallelism-preset throughput -o out"],
    "keys": ["keys"],
    "memory": ["memory"],
    "reproduce": [IMAGE, "reproduce out"],
    "convert": ["convert tiny-edge --to dcp -o dcp", "convert dcp --to export -o export"],
}


@pytest.mark.parametrize("name", ENTRY_POINTS)
def test_commands_create_no_process_group(name, groups, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert all(main(command.split()) == 0 for command in ENTRY_POINTS[name])
    assert not groups


def test_every_command_but_train_is_checked():
    checked = {command.split()[0] for each in ENTRY_POINTS.values() for command in each}
    assert {found.name for found in pkgutil.iter_modules(commands.__path__)} - checked == {"train"}


def test_the_api_and_the_builder_create_no_process_group(groups, tmp_path):
    seeded.build(seeded.CONFIGS["tiny-edge"], tmp_path, "any")
    load(Settings(checkpoint_path=tmp_path), [question()]).run(question(max_new_tokens=1))
    assert not groups


def test_control_a_group_that_is_gone_again_is_noticed(groups):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    dist.destroy_process_group()
    assert groups


def test_control_training_mode_demands_a_rank():
    with pytest.raises(ValueError, match="RANK"):
        ParallelDims(1).build_meshes("cpu")
