"""3D rotary position embedding. Tables are computed when needed, so a model built on the meta device has no buffer."""

from typing import NamedTuple

import torch
from torch import Tensor

from .config import ModelConfig


class Rope(NamedTuple):
    """Cosine and sine tables, each [tokens, head_dim]. The sines' first half is negated to save `rotate` that step."""

    cos: Tensor
    sin: Tensor

    def rotate(self, x: Tensor) -> Tensor:
        """Rotate each pair of channels (j, j + head_dim / 2) of `x`, [heads, tokens, head_dim]."""
        return x * self.cos + x.roll(x.shape[-1] // 2, -1) * self.sin

    def rows(self, start: int, stop: int) -> "Rope":
        """Return the tables of the tokens from `start` up to `stop`."""
        return Rope(self.cos[start:stop], self.sin[start:stop])


def make_rope(config: ModelConfig, positions: Tensor, like: Tensor) -> Rope:
    """Build the tables for float32 (t, h, w) `positions`, [tokens, 3], on the device and in the dtype of `like`."""
    # One ulp of a frequency is a thousandth of a radian at position 15000, so always compute them on the CPU.
    exponents = torch.arange(0, config.head_dim, 2, dtype=torch.float32, device="cpu") / config.head_dim
    frequencies = (1.0 / config.rope_theta**exponents).to(like.device)
    # Interleaved M-RoPE: the frequencies take the axes t, h, w in turn. Once an axis has had its share, t stands in.
    axes = [j % 3 if j < 3 * config.rope_axes_dim[j % 3] else 0 for j in range(config.head_dim // 2)]
    angles = positions.to(like.device)[:, axes] * frequencies
    cos, sin = angles.cos().to(like.dtype), angles.sin().to(like.dtype)
    return Rope(torch.cat((cos, cos), -1), torch.cat((-sin, sin), -1))


def text_positions(count: int) -> Tensor:
    """Return the positions of `count` text tokens, float32 [count, 3]. They are the same on all three axes."""
    return torch.arange(count, dtype=torch.float32)[:, None].expand(count, 3)
