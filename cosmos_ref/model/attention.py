"""The attention patterns: each callable class here is an `Attend` for a tower.

Text attends causally, and never to the generation tower's tokens. Those attend to all the text and to each other.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .rope import Rope


def attention(q: Tensor, k: Tensor, v: Tensor, causal: bool = False) -> Tensor:
    """Compute grouped-query attention on tensors of shape [heads, tokens, head_dim]."""
    if q.shape[1] == 1 and len(q) > len(k) and not causal and q.dtype is torch.bfloat16:
        # The bfloat16 kernel is slow for a single query token, so pass the query heads that share a KV head as the
        # tokens of one head.
        return attention(q.reshape(len(k), -1, q.shape[2]), k, v).reshape(q.shape)
    return F.scaled_dot_product_attention(q[None], k[None], v[None], is_causal=causal, enable_gqa=True)[0]


class KVCache:
    """The reasoner's causal attention and KV cache: one forward prefills the prompt, each later one adds a token."""

    def __init__(self, rope: Rope) -> None:
        """`rope` covers every position that the sequence may reach, and so sets the cache's capacity."""
        self._rope = rope
        self._start = 0  # The current forward's tokens are the cache's rows from `_start` up to `filled`.
        self.filled = 0
        self.capacity = len(rope.cos)
        self.current = rope
        """The RoPE tables of the current forward's tokens."""
        self.layers: dict[int, tuple[Tensor, Tensor]] = {}
        """Each layer's keys and values, [KV heads, capacity, head_dim], allocated on first use."""

    @property
    def length(self) -> int:
        """The number of tokens in the current forward."""
        return self.filled - self._start

    def advance(self, count: int) -> None:
        """Reserve the next `count` rows of the cache. Call this before each forward."""
        if self.filled and count != 1:
            raise ValueError(f"after the prompt, tokens come one at a time, not {count}")
        self._start, self.filled = self.filled, self.filled + count
        self.current = self._rope.rows(self._start, self.filled)

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if layer not in self.layers:
            shape = (len(k), *self._rope.cos.shape)
            self.layers[layer] = k.new_empty(shape), v.new_empty(shape)
        keys, values = self.layers[layer]
        keys[:, self._start : self.filled] = self.current.rotate(k)
        values[:, self._start : self.filled] = v
        is_prefill = self._start == 0  # A later token attends to the whole cache, so it needs no causal mask.
        return attention(self.current.rotate(q), keys[:, : self.filled], values[:, : self.filled], is_prefill)


@dataclass
class TextContext:
    """A prompt's keys and values in each layer, as the generation tower sees them. All denoising steps share them."""

    keys: list[Tensor] = field(default_factory=list)
    values: list[Tensor] = field(default_factory=list)


@dataclass
class TextRecorder:
    """Causal attention over a prompt, which also records each layer's keys and values in `context`."""

    rope: Rope
    key_norms: nn.ModuleList | None
    context: TextContext = field(default_factory=TextContext)

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        keys = self.rope.rotate(k)
        self.context.keys.append(keys if self.key_norms is None else self.rope.rotate(self.key_norms[layer](k)))
        self.context.values.append(v)
        return attention(self.rope.rotate(q), keys, v, causal=True)


@dataclass(frozen=True, eq=False)
class Branch:
    """Attention for one guidance branch of one sample: its tokens attend to its prompt and to each other.

    `rope` holds the positions of the generated tokens.
    """

    text: TextContext
    rope: Rope
    kernel: Callable[[Tensor, Tensor, Tensor], Tensor] = attention

    @property
    def length(self) -> int:
        """The number of generated tokens."""
        return len(self.rope.cos)

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        keys = torch.cat((self.text.keys[layer], self.rope.rotate(k)), 1)
        return self.kernel(self.rope.rotate(q), keys, torch.cat((self.text.values[layer], v), 1))


@dataclass(frozen=True, eq=False)
class JointAttention:
    """Attention over packed sequences, each of which attends only within itself. They may differ in length."""

    branches: Sequence[Branch | KVCache]

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if len(self.branches) == 1:
            return self.branches[0](layer, q, k, v)
        lengths = [branch.length for branch in self.branches]
        parts = zip(self.branches, *(x.split(lengths, 1) for x in (q, k, v)), strict=True)
        return torch.cat([branch(layer, *part) for branch, *part in parts], 1)
