import pytest

from cosmos_ref.errors import InputError
from cosmos_ref.parallel.dims import ParallelDims
from tests.support import python


@pytest.mark.parametrize(("world", "sizes"), [(1, (1, 1, 1)), (2, (2, 2, 1)), (8, (8, 2, 4)), (128, (128, 2, 32))])
def test_presets(world, sizes):
    latency, throughput = ParallelDims.for_inference(world), ParallelDims.for_inference(world, "throughput")
    assert latency.enable_inference_mode and throughput.enable_inference_mode
    assert (latency.dp_shard, latency.cfgp, latency.cp) == sizes
    assert (throughput.dp_shard, throughput.cfgp, throughput.cp) == (world, 1, 1)


@pytest.mark.parametrize(
    "sizes",
    [{"cfgp": 2}, {"cp": 33}, {"cp": 3}, {"dp_shard": 3}, {"dp_shard": 2, "dp_replicate": 1}, {"dp_replicate": 0}],
)
def test_sizes_that_cannot_work_are_refused(sizes):
    with pytest.raises(InputError):
        ParallelDims(4, **sizes)


@pytest.mark.parametrize("make", [ParallelDims.for_inference, ParallelDims.for_training])
def test_each_dp_size_takes_the_ranks_that_the_other_leaves(make):
    made = (make(8), make(8, dp_shard=2), make(8, dp_replicate=2))
    assert [(dims.dp_shard, dims.dp_replicate) for dims in made] == [(8, 1), (2, 4), (4, 2)]


def test_only_training_has_a_dp_mesh_on_one_rank():
    assert ParallelDims(1, enable_inference_mode=True).build_meshes("cpu") == {}
    program = """
import torch.distributed as dist
from cosmos_ref.parallel.dims import ParallelDims
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
print({name: mesh.mesh_dim_names for name, mesh in ParallelDims(1).build_meshes("cpu").items()})
dist.destroy_process_group()
"""
    assert python("-c", program).splitlines()[-1] == "{'dp': ('dp_replicate', 'dp_shard')}"


def test_meshes_of_eight_ranks():
    program = """
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from cosmos_ref.parallel.dims import ParallelDims
dist.init_process_group("fake", store=FakeStore(), rank=5, world_size=8)
meshes = ParallelDims.for_inference(8, dp_shard=4, cp=2).build_meshes("cpu")
print({name: meshes[name].mesh.tolist() for name in ("cp", "cfgp", "dp_shard", "dp_replicate")})
"""
    assert (
        python("-c", program).strip()
        == "{'cp': [4, 5], 'cfgp': [5, 7], 'dp_shard': [4, 5, 6, 7], 'dp_replicate': [1, 5]}"
    )
