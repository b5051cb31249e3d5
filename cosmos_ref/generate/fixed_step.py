"""The sampler of the distilled checkpoints: jump to the clean latent, then add fresh noise for the next level."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .unipc import Schedule, Steps


def make_schedule(sigmas: Sequence[float]) -> Schedule:
    levels = [sigma for sigma in sigmas if sigma]
    return Schedule([*levels, 0.0], [1000 * sigma for sigma in levels])


def steps(start: Tensor, schedule: Schedule, noisy: Tensor, seed: int) -> Steps:
    """Sample from `start`, as a `Steps` generator. Values outside the mask `noisy` are restored after each step."""
    x = start
    for i, timestep in enumerate(schedule.timesteps):
        sigma, next_sigma = schedule.sigmas[i : i + 2]
        x = x - (yield x, timestep) * sigma
        if next_sigma:
            noise = torch.randn(x.shape, generator=torch.Generator(x.device).manual_seed(seed + i), device=x.device)
            x = x * (1 - next_sigma) + noise * next_sigma
        x = torch.where(noisy, x, start)
    return x
