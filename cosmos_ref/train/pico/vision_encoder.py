"""Trains pico's vision encoder to recognise colour, shape and position. The reasoner later learns to use its output."""

import logging
from dataclasses import replace

import torch
from numpy.random import RandomState
from torch import Tensor, nn
from torch.nn import functional as F

from ...model.encoder import VisionEncoder
from ..schedule import rate_factor
from ..world import COLOURS, SHAPES, SIZE, as_pixels, random_scene

PATCH = 16
VISION_CONFIG = {
    "hidden_size": 48,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "patch_size": PATCH,
    "num_patches": (SIZE // PATCH) ** 2,
    "spatial_merge_size": 2,
}
PROJECTOR_SIZE = 128
_BATCH = 32
log = logging.getLogger(__name__)


def _pictures(random: RandomState) -> tuple[Tensor, Tensor, Tensor]:
    """Return a batch of images, their (colour, shape) labels and their shapes' positions.

    The images are slightly blurred, tinted and noised, to resemble generated and compressed ones.
    """
    scenes = [random_scene(random, wanders=True) for _ in range(_BATCH)]
    scenes = [replace(s, start=s.path()[random.randint(len(s.actions))], actions=s.actions[:0]) for s in scenes]
    pixels = as_pixels([scene.render()[:, 0] for scene in scenes])
    blurred = F.avg_pool2d(pixels, 3, 1, 1, count_include_pad=False)
    pixels = pixels.lerp(blurred, torch.rand(_BATCH, 1, 1, 1)) * (0.8 + 0.4 * torch.rand(_BATCH, 3, 1, 1))
    pixels += 0.03 * torch.randn(_BATCH, 3, 1, 1) + 0.05 * torch.rand(_BATCH, 1, 1, 1) * torch.randn_like(pixels)
    labels = torch.tensor([([*COLOURS].index(scene.colour), SHAPES.index(scene.shape)) for scene in scenes])
    return pixels, labels, torch.tensor([[*scene.start] for scene in scenes], dtype=torch.float32) / 8 - SIZE / 16


def train_encoder(encoder: VisionEncoder, width: int, steps: int) -> None:
    """Train `encoder` in place through a temporary linear head. `width` is the size of its output tokens."""
    from transformers import Cosmos3EdgeImageProcessor

    random, patchify = RandomState(2), Cosmos3EdgeImageProcessor().patchify
    head = nn.Linear(width, len(COLOURS) + len(SHAPES) + 2)
    parameters = [*encoder.parameters(), *head.parameters()]
    optimizer = torch.optim.AdamW(parameters, betas=(0.9, 0.95), fused=True)
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = 2e-3 * rate_factor(step, steps, warmup=20)
        pixels, labels, places = _pictures(random)
        patches, rows, columns = patchify(pixels, PATCH, VISION_CONFIG["spatial_merge_size"], 1)
        tokens = encoder(patches.flatten(0, 1), torch.tensor([[_BATCH, rows, columns]]))[0].unflatten(0, (_BATCH, -1))
        colour, shape, place = head(tokens.mean(1)).split([len(COLOURS), len(SHAPES), 2], 1)
        loss = F.cross_entropy(colour, labels[:, 0]) + F.cross_entropy(shape, labels[:, 1]) + F.mse_loss(place, places)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        if (step + 1) % 200 == 0:
            right = (shape.argmax(1) == labels[:, 1]).float().mean().item()
            log.info("encoder step %d of %d: loss %.3f, shapes %.0f%%", step + 1, steps, loss.item(), 100 * right)
