"""Latents to tokens and back, and where those tokens sit in the rotary embedding."""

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
    """One clip, action or sound of a sample. The last two are clips of one pixel, with a frame for each step."""

    modality: Literal["vision", "action", "sound"]
    given: Tensor
    """float32 [1, channels, frames, height, width]. Only its clean frames count."""
    clean: Sequence[int] = ()
    """The frames that are given. The others start as noise."""
    patch: int = 1
    domain: int = 0
    channels: int | None = None
    """How many an action uses. The others stay zero."""

    @property
    def grid(self) -> tuple[int, int, int]:
        """Frames, rows and columns of tokens."""
        _, _, frames, height, width = self.given.shape
        return frames, -(-height // self.patch), -(-width // self.patch)

    @property
    def length(self) -> int:
        return math.prod(self.grid)

    @cached_property
    def noisy(self) -> Tensor:
        """Which values of the latent are generated."""
        mask = torch.ones(1, *self.given.shape[1:3], 1, 1, dtype=torch.bool)
        mask[:, :, list(self.clean)] = False
        mask[:, self.channels or mask.shape[1] :] = False
        return mask.to(self.given.device).expand_as(self.given)

    @cached_property
    def noisy_tokens(self) -> Tensor:
        """[tokens, 1]"""
        return self.noisy[0, 0, :, :1, :1].expand(self.grid).reshape(-1, 1)

    def to_tokens(self, latent: Tensor) -> Tensor:
        """Tokens in (frame, row, column) order, each holding (patch row, patch column, channel)."""
        (frames, rows, columns), p = self.grid, self.patch
        padded = F.pad(latent[0], (0, -latent.shape[4] % p, 0, -latent.shape[3] % p))
        return padded.view(-1, frames, rows, p, columns, p).permute(1, 2, 4, 3, 5, 0).reshape(self.length, -1)

    def to_latent(self, tokens: Tensor) -> Tensor:
        (frames, rows, columns), p, (height, width) = self.grid, self.patch, self.given.shape[3:]
        padded = tokens.view(frames, rows, columns, p, p, -1).permute(5, 0, 1, 3, 2, 4)
        return padded.reshape(1, -1, frames, rows * p, columns * p)[..., :height, :width]

    def positions(self, config: ModelConfig, start: int, fps: float) -> Tensor:
        """float32 [tokens, 3]"""
        t, h, w = (torch.arange(count, dtype=torch.float32) for count in self.grid)
        first, rate, units = {  # The first frame's number; frames a second; positions a second.
            "vision": (0, fps / FRAMES_PER_LATENT, config.base_fps / FRAMES_PER_LATENT),
            "action": (1, fps, config.base_fps / FRAMES_PER_LATENT),
            "sound": (0, config.sound_latent_fps, config.base_fps),
        }[self.modality]
        t = (t + first) / rate * units if config.enable_fps_modulation else t + first
        if not config.unified_3d_mrope_reset_spatial_ids:
            h, w = h + start, w + start
        return torch.stack(torch.meshgrid(t + start, h, w, indexing="ij"), -1).view(-1, 3)


def positions_of(items: Sequence[Item], config: ModelConfig, text_length: int, fps: float) -> Tensor:
    """Time starts a fixed margin after the text. Action and sound run alongside the video; a second clip follows it."""
    start = text_length + config.unified_3d_mrope_temporal_modality_margin
    each: list[Tensor] = []
    for item in items:
        follows = item.modality == "vision" and each
        each.append(item.positions(config, math.ceil(each[-1].max()) + 1 if follows else start, fps))
    return torch.cat(each)
