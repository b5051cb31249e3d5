"""Trains pico's Wan VAE on clips of the procedural world."""

import logging
from typing import Any

import torch
from numpy.random import RandomState
from torch import Tensor, nn

from ...model.vae import Vae
from ..schedule import rate_factor
from ..world import SIZE, as_pixels, random_scene

CONFIG: dict[str, Any] = {
    "_class_name": "AutoencoderKLWan",
    "base_dim": 16,
    "decoder_base_dim": 16,
    "z_dim": 8,
    "dim_mult": [1, 1, 1],
    "num_res_blocks": 0,
    "temperal_downsample": [True, True],
    "is_residual": True,
    "in_channels": 12,
    "out_channels": 12,
    "patch_size": 2,
    "scale_factor_spatial": 8,
    "scale_factor_temporal": 4,
}
log = logging.getLogger(__name__)


def _crops(random: RandomState, count: int, size: int) -> Tensor:
    clips = [random_scene(random, wanders=random.rand() < 0.5).render() for _ in range(count)]
    corners = random.randint(SIZE - size + 1, size=(count, 2))
    return as_pixels([clip[..., y : y + size, x : x + size] for clip, (y, x) in zip(clips, corners, strict=True)])


def train_autoencoder(steps: int) -> Vae:
    """Train a new VAE. Noise on the latents and a small penalty on their size stand in for the KL term."""
    random, vae = RandomState(1), Vae(CONFIG)
    wan = vae.wan
    wan.decoder.conv_out.weight.data /= 10  # Decoding clamps, which passes no gradient: start near grey.
    wan.decoder.conv_out.bias.data.zero_()
    optimizer = torch.optim.AdamW(wan.parameters(), betas=(0.9, 0.95), fused=True)
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = 5e-3 * rate_factor(step, steps, warmup=20)
        # Most of a frame is grey, so crops teach more for their cost. Whole frames teach the borders.
        pixels = _crops(random, 2, SIZE) if step % 8 == 7 else _crops(random, 4, SIZE // 2)
        latents = wan.encode(pixels).latent_dist.mean
        error = (wan.decode(latents + 0.1 * torch.randn_like(latents)).sample - pixels).square().mean()
        optimizer.zero_grad()
        (error + 2e-4 * latents.square().mean()).backward()
        nn.utils.clip_grad_norm_(wan.parameters(), 0.02)
        optimizer.step()
        if (step + 1) % 200 == 0:
            log.info("VAE step %d of %d: %.1f dB", step + 1, steps, 10 * (4 / error).log10().item())
    return vae


@torch.no_grad()
def statistics(vae: Vae) -> dict[str, list[float]]:
    """Return the `latents_mean` and `latents_std` of the VAE's config.

    All channels share one scale, so that those with little signal do not fill the network's loss with detail.
    """
    variance, mean = torch.var_mean(vae.wan.encode(_crops(RandomState(3), 64, SIZE)).latent_dist.mean, (0, 2, 3, 4))
    return {"latents_mean": mean.tolist(), "latents_std": [0.6 * variance.mean().sqrt().item()] * len(mean)}
