"""Writes pico's starting checkpoint for `cosmos-ref train`: a trained VAE and vision encoder, and a fresh network."""

import re
from pathlib import Path

import torch
from tokenizers import decoders
from transformers import PreTrainedTokenizerFast

from ...checkpoint.export import write_json
from ...checkpoint.seeded import (
    CHAT_TEMPLATE,
    SPECIAL_TOKENS,
    TOKEN_ROLES,
    reasoner_config,
    write_encoder,
    write_pipeline,
)
from ...checkpoint.source import DEFAULTS_FILE
from ...model.config import EDGE, ModelConfig
from ...model.encoder import VisionEncoder
from ...model.network import Cosmos3
from ...samples.actions import DOMAINS
from ...samples.schema import ACTION_MODES, VIDEO_MODES
from ..data import DOMAIN
from ..world import FPS, FRAMES, SIZE
from . import autoencoder, vision_encoder
from .vocabulary import make_tokenizer

SIZES = {
    "num_hidden_layers": 4,
    "hidden_size": 128,
    "intermediate_size": 384,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "rope_axes_dim": (6, 5, 5),
    "rope_theta": 100.0,  # Edge's 1e8 would leave one useful frequency for each axis of so small a grid.
    "base_fps": float(FPS),
    "latent_channel": autoencoder.CONFIG["z_dim"],
    "action_dim": 32,
}
_SAMPLING = {"num_steps": 16, "shift": 3.0, "fps": FPS}
_PICTURE = _SAMPLING | {"resolution": str(SIZE), "aspect_ratio": "1,1", "guidance": 1.5, "negative_prompt": ""}
_ACTION = _SAMPLING | {"image_size": str(SIZE), "action_chunk_size": FRAMES - 1}
DEFAULTS = {
    **dict.fromkeys(("text2image", "image2image"), _PICTURE),
    **dict.fromkeys(VIDEO_MODES, _PICTURE | {"num_frames": FRAMES, "shift": 10.0, "guidance": 1.3}),
    **dict.fromkeys(ACTION_MODES, _ACTION),
    "reasoner": {"max_new_tokens": 16},
}


def _write_tokenizer(folder: Path) -> int:
    """Write pico's tokenizer, and return the size of its vocabulary."""
    inner = make_tokenizer()
    inner.decoder = decoders.ByteLevel()
    inner.add_special_tokens(SPECIAL_TOKENS)
    PreTrainedTokenizerFast(tokenizer_object=inner, chat_template=CHAT_TEMPLATE, **TOKEN_ROLES).save_pretrained(folder)
    return inner.get_vocab_size()


def _write_processors(folder: Path) -> None:
    """Write processor configs that scale every image or video to the area that the reasoner was trained on."""
    for file, frames in (("preprocessor_config.json", 1), ("video_preprocessor_config.json", 4)):
        size = dict.fromkeys(("shortest_edge", "longest_edge"), frames * SIZE * SIZE)
        write_json(folder / file, {"patch_size": vision_encoder.PATCH, "size": size})


@torch.no_grad()
def untrained_network(config: ModelConfig) -> Cosmos3:
    """Build the network with its initial weights. Output projections start at zero."""
    net = Cosmos3(config)
    assert net.action is not None
    net.embed_tokens.weight.normal_()
    net.vision.proj_in.bias.normal_(0, 0.5)
    net.action.modality_embed.normal_(0, 0.3)
    net.action.proj_in.fc.weight[DOMAINS[DOMAIN].id].normal_(0, 0.5)
    for name, parameter in net.named_parameters():
        if re.search(r"o_proj|down_proj|proj_out", name):
            parameter.zero_()
        elif re.search(r"[qk]_norm", name):
            parameter.fill_(1.5)  # Sharper attention from the start finds a token's neighbours sooner.
    return net


def build(folder: Path, vae_steps: int, encoder_steps: int) -> None:
    """Train the VAE and the vision encoder, and write them to `folder` with the tokenizer and an untrained network."""
    config = EDGE.model_copy(update=SIZES | {"vocab_size": _write_tokenizer(folder / "text_tokenizer")})
    root_config = reasoner_config(config, folder, vision_encoder.VISION_CONFIG, vision_encoder.PROJECTOR_SIZE)
    with torch.random.fork_rng(devices=()):
        torch.manual_seed(0)
        vae = autoencoder.train_autoencoder(vae_steps)
        vae_config = autoencoder.CONFIG | autoencoder.statistics(vae)
        torch.manual_seed(1)
        encoder = VisionEncoder(root_config, nemotron=True)
        vision_encoder.train_encoder(encoder, config.hidden_size, encoder_steps)
        torch.manual_seed(2)
        write_pipeline(folder, untrained_network(config), vae, vae_config)
    write_encoder(folder, encoder, root_config)
    _write_processors(folder)
    write_json(folder / DEFAULTS_FILE, DEFAULTS)
