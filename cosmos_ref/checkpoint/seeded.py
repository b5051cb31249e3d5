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
from ..model.encoder import VisionEncoder
from ..model.network import Cosmos3
from ..model.sound import SoundTokenizer
from ..model.tokenizer import Tokenizer
from ..model.vae import Vae
from ..samples.schema import VIDEO_MODES
from .export import UNIPC, export_transformer, pipeline_index, write_json
from .source import DEFAULTS_FILE, EMBEDDED, SCHEDULER_CONFIG

SPECIAL_TOKENS = [
    "<|endoftext|>",
    "<|im_start|>",
    "<|im_end|>",
    "<|vision_start|>",
    "<|vision_end|>",
    "<|image_pad|>",
    "<|video_pad|>",
]
TOKEN_ROLES = {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{% if part.type == 'text' %}{{ part.text }}{% else %}<|vision_start|><|{{ part.type }}_pad|><|vision_end|>"
    "{% endif %}{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# Byte-level BPE writes a space as Ġ. The merges: consonant + vowel, space + letter, and space + consonant + vowel.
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
    "vocab_size": 256 + len(_MERGES) + len(SPECIAL_TOKENS),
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
_SOUND = {
    "_class_name": "Cosmos3AVAEAudioTokenizer",
    "dec_dim": 2,
    "dec_c_mults": [1, 2, 2, 4, 4],
    "enc_dim": 4,
    "enc_num_blocks": 1,
}
_ENCODER_WIDTHS = {"hidden_size": 16, "intermediate_size": 32}
# The vision encoder's config, by `is_nemotron`.
_ENCODERS: dict[bool, dict[str, Any]] = {
    True: _ENCODER_WIDTHS | {"num_hidden_layers": 2, "num_attention_heads": 2, "num_patches": 16},
    False: _ENCODER_WIDTHS
    | {"depth": 3, "num_heads": 2, "num_position_embeddings": 16, "deepstack_visual_indexes": [0, 1]},
}


def seed_weights(module: nn.Module, seed: str) -> None:
    """Fill each parameter with noise hashed from `seed` and its name, which is the same on every machine.

    No parameter, not even a norm's weight or a bias, is left at all ones or all zeros.
    """
    for name, parameter in module.named_parameters():
        stream = hashlib.shake_128(f"{seed}/{name}".encode()).digest(2 * parameter.numel())
        noise = torch.from_numpy(np.frombuffer(stream, "<i2").astype(np.float32)).view(parameter.shape) / 2**15
        if "norm" in name:
            values = 1 + noise / 2
        elif name.endswith("weight_g"):  # With a gain near 1, the sound decoder would be chaotic.
            values = 0.5 + noise / 8
        elif parameter.ndim == 1:
            values = noise / 8
        elif "embed_tokens" in name:
            values = noise
        else:
            values = noise * math.sqrt(3 / parameter[0].numel())  # The layer then preserves its input's variance.
        parameter.data = values.to(parameter.dtype)


def _write_tokenizer(folder: Path) -> list[int]:
    """Write a small byte-level BPE tokenizer. Return the ids of its tokens that are not printable ASCII."""
    import tokenizers
    from tokenizers import decoders, models, pre_tokenizers

    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, _MERGES)]
    tokenizer = tokenizers.Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, _MERGES))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast", **TOKEN_ROLES})
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE, encoding="utf-8")
    return [index for index, piece in enumerate(pieces) if not piece.replace("Ġ", " ").isascii()]


def reasoner_config(config: ModelConfig, folder: Path, vision: dict[str, Any], projector_width: int) -> dict[str, Any]:
    """Return the root `config.json`, from which transformers loads the reasoner. `folder` holds the tokenizer."""
    sizes = "hidden_act hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
    text = config.model_dump(include={*sizes.split(), "head_dim", "vocab_size", "rms_norm_eps"})
    rope = {"rope_type": "default", "rope_theta": config.rope_theta, "mrope_section": [*config.rope_axes_dim]}
    token_id = Tokenizer(folder).inner.convert_tokens_to_ids
    ids = {"image": "image_pad", "video": "video_pad", "vision_start": "vision_start", "vision_end": "vision_end"}
    fields = {
        "text_config": text | {"rope_parameters": rope, "eos_token_id": token_id("<|im_end|>")},
        **{f"{name}_token_id": token_id(f"<|{token}|>") for name, token in ids.items()},
    }
    if config.is_nemotron:
        family = {"model_type": "cosmos3_edge", "vision_config": vision, "projector_hidden_size": projector_width}
    else:
        family = {"model_type": "cosmos3_omni", "vision_config": vision | {"out_hidden_size": config.hidden_size}}
    return family | fields


def write_encoder(folder: Path, encoder: VisionEncoder, root_config: dict[str, Any]) -> None:
    """Write the root `config.json`, and the vision encoder's weights under its family's published names."""
    write_json(folder / "config.json", root_config)
    is_edge = encoder.projector is not None
    state = {f"model.{key}" if is_edge else key.removeprefix("visual."): x for key, x in encoder.state_dict().items()}
    (folder / "vision_encoder").mkdir(exist_ok=True)
    save_file(state, folder / "vision_encoder/model.safetensors", {"format": "pt"})


def _write_component(folder: Path, module: nn.Module, config: dict[str, Any]) -> None:
    write_json(folder / "config.json", config)
    save_file(module.state_dict(), folder / "diffusion_pytorch_model.safetensors", {"format": "pt"})


def write_pipeline(folder: Path, model: Cosmos3, vae: Vae, vae_config: dict[str, Any]) -> None:
    """Write the rest of a diffusers pipeline. `folder` already holds the tokenizer and any sound tokenizer."""
    export_transformer(model, folder / "transformer")
    _write_component(folder / "vae", vae.wan, vae_config)
    write_json(folder / SCHEDULER_CONFIG, UNIPC | {"flow_shift": 3.0})
    options = {"default_use_system_prompt": False, "enable_safety_checker": False, "use_native_flow_schedule": True}
    write_json(folder / "model_index.json", pipeline_index((folder / "sound_tokenizer").is_dir(), **options))


def build(config: ModelConfig, folder: Path, seed: str, vae_config: dict[str, Any] = _VAE) -> None:
    """Write a whole pipeline with seeded weights, which diffusers can load too."""
    unprintable = _write_tokenizer(folder / "text_tokenizer")
    root_config = reasoner_config(config, folder, _ENCODERS[config.is_nemotron], 32)
    with torch.device("meta"):
        model, vae, encoder = Cosmos3(config), Vae(vae_config), VisionEncoder(root_config, config.is_nemotron)
        sound = SoundTokenizer(_SOUND).inner if config.sound_gen else None
    for module in (model, vae.wan, encoder, sound):
        if module is not None:
            seed_weights(module.bfloat16().to_empty(device="cpu"), seed)
    model.lm_head.weight.data[unprintable] /= 16  # Steers the reasoner's random replies to printable tokens.
    if sound is not None:
        _write_component(folder / "sound_tokenizer", sound, _SOUND)
    write_encoder(folder, encoder, root_config)
    write_pipeline(folder, model, vae, vae_config)
    video_defaults = {mode: {"resolution": "256", "num_frames": 25} for mode in VIDEO_MODES}
    write_json(folder / DEFAULTS_FILE, {"text2image": {"resolution": "256"}} | video_defaults)


if __name__ == "__main__":
    for name, config in CONFIGS.items():
        build(config, EMBEDDED / name, seed=name)
