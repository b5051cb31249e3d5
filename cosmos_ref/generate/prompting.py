"""From a sample to its token ids and the rest of what can be read and checked before any weight is."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from regression import stage

from ..checkpoint.source import Checkpoint
from ..errors import InputError, configuring
from ..model.encoder import Processor, VisionInputs
from ..model.tokenizer import Tokenizer
from ..samples.actions import DOMAINS, read_actions
from ..samples.media import read_frames, read_sound, sample_frames
from ..samples.prompts import EDITING_SYSTEM_PROMPT, Canvas, canvas_of, negative_prompt, positive_prompt
from ..samples.schema import Sample, kind_of
from .conditioning import given_frames

Mark = Callable[[str, Any], None]
MAX_GENERATED_PIXELS = 1 << 29


@dataclass(frozen=True)
class Prompt:
    ids: list[list[int]]
    """The reasoner's prompt, or those of the two guidance branches."""
    canvas: Canvas | None = None
    actions: list[list[float]] | None = None
    vision_inputs: VisionInputs | None = None


class Prompter:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint, self._config = checkpoint, checkpoint.config
        self.tokenizer = Tokenizer(checkpoint.folder("text_tokenizer/*", "chat_template.*", "generation_config.json"))

    @cached_property
    def processor(self) -> Processor:
        root = self._checkpoint.folder("*processor_config.json")
        with configuring("the image and video processors"):
            return Processor(root, self.tokenizer, self._config.is_nemotron)

    def __call__(self, sample: Sample, mark: Mark = stage) -> Prompt:
        prompt = self._question(sample, mark) if sample.model_mode == "reasoner" else self._request(sample)
        reply, limit = sample.max_new_tokens * (not prompt.canvas), self._config.max_position_embeddings
        if (length := max(map(len, prompt.ids)) + reply) > limit:
            what = "the prompt and max_new_tokens come" if reply else "the prompt comes"
            raise InputError(f"{what} to {length} tokens; the limit is {limit}")
        if (largest := max(map(max, prompt.ids))) >= self._config.vocab_size:
            raise InputError(f"the tokenizer gave id {largest}, but the model has {self._config.vocab_size} tokens")
        mark("prompt ids", prompt.ids)
        return prompt

    def _question(self, sample: Sample, mark: Mark) -> Prompt:
        if (path := sample.vision_path) is None:
            return Prompt([self.tokenizer.chat(sample.prompt)])
        frames, fps = sample_frames(path, sample.video_fps) if kind_of(path) == "video" else (read_frames(path), None)
        mark("media", frames)
        ids, vision_inputs = self.processor(sample.prompt, frames, fps)
        mark("vision input", (vision_inputs.patches, vision_inputs.grid))
        return Prompt([ids], vision_inputs=vision_inputs)

    def _request(self, sample: Sample) -> Prompt:
        canvas, actions = canvas_of(sample), None
        if (pixels := canvas.frames * math.prod(canvas.size)) > MAX_GENERATED_PIXELS:
            raise InputError(f"{canvas.frames} frames come to {pixels} pixels; the limit is {MAX_GENERATED_PIXELS}")
        if path := sample.media.get("action_path"):
            width = DOMAINS[sample.domain_name].width or sample.raw_action_dim
            actions = read_actions(Path(path), sample.action_chunk_size, width)
            if len(actions[0]) > (self._config.action_dim or 0):
                raise InputError(
                    f"{path} has {len(actions[0])} values a step; the model takes {self._config.action_dim}"
                )
        system = EDITING_SYSTEM_PROMPT if sample.model_mode == "image2image" else None
        texts = (positive_prompt(sample, canvas), negative_prompt(sample, canvas))
        return Prompt([self.tokenizer.generation_prompt(text, system) for text in texts], canvas, actions)

    def assets(self) -> dict[str, str]:
        """The text of the checkpoint's configs, tokenizer and templates."""
        root = self._checkpoint.folder("text_tokenizer/*", "chat_template.*")
        patterns = ["text_tokenizer/*", "tokenizer*", "chat_template.*"]
        if isinstance(self._checkpoint.assets, Path):  # A published one is pinned, and fetched only as it is needed.
            patterns += ["*config.json", "vae/config.json", "sound_tokenizer/config.json"]
        paths = (path for pattern in patterns for path in root.glob(pattern) if path.is_file())
        return {path.relative_to(root).as_posix(): path.read_text("utf-8", "surrogateescape") for path in paths}

    def check(self, sample: Sample) -> None:
        """Raise what the sample's files and prompts would raise later."""
        try:
            if (canvas := self(sample, lambda *_: None).canvas) and sample.vision_path:
                given_frames(sample, canvas)
            if sample.sound_path:
                read_sound(sample.sound_path, 48000, 1, 1)
        except InputError as error:
            raise InputError(f"{sample.name}: {error}") from None
