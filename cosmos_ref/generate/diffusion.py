"""The denoising loop: from prompts, conditioning and a seed to clean latents."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from regression import stage

from ..model.attention import Branch
from ..model.network import Cosmos3
from ..samples.schema import Sample
from . import fixed_step, unipc
from .diffusion_cache import DiffusionCache, indicator
from .guidance import Guidance
from .packing import Item, positions_of
from .prompt_cache import PromptKVCache


@dataclass(frozen=True)
class Step:
    """One sample's input to the generation tower in one denoising step."""

    tokens: Tensor
    branches: dict[int, Branch]
    """The guidance branches to run, by role: 0 is the conditional branch, and 1 the unconditional."""


Hidden = dict[int, Tensor]
"""The tower's output for each branch of a `Step`, by role."""
Forward = Callable[[Tensor, Sequence[Branch]], Tensor]
"""Runs the generation tower: the model itself, or a wrapper such as its context-parallel form."""


def run_tower(forward: Forward, steps: Sequence[Step], groups: Sequence[Sequence[int]]) -> list[Hidden]:
    """Run the generation tower on a batch of steps, and return each step's hidden states.

    Each group of roles shares one forward: [[0], [1]] is sequential guidance, and [[0, 1]] is batched guidance.
    """
    results: list[Hidden] = [{} for _ in steps]
    for group in groups:
        if sequences := [(i, role) for role in group for i, step in enumerate(steps) if role in step.branches]:
            tokens = [steps[i].tokens for i, _ in sequences]
            hidden = forward(torch.cat(tokens), [steps[i].branches[role] for i, role in sequences])
            for (i, role), part in zip(sequences, hidden.split([*map(len, tokens)]), strict=True):
                results[i][role] = part
    return results


def initial_noise(shape: Sequence[int], seed: int) -> Tensor:
    """Draw the same noise as upstream. It comes from NumPy, so it does not depend on the device."""
    return torch.from_numpy(np.random.RandomState(seed).standard_normal(shape).astype(np.float32))


def _initial_latent(item: Item, seed: int) -> Tensor:
    """Return the item's latent before the first step: noise where it is generated, and its given values elsewhere."""
    shape = item.given.shape
    _, channels, frames, _, _ = shape
    # Each item draws from the same seed afresh. An action's noise is drawn as [steps, channels], then transposed.
    noise = initial_noise((frames, channels), seed).T if item.modality == "action" else initial_noise(shape, seed)
    noise = noise.reshape(shape).to(item.given.device)
    stage("noise", noise)
    return torch.where(item.noisy, noise, item.given)


def embed(model: Cosmos3, items: Sequence[Item], latents: Sequence[Tensor], timestep: float) -> Tensor:
    """Embed the latents as the tower's input, [tokens, hidden]. Only noisy tokens get the timestep's embedding."""
    like = model.vision.proj_in.weight
    time = model.vision.time_embedder(torch.full((1,), timestep, device=like.device)).to(like.dtype)
    parts = []
    for item, latent in zip(items, latents, strict=True):
        x = getattr(model, item.modality).embed(item.to_tokens(latent).to(like.dtype), item.domain)
        parts.append(torch.where(item.noisy_tokens, x + time, x) if item.clean else x + time)
    return torch.cat(parts)


def velocity(model: Cosmos3, items: Sequence[Item], hidden: Tensor) -> Tensor:
    """Project the tower's output to one flat float32 velocity for all items. It is zero where the latent is given."""
    parts = []
    for item, x in zip(items, hidden.split([item.length for item in items]), strict=True):
        latent = item.to_latent(getattr(model, item.modality).project_out(x, item.domain)).float()
        parts.append(torch.where(item.noisy, latent, 0).flatten())
    return torch.cat(parts)


def denoise(
    model: Cosmos3,
    sample: Sample,
    prompts: Sequence[Sequence[int]],
    prompt_cache: PromptKVCache,
    items: Sequence[Item],
    on_step: Callable[[], object],
    fixed_sigmas: Sequence[float] | None = None,
    new_cache: Callable[[], DiffusionCache] | None = None,
) -> Generator[Step, Hidden, list[Tensor]]:
    """Denoise one sample, and return each item's clean float32 latent.

    This is a generator for `run_batched`: at each step it yields a `Step` and is sent the tower's output. `prompts`
    holds the conditional token ids, then the unconditional ones. `fixed_sigmas` selects the distilled models' sampler
    instead of UniPC, and `new_cache` turns the diffusion cache on.
    """
    assert sample.seed is not None

    def split(flat: Tensor) -> list[Tensor]:
        parts = flat.split([item.given.numel() for item in items])
        return [part.view(item.given.shape) for item, part in zip(items, parts, strict=True)]

    guidance = Guidance(sample.guidance, sample.guidance_interval, sample.normalize_cfg)
    if fixed_sigmas:
        schedule = fixed_step.make_schedule(fixed_sigmas)
    else:
        schedule = unipc.make_schedule(sample.num_steps, sample.shift)
    stage("schedule", schedule)
    start = torch.cat([_initial_latent(item, sample.seed).flatten() for item in items])
    if fixed_sigmas:
        sampler = fixed_step.steps(start, schedule, torch.cat([item.noisy.flatten() for item in items]), sample.seed)
    else:
        sampler = unipc.steps(start, schedule)

    is_ever_guided = any(map(guidance.applies, schedule.timesteps))
    branches = []
    for ids in prompts[: 2 if is_ever_guided else 1]:
        text = prompt_cache(ids)
        stage("text keys and values", (text.keys, text.values))
        branches.append(Branch(text, model.rope(positions_of(items, model.config, len(ids), sample.fps))))
    # The diffusion cache decides what to skip by watching the first clip that has frames to generate.
    watched = [i for i, item in enumerate(items) if item.modality == "vision" and len(set(item.clean)) < item.grid[0]]
    caches = [new_cache() for _ in branches] if new_cache and watched else []

    x, timestep = next(sampler)
    for step in range(len(schedule.timesteps)):
        latents = split(x)
        roles = range(2 if guidance.applies(timestep) else 1)
        tokens = embed(model, items, latents, timestep)
        skipped: Hidden = {}  # The diffusion cache's estimates, for the branches that do not run.
        if caches:
            signal = indicator(latents[watched[0]], timestep)
            is_last = step == len(schedule.timesteps) - 1
            cached = [role for role in roles if caches[role].can_skip(signal, is_last)]
            skipped = {role: (tokens + caches[role].residual(step)).to(tokens.dtype) for role in cached}
        hidden = yield Step(tokens, {role: branches[role] for role in roles if role not in skipped})
        if caches:
            for role in hidden:
                caches[role].store(step, hidden[role] - tokens)
        velocities = [velocity(model, items, (hidden | skipped)[role]) for role in roles]
        guided = guidance.combine(*velocities) if len(velocities) == 2 else velocities[0]
        stage("velocity", split(guided)[0] if len(items) == 1 else split(guided))
        on_step()
        try:
            x, timestep = sampler.send(guided)
        except StopIteration as end:
            x = end.value
    return split(x)
