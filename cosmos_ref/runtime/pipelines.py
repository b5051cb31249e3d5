"""The two ways from samples to outputs: decoding text with the reasoner, and denoising with the generator."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..generate import conditioning, reasoner
from ..generate.batching import run_batched
from ..generate.diffusion import Forward, Hidden, Step, denoise, run_tower
from ..generate.diffusion_cache import DiffusionCache
from ..generate.packing import Item
from ..generate.prompt_cache import PromptKVCache
from ..generate.prompting import Prompt
from ..parallel.towers import ContextParallel, run_cfg_parallel
from ..samples.schema import ACTION_MODES, Sample
from ..speed.attention import with_faster_attention
from .components import Components

Timer = Callable[[str], AbstractContextManager[Any]]
"""Times a block under one of upstream's timer names."""
OnStep = Callable[[], object]
"""Called after each denoising step or decoded token of each sample."""
Outputs = dict[str, Any]


@dataclass(frozen=True)
class TextPipeline:
    """Answers a batch of reasoner samples."""

    components: Components

    def __call__(self, samples: list[Sample], on_step: OnStep, timer: Timer) -> list[Outputs]:
        components = self.components
        model, tokenizer = components.model, components.prompter.tokenizer
        jobs = []
        with timer("OmniInference.prepare_inputs"), components.replica.sharing_errors():
            prompts = [components.prompter(sample) for sample in samples]
        with timer("OmniMoTModel.generate_reasoner_text"):
            for sample, prompt in zip(samples, prompts, strict=True):
                vision = (prompt.vision_inputs, components.encoder) if prompt.vision_inputs else None
                jobs.append(reasoner.generate_tokens(model, sample, prompt.ids[0], tokenizer.stop_ids, on_step, vision))
            step = components.compiled.next_logits if components.compiled else partial(reasoner.decode_step, model)
            replies = run_batched(jobs, step)
        return [{"token_ids": torch.tensor(ids), "reasoner_text": tokenizer.text(ids)} for ids in replies]


@dataclass(frozen=True)
class DiffusionPipeline:
    """Generates the images, clips, sounds and actions of a batch of samples."""

    components: Components
    prompt_cache: PromptKVCache

    def __call__(self, samples: list[Sample], on_step: OnStep, timer: Timer) -> list[Outputs]:
        components, settings = self.components, self.components.plan.settings
        model, sigmas = components.model, components.plan.checkpoint.fixed_sigmas
        new_cache = None
        if settings.diffusion_cache:
            new_cache = partial(
                DiffusionCache, settings.diffusion_cache_thresh, settings.diffusion_cache_residual_order
            )
        items, jobs, prompts = [], [], []
        components.release_pages()
        with timer("OmniInference.prepare_inputs"), components.replica.sharing_errors():
            for sample in samples:
                prompt = components.prompter(sample)
                items.append(self.conditioning_items(sample, prompt))
                prompts += prompt.ids
                jobs.append(
                    denoise(model, sample, prompt.ids, self.prompt_cache, items[-1], on_step, sigmas, new_cache)
                )
        self.prompt_cache.keep_only(prompts)
        components.release_pages()
        with timer("OmniMoTModel.generate_samples_from_batch"):
            latents = run_batched(jobs, self._run_tower, started=components.release_pages)
        components.release_pages()
        with components.replica.sharing_errors():
            if not components.replica.is_leader:
                return [{} for _ in samples]
            return [self._decode(*pair, timer) for pair in zip(items, latents, strict=True)]

    def conditioning_items(self, sample: Sample, prompt: Prompt) -> list[Item]:
        """Return the clips, actions and sound of a sample, with their given parts already encoded."""
        assert prompt.canvas
        components, config = self.components, self.components.model.config
        items = conditioning.vision_items(sample, prompt.canvas, components.vae, config.latent_patch_size)
        if sample.model_mode in ACTION_MODES:
            items.append(conditioning.action_item(sample, prompt.actions, config, components.device))
        if sample.enable_sound:
            items.append(conditioning.sound_item(sample, components.sound_tokenizer, components.device))
        return items

    def _run_tower(self, steps: list[Step]) -> list[Hidden]:
        """Run one denoising step of the batch, with the plan's parallelism, compilation and guidance batching."""
        components, meshes = self.components, self.components.meshes
        forward: Forward = ContextParallel(components.model, meshes["cp"]) if "cp" in meshes else components.model
        forward = components.compiled.forward if components.compiled else with_faster_attention(forward)
        if "cfgp" in meshes:
            return run_cfg_parallel(forward, steps, meshes["cfgp"])
        return run_tower(forward, steps, [[0, 1]] if components.plan.settings.use_batched_cfg else [[0], [1]])

    def _decode(self, items: list[Item], latents: list[Tensor], timer: Timer) -> Outputs:
        """Decode one sample's clean latents to its outputs, and move those to the CPU."""
        # Keep the last item of each modality. An earlier clip is only conditioning.
        last = {item.modality: (item, _finite("latent", x)) for item, x in zip(items, latents, strict=True)}
        outputs = {"latents": last["vision"][1]}
        with timer("OmniMoTModel.decode"):
            outputs["vision"] = _finite("image", self.components.vae.decode(outputs["latents"]))
        for modality, (item, latent) in last.items():
            if modality == "action" and not item.clean:
                outputs["action"] = latent[0, : item.channels, :, 0, 0].T
            if modality == "sound":
                outputs["sound_latents"] = latent[0, :, :, 0, 0]
                with timer("OmniMoTModel.decode_sound"):
                    sound = self.components.sound_tokenizer.decode(outputs["sound_latents"])
                    outputs["sound"] = _finite("sound", sound)
        return {name: x.cpu().contiguous() for name, x in outputs.items()}


def _finite(what: str, x: Tensor) -> Tensor:
    """Return `x`, or raise `FloatingPointError` if it holds NaN or infinity."""
    if not x.isfinite().all():
        raise FloatingPointError(f"the {what} holds NaN or infinity; the weights may be damaged")
    return x
