"""What a conversion takes from its source. Only metadata is read here."""

from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

import torch

from regression.checkpoint import Contents, read_contents
from regression.checkpoint.tensors import read_tensor

from ..checkpoint.load import DTYPES, match_network
from ..checkpoint.names import encoder_name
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
    checkpoint: Checkpoint
    network: dict[str, Lazy]
    """By live name."""
    encoder: dict[str, Lazy]
    """The vision encoder, by its names in transformers."""
    files: dict[str, Path]
    """The files and folders that travel unchanged, by their place in the result."""
    root: Path
    """The folder with the source's configs."""


def _named(folder: Path, patterns: tuple[str, ...]) -> dict[str, Path]:
    return {path.name: path for path in folder.iterdir() if any(fnmatchcase(path.name, p) for p in patterns)}


def _files(checkpoint: Checkpoint, patterns: tuple[str, ...]) -> dict[str, Path]:
    files = _named(checkpoint.folder(*patterns, *(f"{pattern}/*" for pattern in patterns)), patterns)
    if isinstance(checkpoint.assets, Release) and isinstance(weights := checkpoint.weights, Path):
        files |= _named(weights.parent if weights.name == "model" else weights, patterns)  # Its own come first.
    return files


def _encoder_in(contents: Contents, use_ema: bool, dtype: str) -> dict[str, Lazy]:
    entries = dict(contents.entries)
    if use_ema:
        entries |= {key.replace("net_ema.", "net.", 1): e for key, e in entries.items() if key.startswith("net_ema.")}
    tensors = {}
    for key, entry in entries.items():
        if name := encoder_name(key):
            if entry.dtype not in (*DTYPES, "float16"):
                raise InputError(f"{key} is {entry.dtype}, which is not supported")
            like = torch.empty(entry.shape, dtype=DTYPES.get(dtype) or getattr(torch, entry.dtype), device="meta")
            tensors[name] = Lazy(like, partial(read_tensor, entry))
    return tensors


def _encoder(checkpoint: Checkpoint, weights: Contents, use_ema: bool, dtype: str) -> dict[str, Lazy]:
    """One that lies among the weights may have been trained with them, and so comes first."""
    if tensors := _encoder_in(weights, use_ema, dtype):
        return tensors
    folder = _files(checkpoint, ("vision_encoder",)).get("vision_encoder")
    if folder is None:
        return {}
    contents = read_contents(folder)
    tensors = _encoder_in(contents, use_ema, dtype)
    if contents.faults or len(tensors) != len(contents.entries):
        raise InputError("\n".join(contents.faults) or f"{folder} holds keys that are not a vision encoder's")
    return tensors


def gather(checkpoint: Checkpoint, reasoner_only: bool, use_ema: bool, dtype: str) -> Source:
    reasoner_only = reasoner_only or not checkpoint.has_generator
    match = match_network(checkpoint, REASONER if reasoner_only else Parts(), dtype, use_ema)
    match.check()
    if dtype != "auto":
        match.module.to(DTYPES[dtype])  # The time embedder too.
    network = {key: Lazy(like, partial(match.read, key, like)) for key, like in match.module.state_dict().items()}
    files = _files(checkpoint, _REASONER_FILES if reasoner_only else _REASONER_FILES + _GENERATOR_FILES)
    if not {"text_tokenizer", "tokenizer_config.json"} & files.keys():
        raise InputError(f"{checkpoint.name} has no tokenizer: expected text_tokenizer/ or tokenizer_config.json")
    root = checkpoint.folder("config.json", "vision_encoder/config.json")
    encoder = _encoder(checkpoint, match.contents, use_ema, dtype)
    return Source(replace(checkpoint, has_generator=not reasoner_only), network, encoder, files, root)


def with_generator(source: Source, donor: Checkpoint) -> Source:
    """The generation tower starts as a copy of the reasoner's, with seeded vision heads, for the donor's VAE."""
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
        fresh = heads[key].clone if key in heads else partial(torch.ones_like, like, device="cpu")  # A q or k norm.
        network[key] = source.network.get(key.replace("generator.", "reasoner.", 1), Lazy(like, fresh))
    checkpoint = replace(source.checkpoint, config=config, has_generator=True, resolution=donor.resolution)
    if "text_tokenizer" not in source.files:
        files |= {f"text_tokenizer/{name}": path for name, path in _named(source.root, TOKENIZER_FILES).items()}
    return replace(source, checkpoint=checkpoint, network=network, files=source.files | files)
