"""Builds modules on the meta device, checks their keys against the checkpoint, and reads just their tensors."""

import re
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch
from torch import Tensor, nn

from regression import KeyReport, Rule, check_keys, digest
from regression.checkpoint import Contents, read_contents
from regression.checkpoint.tensors import read_tensor

from ..errors import InputError
from ..model.config import ModelConfig
from ..model.network import Cosmos3
from ..model.pruned import prune_unused
from ..model.vae import Vae
from ..parts import DESCRIPTIONS, Parts
from .mapped import MappedFiles
from .names import VISION_ENCODER, Layout, ema_name, layout_of, stored_name
from .source import Checkpoint, read_config

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}
_CASTABLE = ("float32", "bfloat16", "float16")
_PART_OF = {"generator": "include_gen_pathway", "vision": "vision_gen", "action": "action_gen", "sound": "sound_gen"}
Module = TypeVar("Module", bound=nn.Module)


@dataclass
class Match(Generic[Module]):
    """A module on the meta device, paired with a checkpoint's metadata and the report on how their keys match."""

    module: Module
    contents: Contents
    names: dict[str, str]
    """Maps each key of the module's state dict (a live key) to its name in the checkpoint."""
    report: KeyReport

    def check(self) -> None:
        """Raise `InputError` if the checkpoint does not fit the module."""
        if not self.report.ok:
            raise InputError(f"the checkpoint does not fit the model\n{self.report.text(limit=10)}")

    def read(self, key: str, like: Tensor) -> Tensor:
        """Read a live key's tensor to the CPU, in the dtype of `like`. If a rule lets it be missing, return zeros."""
        name = self.names[key]
        if any(rule.allows == "missing" and name in keys for rule, keys in self.report.excused.items()):
            return torch.zeros_like(like, device="cpu")
        return read_tensor(self.contents.entries[name]).to(like.dtype)

    def load(
        self, device: torch.device, files: MappedFiles | None = None, unused_modules: Sequence[str] = ()
    ) -> dict[str, str]:
        """Load the weights into the module, and return the digest of each live key's tensor.

        With `files`, tensors are memory-mapped where possible. The `unused_modules` are pruned, but their digests are
        still taken, so that the checkpoint's identity does not depend on the samples.
        """
        self.check()
        wanted = self.module.state_dict()
        unused_prefixes = tuple(f"{name}." for name in unused_modules)

        def read(key: str) -> tuple[Tensor, str]:
            entry = self.contents.entries.get(self.names[key])
            mapped = files.tensor(entry, wanted[key].dtype) if files and entry else None
            tensor = self.read(key, wanted[key]) if mapped is None else mapped
            md5 = digest(tensor)
            if files and mapped is not None:
                files.release()
            if key.startswith(unused_prefixes):
                return wanted[key], md5  # It stays on the meta device until its module is pruned.
            return tensor.to(device), md5

        with ThreadPoolExecutor(min(torch.get_num_threads(), 8)) as pool:
            loaded = dict(zip(wanted, pool.map(read, wanted), strict=True))
        self.contents.check_unchanged()
        self.module.load_state_dict({key: tensor for key, (tensor, _) in loaded.items()}, assign=True)
        for name in unused_modules:
            prune_unused(self.module, name)
        self.module.requires_grad_(False).eval()
        return {key: md5 for key, (_, md5) in loaded.items()}


def _pattern(keys: list[str]) -> str:
    """Return a regular expression that matches these keys, with any layer number in place of theirs."""
    return "|".join(dict.fromkeys(re.sub(r"(?<=layers\\\.)\d+", r"\\d+", re.escape(key)) for key in keys))


def match_module(
    module: Module, contents: Contents, names: dict[str, str], rules: list[Rule], cast: bool
) -> Match[Module]:
    """Check a module's keys against a checkpoint. With `cast`, allow floating-point dtypes to differ."""
    state = {names[key]: tensor for key, tensor in module.state_dict().items()}
    stored = {key: contents.entries[key].dtype for key in state if key in contents.entries}
    to_cast = [key for key, dtype in stored.items() if dtype in _CASTABLE and f"torch.{dtype}" != str(state[key].dtype)]
    if cast and to_cast:
        rules = [*rules, Rule("cast by --dtype", _pattern(to_cast), "dtype")]
    return Match(module, contents, names, check_keys(state, contents, rules=rules))


def stored_dtype(contents: Contents, key: str, asked: str) -> torch.dtype:
    """Return the dtype to build a module in: the one that was `asked` for, or for `auto`, that of the stored `key`."""
    if asked != "auto":
        return DTYPES[asked]
    stored = contents.entries[key].dtype if key in contents.entries else "float32"
    if stored not in DTYPES:
        raise InputError(
            f"the weights are {stored}, which is not supported; --dtype converts from {', '.join(_CASTABLE)}"
        )
    return DTYPES[stored]


def _language_model_rules(contents: Contents, config: ModelConfig) -> list[Rule]:
    """Return the rules that excuse the ways in which a plain language model's keys differ from a tower's."""

    def holds(ending: str) -> bool:
        return any(key.endswith(ending) for key in contents.entries)

    rules = [Rule("RoPE frequencies", r".+\.rotary_emb\.inv_freq")] if holds(".rotary_emb.inv_freq") else []
    if config.attention_bias and not holds(".o_proj.bias"):
        rules.append(Rule("no output bias, as in Qwen2", r".+\.o_proj\.bias", "missing"))
    return rules


def match_network(checkpoint: Checkpoint, parts: Parts, dtype: str = "auto", use_ema: bool = True) -> Match[Cosmos3]:
    """Build the network on the meta device, and check its keys against the checkpoint.

    Every stored key must belong to the live model or be excused by a named rule. With dtype `auto`, nothing is cast.
    """
    contents, config = checkpoint.contents(), checkpoint.config
    if contents.faults and not any(key.endswith("embed_tokens.weight") for key in contents.entries):
        raise InputError("\n".join(contents.faults))
    layout = layout_of(contents.entries)
    has_ema = any(key.startswith("net_ema.") for key in contents.entries)
    if any(key.endswith(".weight_scale") or e.dtype.startswith("float8") for key, e in contents.entries.items()):
        raise InputError(f"{checkpoint.name} is quantised, which is not supported")
    if layout in (Layout.TRANSFORMERS, Layout.LANGUAGE_MODEL) and checkpoint.has_generator:
        raise InputError("these weights are the reasoner's alone, but the config describes a whole pipeline")

    def name(key: str) -> str:
        stored = stored_name(key, layout, config.is_nemotron)
        if checkpoint.ties_embeddings and stored == "lm_head.weight" and stored not in contents.entries:
            return name("embed_tokens.weight")
        return ema_name(stored) if has_ema and use_ema else stored

    with torch.device("meta"):
        model = Cosmos3(config, parts).to(stored_dtype(contents, name("embed_tokens.weight"), dtype))
        unpruned = Cosmos3(config) if checkpoint.has_generator and parts.dropped else model
    if parts.vision_gen:
        # diffusers saves the time embedder in float32 among bfloat16 weights. It computes in float32 either way.
        stored = contents.entries.get(name("vision.time_embedder.linear_1.weight"))
        if stored and stored.dtype == "float32":
            model.vision.time_embedder.float()

    names = {key: name(key) for key in model.state_dict()}
    pruned = defaultdict(list)
    for key in unpruned.state_dict():
        if key not in names and name(key) in contents.entries:
            pruned[_PART_OF[key.partition(".")[0]]].append(name(key))
    rules = [Rule(f"pruned {DESCRIPTIONS[flag]}", _pattern(keys)) for flag, keys in pruned.items()]
    if layout is Layout.LANGUAGE_MODEL:
        rules += _language_model_rules(contents, config)
    encoder = VISION_ENCODER.replace("(net", "(net_ema", 1) if has_ema and use_ema else VISION_ENCODER
    if any(re.fullmatch(encoder, key) for key in contents.entries):
        rules.append(Rule("vision encoder, unused for text", encoder))
    if has_ema and any(key.startswith("net.") for key in contents.entries):
        rules.append(Rule("weights before EMA", r"net\..+") if use_ema else Rule("EMA weights", r"net_ema\..+"))
    return match_module(model, contents, names, rules, cast=dtype != "auto")


def match_vae(checkpoint: Checkpoint, dtype: str = "auto") -> Match[Vae]:
    """Build the VAE on the meta device, and check its keys against the checkpoint."""
    folder = checkpoint.folder("vae/*") / "vae"
    config, contents = read_config(folder / "config.json"), read_contents(folder)
    with torch.device("meta"):
        vae = Vae(config).to(stored_dtype(contents, "post_quant_conv.weight", dtype))
    if vae.channels != checkpoint.config.latent_channel:
        raise InputError(
            f"the VAE has {vae.channels} latent channels, and the network {checkpoint.config.latent_channel}"
        )
    names = {key: key.removeprefix("wan.") for key in vae.state_dict()}
    return match_module(vae, contents, names, [], cast=dtype != "auto")


def digests_by_part(digests: dict[str, str]) -> dict[str, str]:
    """Combine the digests of the network's tensors into one for each part.

    They are combined under upstream's key names, so that renaming a live module does not change the result.
    """
    parts: dict[str, dict[str, str]] = defaultdict(dict)
    for key, md5 in digests.items():
        part = key.partition(".")[0]
        parts[part if part in _PART_OF else "reasoner"][stored_name(key, Layout.DCP)] = md5
    return {part: digest(keys) for part, keys in parts.items()}
