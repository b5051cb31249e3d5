"""Matches the modules that only some samples need: the vision encoder and the sound tokenizer."""

import re
from dataclasses import replace

import torch

from regression.checkpoint import read_contents

from ..errors import InputError, configuring
from ..model.encoder import VisionEncoder
from ..model.sound import SoundTokenizer
from .load import Match, match_module, stored_dtype
from .names import VISION_ENCODER
from .source import Checkpoint, read_config

# The prefixes that the encoder's keys are stored under. In order: in Edge's files and those of transformers, in Qwen's
# published files, in a DCP, and in upstream's export.
_PREFIXES = ("model.visual.", "", "net.language_model.visual.", "model.net.language_model.visual.")
# When transformers saves Edge, it gives the encoder's layers the names that it gives the reasoner's.
_RESAVED = {"q_proj": "to_q", "k_proj": "to_k", "v_proj": "to_v", "fc1": "up_proj", "fc2": "down_proj"}


def _is_encoder_key(key: str) -> bool:
    return bool(re.fullmatch(VISION_ENCODER, key.replace("net_ema.", "net.", 1)))


def match_encoder(checkpoint: Checkpoint, dtype: str = "auto", use_ema: bool = True) -> Match[VisionEncoder]:
    """Build the vision encoder on the meta device, and check its keys against the checkpoint.

    Its weights are taken from among the network's own if they are there, and otherwise from `vision_encoder/`.
    """
    contents = checkpoint.contents()
    own = {key: entry for key, entry in contents.entries.items() if _is_encoder_key(key)}
    root = checkpoint.folder("config.json") if own else checkpoint.folder("config.json", "vision_encoder/*")
    config_paths = (root / "config.json", root / "vision_encoder/config.json")
    configs = (read_config(path) for path in config_paths if path.is_file())
    config = next((config for config in configs if isinstance(config.get("vision_config"), dict)), None)
    if config is None or not (own or (root / "vision_encoder").is_dir()):
        raise InputError(f"{checkpoint.name} has no vision encoder, so its reasoner cannot see an image or a video")
    prefixes: tuple[str, ...] = _PREFIXES
    if own:
        has_ema = any(key.startswith("net_ema.") for key in own)
        unused = "net." if has_ema and use_ema else "net_ema."
        contents = replace(contents, entries={key: entry for key, entry in own.items() if not key.startswith(unused)})
        prefixes += ("net_ema.language_model.visual.",)
    else:
        contents = read_contents(root / "vision_encoder")
    with torch.device("meta"), configuring("the vision encoder"):
        encoder = VisionEncoder(config, checkpoint.config.is_nemotron)
    first_key = next(iter(encoder.visual.state_dict()))
    prefix = next((prefix for prefix in prefixes if prefix + first_key in contents.entries), prefixes[0])
    encoder.to(stored_dtype(contents, prefix + first_key, dtype))
    names = {}
    for key in encoder.state_dict():
        name = key.replace("visual.", prefix, 1) if key.startswith("visual.") else f"model.{key}"
        resaved = ".".join(_RESAVED.get(word, word) for word in name.split("."))
        names[key] = resaved if name not in contents.entries and resaved in contents.entries else name
    return match_module(encoder, contents, names, [], cast=dtype != "auto")


def match_sound(checkpoint: Checkpoint, dtype: str = "auto") -> Match[SoundTokenizer]:
    """Build the sound tokenizer on the meta device, and check its keys against the checkpoint."""
    folder = checkpoint.folder("sound_tokenizer/*") / "sound_tokenizer"
    if not folder.is_dir():
        raise InputError(f"{checkpoint.name} has no sound_tokenizer/, which sound needs")
    config, contents = read_config(folder / "config.json"), read_contents(folder)
    config["encoder_enabled"] = any(key.startswith("encoder.") for key in contents.entries)
    with torch.device("meta"):
        sound = SoundTokenizer(config).to(stored_dtype(contents, "decoder.conv1.bias", dtype))
    if sound.width != checkpoint.config.sound_dim:
        raise InputError(f"the sound tokenizer has {sound.width} channels, not {checkpoint.config.sound_dim}")
    names = {key: key.removeprefix("inner.") for key in sound.state_dict()}
    return match_module(sound, contents, names, [], cast=dtype != "auto")
