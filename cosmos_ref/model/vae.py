"""The Wan VAE, from diffusers, with the latent normalisation around it."""

from collections.abc import Mapping
from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn


class Vae(nn.Module):
    def __init__(self, config: Mapping[str, Any]) -> None:
        from diffusers import AutoencoderKLWan

        super().__init__()
        known = signature(AutoencoderKLWan.__init__).parameters
        self.wan = AutoencoderKLWan(**{name: value for name, value in config.items() if name in known})
        self.channels: int = self.wan.config.z_dim
        self.spatial_factor: int = self.wan.config.scale_factor_spatial
        self.temporal_factor: int = self.wan.config.scale_factor_temporal

    def decode(self, latents: Tensor) -> Tensor:
        """[1, channels, t, h, w] -> float32 pixels [3, frames, height, width] in [0, 1]."""
        z = latents.to(self.wan.post_quant_conv.weight.dtype)
        mean, std = (z.new_tensor(self.wan.config[f"latents_{name}"]).view(-1, 1, 1, 1) for name in ("mean", "std"))
        # Upstream keeps the reciprocal in the VAE's type and divides by it, which rounds unlike a product with std.
        pixels = self.wan.decode(z / (1.0 / std) + mean).sample[0]
        return torch.clamp((pixels.float() + 1) / 2, 0, 1)
