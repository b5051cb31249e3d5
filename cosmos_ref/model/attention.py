"""Who attends to whom. Text is causal and never sees generated tokens; those see all text and each other."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .rope import Rope


def attention(q: Tensor, k: Tensor, v: Tensor, causal: bool = False) -> Tensor:
    if q.shape[1] == 1 and len(q) > len(k) and not causal and q.dtype is torch.bfloat16:
        # That kernel is slow on a lone token. The heads that share keys can act as the tokens of one head.
        return attention(q.reshape(len(k), -1, q.shape[2]), k, v).reshape(q.shape)
    return F.scaled_dot_product_attention(q[None], k[None], v[None], is_causal=causal, enable_gqa=True)[0]


class KVCache:
    """Causal attention for the reasoner: the whole prompt in the first forward, then one token in each."""

    def __init__(self, rope: Rope) -> None:
        """`rope` covers every position that may be reached."""
        self._rope, self._start, self.filled, self.capacity, self.current = rope, 0, 0, len(rope.cos), rope
        self.layers: dict[int, tuple[Tensor, Tensor]] = {}

    @property
    def length(self) -> int:
        """Tokens in the current forward."""
        return self.filled - self._start

    def advance(self, count: int) -> None:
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
        return attention(self.current.rotate(q), keys[:, : self.filled], values[:, : self.filled], self._start == 0)


@dataclass
class TextContext:
    """A prompt's keys and values in each layer, as the generation tower sees them. The same at every step."""

    keys: list[Tensor] = field(default_factory=list)
    values: list[Tensor] = field(default_factory=list)


@dataclass
class TextRecorder:
    """Causal attention over a prompt that fills a `TextContext` on the way."""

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
    """One sequence of a generation forward: its text, and the positions of its generated tokens."""

    text: TextContext
    rope: Rope
    kernel: Callable[[Tensor, Tensor, Tensor], Tensor] = attention

    @property
    def length(self) -> int:
        return len(self.rope.cos)

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        keys = torch.cat((self.text.keys[layer], self.rope.rotate(k)), 1)
        return self.kernel(self.rope.rotate(q), keys, torch.cat((self.text.values[layer], v), 1))


@dataclass(frozen=True, eq=False)
class JointAttention:
    """Sequences that lie end to end, each attending to its own. Nothing is padded, so they may differ in length."""

    branches: Sequence[Branch | KVCache]

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if len(self.branches) == 1:
            return self.branches[0](layer, q, k, v)
        lengths = [branch.length for branch in self.branches]
        parts = zip(self.branches, *(x.split(lengths, 1) for x in (q, k, v)), strict=True)
        return torch.cat([branch(layer, *part) for branch, *part in parts], 1)
