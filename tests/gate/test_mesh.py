"""In one process, nothing but training may create a process group or ask for a rendezvous."""

import pytest
import torch.distributed as dist

from cosmos_ref.checkpoint import seeded
from cosmos_ref.cli import main
from cosmos_ref.parallel.dims import ParallelDims


@pytest.fixture(autouse=True)
def no_rendezvous(monkeypatch):
    for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"):
        monkeypatch.delenv(name, raising=False)


ENTRY_POINTS = {
    "text2image": "infer --prompt a --num-steps 1 -o out",
    "reasoner": "infer --prompt a --model-mode reasoner --max-new-tokens 1 --parallelism-preset throughput -o out",
    "keys": "keys",
}


@pytest.mark.parametrize("name", ENTRY_POINTS)
def test_commands_create_no_process_group(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(ENTRY_POINTS[name].split()) == 0
    assert not dist.is_initialized()


def test_export_creates_no_process_group(tmp_path):
    seeded.build(seeded.CONFIGS["tiny-edge"], tmp_path, "any")
    assert not dist.is_initialized()


def test_control_training_mode_demands_a_rank():
    with pytest.raises(ValueError, match="RANK"):
        ParallelDims(1).build_meshes("cpu")
