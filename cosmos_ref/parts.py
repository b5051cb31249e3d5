"""Which parts of the model are built. These are choices of one run, so they live apart from the model's config."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from .errors import InputError
from .samples.schema import Sample

OVERRIDE_KEYS = {
    "load_vision_tokenizer": "model.config.load_vision_tokenizer",
    "vision_gen": "model.config.vision_gen",
    "action_gen": "model.config.action_gen",
    "sound_gen": "model.config.sound_gen",
    "include_gen_pathway": "model.config.vlm_config.model_instance.config.include_gen_pathway",
}
DESCRIPTIONS = {
    "include_gen_pathway": "generation tower",
    "vision_gen": "vision heads",
    "action_gen": "action heads",
    "sound_gen": "sound heads",
    "load_vision_tokenizer": "VAE",
    "include_video": "video guardrail",
}


@dataclass(frozen=True)
class Parts:
    """One independent flag for each optional part. A part that the checkpoint does not have is never built."""

    include_gen_pathway: bool = True
    vision_gen: bool = True
    action_gen: bool = True
    sound_gen: bool = True
    load_vision_tokenizer: bool = True
    include_video: bool = True

    def overridden(self, overrides: Iterable[str]) -> "Parts":
        """Return a copy with upstream's `model.config.<key>=<true|false>` overrides applied. Later ones win."""
        flags = {key: flag for flag, key in OVERRIDE_KEYS.items()}
        changes = {}
        for override in overrides:
            key, _, value = override.partition("=")
            if key not in flags or value.lower() not in ("true", "false"):
                raise InputError(
                    f"the override {override!r} is not supported; set one of {', '.join(flags)} to true or false"
                )
            changes[flags[key]] = value.lower() == "true"
        return replace(self, **changes)

    @property
    def dropped(self) -> list[str]:
        """The names of the flags that are off."""
        return [flag for flag in DESCRIPTIONS if not getattr(self, flag)]


def is_reasoner_only(samples: Sequence[Sample]) -> bool:
    return bool(samples) and all(sample.model_mode == "reasoner" for sample in samples)


def reasoner_only_overrides() -> list[str]:
    """Return the overrides that drop every part which only generation uses."""
    return [f"{key}=false" for key in OVERRIDE_KEYS.values()]


def why_absent(flag: str) -> str:
    """Return the error message for using a part that `flag` left out, with the ways to get it back."""
    remedy = f"remove the override {OVERRIDE_KEYS[flag]}=false, or " if flag in OVERRIDE_KEYS else ""
    return (
        f"this needs the {DESCRIPTIONS[flag]}, which {flag}=False left out. Only reasoner-only runs can do without: "
        f"{remedy}include a generation sample when planning, or pass --no-prune"
    )
