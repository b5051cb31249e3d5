"""Latents to tokens and back, and where those tokens sit in the rotary embedding."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from ..model.config import ModelConfig


@dataclass(frozen=True)
class VisionGrid:
    """A latent of `shape` [1, channels, frames, height, width], cut into square patches."""

    shape: tuple[int, ...]
    patch: int

    @property
    def size(self) -> tuple[int, int, int]:
        """Frames, rows and columns of tokens."""
        _, _, frames, height, width = self.shape
        return frames, -(-height // self.patch), -(-width // self.patch)

    def to_tokens(self, latent: Tensor) -> Tensor:
        """Tokens in (frame, row, column) order, each holding (patch row, patch column, channel)."""
        (frames, rows, columns), p = self.size, self.patch
        padded = F.pad(latent[0], (0, columns * p - self.shape[4], 0, rows * p - self.shape[3]))
        return (
            padded.view(-1, frames, rows, p, columns, p).permute(1, 2, 4, 3, 5, 0).reshape(frames * rows * columns, -1)
        )

    def to_latent(self, tokens: Tensor) -> Tensor:
        (frames, rows, columns), p = self.size, self.patch
        padded = tokens.view(frames, rows, columns, p, p, -1).permute(5, 0, 1, 3, 2, 4)
        return padded.reshape(1, -1, frames, rows * p, columns * p)[..., : self.shape[3], : self.shape[4]]

    def positions(self, config: ModelConfig, text_length: int, fps: float, temporal_factor: int) -> Tensor:
        """float32 [tokens, 3]. Time starts a fixed margin after the text, so each prompt length has its own."""
        start = text_length + config.unified_3d_mrope_temporal_modality_margin
        t, h, w = (torch.arange(count, dtype=torch.float32) for count in self.size)
        if config.enable_fps_modulation:
            t = t / (fps / temporal_factor) * (config.base_fps / temporal_factor)
        if not config.unified_3d_mrope_reset_spatial_ids:
            h, w = h + start, w + start
        return torch.stack(torch.meshgrid(t + start, h, w, indexing="ij"), -1).view(-1, 3)
