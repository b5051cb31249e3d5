"""The sound tokenizer, from diffusers."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._compat import sound_hop
from .vae import from_config


class SoundTokenizer(nn.Module):
    """The audio VAE. Its sample rate is `rate`. Each latent has `width` values and spans `hop` samples."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        from diffusers import Cosmos3AVAEAudioTokenizer

        super().__init__()
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # It uses the older weight_norm.
            self.inner = from_config(Cosmos3AVAEAudioTokenizer, config)
        self.rate: int = self.inner.config.sampling_rate
        self.channels: int = self.inner.config.dec_out_channels
        self.width: int = self.inner.config.vocoder_input_dim
        self.hop: int = sound_hop(self.inner)

    def encode(self, sound: Tensor, generator: torch.Generator) -> Tensor:
        """Encode sound [channels, samples] to float32 latents [width, frames], sampled from the posterior."""
        return self.inner.encode(sound[None]).latent_dist.sample(generator)[0].float()

    def decode(self, latents: Tensor) -> Tensor:
        """Decode latents [width, frames] to float32 sound [channels, samples]."""
        return self.inner.decode(latents.to(next(self.inner.decoder.parameters()).dtype)).float()
