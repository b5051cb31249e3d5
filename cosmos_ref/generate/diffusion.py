"""From prompts and a seed to a clean latent."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from regression import stage

from ..model.attention import Branch
from ..model.network import Cosmos3
from ..model.vae import Vae
from ..samples.schema import Sample
from . import unipc
from .guidance import Guidance
from .packing import VisionGrid


def initial_noise(shape: tuple[int, ...], seed: int) -> Tensor:
    """Upstream's stream, which does not depend on the device."""
    return torch.from_numpy(np.random.RandomState(seed).standard_normal(shape).astype(np.float32))


def denoise(
    model: Cosmos3,
    vae: Vae,
    sample: Sample,
    prompts: Sequence[Sequence[int]],
    batched_cfg: bool,
    on_step: Callable[[], object],
) -> Tensor:
    """float32 [1, channels, 1, h, w]. `prompts` holds the conditional ids, then the unconditional ones."""
    assert sample.seed is not None
    device = model.embed_tokens.weight.device
    shape = (1, vae.channels, 1, *(side // vae.spatial_factor for side in sample.size))
    grid = VisionGrid(shape, model.config.latent_patch_size)
    guidance = Guidance(sample.guidance, sample.guidance_interval, sample.normalize_cfg)
    schedule = unipc.make_schedule(sample.num_steps, sample.shift)
    stage("schedule", schedule)
    noise = initial_noise(shape, sample.seed).to(device)
    stage("noise", noise)

    branches = []
    for ids in prompts[: 2 if any(map(guidance.applies, schedule.timesteps)) else 1]:
        text = model.encode_text(torch.tensor(ids, device=device))
        stage("text keys and values", (text.keys, text.values))
        positions = grid.positions(model.config, len(ids), sample.fps, vae.temporal_factor)
        branches.append(Branch(text, model.rope(positions)))

    def velocity(latent: Tensor, timestep: int) -> Tensor:
        active = branches if guidance.applies(timestep) else branches[:1]
        tokens, time = grid.to_tokens(latent), torch.full((1,), timestep, device=device)
        if batched_cfg:
            outputs = model(tokens.repeat(len(active), 1), time, active).chunk(len(active))
        else:
            outputs = [model(tokens, time, [branch]) for branch in active]
        each = [grid.to_latent(output).float() for output in outputs]
        result = guidance.combine(*each) if len(each) == 2 else each[0]
        stage("velocity", result)
        on_step()
        return result

    return unipc.sample(velocity, noise, schedule).contiguous()
