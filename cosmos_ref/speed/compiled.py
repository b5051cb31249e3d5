"""Compiles the denoising forward and the decode step, each as one graph with no host work, so CUDA can replay it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from .._compat import compile_limits, mark_static_address
from ..model.attention import Branch, KVCache
from ..model.network import Cosmos3
from ..model.rope import Rope

_MAX_GRAPHS = 256
_CAPACITY_MULTIPLE = 256
"""The cache's capacity is rounded up to a multiple of this, so that similar lengths share a graph."""


def _compile(function: Callable[..., Tensor], dynamic: bool, cuda_graphs: bool) -> Callable[..., Tensor]:
    """Compile `function` as one deterministic graph.

    Sizes are symbolic from the first call or never, and no autotuning chooses between kernels that round differently.
    """
    options: Any = {"triton.cudagraphs": cuda_graphs, "deterministic": True, "emulate_precision_casts": True}
    compiled = torch.compile(function, fullgraph=True, dynamic=dynamic, options=options)

    def call(*arguments: Any) -> Tensor:
        torch.compiler.cudagraph_mark_step_begin()
        with compile_limits(_MAX_GRAPHS):
            return compiled(*arguments).clone()  # The next replay overwrites a graph's output.

    return call


@dataclass(frozen=True)
class _Slots:
    """A batch's KV cache at fixed addresses: for each layer, [sequences, heads, capacity, head_dim]."""

    keys: list[Tensor]
    values: list[Tensor]

    def step(self, model: Cosmos3, ids: Tensor, places: Tensor, rope: Rope) -> Tensor:
        """Decode one token per sequence and return the next logits. `places` holds each token's index in the cache."""
        slots = torch.arange(len(ids), device=ids.device)
        seen = (torch.arange(self.keys[0].shape[2], device=ids.device) <= places[:, None])[:, None, None]

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            keys, values = self.keys[layer], self.values[layer]
            keys[slots, :, places], values[slots, :, places] = rope.rotate(k).transpose(0, 1), v.transpose(0, 1)
            # Query heads that share a KV head are treated as tokens of one head.
            groups = rope.rotate(q).transpose(0, 1).unflatten(1, (len(k), -1))
            return F.scaled_dot_product_attention(groups, keys, values, seen).flatten(1, 2).transpose(0, 1)

        return model.lm_head(model.reasoner(model.embed_tokens(ids), attend))


class Compiled:
    """Compiled replacements for the model's `forward` and for the reasoner's decode step."""

    def __init__(self, model: Cosmos3, cuda_graphs: bool) -> None:
        self._model, self._slots = model, _Slots([], [])
        self._step = _compile(_Slots.step, False, cuda_graphs)
        self.forward: Callable[[Tensor, Sequence[Branch]], Tensor] = _compile(model.forward, True, cuda_graphs)
        self._batch: dict[KVCache, Tensor] = {}
        """The latest token of each sequence in the current batch. A finished sequence keeps its slot."""

    def _start_batch(self, caches: Sequence[KVCache]) -> None:
        """Move the prefilled keys and values into slots, reusing the last batch's slots if their shape is the same."""
        like, _ = caches[0].layers[0]
        capacity = -(-max(cache.capacity for cache in caches) // _CAPACITY_MULTIPLE) * _CAPACITY_MULTIPLE
        shape, layers = (len(caches), len(like), capacity, like.shape[2]), range(len(caches[0].layers))
        if not self._slots.keys or self._slots.keys[0].shape != shape:
            self._slots = _Slots(
                keys=[like.new_empty(shape) for _ in layers], values=[like.new_empty(shape) for _ in layers]
            )
        for layer in layers:
            stored = [cache.layers.pop(layer) for cache in caches]
            for which, slots in enumerate((self._slots.keys[layer], self._slots.values[layer])):
                mark_static_address(slots.zero_())
                for slot, cache, pair in zip(slots, caches, stored, strict=True):
                    slot[:, : cache.filled] = pair[which][:, : cache.filled]

    def next_logits(self, asks: Sequence[tuple[Tensor, KVCache]]) -> Sequence[Tensor]:
        """Return the next logits for each (token, KV cache) pair, as `reasoner.decode_step` does."""
        if asks[0][1] not in self._batch:
            self._batch = {}
            self._start_batch([cache for _, cache in asks])
        for token, cache in asks:
            self._batch[cache] = token
            cache.advance(1)
        ids = torch.cat([*self._batch.values()])
        places = torch.tensor([cache.filled - 1 for cache in self._batch], device=ids.device)
        rope = Rope(*map(torch.cat, zip(*(cache.current for cache in self._batch), strict=True)))
        logits = dict(zip(self._batch, self._step(self._slots, self._model, ids, places, rope), strict=True))
        return [logits[cache] for _, cache in asks]
