"""The Wan VAE, from diffusers, with the latent normalisation around it."""

from collections.abc import Mapping
from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import configuring


def from_config(kind: Any, config: Mapping[str, Any]) -> Any:
    """Build the diffusers model class `kind`. Its own `from_config` would log each field that it does not know."""
    known = signature(kind.__init__).parameters
    with configuring(kind.__name__):
        return kind(**{name: value for name, value in config.items() if name in known})


class Vae(nn.Module):
    def __init__(self, config: Mapping[str, Any]) -> None:
        from diffusers import AutoencoderKLWan

        super().__init__()
        self.wan = from_config(AutoencoderKLWan, config)
        self.channels: int = self.wan.config.z_dim
        self.spatial_factor: int = self.wan.config.scale_factor_spatial

    @property
    def device(self) -> torch.device:
        return self.wan.post_quant_conv.weight.device

    def _statistics(self) -> tuple[Tensor, Tensor]:
        """Return the latents' mean and 1 / standard deviation. Both are in the VAE's dtype, as upstream has them."""
        like = self.wan.post_quant_conv.weight
        mean, std = (like.new_tensor(self.wan.config[f"latents_{name}"]).view(-1, 1, 1, 1) for name in ("mean", "std"))
        return mean, 1.0 / std

    def encode(self, pixels: Tensor) -> Tensor:
        """Encode pixels [3, 4n + 1, height, width] in [-1, 1] to float32 latents [1, channels, n + 1, h, w].

        The latents are the posterior's mean, normalised.
        """
        mean, scale = self._statistics()
        return ((self.wan.encode(pixels[None].to(mean)).latent_dist.mode() - mean) * scale).float()

    def decode(self, latents: Tensor) -> Tensor:
        """Decode normalised latents [1, channels, t, h, w] to float32 pixels [3, frames, height, width] in [0, 1]."""
        mean, scale = self._statistics()
        pixels = self.wan.decode(latents.to(mean) / scale + mean).sample[0]
        return torch.clamp((pixels.float() + 1) / 2, 0, 1)
