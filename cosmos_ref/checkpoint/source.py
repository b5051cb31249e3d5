"""From a name or a path to a checkpoint's config and files. Weights are not fetched or read until they are needed."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from regression.checkpoint import Contents, read_contents

from ..errors import InputError, explain
from ..model.config import EDGE, NANO, SUPER, ModelConfig
from ..samples.files import parse, read_text

EMBEDDED = Path(__file__).with_name("embedded")
DEFAULT = "tiny-edge"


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

    def get(self, *patterns: str) -> Path:
        return download(f"nvidia/{self.name}", self.revision, *patterns)


RELEASES = (
    Release("Cosmos3-Edge", "344d602b128d1bbdacb43b08d0a3626f46343e29", EDGE, "Nemotron-2B-Dense-VL.json"),
    Release("Cosmos3-Nano", "e59a53c25979a090fa8706c9acc0c254a6e89b92", NANO, "Qwen3-VL-8B-Instruct.json"),
    Release("Cosmos3-Super", "f543c56225b2e04d0ad141e29655be3a45d9c455", SUPER, "Qwen3-VL-32B-Instruct.json"),
)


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

    @property
    def is_distilled(self) -> bool:
        return self.fixed_sigmas is not None

    def contents(self) -> Contents:
        weights = self.weights
        return read_contents(weights.get("transformer/*") / "transformer" if isinstance(weights, Release) else weights)

    def folder(self, *patterns: str) -> Path:
        """The assets' folder, with these files in it."""
        return self.assets.get(*patterns) if isinstance(self.assets, Release) else self.assets

    @property
    def is_full_size(self) -> bool:
        """Whether it has the towers of a published model, as copies and fine-tunes of one do."""
        sizes = ("hidden_act", "num_hidden_layers", "hidden_size", "vocab_size")
        return any(all(getattr(r.config, size) == getattr(self.config, size) for size in sizes) for r in RELEASES)


def read_config(path: Path) -> dict[str, Any]:
    return parse(read_text(path), str(path), is_yaml=path.suffix.lower() in (".yaml", ".yml"))


def _validated(fields: Mapping[str, Any], path: Path) -> ModelConfig:
    try:
        return ModelConfig.model_validate(dict(fields))
    except ValidationError as error:
        raise InputError(f"{path}: {explain(error)}") from None


def _dig(fields: Any, dotted: str) -> Any:
    for name in dotted.split("."):
        fields = fields.get(name) if isinstance(fields, dict) else None
    return fields


def _usual_resolution(config: ModelConfig) -> str:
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
    def optional(file: str) -> dict[str, Any]:
        return read_config(root / file) if (root / file).is_file() else {}

    path = root / "transformer/config.json"
    config = _validated(read_config(path), path)
    resolution = optional("transformer/config.json").get("default_resolution") or _usual_resolution(config)
    sigmas = _fixed_sigmas(optional("scheduler/scheduler_config.json"), root / "scheduler/scheduler_config.json")
    return Checkpoint(name, config, weights, assets, str(resolution), fixed_sigmas=sigmas)


def _reasoner(name: str, path: Path, fields: dict[str, Any], weights: Path) -> Checkpoint:
    """What transformers writes: the reasoner tower alone."""
    text = fields["text_config"]
    config = _validated({"qk_norm_for_text": text.get("hidden_act") != "relu2", **text}, path)
    return Checkpoint(name, config, weights, path.parent, _usual_resolution(config), has_generator=False)


def _upstream(name: str, path: Path, model: dict[str, Any], weights: Path, root: Path) -> Checkpoint:
    """Upstream's own config. Only values are taken from it; the classes that it names are never imported."""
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
    resolution = str(model.get("resolution") or _usual_resolution(config))
    assets = root if (root / "text_tokenizer").is_dir() else release
    return Checkpoint(name, config, weights, assets, resolution, fixed_sigmas=_fixed_sigmas(model, path))


def _described_by(name: str, description: Path, weights: Path, root: Path) -> Checkpoint:
    if description.is_dir():
        return _pipeline(name, description, weights, description)
    fields = read_config(description)
    if description.parent.name == "transformer" and description.name == "config.json":
        return _pipeline(name, description.parent.parent, weights, description.parent.parent)
    is_reasoner = isinstance(fields.get("text_config"), dict)
    if isinstance(model := _dig(fields, "model.config"), dict) and not is_reasoner:
        return _upstream(name, description, model, weights, root)
    if is_reasoner:
        return _reasoner(name, description, fields, weights)
    raise InputError(f"{description} is not a Cosmos3 config: it has neither `model.config` nor `text_config`")


def find_checkpoint(name: str | Path = DEFAULT, config_file: Path | None = None) -> Checkpoint:
    """A folder, an embedded checkpoint or a published one, in that order. `config_file` replaces its description."""
    name, root = str(name), Path(name).expanduser()
    embedded = sorted(folder.name for folder in EMBEDDED.iterdir() if folder.is_dir())
    if root.is_dir():
        name = str(root := root.absolute())
    elif name in embedded:
        root = EMBEDDED / name
    elif release := next((r for r in RELEASES if name in (r.name, f"nvidia/{r.name}")), None):
        if config_file is not None:
            raise InputError(f"--config-file applies to folders; {name} has its own config")
        return _pipeline(release.name, release.get("transformer/config.json", "scheduler/*"), release, release)
    else:
        known = ", ".join([*embedded, *(release.name for release in RELEASES)])
        raise InputError(f"the checkpoint {name!r} is neither a folder nor one of {known}")
    dcp = next((folder for folder in (root, root / "model") if (folder / ".metadata").is_file()), None)
    weights = dcp or (root / "transformer" if (root / "transformer").is_dir() else root)
    if config_file is not None:
        return _described_by(name, config_file.expanduser().absolute(), weights, root)
    places = [root / "transformer/config.json", weights / "config.json", root / "config.json"]
    if dcp:  # A training run keeps its config above checkpoints/iter_N/.
        places += [parent.parent / "config.yaml" for parent in list(dcp.parents)[:2] if parent.name == "checkpoints"]
    if (description := next((place for place in places if place.is_file()), None)) is None:
        read_contents(weights)  # Its error is the better one if this is no checkpoint at all.
        raise InputError(
            f"{root} has no config; pass --config-file with upstream's config or a published-layout folder"
        )
    return _described_by(name, description, weights, root)
