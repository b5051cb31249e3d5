"""Builds training batches from the procedural world, with the same prompts, tokens and positions as inference.

A batch depends only on the settings, the step and the rank, and not on the batches before it.
"""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from itertools import product

import numpy as np
import torch
from numpy.random import RandomState
from torch import Tensor

from ..generate.packing import Item, positions_of
from ..generate.reasoner import prompt_positions
from ..model.config import ModelConfig
from ..model.encoder import Processor, VisionEncoder
from ..model.tokenizer import Tokenizer
from ..model.vae import Vae
from ..samples.actions import DOMAINS
from ..samples.prompts import Canvas, negative_prompt, positive_prompt
from ..samples.schema import ACTION_MODES, Sample
from . import language
from .batch import Batch, Dialogue, Flow, Stream
from .settings import TrainSettings
from .world import COLOURS, DIRECTIONS, FPS, FRAMES, SHAPES, SIZE, Scene, as_pixels, choose, grid_scene, random_scene

DOMAIN = "pusht"
KINDS = ("grid", "straight", "wandering")
_LABELS = [*product(COLOURS, SHAPES, DIRECTIONS)]


@dataclass(frozen=True)
class Task:
    """The recipe for one `Flow` of a batch."""

    mode: str
    prompts: int
    examples: int
    """The number of examples for each prompt."""
    clean: tuple[int, ...] = ()
    """The latent frames that stay clean, as conditioning."""
    kinds: tuple[float, float, float] = (1, 0, 0)
    """The probability of each kind of scene in `KINDS`."""
    shift: float = 6.0
    """Bends the noise levels towards the high ones, at which colour, shape and place are decided."""
    weight: float = 0.25


# Images are cheap and teach the shapes. Motion takes longer, so the later steps are mostly clips.
EARLY = (Task("text2image", 8, 3, shift=3.0, weight=1.0), Task("text2video", 3, 2, weight=0.4))
LATE = (Task("text2image", 4, 3, shift=3.0, weight=0.5), Task("text2video", 9, 2, weight=1.0))
# Each step also trains one of these tasks, in rotation.
IN_TURN = (
    Task("forward_dynamics", 2, 3, (0,), (0.2, 0.1, 0.7)),
    Task("image2video", 3, 2, (0,), (0.5, 0.5, 0)),
    Task("forward_dynamics", 2, 3, (0,), (0.2, 0.1, 0.7)),
    Task("video2video", 3, 2, (0, 1), (0.3, 0.6, 0.1)),
    Task("forward_dynamics", 2, 3, (0,), (0.2, 0.1, 0.7)),
    Task("wam", 3, 2, (0,), (0.5, 0.5, 0)),
    Task("inverse_dynamics", 2, 3, (0, 1, 2), (0.2, 0.1, 0.7), shift=3.0),
)
DIALOGUES = 3


@cache
def _blank(mode: str) -> Sample:
    return Sample.model_validate({"model_mode": mode, "fps": FPS, "negative_prompt": ""})


def request(mode: str, text: str) -> tuple[Sample, Canvas]:
    """Return the sample and canvas that inference's prompt functions need.

    The sample is not validated for `mode`, as it names no media.
    """
    like, frames = ("text2image", 1) if mode == "text2image" else ("text2video", FRAMES)
    return _blank(like).model_copy(update={"model_mode": mode, "prompt": text}), Canvas(frames, (SIZE, SIZE), "1,1")


def _floats(array: np.ndarray) -> Tensor:
    return torch.from_numpy(array.astype(np.float32))


class WorldData:
    """The source of training batches. Each scene is encoded when it is first drawn, and then cached."""

    def __init__(
        self,
        config: ModelConfig,
        tokenizer: Tokenizer,
        vae: Vae,
        vision: tuple[Processor, VisionEncoder],
        settings: TrainSettings,
    ) -> None:
        self._config, self._tokenizer, self._vae, self._vision = config, tokenizer, vae, vision
        self._settings = settings
        self._latents: dict[bytes, Tensor] = {}
        self._clip: Callable[[int, int, int], tuple[Scene, Tensor]] = cache(self._new_clip)
        self._ids = lru_cache(1 << 14)(tokenizer.generation_prompt)
        self._dialogue: Callable[[int], Dialogue] = cache(self._new_dialogue)

    def _random(self, *stream: int) -> RandomState:
        return RandomState([self._settings.seed, *stream])

    @torch.no_grad()
    def _new_clip(self, kind: int, label: int, index: int) -> tuple[Scene, Tensor]:
        """Return a scene and its VAE latents. `kind` indexes `KINDS`, and `label` indexes `_LABELS`."""
        random, (colour, shape, direction) = self._random(0, kind, label, index), _LABELS[label]
        if KINDS[kind] == "grid":
            scene = grid_scene(random, direction)
        else:
            scene = random_scene(random, KINDS[kind] == "wandering", direction)
        scene = replace(scene, colour=colour, shape=shape)
        clip = scene.render()
        if (key := hashlib.sha256(clip.tobytes()).digest()) not in self._latents:  # Scenes on the grid repeat.
            self._latents[key] = self._vae.encode(as_pixels([clip])[0]).cpu()
        return scene, self._latents[key]

    @torch.no_grad()
    def _new_dialogue(self, index: int) -> Dialogue:
        random, (processor, encoder) = self._random(1, index), self._vision
        kind = random.choice(["image", "video", "none"], p=[0.57, 0.4, 0.03])
        on_grid = random.rand() < 0.25
        scene = grid_scene(random, choose(random, DIRECTIONS)) if on_grid else random_scene(random, kind == "image")
        question, reply = language.exchange(random, None if kind == "none" else scene, kind == "video")
        ending = [*self._tokenizer.inner.encode(reply, add_special_tokens=False), self._tokenizer.eos]
        if kind == "none":
            ids = self._tokenizer.chat(question)
            return Dialogue(ids + ending, len(ids), prompt_positions(ids + ending, None))
        # These are the frames that inference takes from a clip of this length.
        shown = [round(i * (FRAMES - 1) / 3) for i in range(4)] if kind == "video" else [0]
        frames = scene.render()[:, shown].transpose(1, 2, 3, 0)
        ids, vision_inputs = processor(question, frames, len(shown) / FRAMES * FPS if kind == "video" else None)
        features, deepstack_features = encoder(vision_inputs.patches, vision_inputs.grid)
        rows = [row for row, token in enumerate(ids) if token == vision_inputs.pad]
        media = [x.cpu() for x in (features, *deepstack_features)]
        return Dialogue(ids + ending, len(ids), prompt_positions(ids + ending, vision_inputs), rows, media)

    def _prompt(self, random: RandomState, task: Task, scene: Scene) -> list[int]:
        """Return the token ids of a prompt for `scene`.

        Some prompts are empty: guidance needs that, and so do users who give only pictures or actions.
        """
        follows_text = task.mode not in ("forward_dynamics", "inverse_dynamics")
        text = language.prompt(
            random, scene, follows_text and task.mode != "text2image", vague=0.4 if task.clean else 0.05
        )
        if random.rand() < (0.12 if task.mode != "video2video" and follows_text else 0.5):
            write = negative_prompt if random.rand() < 0.75 else positive_prompt
            return self._ids(write(*request(task.mode, "")))
        return self._ids(positive_prompt(*request(task.mode, text)))

    def flow(self, random: RandomState, task: Task) -> Flow:
        """Draw the prompts, clips, noise and noise levels of one task."""
        count = -(-self._settings.scenes // (len(KINDS) * len(_LABELS)))  # Clips for each kind and label.
        clips, prompts = [], []
        for _ in range(task.prompts):
            kind = int(random.choice(len(KINDS), p=task.kinds))
            label = random.randint(min(len(_LABELS), self._settings.scenes))
            clips += [self._clip(kind, label, index) for index in random.randint(count, size=task.examples).tolist()]
            prompts.append(self._prompt(random, task, clips[-1][0]))
        latents = torch.cat([latent for _, latent in clips])
        if task.mode == "text2image":
            latents = latents[:, :, :1]

        def stream(clean: Tensor, item: Item) -> Stream:
            clean = clean.view(task.prompts, task.examples, item.length, -1)
            return Stream(clean, _floats(random.standard_normal(clean.shape)), item.noisy_tokens[:, 0])

        items = [Item("vision", latents[:1], task.clean, self._config.latent_patch_size)]
        vision = stream(torch.stack([items[0].to_tokens(latent) for latent in latents.split(1)]), items[0])
        action = None
        if task.mode in ACTION_MODES:
            given = range(FRAMES - 1) if task.mode == "forward_dynamics" else ()
            items.append(Item("action", torch.zeros(1, 1, FRAMES - 1, 1, 1), given))
            action = stream(_floats(np.stack([scene.actions for scene, _ in clips])), items[1])
        positions = torch.stack([positions_of(items, self._config, len(ids), FPS) for ids in prompts])
        # Stratified sampling: one noise level from each of `size` equal intervals makes the gradient less noisy.
        size = task.prompts * task.examples
        level = ((random.permutation(size) + random.rand(size)) / size).reshape(task.prompts, task.examples)
        sigma = _floats(task.shift * level / (1 + (task.shift - 1) * level))
        return Flow(task.mode, task.weight, prompts, positions, sigma, vision, action, DOMAINS[DOMAIN].id)

    def batch(self, step: int, rank: int) -> Batch:
        """Return the batch of `rank` at `step`: an image flow, a video flow, one task of `IN_TURN`, and dialogues."""
        random, size = self._random(2, step, rank), self._settings.batch_size
        turns = [task for task in IN_TURN if self._config.action_gen or task.mode not in ACTION_MODES]
        main_tasks = EARLY if step < self._settings.image_share * self._settings.steps else LATE
        tasks = (*main_tasks, turns[step % len(turns)])
        flows = [self.flow(random, replace(task, prompts=task.prompts * size)) for task in tasks]
        indexes = random.randint(-(-self._settings.scenes // 2), size=DIALOGUES * size).tolist()
        return Batch(flows, [*map(self._dialogue, indexes)])
