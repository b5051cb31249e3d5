"""Context and CFG parallelism, applied to the generation tower from outside."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.nn import functional as F

from ..generate.diffusion import Forward, Hidden, Step, run_tower
from ..model.attention import Branch, JointAttention, TextContext
from ..model.network import Cosmos3


@dataclass(frozen=True)
class ContextParallel:
    """Runs the generation tower with the tokens split across ranks.

    Before attention, an all-to-all swaps a rank's tokens of all heads for all tokens of its share of the heads. A
    second all-to-all swaps them back.
    """

    model: Cosmos3
    mesh: DeviceMesh

    def _split_heads(self, x: Tensor) -> Tensor:
        """Reshape [heads, ...] to [ranks, heads per rank, ...], repeating KV heads until they divide evenly."""
        repeats = math.lcm(len(x), self.mesh.size()) // len(x)
        return (x.repeat_interleave(repeats, 0) if repeats > 1 else x).unflatten(0, (self.mesh.size(), -1))

    def _all_to_all(self, x: Tensor) -> Tensor:
        x = x.contiguous()
        received = torch.empty_like(x)
        dist.all_to_all_single(received, x, group=self.mesh.get_group())
        return received

    def __call__(self, tokens: Tensor, branches: Sequence[Branch]) -> Tensor:
        size, rank, length = self.mesh.size(), self.mesh.get_local_rank(), len(tokens)
        padding = (0, 0, 0, -length % size)

        def own_heads(text: TextContext) -> TextContext:
            return TextContext(*([self._split_heads(x)[rank] for x in layers] for layers in (text.keys, text.values)))

        joint = JointAttention([replace(branch, text=own_heads(branch.text)) for branch in branches])

        def attend(layer: int, *qkv: Tensor) -> Tensor:
            shares = [self._split_heads(x) for x in qkv]
            whole = self._all_to_all(torch.cat(shares, 1)).transpose(0, 1).flatten(1, 2)[:, :length]
            mixed = joint(layer, *whole.split([share.shape[1] for share in shares]))
            return self._all_to_all(F.pad(mixed, padding).unflatten(1, (size, -1)).transpose(0, 1)).flatten(0, 1)

        own = self.model.generator(F.pad(tokens, padding).chunk(size)[rank], attend)
        parts = [torch.empty_like(own) for _ in range(size)]
        dist.all_gather(parts, own, self.mesh.get_group())
        return torch.cat(parts)[:length]


def run_cfg_parallel(forward: Forward, steps: Sequence[Step], mesh: DeviceMesh) -> list[Hidden]:
    """Run the conditional branches on rank 0 and the unconditional ones on rank 1, and share the results.

    If the steps ask for only one kind of branch, both ranks run it.
    """
    roles = sorted({role for step in steps for role in step.branches})
    if len(roles) < 2:
        return run_tower(forward, steps, [roles])
    results = run_tower(forward, steps, [[mesh.get_local_rank()]])
    for step, hidden in zip(steps, results, strict=True):
        for role in sorted(step.branches):
            if role not in hidden:
                hidden[role] = torch.empty_like(step.tokens)
            dist.broadcast(hidden[role], group=mesh.get_group(), group_src=role)
    return results
