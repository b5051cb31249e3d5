"""Turns a sample into token ids, and into the other inputs that can be read and checked without any weights."""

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
"""Records a named intermediate value, as `regression.stage` does."""
MAX_GENERATED_PIXELS = 1 << 29


@dataclass(frozen=True)
class Prompt:
    """A sample's prepared inputs. `canvas` and `actions` are for generation, and `vision_inputs` for the reasoner."""

    ids: list[list[int]]
    """Token ids: one list for the reasoner, or the positive and the negative prompt for generation."""
    canvas: Canvas | None = None
    actions: list[list[float]] | None = None
    vision_inputs: VisionInputs | None = None


class Prompter:
    """Makes each sample's `Prompt`, with a checkpoint's tokenizer and its image and video processors."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint, self._config = checkpoint, checkpoint.config
        self.tokenizer = Tokenizer(checkpoint.folder("text_tokenizer/*", "chat_template.*", "generation_config.json"))

    @cached_property
    def processor(self) -> Processor:
        root = self._checkpoint.folder("*processor_config.json")
        with configuring("the image and video processors"):
            return Processor(root, self.tokenizer, self._config.is_nemotron)

    def __call__(self, sample: Sample, mark: Mark = stage) -> Prompt:
        """Return the sample's prompt. Raise `InputError` if it does not fit the model's context or vocabulary."""
        if sample.model_mode == "reasoner":
            prompt, reply_length = self._reasoner_prompt(sample, mark), sample.max_new_tokens
        else:
            prompt, reply_length = self._generation_prompt(sample), 0
        limit = self._config.max_position_embeddings
        if (length := max(map(len, prompt.ids)) + reply_length) > limit:
            what = "the prompt and max_new_tokens come" if reply_length else "the prompt comes"
            raise InputError(f"{what} to {length} tokens; the limit is {limit}")
        if (largest := max(map(max, prompt.ids))) >= self._config.vocab_size:
            raise InputError(f"the tokenizer gave id {largest}, but the model has {self._config.vocab_size} tokens")
        mark("prompt ids", prompt.ids)
        return prompt

    def _reasoner_prompt(self, sample: Sample, mark: Mark) -> Prompt:
        if (path := sample.vision_path) is None:
            return Prompt([self.tokenizer.chat(sample.prompt)])
        frames, fps = sample_frames(path, sample.video_fps) if kind_of(path) == "video" else (read_frames(path), None)
        mark("media", frames)
        ids, vision_inputs = self.processor(sample.prompt, frames, fps)
        mark("vision input", (vision_inputs.patches, vision_inputs.grid))
        return Prompt([ids], vision_inputs=vision_inputs)

    def _generation_prompt(self, sample: Sample) -> Prompt:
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
        """Return the text of the checkpoint's configs, tokenizer files and chat templates, by relative path."""
        root = self._checkpoint.folder("text_tokenizer/*", "chat_template.*")
        patterns = ["text_tokenizer/*", "tokenizer*", "chat_template.*"]
        # A release's configs are left out: its revision pins them, and they are downloaded only when needed.
        if isinstance(self._checkpoint.assets, Path):
            patterns += ["*config.json", "vae/config.json", "sound_tokenizer/config.json"]
        paths = (path for pattern in patterns for path in root.glob(pattern) if path.is_file())
        return {path.relative_to(root).as_posix(): path.read_text("utf-8", "surrogateescape") for path in paths}

    def check(self, sample: Sample) -> None:
        """Read the sample's prompts and media now, to raise any `InputError` that running it would raise for them."""
        try:
            canvas = self(sample, mark=lambda *_: None).canvas
            if canvas and sample.vision_path:
                given_frames(sample, canvas)
            if sample.sound_path:
                read_sound(sample.sound_path, 48000, 1, 1)
        except InputError as error:
            raise InputError(f"{sample.name}: {error}") from None
