"""Collects the tensors and files that a conversion takes from its source. Only metadata is read here."""

import re
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

import torch

from regression.checkpoint import Contents

from ..checkpoint.extras import match_encoder
from ..checkpoint.load import DTYPES, Match, match_network
from ..checkpoint.names import VISION_ENCODER
from ..checkpoint.seeded import seed_weights
from ..checkpoint.source import Checkpoint, Release
from ..errors import InputError
from ..model.network import Cosmos3
from ..parts import Parts, reasoner_only_overrides
from .writers import Lazy

REASONER = Parts().overridden(reasoner_only_overrides())
TOKENIZER_FILES = ("tokenizer*", "vocab.json", "merges.txt", "*_tokens*.json", "chat_template.*")
_REASONER_FILES = (
    *TOKENIZER_FILES,
    *("text_tokenizer", "*processor_config.json", "generation_config.json", "sample_defaults.json"),
    *("blocklist", "qwen3guard", "face_blur_filter", "LICENSE*", "NOTICE*"),
)
_GENERATOR_FILES = ("vae", "sound_tokenizer", "scheduler", "model_index.json", "checkpoint.json")


@dataclass(frozen=True)
class Source:
    """Everything that a conversion writes, independent of the target layout."""

    checkpoint: Checkpoint
    network: dict[str, Lazy]
    """The network's tensors, by their keys in the state dict of `Cosmos3`."""
    encoder: dict[str, Lazy]
    """The vision encoder's tensors, by their keys in transformers."""
    files: dict[str, Path]
    """The files and folders that are copied unchanged, by their relative path in the result."""
    root: Path
    """The folder with the source's configs."""
    read_from: list[Contents]
    """The source's weight files, kept to check that they did not change during the conversion."""


def _matching(folder: Path, patterns: tuple[str, ...]) -> dict[str, Path]:
    """Return the entries of `folder` whose names match one of the glob patterns."""
    return {path.name: path for path in folder.iterdir() if any(fnmatchcase(path.name, p) for p in patterns)}


def _files(checkpoint: Checkpoint, patterns: tuple[str, ...]) -> dict[str, Path]:
    """Return the matching files of the checkpoint's own folder, and take those that it lacks from its release."""
    files = _matching(checkpoint.own_folder, patterns) if checkpoint.own_folder else {}
    if isinstance(release := checkpoint.assets, Release):
        lacking = tuple(pattern for pattern in patterns if pattern not in files)
        files = _matching(release.get(*lacking, *(f"{pattern}/*" for pattern in lacking)), lacking) | files
    return files


def _tensors(match: Match, dtype: str) -> dict[str, Lazy]:
    match.check()
    if dtype != "auto":
        match.module.to(DTYPES[dtype])  # This also casts the time embedder, which loading leaves in float32.
    return {key: Lazy(like, partial(match.read, key, like)) for key, like in match.module.state_dict().items()}


def collect_source(checkpoint: Checkpoint, reasoner_only: bool, use_ema: bool, dtype: str) -> Source:
    """Collect the checkpoint's network, vision encoder and other files, without reading any weights."""
    reasoner_only = reasoner_only or not checkpoint.has_generator
    match = match_network(checkpoint, REASONER if reasoner_only else Parts(), dtype, use_ema)
    network, encoder, read_from = _tensors(match, dtype), {}, [match.contents]
    files = _files(checkpoint, _REASONER_FILES if reasoner_only else _REASONER_FILES + _GENERATOR_FILES)
    if not {"text_tokenizer", "tokenizer_config.json"} & files.keys():
        raise InputError(f"{checkpoint.name} has no tokenizer: expected text_tokenizer/ or tokenizer_config.json")
    has_encoder_keys = any(re.fullmatch(VISION_ENCODER, key) for key in match.contents.entries)
    if has_encoder_keys or (checkpoint.folder("vision_encoder/*") / "vision_encoder").is_dir():
        tensors = _tensors(encoder_match := match_encoder(checkpoint, dtype, use_ema), dtype)
        read_from.append(encoder_match.contents)
        encoder = {f"model.{key}": tensor for key, tensor in tensors.items()}
    root = checkpoint.folder("config.json", "vision_encoder/config.json")
    return Source(replace(checkpoint, has_generator=not reasoner_only), network, encoder, files, root, read_from)


def with_generator(source: Source, donor: Checkpoint) -> Source:
    """Return `source` with a new generation tower for the donor's VAE.

    The tower starts as a copy of the reasoner's, and the vision heads get seeded weights.
    """
    files = _files(donor, ("vae",))
    if source.checkpoint.has_generator or not files:
        raise InputError("--add-generator needs a source that has no generation tower, and a checkpoint that has a VAE")
    latents = {name: getattr(donor.config, name) for name in ("latent_channel", "latent_patch_size")}
    config = source.checkpoint.config.model_copy(update=latents)
    with torch.device("meta"):
        model = Cosmos3(config).to(source.network["embed_tokens.weight"].like.dtype)
    state = model.state_dict()
    seed_weights(model.vision.to_empty(device="cpu"), "vision heads")
    heads = model.vision.state_dict(prefix="vision.")
    network = {}
    for key, like in state.items():
        # Apart from the heads, the source lacks only q and k norms, which start at one.
        fresh = heads[key].clone if key in heads else partial(torch.ones_like, like, device="cpu")
        network[key] = source.network.get(key.replace("generator.", "reasoner.", 1), Lazy(like, fresh))
    checkpoint = replace(source.checkpoint, config=config, has_generator=True, resolution=donor.resolution)
    if "text_tokenizer" not in source.files:
        files |= {f"text_tokenizer/{name}": path for name, path in _matching(source.root, TOKENIZER_FILES).items()}
    return replace(source, checkpoint=checkpoint, network=network, files=source.files | files)
