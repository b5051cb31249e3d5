"""Converts latents to tokens and back, and gives those tokens their RoPE positions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from ..model.config import ModelConfig
from ..samples.sizes import FRAMES_PER_LATENT


@dataclass(frozen=True)
class Item:
    """One clip, action sequence or sound of a sample, as a latent.

    An action sequence or a sound is treated as a clip of 1 x 1 pixels, with one frame for each time step.
    """

    modality: Literal["vision", "action", "sound"]
    given: Tensor
    """The conditioning latent, float32 [1, channels, frames, height, width]. Noise replaces all but `clean` frames."""
    clean: Sequence[int] = ()
    """The indices of the frames that are given as conditioning."""
    patch: int = 1
    """The side of the square of latent pixels that makes one token."""
    domain: int = 0
    """An action's embodiment domain, which selects the weights of the action heads."""
    channels: int | None = None
    """How many channels an action uses; the others stay zero. None means all."""

    @property
    def grid(self) -> tuple[int, int, int]:
        """The number of frames, rows and columns of tokens. A partial patch at the edge counts as a token."""
        _, _, frames, height, width = self.given.shape
        return frames, -(-height // self.patch), -(-width // self.patch)

    @property
    def length(self) -> int:
        """The number of tokens."""
        return math.prod(self.grid)

    @cached_property
    def noisy(self) -> Tensor:
        """A mask in the latent's shape that is true where values are generated."""
        mask = torch.ones(1, *self.given.shape[1:3], 1, 1, dtype=torch.bool)
        mask[:, :, list(self.clean)] = False
        mask[:, self.channels or mask.shape[1] :] = False
        return mask.to(self.given.device).expand_as(self.given)

    @cached_property
    def noisy_tokens(self) -> Tensor:
        """A mask, [tokens, 1], that is true for the tokens that are generated."""
        return self.noisy[0, 0, :, :1, :1].expand(self.grid).reshape(-1, 1)

    def to_tokens(self, latent: Tensor) -> Tensor:
        """Patchify a latent. Tokens are in (frame, row, column) order, each as (patch row, patch column, channel)."""
        frames, rows, columns = self.grid
        p = self.patch
        padded = F.pad(latent[0], (0, -latent.shape[4] % p, 0, -latent.shape[3] % p))
        return padded.view(-1, frames, rows, p, columns, p).permute(1, 2, 4, 3, 5, 0).reshape(self.length, -1)

    def to_latent(self, tokens: Tensor) -> Tensor:
        """Unpatchify tokens and crop the padding: the inverse of `to_tokens`."""
        frames, rows, columns = self.grid
        height, width = self.given.shape[3:]
        p = self.patch
        padded = tokens.view(frames, rows, columns, p, p, -1).permute(5, 0, 1, 3, 2, 4)
        return padded.reshape(1, -1, frames, rows * p, columns * p)[..., :height, :width]

    def positions(self, config: ModelConfig, start: int, fps: float) -> Tensor:
        """Return each token's (t, h, w) RoPE position, float32 [tokens, 3], with time counted from `start`."""
        t, h, w = (torch.arange(count, dtype=torch.float32) for count in self.grid)
        # For each modality: the index of its first frame, its frames per second, and RoPE positions per second.
        first, rate, units = {
            "vision": (0, fps / FRAMES_PER_LATENT, config.base_fps / FRAMES_PER_LATENT),
            "action": (1, fps, config.base_fps / FRAMES_PER_LATENT),
            "sound": (0, config.sound_latent_fps, config.base_fps),
        }[self.modality]
        t = (t + first) / rate * units if config.enable_fps_modulation else t + first
        if not config.unified_3d_mrope_reset_spatial_ids:
            h, w = h + start, w + start
        return torch.stack(torch.meshgrid(t + start, h, w, indexing="ij"), -1).view(-1, 3)


def positions_of(items: Sequence[Item], config: ModelConfig, text_length: int, fps: float) -> Tensor:
    """Return the RoPE positions of all the items' tokens, float32 [tokens, 3].

    Time starts a fixed margin after the text. Action and sound run alongside the video; a second clip follows it.
    """
    start = text_length + config.unified_3d_mrope_temporal_modality_margin
    parts: list[Tensor] = []
    for item in items:
        is_later_clip = item.modality == "vision" and len(parts) > 0
        item_start = math.ceil(parts[-1].max()) + 1 if is_later_clip else start
        parts.append(item.positions(config, item_start, fps))
    return torch.cat(parts)
