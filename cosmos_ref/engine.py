"""Loads what a plan calls for, and runs samples on it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from regression import digest, portable, stage
from regression.environment import Environment, environment

from .checkpoint.load import identity, match_network, match_vae
from .errors import InputError
from .generate.diffusion import denoise
from .generate.reasoner import decode
from .guardrails import face_blur_weights
from .guardrails.face_blur import FaceBlur
from .model.pruned import Pruned
from .model.tokenizer import Tokenizer
from .plan import Plan, with_seeds
from .samples.prompts import negative_prompt, positive_prompt
from .samples.schema import Sample


@dataclass(frozen=True)
class Result:
    sample: Sample
    outputs: dict[str, Any]
    """`latents` and `vision` [3, frames, height, width] in [0, 1]; or `token_ids` and `reasoner_text`. On the host."""
    guardrails: list[str]
    environment: Environment


def pick_device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    kind, _, index = name.partition(":")
    if name != "cpu" and (kind != "cuda" or not (index.isdecimal() or name == kind)):
        raise InputError(f"the device must be auto, cpu, cuda or cuda:N, not {name!r}")
    if kind == "cuda" and int(index or 0) >= torch.cuda.device_count():
        raise InputError(f"there is no device {name}: torch sees {torch.cuda.device_count()} GPUs")
    return torch.device(name)


class Engine:
    def __init__(self, plan: Plan) -> None:
        settings, checkpoint, parts = plan.settings, plan.checkpoint, plan.parts
        self.plan, self.device = plan, pick_device(settings.device)
        detector = face_blur_weights(checkpoint) if settings.guardrails else None
        self.tokenizer = Tokenizer(checkpoint.folder("text_tokenizer/*", "chat_template.*"))
        for sample in plan.samples:
            self._prompts(sample)  # One that is too long is refused before the weights are read.
        self.meshes = plan.dims.build_meshes(self.device.type)

        self.face_blur: nn.Module | None = None
        if detector is not None:
            self.face_blur = FaceBlur(detector, self.device) if parts.include_video else Pruned("include_video")
        network = match_network(checkpoint, parts, settings.dtype, settings.use_ema_weights)
        vae = match_vae(checkpoint, settings.dtype) if parts.load_vision_tokenizer else None
        self.weights = {"vae": digest(vae.load(self.device))} if vae else {}
        """A digest for each part that was loaded."""
        self.weights |= identity(network.load(self.device))
        self.model = network.module
        self.vae: Any = vae.module if vae else Pruned("load_vision_tokenizer")

    def _prompts(self, sample: Sample) -> list[list[int]]:
        config = self.plan.checkpoint.config
        if sample.model_mode == "reasoner":
            prompts, reply = [self.tokenizer.chat(sample.prompt)], sample.max_new_tokens
        else:
            texts = (positive_prompt(sample), negative_prompt(sample))
            prompts, reply = [self.tokenizer.generation_prompt(text) for text in texts], 0
        if (length := max(map(len, prompts)) + reply) > config.max_position_embeddings:
            what = "the prompt and max_new_tokens come" if reply else "the prompt comes"
            raise InputError(f"{sample.name}: {what} to {length} tokens; the limit is {config.max_position_embeddings}")
        if (largest := max(map(max, prompts))) >= config.vocab_size:
            raise InputError(f"the tokenizer gave id {largest}, but the model has only {config.vocab_size} tokens")
        return prompts

    @contextmanager
    def _arithmetic(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode())
            if self.device.type == "cuda":  # float32 means float32, as upstream has it.
                stack.enter_context(torch.cuda.device(self.device))
                for backend in (torch.backends.cuda.matmul, torch.backends.cudnn.conv):  # type: ignore[attr-defined]
                    if backend.fp32_precision == "tf32":
                        stack.callback(setattr, backend, "fp32_precision", "tf32")
                        backend.fp32_precision = "ieee"
            if self.plan.settings.numerics == "portable":
                stack.enter_context(portable())
            yield

    def run(self, sample: Sample, on_step: Callable[[], object] = lambda: None) -> Result:
        """One output. `on_step` is called after each denoising step or token."""
        (sample,) = with_seeds([sample])
        sample = sample.model_copy(update={"resolution": sample.resolution or self.plan.checkpoint.resolution})
        prompts = self._prompts(sample)
        stage("prompt ids", prompts)
        with self._arithmetic():
            if sample.model_mode == "reasoner":
                ids = decode(self.model, sample, prompts[0], self.tokenizer.eos, on_step)
                outputs = {"token_ids": torch.tensor(ids), "reasoner_text": self.tokenizer.text(ids)}
                return Result(sample, outputs, [], environment())
            latents = denoise(self.model, self.vae, sample, prompts, self.plan.settings.use_batched_cfg, on_step)
            pixels = _finite("image", self.vae.decode(_finite("latent", latents)))
            if self.face_blur is not None:
                pixels = self.face_blur(pixels)
            guardrails = [] if self.face_blur is None else ["face_blur"]
            return Result(
                sample, {"latents": latents.cpu(), "vision": pixels.cpu().contiguous()}, guardrails, environment()
            )


def _finite(what: str, x: Tensor) -> Tensor:
    if not x.isfinite().all():
        raise FloatingPointError(f"the {what} holds NaN or infinity; the weights may be damaged")
    return x
