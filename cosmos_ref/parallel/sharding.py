"""FSDP2 for inference: each rank reads and holds its share of the towers, and the ranks may do uneven work."""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from regression import digest
from regression.checkpoint.rows import read_rows

from ..checkpoint.load import Match
from ..model.network import Cosmos3

_FINISHED = -1


class Shards:
    """Shards the towers with FSDP, and keeps the all-gathers in step when ranks run different samples.

    An FSDP all-gather needs every rank, so the ranks first agree which unit to gather next. A rank that wants another
    unit still takes part, and then frees what it gathered.
    """

    def __init__(self, model: Cosmos3, mesh: DeviceMesh, independent: bool) -> None:
        """Shard the embedding, the layers and `lm_head`, but not the modality heads or the final norms.

        `independent` says that the ranks of `mesh` work on different samples.
        """
        generator: Any = model.generator.layers if model.parts.include_gen_pathway else []
        self._units: list[Any] = [model.embed_tokens, *model.reasoner.layers, model.lm_head, *generator]
        self._mesh, self._independent, self._last_served = mesh, independent, -1
        for index, unit in enumerate(self._units):
            fully_shard(unit, mesh=mesh, reshard_after_forward=True)
            if independent:
                unit.register_forward_pre_hook(partial(self._wait_for, index), prepend=True)

    def load(self, match: Match, device: torch.device) -> dict[str, str]:
        """Load the weights and return their digests, as `Match.load` does, but read only this rank's rows."""
        match.check()
        state, digests = match.module.state_dict(), {}
        for key, empty in state.items():
            if isinstance(empty, DTensor):
                rows_per_rank, rank = -(-len(empty) // self._mesh.size()), self._mesh.get_local_rank()
                start, stop = (min(i * rows_per_rank, len(empty)) for i in (rank, rank + 1))
                # A key rule may allow the tensor to be missing from the checkpoint, and it is then zero.
                entry = match.contents.entries.get(match.names[key])
                rows = read_rows(entry, start, stop) if entry else torch.zeros(stop - start, *empty.shape[1:])
                rows = rows.to(device, empty.dtype)
                state[key] = DTensor.from_local(
                    rows, self._mesh, empty.placements, shape=empty.shape, stride=empty.stride()
                )
                digests[key] = digest(state[key].full_tensor())
            else:
                state[key] = match.read(key, empty).to(device)
                digests[key] = digest(state[key])
        match.contents.check_unchanged()
        match.module.requires_grad_(False).eval().load_state_dict(state, assign=True)
        return digests

    def _wait_for(self, wanted: int, *_: Any) -> None:
        """Join other ranks' all-gathers until it is the turn of unit `wanted`, or until all ranks have finished."""
        while True:
            requests = torch.empty(self._mesh.size(), dtype=torch.int64, device="cpu")
            dist.all_gather([*requests.split(1)], requests.new_tensor([wanted]), self._mesh.get_group())
            waiting = set(requests.tolist()) - {_FINISHED}
            if not waiting:
                return
            # Units are served round-robin in the order of a forward pass, so that no rank starves.
            self._last_served = min(waiting, key=lambda index: (index - self._last_served - 1) % len(self._units))
            if self._last_served == wanted:
                return
            self._units[self._last_served].unshard()
            self._units[self._last_served].reshard()

    def finish(self) -> None:
        """Keep joining the other ranks' all-gathers until every rank has finished."""
        if self._independent:
            self._wait_for(_FINISHED)
