"""Turns a sample's input media into the `Item`s that the generation tower denoises or is conditioned on."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from regression import stage

from ..model.config import ModelConfig
from ..model.sound import SoundTokenizer
from ..model.vae import Vae
from ..samples.actions import DOMAINS
from ..samples.media import read_frames, read_sound
from ..samples.prompts import Canvas
from ..samples.schema import ACTION_MODES, Sample
from ..samples.sizes import FRAMES_PER_LATENT, Size
from .packing import Item


def _resized(frames: np.ndarray, size: Size, mode: str) -> Tensor:
    """Resize to float32 [frames, 3, height, width] from 0 to 255, one frame at a time as the source may be large."""
    images = (torch.from_numpy(frame).permute(2, 0, 1)[None].float() for frame in frames)
    return torch.cat([x if x.shape[2:] == size else F.interpolate(x, size, mode=mode, antialias=True) for x in images])


def cover(frames: np.ndarray, size: Size) -> Tensor:
    """Scale the frames until they cover `size`, and crop the centre."""
    (height, width), source = size, frames.shape[1:3]
    scale = max(height / source[0], width / source[1])
    x = _resized(frames, (math.ceil(scale * source[0]), math.ceil(scale * source[1])), "bilinear")
    top, left = round((x.shape[2] - height) / 2), round((x.shape[3] - width) / 2)
    return x[..., top : top + height, left : left + width]


def fit(frames: np.ndarray, size: Size) -> tuple[Tensor, Size]:
    """Shrink the frames to fit `size`, and pad the bottom and right. Return them and their size before padding."""
    source = frames.shape[1:3]
    scale = min(size[0] / source[0], size[1] / source[1], 1)
    height, width = (max(int(scale * side + 0.5), 1) for side in source)
    x = _resized(frames, (height, width), "bicubic").clamp(0, 255).round()
    below, right = size[0] - height, size[1] - width
    mode = "reflect" if below < height and right < width else "replicate"
    return F.pad(x, (0, right, 0, below), mode), (height, width)


def _clean_latents(sample: Sample, canvas: Canvas) -> Sequence[int]:
    """Return the indices of the latent frames that are given as conditioning."""
    all_frames = range((canvas.frames - 1) // FRAMES_PER_LATENT + 1)
    by_mode: dict[str, Sequence[int]] = {
        "image2image": [0],
        "forward_dynamics": [0],
        "wam": [0],
        "inverse_dynamics": all_frames,
    }
    return by_mode.get(sample.model_mode) or sample.condition_frame_indexes_vision


def _frame_count(clean: Sequence[int]) -> int:
    """Return how many pixel frames to read. The VAE is causal, so those after the last clean latent cannot matter."""
    return max(clean) * FRAMES_PER_LATENT + 1


def given_frames(sample: Sample, canvas: Canvas) -> np.ndarray:
    """Read the frames of the sample's image or video that its conditioning needs."""
    assert sample.vision_path
    keep = sample.condition_video_keep if sample.model_mode == "video2video" else "first"
    return read_frames(sample.vision_path, _frame_count(_clean_latents(sample, canvas)), keep)


def _pixels(sample: Sample, canvas: Canvas) -> tuple[Tensor, Size]:
    """Return the conditioning frames at the canvas's size, and the size of their content without any padding."""
    frames = given_frames(sample, canvas)
    stage("media", frames)
    if sample.model_mode in ACTION_MODES:
        return fit(frames, canvas.size)
    if not (sample.resolution and sample.aspect_ratio):
        frames = np.array(Image.fromarray(frames[0]).resize(canvas.size[::-1], Image.Resampling.LANCZOS))[None]
    x = cover(frames, canvas.size)
    return (x if sample.model_mode == "video2video" else x.round()), canvas.size


def vision_items(sample: Sample, canvas: Canvas, vae: Vae, patch: int) -> list[Item]:
    """Return the sample's clips. The last is the one to generate; in image2image, the source image precedes it."""
    length = (canvas.frames - 1) // FRAMES_PER_LATENT + 1
    if sample.vision_path is None:
        shape = (1, vae.channels, length, *(side // vae.spatial_factor for side in canvas.size))
        return [Item("vision", torch.zeros(shape, device=vae.device), (), patch)]
    clean = _clean_latents(sample, canvas)
    pixels, content_size = _pixels(sample, canvas)
    # Repeat the last frame if there are too few, put the channels first, and scale to [-1, 1].
    pixels = pixels[[min(i, len(pixels) - 1) for i in range(_frame_count(clean))]].transpose(0, 1) / 127.5 - 1
    stage("conditioning pixels", pixels)
    height, width = (max(side // vae.spatial_factor, 1) for side in content_size)
    latent = vae.encode(pixels)[..., :height, :width]
    stage("conditioning latents", latent)
    item = Item("vision", F.pad(latent, (0, 0, 0, 0, 0, length - latent.shape[2])), clean, patch)
    return [item, Item("vision", latent, (), patch)] if sample.model_mode == "image2image" else [item]


def action_item(sample: Sample, steps: list[list[float]] | None, config: ModelConfig, device: torch.device) -> Item:
    """Return the sample's action sequence. `steps` are the given actions, or None if they are to be predicted."""
    assert config.action_dim
    domain = DOMAINS[sample.domain_name]
    given = torch.zeros(config.action_dim, sample.action_chunk_size)
    if steps:
        given[: len(steps[0])] = torch.tensor(steps).T
        stage("conditioning actions", given)
    clean = range(len(steps or ()))
    return Item("action", given.to(device)[None, ..., None, None], clean, domain=domain.id, channels=domain.width)


def sound_item(sample: Sample, tokenizer: SoundTokenizer, device: torch.device) -> Item:
    """Return the sample's sound, as long as its video: encoded from `sound_path`, or to be generated if it has none."""
    assert sample.seed is not None
    length = max(int(sample.num_frames / sample.fps * tokenizer.rate), 1)
    if sample.sound_path is None:
        return Item("sound", torch.zeros(1, tokenizer.width, -(-length // tokenizer.hop), 1, 1, device=device))
    sound = read_sound(sample.sound_path, tokenizer.rate, tokenizer.channels, length)
    stage("conditioning sound", sound)
    latent = tokenizer.encode(torch.from_numpy(sound).to(device), torch.Generator().manual_seed(sample.seed))
    stage("conditioning sound latents", latent)
    return Item("sound", latent[None, ..., None, None], range(latent.shape[1]))
