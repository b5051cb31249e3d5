"""3D rotary position embedding. Tables are computed when needed, so a model built on the meta device has no buffer."""

from typing import NamedTuple

import torch
from torch import Tensor

from .config import ModelConfig


class Rope(NamedTuple):
    """[tokens, head_dim] each. The sines of the first half are negated, which saves that step in `rotate`."""

    cos: Tensor
    sin: Tensor

    def rotate(self, x: Tensor) -> Tensor:
        """Turn each pair of channels (j, j + head_dim / 2) of `x` [heads, tokens, head_dim]."""
        return x * self.cos + x.roll(x.shape[-1] // 2, -1) * self.sin

    def rows(self, start: int, stop: int) -> "Rope":
        return Rope(self.cos[start:stop], self.sin[start:stop])


def make_rope(config: ModelConfig, positions: Tensor, like: Tensor) -> Rope:
    """Tables for float32 `positions` [tokens, 3] in (t, h, w) order, on the device and in the dtype of `like`."""
    # One ulp of a frequency is a thousandth of a radian at position 15000, so they always come from the host.
    exponents = torch.arange(0, config.head_dim, 2, dtype=torch.float32, device="cpu") / config.head_dim
    frequencies = (1.0 / config.rope_theta**exponents).to(like.device)
    axes = [j % 3 if j < 3 * config.rope_axes_dim[j % 3] else 0 for j in range(config.head_dim // 2)]
    angles = positions.to(like.device)[:, axes] * frequencies
    cos, sin = angles.cos().to(like.dtype), angles.sin().to(like.dtype)
    return Rope(torch.cat((cos, cos), -1), torch.cat((-sin, sin), -1))


def text_positions(count: int) -> Tensor:
    return torch.arange(count, dtype=torch.float32)[:, None].expand(count, 3)
