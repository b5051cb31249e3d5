"""Loads what a plan calls for, and runs samples on it."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor, nn

from regression import digest, portable
from regression.environment import Environment, environment

from .checkpoint.extras import match_encoder, match_sound
from .checkpoint.load import Match, identity, match_network, match_vae
from .checkpoint.mapped import MappedFiles
from .errors import InputError
from .generate import conditioning, reasoner
from .generate.batching import together
from .generate.cache import DiffusionCache
from .generate.diffusion import Forward, Hidden, Step, denoise, run_tower
from .generate.packing import Item
from .generate.prompting import Prompt, Prompter
from .generate.texts import Texts
from .guardrails import load_guardrails
from .model.encoder import VisionEncoder
from .model.pruned import Pruned
from .model.sound import SoundTokenizer
from .parallel.ranks import Replica
from .parallel.towers import ContextParallel, run_cfg_parallel
from .plan import Plan, resolve, with_seeds
from .samples.download import with_local_media
from .samples.schema import ACTION_MODES, Sample, mode_defaults
from .speed.allocator import recycle_activations
from .speed.attention import with_faster_attention
from .speed.compiled import Compiled
from .speed.layers import accelerate

Timer = Callable[[str], AbstractContextManager[Any]]


@dataclass
class Result:
    sample: Sample
    """With every default and the seed filled in."""
    outputs: dict[str, Any] = field(default_factory=dict)
    """On the host. docs/inference.md lists them."""
    guardrails: list[str] = field(default_factory=list)


def pick_device(name: str, world_size: int = 1) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cuda" and world_size > 1:
        name = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    kind, _, index = name.partition(":")
    if name != "cpu" and (kind != "cuda" or not (index.isdecimal() or name == kind)):
        raise InputError(f"the device must be auto, cpu, cuda or cuda:N, not {name!r}")
    if kind == "cuda" and int(index or 0) >= torch.cuda.device_count():
        raise InputError(f"there is no device {name}: torch sees {torch.cuda.device_count()} GPUs")
    return torch.device(name)


class Engine:
    def __init__(self, plan: Plan, lean: bool = False) -> None:
        """`lean` promises that only the plan's samples run, and that no other code touches the weights."""
        settings, checkpoint, parts = plan.settings, plan.checkpoint, plan.parts
        self.plan, self.device = plan, pick_device(settings.device, plan.dims.world_size)
        if settings.use_cuda_graphs and self.device.type != "cuda":
            raise InputError("--use-cuda-graphs needs a CUDA device; on CPU, there is --use-torch-compile")
        self.prompter = Prompter(checkpoint)
        for sample in plan.samples:
            if not any("://" in media for media in sample.media.values()):
                self.prompter.check(sample)
        self.meshes = plan.dims.build_meshes(self.device.type)
        self.replica = Replica(plan.dims)
        self.guardrails = None
        if settings.guardrails and self.replica.leads:
            options = {"include_video": parts.include_video, "offload": settings.offload_guardrail_models}
            self.guardrails = load_guardrails(checkpoint, self.device, **options)

        self.weights: dict[str, str] = {}
        """A digest for each part that is loaded."""
        lean = lean and settings.prune
        self._files = MappedFiles() if lean and self.device.type == "cpu" else None
        idle = plan.idle() if lean else {}
        network = match_network(checkpoint, parts, settings.dtype, settings.use_ema_weights)
        if any(sample.model_mode == "reasoner" and sample.vision_path for sample in plan.samples):
            _ = self.encoder
        if any(sample.enable_sound for sample in plan.samples):
            _ = self.sound_tokenizer
        self.vae: Any = Pruned("load_vision_tokenizer")
        if parts.load_vision_tokenizer:
            self.vae = self._load("vae", match_vae(checkpoint, settings.dtype), idle.get("vae", ()))
        self.model, self.shards = network.module, None
        accelerate(self.model)
        if "dp_shard" in self.meshes:
            from .parallel.sharding import Shards  # FSDP takes a second to import.

            self.shards = Shards(self.model, self.meshes["dp_shard"], plan.dims.dp_shard > self.replica.size)
            self.weights |= identity(self.shards.load(network, self.device))
        else:
            self.weights |= identity(network.load(self.device, self._files, idle.get("network", ())))
        if self.device.type == "cpu":
            recycle_activations()
        self._compiled = Compiled(self.model, settings.use_cuda_graphs) if settings.compiles else None

    def _load(self, name: str, match: Match, idle: Sequence[str] = ()) -> Any:
        accelerate(match.module)
        self.weights[name] = digest(match.load(self.device, self._files, idle))
        return match.module

    @cached_property
    def encoder(self) -> VisionEncoder:
        """Loaded when a sample first needs it, as the sound tokenizer is."""
        settings = self.plan.settings
        return self._load("encoder", match_encoder(self.plan.checkpoint, settings.dtype, settings.use_ema_weights))

    @cached_property
    def sound_tokenizer(self) -> SoundTokenizer:
        return self._load("sound_tokenizer", match_sound(self.plan.checkpoint, self.plan.settings.dtype))

    def resident(self) -> dict[str, nn.Module]:
        """Every module that is loaded."""
        return {name: x for name, x in vars(self).items() if isinstance(x, nn.Module) and not isinstance(x, Pruned)}

    @cached_property
    def description(self) -> str:
        """A digest of what shapes a result apart from the model's weights: configs, tokenizer and guardrails."""
        guardrails = self.guardrails and (self.guardrails.blocklist.lists, self.guardrails.state_dict())
        checkpoint = self.plan.checkpoint
        return digest([checkpoint.config.model_dump(), checkpoint.fixed_sigmas, self.prompter.assets(), guardrails])

    def environment(self) -> Environment:
        """As it is while a sample runs."""
        with self._arithmetic():
            return environment(self.device)

    @contextmanager
    def _arithmetic(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(torch.no_grad() if self.shards else torch.inference_mode())  # FSDP needs no_grad.
            if self.device.type == "cuda":  # float32 means float32, as upstream has it.
                stack.enter_context(torch.cuda.device(self.device))
                for backend in (torch.backends.cuda.matmul, torch.backends.cudnn.conv):  # type: ignore[attr-defined]
                    if backend.fp32_precision == "tf32":
                        stack.callback(setattr, backend, "fp32_precision", "tf32")
                        backend.fp32_precision = "ieee"
            if self.plan.settings.numerics == "portable":
                stack.enter_context(portable())
            yield

    def run(self, sample: Sample) -> Result:
        """One output, made with the sample's own seed."""
        return self.run_batch([sample])[0]

    def run_batch(
        self,
        samples: Sequence[Sample],
        on_step: Callable[[], object] = lambda: None,
        timer: Timer = nullcontext,
        texts: Texts | None = None,
    ) -> list[Result]:
        """One output for each, from shared forwards. `on_step` is called after each sample's step or token.

        Calls that are given the same `texts` share the prompts that one has in common with the one before.
        """
        if any(sample.num_outputs != 1 for sample in samples):
            raise InputError("the engine makes one output for each sample; for num_outputs, call infer")
        results = [Result(resolve(sample, self.plan.checkpoint)) for sample in with_seeds(samples)]
        with self.replica.sharing_errors():
            for result in results:
                sample = result.sample
                self._check_text(result, sample.prompt)
                if sample.negative_prompt != mode_defaults(sample.model_mode).get("negative_prompt", ""):
                    self._check_text(result, sample.negative_prompt)
        questions = [result for result in results if result.sample.model_mode == "reasoner"]
        requests = [result for result in results if result.sample.model_mode != "reasoner"]
        generate = partial(self._generate, texts or Texts(self.model))

        def after_step() -> None:
            if self.replica.size == 1:  # One rank of several cannot stop alone.
                self._check_files()
            on_step()

        with TemporaryDirectory() as downloads, self._arithmetic(), self._blaming_files():
            for work, group in ((self._answer, questions), (generate, requests)):
                if group:
                    local = [with_local_media(r.sample, Path(downloads, str(i))) for i, r in enumerate(group)]
                    for result, outputs in zip(group, work(local, after_step, timer), strict=True):
                        result.outputs = outputs
        with self.replica.sharing_errors():
            self._check_files()
            for result in results:
                self._check_outputs(result)
        return results

    def _check_files(self) -> None:
        if self._files:
            self._files.check()

    @contextmanager
    def _blaming_files(self) -> Iterator[None]:
        """A value that is not finite may come from weights that were overwritten, and that is the error to report."""
        try:
            yield
        except FloatingPointError:
            self._check_files()
            raise

    def _check_outputs(self, result: Result) -> None:
        if "reasoner_text" in result.outputs:
            self._check_text(result, result.outputs["reasoner_text"])
        elif self.guardrails:
            with self._arithmetic():
                result.outputs["vision"], ran = self.guardrails.filter_frames(result.outputs["vision"])
            result.guardrails += ran

    def _check_text(self, result: Result, text: str) -> None:
        if self.guardrails:
            result.guardrails = [*dict.fromkeys(result.guardrails + self.guardrails.check_text(text))]

    def _answer(self, samples: list[Sample], on_step: Callable[[], object], timer: Timer) -> list[dict[str, Any]]:
        tokenizer, jobs = self.prompter.tokenizer, []
        with timer("OmniInference.prepare_inputs"), self.replica.sharing_errors():
            prompts = [self.prompter(sample) for sample in samples]
        with timer("OmniMoTModel.generate_reasoner_text"):
            for sample, prompt in zip(samples, prompts, strict=True):
                seen = (prompt.sight, self.encoder) if prompt.sight else None
                jobs.append(reasoner.decode(self.model, sample, prompt.ids[0], tokenizer.stop_ids, on_step, seen))
            serve = self._compiled.next_logits if self._compiled else partial(reasoner.run_tower, self.model)
            replies = together(jobs, serve)
        return [{"token_ids": torch.tensor(ids), "reasoner_text": tokenizer.text(ids)} for ids in replies]

    def _items(self, sample: Sample, prompt: Prompt) -> list[Item]:
        assert prompt.canvas
        items = conditioning.vision_items(sample, prompt.canvas, self.vae, self.model.config.latent_patch_size)
        if sample.model_mode in ACTION_MODES:
            items.append(conditioning.action_item(sample, prompt.actions, self.model.config, self.device))
        if sample.enable_sound:
            items.append(conditioning.sound_item(sample, self.sound_tokenizer, self.device))
        return items

    def _next_stage(self) -> None:
        """The VAE and the two towers take turns, so only one need be in memory."""
        if self._files:
            self._files.release()

    def _generate(
        self, texts: Texts, samples: list[Sample], on_step: Callable[[], object], timer: Timer
    ) -> list[dict[str, Any]]:
        settings, sigmas = self.plan.settings, self.plan.checkpoint.fixed_sigmas
        cache = partial(DiffusionCache, settings.diffusion_cache_thresh, settings.diffusion_cache_residual_order)
        items, jobs, prompts = [], [], []
        self._next_stage()
        with timer("OmniInference.prepare_inputs"), self.replica.sharing_errors():
            for sample in samples:
                items.append(self._items(sample, prompt := self.prompter(sample)))
                prompts += prompt.ids
                new_cache = cache if settings.diffusion_cache else None
                jobs.append(denoise(self.model, sample, prompt.ids, texts, items[-1], on_step, sigmas, new_cache))
        texts.keep_only(prompts)
        self._next_stage()
        with timer("OmniMoTModel.generate_samples_from_batch"):
            latents = together(jobs, self._run_tower, started=self._next_stage)
        self._next_stage()
        with self.replica.sharing_errors():
            return [
                self._decode(*pair, timer) if self.replica.leads else {} for pair in zip(items, latents, strict=True)
            ]

    def _run_tower(self, steps: list[Step]) -> list[Hidden]:
        forward: Forward = ContextParallel(self.model, self.meshes["cp"]) if "cp" in self.meshes else self.model
        forward = self._compiled.forward if self._compiled else with_faster_attention(forward)
        if "cfgp" in self.meshes:
            return run_cfg_parallel(forward, steps, self.meshes["cfgp"])
        return run_tower(forward, steps, [[0, 1]] if self.plan.settings.use_batched_cfg else [[0], [1]])

    def _decode(self, items: list[Item], latents: list[Tensor], timer: Timer) -> dict[str, Any]:
        last = {item.modality: (item, _finite("latent", x)) for item, x in zip(items, latents, strict=True)}
        outputs = {"latents": last["vision"][1]}
        with timer("OmniMoTModel.decode"):
            outputs["vision"] = _finite("image", self.vae.decode(outputs["latents"]))
        for modality, (item, latent) in last.items():
            if modality == "action" and not item.clean:
                outputs["action"] = latent[0, : item.channels, :, 0, 0].T
            if modality == "sound":
                outputs["sound_latents"] = latent[0, :, :, 0, 0]
                with timer("OmniMoTModel.decode_sound"):
                    outputs["sound"] = _finite("sound", self.sound_tokenizer.decode(outputs["sound_latents"]))
        return {name: x.cpu().contiguous() for name, x in outputs.items()}


def _finite(what: str, x: Tensor) -> Tensor:
    if not x.isfinite().all():
        raise FloatingPointError(f"the {what} holds NaN or infinity; the weights may be damaged")
    return x
