"""From a name or a path to a checkpoint's config and files. Weights are not fetched or read until they are needed."""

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
    """The file that upstream's configs name in place of the tower's sizes."""
    resolution: str | None = None
    fixed_sigmas: tuple[float, ...] | None = None

    def get(self, *patterns: str) -> Path:
        return download(f"nvidia/{self.name}", self.revision, *patterns)

    def has_towers_of(self, config: ModelConfig) -> bool:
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
"""The `model_type`s of transformers that are a reasoner tower under other names."""


@dataclass(frozen=True)
class Checkpoint:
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
    """The file that the sizes came from."""

    def contents(self) -> Contents:
        weights = self.weights
        return read_contents(weights.get("transformer/*") / "transformer" if isinstance(weights, Release) else weights)

    @property
    def own_folder(self) -> Path | None:
        """Where it keeps whatever assets it does not borrow from a release."""
        if isinstance(self.assets, Path):
            return self.assets
        if isinstance(self.weights, Path):
            is_dcp = self.weights.name == "model" and (self.weights / ".metadata").is_file()
            return self.weights.parent if is_dcp else self.weights
        return None

    def folder(self, *patterns: str) -> Path:
        """The assets' folder, with these files in it. A subfolder of its own comes before a release's."""
        if isinstance(self.assets, Path):
            return self.assets
        own = self.own_folder
        if own and any((own / pattern[:-2]).is_dir() for pattern in patterns if pattern.endswith("/*")):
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


def _dig(fields: Any, dotted: str) -> Any:
    for name in dotted.split("."):
        fields = fields.get(name) if isinstance(fields, dict) else None
    return fields


def usual_resolution(config: ModelConfig) -> str:
    return "480" if config.is_nemotron else "720"


def _fixed_sigmas(fields: dict[str, Any], path: Path) -> tuple[float, ...] | None:
    if (sampler := fields.get("fixed_step_sampler_config")) is None:
        return None
    if (kind := _dig(sampler, "sample_type")) not in (None, "sde"):
        raise InputError(f"{path}: the fixed-step sample_type {kind!r} is not supported; only 'sde' is")
    given = _dig(sampler, "t_list")
    numbers = given if isinstance(given, list) and all(type(sigma) in (int, float) for sigma in given) else []
    sigmas = tuple(map(float, numbers[:-1] if numbers[-1:] == [0] else numbers))
    if not sigmas or sigmas[0] > 1 or not all(high > low for high, low in pairwise((*sigmas, 0))):
        raise InputError(f"{path}: fixed_step_sampler_config.t_list must descend within (0, 1], but is {given}")
    return sigmas


def _pipeline(name: str, root: Path, weights: Path | Release, assets: Path | Release) -> Checkpoint:
    path, scheduler, modular = (root / file for file in (NETWORK_CONFIG, SCHEDULER_CONFIG, "modular_model_index.json"))
    fields = read_config(path)
    config = _validated(fields, path)
    resolution = fields.get("default_resolution") or usual_resolution(config)
    sigmas = _fixed_sigmas(optional_config(scheduler), scheduler)
    if sigmas is None and (listed := optional_config(modular).get("distilled_sigmas")):  # Where diffusers looks.
        sigmas = _fixed_sigmas({"fixed_step_sampler_config": {"t_list": listed}}, modular)
    return Checkpoint(name, config, weights, assets, str(resolution), fixed_sigmas=sigmas, description=path)


def _published(release: Release) -> Checkpoint:
    found = _pipeline(release.name, release.get(NETWORK_CONFIG, "scheduler/*"), release, release)
    resolution, sigmas = release.resolution or found.resolution, found.fixed_sigmas or release.fixed_sigmas
    return replace(found, resolution=resolution, fixed_sigmas=sigmas)


def _language_model(fields: dict[str, Any], path: Path) -> dict[str, Any]:
    """A plain language model's config as a tower's. transformers fills in the defaults, which differ from ours."""
    from transformers import AutoConfig

    try:
        text = AutoConfig.for_model(**fields).to_dict()
    except Exception as error:  # Its validators raise errors of their own.
        raise InputError(f"{path}: {error}") from None
    kind = text["model_type"]
    if text.get("sliding_window") and set(text.get("layer_types") or ["all"]) != {"full_attention"}:
        raise InputError(f"{path}: sliding-window attention is not supported")
    head_dim = text.get("head_dim") or text["hidden_size"] // text["num_attention_heads"]
    spatial = head_dim * 5 // 32  # Cosmos3's share. Text has one position on all axes, so it cannot tell.
    return text | {
        "head_dim": head_dim,
        "rope_axes_dim": (head_dim // 2 - 2 * spatial, spatial, spatial),
        "qk_norm_for_text": kind == "qwen3",
        "attention_bias": kind == "qwen2" or text.get("attention_bias"),
    }


def _reasoner(name: str, path: Path, fields: dict[str, Any], weights: Path) -> Checkpoint:
    """What transformers writes: the reasoner tower alone."""
    text = _language_model(fields, path) if fields.get("model_type") in LANGUAGE_MODELS else fields["text_config"]
    given = {"qk_norm_for_text": text.get("hidden_act") != "relu2", **fields, **text}
    config, tied = _validated(given, path), bool(fields.get("tie_word_embeddings", given.get("tie_word_embeddings")))
    resolution = usual_resolution(config)
    return Checkpoint(name, config, weights, path.parent, resolution, False, ties_embeddings=tied, description=path)


def _upstream(name: str, path: Path, model: dict[str, Any], weights: Path, root: Path) -> Checkpoint:
    """Upstream's own config. Only values are taken from it; the classes that it names are never imported."""
    if method := _dig(model, "quantization.method"):
        raise InputError(f"{path}: quantisation ({method}) is not supported")
    tower = _dig(model, "vlm_config.model_instance.config") or {}
    backbone = Path(str(_dig(tower, "base_config.json_file"))).name
    release = next((release for release in RELEASES if release.backbone == backbone), None)
    if release is None:
        raise InputError(f"{path} names the backbone {backbone}, whose sizes are not known; pass --config-file")
    expert = model.get("diffusion_expert_config") or {}
    renamed = {
        "action_dim": model.get("max_action_dim"),
        "latent_channel": model.get("state_ch"),
        "latent_patch_size": expert.get("patch_spatial"),
    }
    layers = (release.config.model_dump(), model, expert, tower, renamed)
    config = _validated({key: value for layer in layers for key, value in layer.items() if value is not None}, path)
    resolution = str(model.get("resolution") or usual_resolution(config))
    assets = root if (root / "text_tokenizer").is_dir() else release
    return Checkpoint(
        name, config, weights, assets, resolution, fixed_sigmas=_fixed_sigmas(model, path), description=path
    )


def _described_by(name: str, description: Path, weights: Path, root: Path) -> Checkpoint:
    if description.is_dir():
        is_pipeline = (description / NETWORK_CONFIG).is_file() or not (description / "config.json").is_file()
        description /= NETWORK_CONFIG if is_pipeline else "config.json"
    if description.match(NETWORK_CONFIG):
        return _pipeline(name, description.parent.parent, weights, description.parent.parent)
    fields = read_config(description)
    if isinstance(fields.get("text_config"), dict) or fields.get("model_type") in LANGUAGE_MODELS:
        return _reasoner(name, description, fields, weights)
    if isinstance(model := _dig(fields, "model.config"), dict):
        return _upstream(name, description, model, weights, root)
    raise InputError(
        f"{description} is not supported: it has neither `model.config` nor `text_config`, "
        f"and its model_type is not one of {', '.join(LANGUAGE_MODELS)}"
    )


def _in_folder(name: str, root: Path, config_file: Path | None) -> Checkpoint:
    dcp = next((folder for folder in (root, root / "model") if (folder / ".metadata").is_file()), None)
    if dcp and dcp.name == "model":
        root = dcp.parent
    is_export = any(root.glob("*.safetensors")) and not any(root.glob("transformer/*.safetensors*"))
    weights = dcp or (root / "transformer" if (root / "transformer").is_dir() and not is_export else root)
    if (root / "hf_quant_config.json").is_file():
        raise InputError(f"{name} is quantised, which is not supported")
    if config_file is not None:
        return _described_by(name, config_file.expanduser().absolute(), weights, root)
    places = [root / NETWORK_CONFIG, weights / "config.json", root / "config.json"]
    if dcp and root.parent.name == "checkpoints":  # A training run keeps its config above checkpoints/iter_N/.
        places.append(root.parent.parent / "config.yaml")
    if (description := next((place for place in places if place.is_file()), None)) is None:
        read_contents(weights)  # Its error is the better one if this is no checkpoint at all.
        raise InputError(
            f"{root} has no config; pass --config-file with upstream's config or a published-layout folder"
        )
    return _described_by(name, description, weights, root)


def find_checkpoint(name: str | Path = DEFAULT, config_file: Path | None = None) -> Checkpoint:
    """A folder, an embedded checkpoint or a published one, in that order. `config_file` replaces its description."""
    name, root = str(name), Path(name).expanduser()
    embedded = sorted(folder.name for folder in EMBEDDED.iterdir() if folder.is_dir())
    published = {release.name: release for release in (*RELEASES, *VARIANTS)}
    if root.is_dir():
        return _in_folder(str(root.absolute()), root.absolute(), config_file)
    if name in embedded:
        return _in_folder(name, EMBEDDED / name, config_file)
    if (release := published.get(name.removeprefix("nvidia/"))) is None:
        raise InputError(f"the checkpoint {name!r} is neither a folder nor one of {', '.join([*embedded, *published])}")
    if config_file is not None:
        raise InputError(f"--config-file applies to folders; {name} has its own config")
    return _published(release)
