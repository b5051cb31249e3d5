"""Finds a checkpoint's config and files from a name or a path. Weights are not fetched or read until needed."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from regression.checkpoint import Contents, read_contents

from ..errors import InputError, explain
from ..io import parse, read_text
from ..model.config import EDGE, NANO, SUPER, ModelConfig

EMBEDDED = Path(__file__).with_name("embedded")
DEFAULT = "pico"
DEFAULTS_FILE = "sample_defaults.json"
NETWORK_CONFIG, SCHEDULER_CONFIG = "transformer/config.json", "scheduler/scheduler_config.json"


def download(repository: str, revision: str, *patterns: str) -> Path:
    """Fetch the files that match `patterns` from a Hugging Face repository, and return their local folder."""
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(repository, revision=revision, allow_patterns=[*patterns]))
    except Exception as error:  # The hub client passes on its HTTP library's errors as well as its own.
        raise InputError(f"cannot download {repository} at {revision[:8]}: {error}") from None


@dataclass(frozen=True)
class Release:
    """A checkpoint that NVIDIA published."""

    name: str
    revision: str
    config: ModelConfig
    backbone: str
    """The name of the backbone's JSON file. Upstream's configs give this name instead of the tower's sizes."""
    resolution: str | None = None
    fixed_sigmas: tuple[float, ...] | None = None

    def get(self, *patterns: str) -> Path:
        """Download the release's files that match `patterns`, and return their local folder."""
        return download(f"nvidia/{self.name}", self.revision, *patterns)

    def has_towers_of(self, config: ModelConfig) -> bool:
        """Return whether `config` has this release's family, depth, width and vocabulary size."""
        sizes = ("hidden_act", "num_hidden_layers", "hidden_size", "vocab_size")
        return all(getattr(self.config, size) == getattr(config, size) for size in sizes)


RELEASES = (
    Release("Cosmos3-Edge", "344d602b128d1bbdacb43b08d0a3626f46343e29", EDGE, "Nemotron-2B-Dense-VL.json"),
    Release("Cosmos3-Nano", "e59a53c25979a090fa8706c9acc0c254a6e89b92", NANO, "Qwen3-VL-8B-Instruct.json"),
    Release("Cosmos3-Super", "f543c56225b2e04d0ad141e29655be3a45d9c455", SUPER, "Qwen3-VL-32B-Instruct.json"),
)
_FOUR_STEPS = (1.0, 0.9375, 0.8333333333333334, 0.625)
VARIANTS = tuple(
    Release(f"Cosmos3-Super-{task}", revision, SUPER, RELEASES[-1].backbone, resolution, sigmas)
    for task, revision, resolution, sigmas in (
        ("Text2Image", "daf3d374804be4c512c2135568a7cb95d4341d79", None, None),
        ("Text2Image-4Step", "aa0d5a57b7b045d68daa60fbacd84ec723c7cb7b", "768", _FOUR_STEPS),
        ("Image2Video-4Step", "cd55ce81bc5cea51a09c37cd7652144e7278f049", "480", _FOUR_STEPS),
    )
)
LANGUAGE_MODELS = ("llama", "mistral", "qwen2", "qwen3", "arcee")
"""The transformers `model_type`s that have the reasoner tower's architecture, and so can be loaded as one."""


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint's config, and where its weights and its other files are."""

    name: str
    config: ModelConfig
    weights: Path | Release
    assets: Path | Release
    """The published-layout folder with the tokenizer and the VAE, which a DCP does not hold."""
    resolution: str
    has_generator: bool = True
    fixed_sigmas: tuple[float, ...] | None = None
    """A distilled model's noise levels, descending, without the closing 0."""
    ties_embeddings: bool = False
    """Whether the token embedding stands in for an `lm_head` that is not stored."""
    description: Path | None = None
    """The config file that `config` was read from."""

    def contents(self) -> Contents:
        """Read the names, shapes and dtypes of the network's tensors. A release's weights are downloaded first."""
        weights = self.weights
        if isinstance(weights, Release):
            return read_contents(weights.get("transformer/*") / "transformer")
        return read_contents(weights)

    @property
    def own_folder(self) -> Path | None:
        """The local folder for the assets that it does not borrow from a release, or None if it is a release."""
        if isinstance(self.assets, Path):
            return self.assets
        if isinstance(self.weights, Path):
            is_dcp = self.weights.name == "model" and (self.weights / ".metadata").is_file()
            return self.weights.parent if is_dcp else self.weights
        return None

    def folder(self, *patterns: str) -> Path:
        """Return the folder that holds the assets matching `patterns`, downloading them if necessary.

        For a pattern such as `vae/*`, a subfolder of the checkpoint's own takes precedence over the release's.
        """
        if isinstance(self.assets, Path):
            return self.assets
        own = self.own_folder
        if own and any((own / pattern.removesuffix("/*")).is_dir() for pattern in patterns if pattern.endswith("/*")):
            return own
        return self.assets.get(*patterns)

    @property
    def is_full_size(self) -> bool:
        """Whether it has the towers of a published model, as copies and fine-tunes of one do."""
        return any(release.has_towers_of(self.config) for release in RELEASES)


def read_config(path: Path) -> dict[str, Any]:
    return parse(read_text(path), str(path), is_yaml=path.suffix.lower() in (".yaml", ".yml"))


def optional_config(path: Path) -> dict[str, Any]:
    return read_config(path) if path.is_file() else {}


def _validated(fields: Mapping[str, Any], path: Path) -> ModelConfig:
    try:
        return ModelConfig.model_validate(dict(fields))
    except ValidationError as error:
        raise InputError(f"{path}: {explain(error)}") from None


def _lookup(fields: Any, dotted: str) -> Any:
    """Return the value at a dotted path in nested dicts, or None if there is none."""
    for name in dotted.split("."):
        fields = fields.get(name) if isinstance(fields, dict) else None
    return fields


def usual_resolution(config: ModelConfig) -> str:
    """Return the model family's default resolution, for a checkpoint that does not state one."""
    return "480" if config.is_nemotron else "720"


def _fixed_sigmas(fields: dict[str, Any], path: Path) -> tuple[float, ...] | None:
    """Return a distilled model's noise levels without the closing 0, or None if the config has no such sampler."""
    if (sampler := fields.get("fixed_step_sampler_config")) is None:
        return None
    if (kind := _lookup(sampler, "sample_type")) not in (None, "sde"):
        raise InputError(f"{path}: the fixed-step sample_type {kind!r} is not supported; only 'sde' is")
    given = _lookup(sampler, "t_list")
    is_number_list = isinstance(given, list) and all(type(sigma) in (int, float) for sigma in given)
    numbers = given if is_number_list else []
    if numbers and numbers[-1] == 0:
        numbers = numbers[:-1]
    sigmas = tuple(map(float, numbers))
    if not sigmas or sigmas[0] > 1 or not all(high > low for high, low in pairwise((*sigmas, 0))):
        raise InputError(f"{path}: fixed_step_sampler_config.t_list must descend within (0, 1], but is {given}")
    return sigmas


def _from_pipeline(name: str, root: Path, weights: Path | Release, assets: Path | Release) -> Checkpoint:
    """Describe a checkpoint from the configs in `root`, a folder in the published (diffusers) layout."""
    path, scheduler, modular = (root / file for file in (NETWORK_CONFIG, SCHEDULER_CONFIG, "modular_model_index.json"))
    fields = read_config(path)
    config = _validated(fields, path)
    resolution = fields.get("default_resolution") or usual_resolution(config)
    sigmas = _fixed_sigmas(optional_config(scheduler), scheduler)
    if sigmas is None and (listed := optional_config(modular).get("distilled_sigmas")):  # Where diffusers looks.
        sigmas = _fixed_sigmas({"fixed_step_sampler_config": {"t_list": listed}}, modular)
    return Checkpoint(name, config, weights, assets, str(resolution), fixed_sigmas=sigmas, description=path)


def _from_release(release: Release) -> Checkpoint:
    found = _from_pipeline(release.name, release.get(NETWORK_CONFIG, "scheduler/*"), release, release)
    resolution = release.resolution or found.resolution
    sigmas = found.fixed_sigmas or release.fixed_sigmas
    return replace(found, resolution=resolution, fixed_sigmas=sigmas)


def _language_model_config(fields: dict[str, Any], path: Path) -> dict[str, Any]:
    """Translate a plain language model's config into a reasoner tower's.

    transformers fills in the missing fields, since its defaults differ from those of `ModelConfig`.
    """
    from transformers import AutoConfig

    try:
        text = AutoConfig.for_model(**fields).to_dict()
    except Exception as error:  # Its validators raise errors of their own.
        raise InputError(f"{path}: {error}") from None
    kind = text["model_type"]
    if text.get("sliding_window") and set(text.get("layer_types") or ["all"]) != {"full_attention"}:
        raise InputError(f"{path}: sliding-window attention is not supported")
    head_dim = text.get("head_dim") or text["hidden_size"] // text["num_attention_heads"]
    # Split the RoPE frequencies among the axes as Cosmos3 does. Text has the same position on all three axes, so the
    # split does not affect it.
    spatial = head_dim * 5 // 32
    return text | {
        "head_dim": head_dim,
        "rope_axes_dim": (head_dim // 2 - 2 * spatial, spatial, spatial),
        "qk_norm_for_text": kind == "qwen3",
        "attention_bias": kind == "qwen2" or text.get("attention_bias"),
    }


def _from_transformers_config(name: str, path: Path, fields: dict[str, Any], weights: Path) -> Checkpoint:
    """Describe a checkpoint that transformers wrote, which holds only the reasoner."""
    if fields.get("model_type") in LANGUAGE_MODELS:
        text = _language_model_config(fields, path)
    else:
        text = fields["text_config"]
    given = {"qk_norm_for_text": text.get("hidden_act") != "relu2", **fields, **text}
    config = _validated(given, path)
    tied = bool(fields.get("tie_word_embeddings", given.get("tie_word_embeddings")))
    resolution = usual_resolution(config)
    return Checkpoint(
        name, config, weights, path.parent, resolution, has_generator=False, ties_embeddings=tied, description=path
    )


def _from_upstream_config(name: str, path: Path, model: dict[str, Any], weights: Path, root: Path) -> Checkpoint:
    """Describe a checkpoint from upstream's own config. The classes that the config names are never imported."""
    if method := _lookup(model, "quantization.method"):
        raise InputError(f"{path}: quantisation ({method}) is not supported")
    tower = _lookup(model, "vlm_config.model_instance.config") or {}
    backbone = Path(str(_lookup(tower, "base_config.json_file"))).name
    release = next((release for release in RELEASES if release.backbone == backbone), None)
    if release is None:
        raise InputError(f"{path} names the backbone {backbone}, whose sizes are not known; pass --config-file")
    expert = model.get("diffusion_expert_config") or {}
    renamed = {
        "action_dim": model.get("max_action_dim"),
        "latent_channel": model.get("state_ch"),
        "latent_patch_size": expert.get("patch_spatial"),
    }
    sources = (release.config.model_dump(), model, expert, tower, renamed)  # Later ones win.
    config = _validated({key: value for source in sources for key, value in source.items() if value is not None}, path)
    resolution = str(model.get("resolution") or usual_resolution(config))
    assets = root if (root / "text_tokenizer").is_dir() else release
    return Checkpoint(
        name, config, weights, assets, resolution, fixed_sigmas=_fixed_sigmas(model, path), description=path
    )


def _from_config(name: str, description: Path, weights: Path, root: Path) -> Checkpoint:
    """Describe a checkpoint from `description`: a config file of any supported kind, or a folder that holds one."""
    if description.is_dir():
        is_pipeline = (description / NETWORK_CONFIG).is_file() or not (description / "config.json").is_file()
        description /= NETWORK_CONFIG if is_pipeline else "config.json"
    if description.match(NETWORK_CONFIG):
        return _from_pipeline(name, description.parent.parent, weights, description.parent.parent)
    fields = read_config(description)
    if isinstance(fields.get("text_config"), dict) or fields.get("model_type") in LANGUAGE_MODELS:
        return _from_transformers_config(name, description, fields, weights)
    if isinstance(model := _lookup(fields, "model.config"), dict):
        return _from_upstream_config(name, description, model, weights, root)
    raise InputError(
        f"{description} is not supported: it has neither `model.config` nor `text_config`, "
        f"and its model_type is not one of {', '.join(LANGUAGE_MODELS)}"
    )


def _from_folder(name: str, root: Path, config_file: Path | None) -> Checkpoint:
    """Find the weights in a local folder, and their config unless `config_file` gives it."""
    dcp = next((folder for folder in (root, root / "model") if (folder / ".metadata").is_file()), None)
    if dcp and dcp.name == "model":
        root = dcp.parent
    is_export = any(root.glob("*.safetensors")) and not any(root.glob("transformer/*.safetensors*"))
    weights = dcp or (root / "transformer" if (root / "transformer").is_dir() and not is_export else root)
    if (root / "hf_quant_config.json").is_file():
        raise InputError(f"{name} is quantised, which is not supported")
    if config_file is not None:
        return _from_config(name, config_file.expanduser().absolute(), weights, root)
    places = [root / NETWORK_CONFIG, weights / "config.json", root / "config.json"]
    if dcp and root.parent.name == "checkpoints":  # A training run keeps its config above checkpoints/iter_N/.
        places.append(root.parent.parent / "config.yaml")
    if (description := next((place for place in places if place.is_file()), None)) is None:
        read_contents(weights)  # If the folder is no checkpoint at all, this raises a more helpful error.
        raise InputError(
            f"{root} has no config; pass --config-file with upstream's config or a published-layout folder"
        )
    return _from_config(name, description, weights, root)


def find_checkpoint(name: str | Path = DEFAULT, config_file: Path | None = None) -> Checkpoint:
    """Look `name` up as a folder, then as an embedded checkpoint, then as a published one.

    `config_file` replaces the checkpoint's own config.
    """
    name, root = str(name), Path(name).expanduser()
    embedded = sorted(folder.name for folder in EMBEDDED.iterdir() if folder.is_dir())
    published = {release.name: release for release in (*RELEASES, *VARIANTS)}
    if root.is_dir():
        return _from_folder(str(root.absolute()), root.absolute(), config_file)
    if name in embedded:
        return _from_folder(name, EMBEDDED / name, config_file)
    if (release := published.get(name.removeprefix("nvidia/"))) is None:
        raise InputError(f"the checkpoint {name!r} is neither a folder nor one of {', '.join([*embedded, *published])}")
    if config_file is not None:
        raise InputError(f"--config-file applies to folders; {name} has its own config")
    return _from_release(release)
