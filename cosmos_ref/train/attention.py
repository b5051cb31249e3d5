"""The same attention as in inference, batched over many sequences. Only attention sees padding; the towers do not."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..model.rope import Rope


class TextAttention:
    """Causal attention within each of several concatenated texts.

    It keeps each layer's keys and values for the generation tower, as [texts, heads, longest text, head_dim].
    """

    def __init__(self, lengths: Sequence[int], rope: Rope, key_norms: nn.ModuleList | None) -> None:
        counts = torch.tensor(lengths, device=rope.cos.device)[:, None]
        columns = torch.arange(max(lengths), device=counts.device)
        self.real = columns < counts  # [texts, longest text]; False at padding.
        self._pad_index = (counts.cumsum(0) - counts + columns * self.real).flatten()
        self._unpad_index = self.real.flatten().nonzero()[:, 0]
        self._rope, self._key_norms = rope, key_norms
        self.keys: list[Tensor] = []
        self.values: list[Tensor] = []

    def _pad(self, x: Tensor) -> Tensor:
        """Turn [heads, all tokens, head_dim] into [texts, heads, longest text, head_dim]."""
        return x.transpose(0, 1).index_select(0, self._pad_index).unflatten(0, self.real.shape).transpose(1, 2)

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        rotate = self._rope.rotate
        keys, values = self._pad(rotate(k)), self._pad(v)
        self.keys.append(keys if self._key_norms is None else self._pad(rotate(self._key_norms[layer](k))))
        self.values.append(values)
        mixed = F.scaled_dot_product_attention(self._pad(rotate(q)), keys, values, is_causal=True, enable_gqa=True)
        return mixed.transpose(1, 2).flatten(0, 1).index_select(0, self._unpad_index).transpose(0, 1)


class FlowAttention:
    """Attention in which each example sees its own prompt and its own tokens."""

    def __init__(self, text: TextAttention, shapes: Sequence[tuple[int, ...]], rope: Rope) -> None:
        """`shapes` holds each flow's (prompts, examples, tokens). The flows' prompts come first in `text`, in order."""
        self._text, self._shapes, self._rope = text, shapes, rope
        self._sizes = [prompts * examples * tokens for prompts, examples, tokens in shapes]
        self._prompts: list[tuple[slice, slice, slice]] = []
        self._masks: list[Tensor] = []
        first = 0
        for prompts, examples, tokens in shapes:
            real = text.real[first : first + prompts]
            longest = int(real.sum(1).max())
            self._prompts.append((slice(first, first + prompts), slice(None), slice(longest)))
            seen = F.pad(real[:, :longest], (0, tokens), value=True)
            self._masks.append(seen.repeat_interleave(examples, 0)[:, None, None])
            first += prompts

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        pieces = (x.transpose(0, 1).split(self._sizes) for x in (self._rope.rotate(q), self._rope.rotate(k), v))
        mixed = []
        for shape, prompts, mask, *own in zip(self._shapes, self._prompts, self._masks, *pieces, strict=True):
            queries, keys, values = (x.unflatten(0, shape).transpose(2, 3) for x in own)
            keys, values = (
                torch.cat((text[layer][prompts][:, None].expand(*shape[:2], -1, -1, -1), x), 3).flatten(0, 1)
                for text, x in ((self._text.keys, keys), (self._text.values, values))
            )
            out = F.scaled_dot_product_attention(queries.flatten(0, 1), keys, values, mask, enable_gqa=True)
            mixed.append(out.transpose(1, 2).flatten(0, 1))
        return torch.cat(mixed).transpose(0, 1)
