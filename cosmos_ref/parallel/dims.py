"""The sizes of the parallel axes, and the device meshes that they call for."""

import logging
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from ..errors import InputError

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

MAX_CP = 32
Preset = Literal["latency", "throughput"]
log = logging.getLogger(__name__)


def _dp_sizes(world_size: int, shard: int, replicate: int) -> tuple[int, int]:
    """Return (dp_shard, dp_replicate) for `ParallelDims`. A flag of 0 takes the ranks that the other axis leaves."""
    return shard or max(world_size // (replicate or 1), 1), replicate or -1


@dataclass
class ParallelDims:
    """The sizes of the data-parallel (dp), context-parallel (cp) and CFG-parallel (cfgp) axes.

    The two dp axes partition the ranks. cp and cfgp form a second mesh over the same ranks.
    """

    world_size: int
    dp_shard: int = -1
    dp_replicate: int = -1
    cp: int = 1
    cfgp: int = 1
    enable_inference_mode: bool = False

    def __post_init__(self) -> None:
        world = self.world_size
        if world < 1 or not 1 <= self.cp <= MAX_CP or self.cfgp not in (1, 2):
            raise InputError(
                f"need world_size >= 1, cp from 1 to {MAX_CP} and cfgp 1 or 2, not {world}, {self.cp}, {self.cfgp}"
            )
        if self.cfgp > 1 and not self.enable_inference_mode:
            raise InputError("cfgp is for inference mode only")
        if self.dp_shard > world:
            log.warning("dp_shard %d is more than the world size; using %d", self.dp_shard, world)
        if not 0 < self.dp_shard <= world:
            self.dp_shard = world
        if self.dp_replicate == -1:
            self.dp_replicate = world // self.dp_shard
        if world % (self.cp * self.cfgp):
            raise InputError(f"cp x cfgp = {self.cp} x {self.cfgp} does not divide the world size {world}")
        if self.dp_replicate * self.dp_shard != world:
            raise InputError(
                f"dp_replicate x dp_shard = {self.dp_replicate} x {self.dp_shard} is not the world size {world}"
            )

    @classmethod
    def for_inference(
        cls,
        world_size: int = 1,
        preset: Preset = "latency",
        dp_shard: int = 0,
        dp_replicate: int = 0,
        cp: int = 0,
        cfgp: int = 0,
    ) -> "ParallelDims":
        """Build the sizes for any run that does not train. Inference mode is on, and `preset` fills sizes left at 0."""
        cfgp = cfgp or (min(2, world_size) if preset == "latency" else 1)
        cp = cp or (max(1, min(MAX_CP, world_size // cfgp)) if preset == "latency" else 1)
        return cls(world_size, *_dp_sizes(world_size, dp_shard, dp_replicate), cp, cfgp, enable_inference_mode=True)

    @classmethod
    def for_training(cls, world_size: int, dp_shard: int = 0, dp_replicate: int = 0) -> "ParallelDims":
        return cls(world_size, *_dp_sizes(world_size, dp_shard, dp_replicate))

    @property
    def dp_enabled(self) -> bool:
        """Whether to build the dp mesh. Training needs it even on one rank, as FSDP applies the mixed precision."""
        return self.dp_shard > 1 or not self.enable_inference_mode

    def build_meshes(self, device_type: str) -> "dict[str, DeviceMesh]":
        """Return the meshes by name: `dp` if it is enabled, and each axis that spans several ranks.

        Building any mesh needs a process group.
        """
        layouts = []
        if self.cp * self.cfgp > 1:
            layouts.append({"rest": self.world_size // (self.cp * self.cfgp), "cfgp": self.cfgp, "cp": self.cp})
        if self.dp_enabled:
            layouts.append({"dp_replicate": self.dp_replicate, "dp_shard": self.dp_shard})
        meshes: dict[str, DeviceMesh] = {}
        for axes in layouts:
            from torch.distributed.device_mesh import init_device_mesh

            mesh = init_device_mesh(device_type, tuple(axes.values()), mesh_dim_names=tuple(axes))
            meshes |= {name: mesh[name] for name, size in axes.items() if size > 1 and name != "rest"}
            if "dp_shard" in axes:
                meshes["dp"] = mesh
        return meshes
