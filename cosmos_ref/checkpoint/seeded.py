"""Builds the embedded checkpoints: `python -m cosmos_ref.checkpoint.seeded`. Their weights are noise, not NVIDIA's."""

import hashlib
import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file
from torch import nn

from ..model.config import EDGE, NANO, ModelConfig
from ..model.network import Cosmos3
from ..model.vae import Vae
from .export import export_transformer, write_json
from .source import EMBEDDED

_SPECIAL = [
    "<|endoftext|>",
    "<|im_start|>",
    "<|im_end|>",
    "<|vision_start|>",
    "<|vision_end|>",
    "<|image_pad|>",
    "<|video_pad|>",
]
_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# Byte-level BPE writes a space as Ġ. A word's first letter joins it, and common letters join the vowel after them.
_MERGES = [
    *((first, vowel) for first in "bcdfghlmnprstvw" for vowel in "aeiou"),
    *(("Ġ", letter) for letter in "abcdefghijklmnopqrstuvwxyz"),
    *(("Ġ", first + vowel) for first in "bcdfghlmnprstvw" for vowel in "aeiou"),
]
_SMALL = {
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "intermediate_size": 192,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 256 + len(_MERGES) + len(_SPECIAL),
    "latent_channel": 16,
}
CONFIGS = {
    "tiny-edge": EDGE.model_copy(update=_SMALL | {"head_dim": 16, "rope_axes_dim": (4, 2, 2)}),
    # As in Super, the queries are wider than the hidden state.
    "tiny-nano": NANO.model_copy(update=_SMALL | {"head_dim": 32, "rope_axes_dim": (6, 5, 5)}),
}
_VAE = {
    "_class_name": "AutoencoderKLWan",
    "base_dim": 4,
    "decoder_base_dim": 8,
    "z_dim": 16,
    "num_res_blocks": 1,
    "is_residual": True,
    "in_channels": 12,
    "out_channels": 12,
    "patch_size": 2,
    "scale_factor_spatial": 16,
    "scale_factor_temporal": 4,
    "latents_mean": [(i * 7 % 16 - 8) / 32 for i in range(16)],
    "latents_std": [(i * 5 % 16 + 8) / 16 for i in range(16)],
}


def seed_weights(module: nn.Module, seed: str) -> None:
    """Fill each parameter from a hash of its name, the same on every machine. None is left at ones or zeros."""
    for name, parameter in module.named_parameters():
        stream = hashlib.shake_128(f"{seed}/{name}".encode()).digest(2 * parameter.numel())
        noise = torch.from_numpy(np.frombuffer(stream, "<i2").astype(np.float32)).view(parameter.shape) / 2**15
        if "norm" in name:
            values = 1 + noise / 2
        elif parameter.ndim == 1 or "embed_tokens" in name:
            values = noise if parameter.ndim > 1 else noise / 8
        else:
            values = noise * math.sqrt(3 / parameter[0].numel())  # Keeps the variance of its input.
        parameter.data = values.to(parameter.dtype)


def _write_tokenizer(folder: Path) -> list[int]:
    """Returns the ids of the tokens that are not plain text."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, _MERGES)]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, _MERGES))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(_SPECIAL)
    special = {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast", **special})
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    (folder / "chat_template.jinja").write_text(_TEMPLATE, encoding="utf-8")
    return [index for index, piece in enumerate(pieces) if not piece.replace("Ġ", " ").isascii()]


def build(config: ModelConfig, folder: Path, seed: str, vae_config: dict[str, Any] = _VAE) -> None:
    """Write a whole pipeline, which diffusers can load too."""
    unprintable = _write_tokenizer(folder / "text_tokenizer")
    with torch.device("meta"):
        model, vae = Cosmos3(config).bfloat16(), Vae(vae_config).wan.bfloat16()
    for module in (model, vae):
        seed_weights(module.to_empty(device="cpu"), seed)
    model.lm_head.weight.data[unprintable] /= 16  # So that the reasoner's noise can be printed.
    export_transformer(model, folder / "transformer", default_resolution="256")
    write_json(folder / "vae/config.json", vae_config)
    save_file(vae.state_dict(), folder / "vae/diffusion_pytorch_model.safetensors", {"format": "pt"})
    flow = {"prediction_type": "flow_prediction", "use_flow_sigmas": True, "flow_shift": 3.0}
    write_json(folder / "scheduler/scheduler_config.json", {"_class_name": "UniPCMultistepScheduler", **flow})
    index = {
        "_class_name": "Cosmos3OmniPipeline",
        "default_use_system_prompt": False,
        "enable_safety_checker": False,
        "use_native_flow_schedule": True,
        "scheduler": ["diffusers", "UniPCMultistepScheduler"],
        "text_tokenizer": ["transformers", "PreTrainedTokenizerFast"],
        "transformer": ["diffusers", "Cosmos3OmniTransformer"],
        "vae": ["diffusers", "AutoencoderKLWan"],
    }
    write_json(folder / "model_index.json", index)


if __name__ == "__main__":
    for name, config in CONFIGS.items():
        build(config, EMBEDDED / name, seed=name)
