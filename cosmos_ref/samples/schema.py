"""The schema of a sample, which is one inference request. Field names and defaults are upstream's."""

import difflib
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from string import Formatter
from typing import Annotated, Any, Literal, get_args
from urllib.parse import urlsplit

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    TypeAdapter,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic_core import to_json

from ..io import MAX_DEPTH, MAX_JSON_CHARACTERS, is_too_deep, parse, read_text
from .actions import DOMAINS, FRAMINGS
from .sizes import FRAMES_PER_LATENT, AspectRatio, Tier

Mode = Literal[
    "text2image",
    "image2image",
    "text2video",
    "image2video",
    "video2video",
    "audio_image2video",
    "forward_dynamics",
    "inverse_dynamics",
    "wam",
    "reasoner",
]
Resolution = Annotated[Tier, BeforeValidator(str)]
Media = Annotated[str, BeforeValidator(lambda value: str(value) if isinstance(value, Path) else value)]
MAX_SEED, MAX_FRAMES, MAX_PROMPT_CHARACTERS = 2**32 - 1, 2001, 1 << 21

ACTION_MODES = ("forward_dynamics", "inverse_dynamics", "wam")
VIDEO_MODES = ("text2video", "image2video", "video2video", "audio_image2video")
MEDIA_FIELDS = ("vision_path", "sound_path", "action_path")
SUFFIXES = {"image": (".png", ".jpg", ".jpeg", ".webp"), "video": (".mp4", ".mov", ".mkv", ".webm")}
NEGATIVE_PROMPT_FILE = Path(__file__).with_name("data") / "neg_prompts.json"

_INTEGER = TypeAdapter(int)
_INPUT_KINDS = {  # The kinds of input that each mode accepts; see `kind_of`.
    **dict.fromkeys(("text2image", "text2video"), ("text",)),
    **dict.fromkeys(("image2image", "image2video", "audio_image2video"), ("image",)),
    **dict.fromkeys(("video2video", "inverse_dynamics"), ("video",)),
    **dict.fromkeys(("forward_dynamics", "wam"), ("image", "video")),
    "reasoner": ("text", "image", "video"),
}
# Upstream's fields for features that are not implemented. Each is accepted only at the value given here, a no-op.
UNSUPPORTED: dict[str, dict[str, Any]] = {
    "transfer": {
        **dict.fromkeys(("edge", "blur", "depth", "seg", "wsm", "control_guidance_interval")),
        **dict.fromkeys(("show_control_condition", "show_input"), False),
        **dict.fromkeys(("share_vision_temporal_positions", "emphasize_control_in_prompt"), True),
        "control_guidance": 1,
        "num_video_frames_per_chunk": 93,
        "num_conditional_frames": 1,
        "num_first_chunk_conditional_frames": 0,
        "max_frames": 5000,
    },
    "prompt upsampling": {
        **dict.fromkeys(("prompt_upsampling", "native_prompt_upsampling"), False),
        "prompt_upsampler_max_tokens": 20000,
        "prompt_upsampler_temperature": 0.7,
        "prompt_upsampler_top_p": 0.8,
        "prompt_upsampler_top_k": 20,
        "prompt_upsampler_repetition_penalty": 1,
        "prompt_upsampler_presence_penalty": 1.5,
        "prompt_upsampler_seed": 3407,
    },
    "the EDM sampler": {"sigma_max": 80},
    "autoregressive generation": {"autoregressive": False},
    "a ready-made batch": dict.fromkeys(("tensors_file", "pickle_file")),
    "routing between models": {"model": ""},
}


def is_folder_name(name: object) -> bool:
    """Return whether `name` can name a sample's output folder.

    Hidden names and the names of the run's own files are refused, as tools that compare folders skip them.
    """
    taken = ("console.log", "debug.log", "benchmark.json", "previous-result")
    if not isinstance(name, str) or not name.strip(". ") or name.startswith(".") or name.lower() in taken:
        return False
    return name.isprintable() and not any(c in name for c in "/\\:") and len(name.encode()) <= 200


def suffix_of(media: str) -> str:
    """Return the lower-case file extension of a path or URL."""
    return Path(urlsplit(media).path if "://" in media else media).suffix.lower()


def kind_of(vision_path: str | None) -> str:
    """Return "image" or "video" according to the file extension, or "text" if there is no path."""
    if vision_path is None:
        return "text"
    for kind, suffixes in SUFFIXES.items():
        if suffix_of(vision_path) in suffixes:
            return kind
    raise ValueError(f"vision_path must end in one of {' '.join(SUFFIXES['image'] + SUFFIXES['video'])}")


def mode_of(fields: Mapping[str, Any]) -> Any:
    """Return the `model_mode` in `fields`, or else the one that `vision_path` and `num_frames` imply."""
    if "model_mode" in fields:
        return fields["model_mode"]
    try:
        source = kind_of(str(fields["vision_path"]) if "vision_path" in fields else None)
    except ValueError:
        source = "image"  # Validation reports the bad extension later.
    with suppress(ValidationError):
        if _INTEGER.validate_python(fields.get("num_frames")) == 1:
            return f"{source}2image"
    return f"{source}2video"


def read_prompt_file(path: Path) -> str:
    """Read a prompt from a text file."""
    return read_text(path.expanduser(), MAX_JSON_CHARACTERS).strip()


def read_negative_prompt_file(path: Path) -> str:
    """Read a negative prompt from a text file, or from a JSON file, which is serialised again as one line."""
    return json.dumps(parse(read_text(path), str(path))) if path.suffix.lower() == ".json" else read_text(path).strip()


@cache
def mode_defaults(mode: Mode) -> dict[str, Any]:
    """Return the defaults in which `mode` differs from text2image, whose defaults the fields of `Sample` declare."""
    clip = {"shift": 10.0, "aspect_ratio": "16,9", "num_frames": 189}
    clip["resolution_template"] = "This video is of {height}x{width} resolution."
    if mode in VIDEO_MODES:
        return clip | {
            "num_steps": 35,
            "guidance": 6.0,
            "negative_prompt": read_negative_prompt_file(NEGATIVE_PROMPT_FILE),
            "condition_frame_indexes_vision": {"text2video": (), "video2video": (0, 1)}.get(mode, (0,)),
            "enable_sound": mode == "audio_image2video",
        }
    if mode in ACTION_MODES:
        return clip | {"num_steps": 30, "guidance": 1.0}
    return {"num_steps": 35, "guidance": 6.0, "shift": 5.0, "aspect_ratio": None} if mode == "image2image" else {}


class Sample(BaseModel):
    """One validated inference request. Fields that are not given take the defaults of its mode."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, protected_namespaces=())

    name: str = "sample"
    model_mode: Mode = Field(description="by default, implied by vision_path and num_frames")
    extra: dict[str, Any] = {}
    seed: int | None = Field(default=None, ge=0, le=MAX_SEED, description="drawn, printed and recorded if not given")
    num_outputs: int = Field(default=1, ge=1, le=10_000, description="output i uses seed + i")

    prompt: str = Field(default="", max_length=MAX_PROMPT_CHARACTERS, description="the text, or a JSON object")
    prompt_path: Path | None = Field(default=None, description="a UTF-8 file to read if there is no prompt")
    negative_prompt: str = Field(default="", max_length=MAX_PROMPT_CHARACTERS, description="what to steer away from")
    duration_template: str = "The video is {duration:.1f} seconds long and is of {fps:.0f} FPS."
    resolution_template: str = "This image is of {height}x{width} resolution."
    inverse_duration_template: str = "The video is not {duration:.1f} seconds long and is not of {fps:.0f} FPS."
    inverse_resolution_template: str = "This video is not of {height}x{width} resolution."
    negative_metadata_mode: Literal["none", "same", "inverse"] = "none"
    negative_prompt_keep_metadata: bool = Field(default=True, description="turns the metadata mode none into same")

    num_steps: int = Field(default=50, ge=1, le=1000, description="denoising steps")
    guidance: float = Field(default=4.0, ge=0, le=7, description="1 skips the unconditional branch")
    guidance_interval: tuple[float, float] | None = Field(default=None, description="guide while low < timestep < high")
    normalize_cfg: bool = Field(default=False, description="cap the guided velocity at the conditional one's norm")
    shift: float = Field(default=3.0, ge=0.01, le=100, description="bends the noise schedule towards high noise")

    vision_path: Media | None = Field(default=None, description="an image or a video: a path or an http(s) URL")
    resolution: Resolution | None = Field(
        default=None, description="64, 256, 480, 704, 720 or 768; by default the checkpoint's"
    )
    aspect_ratio: AspectRatio | None = Field(default="1,1", description="1,1 or 4,3 or 3,4 or 16,9 or 9,16")
    fps: int = Field(default=24, ge=1, le=1000)
    num_frames: int = Field(default=1, ge=1, le=MAX_FRAMES, description="rounded up to 4n + 1")
    condition_frame_indexes_vision: tuple[NonNegativeInt, ...] = Field(default=(), description="clean latent frames")
    condition_video_keep: Literal["first", "last"] = Field(default="first", description="the end of the video to use")
    image_save_quality: int = Field(default=95, ge=0, le=100, description="JPEG quality")
    video_save_quality: int = Field(default=10, ge=0, le=10, description="H.264 quality")

    enable_sound: bool = Field(default=False, description="give the video a sound track")
    sound_path: Media | None = Field(default=None, description="the sound track to follow")

    action_path: Media | None = Field(default=None, description="a JSON array of steps, for forward_dynamics")
    domain_name: str = Field(default="", description="the embodiment, such as av or bridge_orig_lerobot")
    image_size: Resolution = Field(default="256", description="the resolution of the action modes")
    action_chunk_size: int = Field(default=16, ge=1, lt=MAX_FRAMES, description="steps; the clip has one frame more")
    view_point: str = "ego_view"
    raw_action_dim: int | None = Field(default=None, ge=1, description="if given, it must be the action's width")

    max_new_tokens: int = Field(default=1024, ge=1, description="the reasoner's limit")
    do_sample: bool = Field(default=False, description="sample tokens instead of taking the likeliest")
    temperature: float = Field(default=1.0, gt=0, le=100)
    top_k: int | None = Field(default=None, ge=1)
    top_p: float | None = Field(default=None, gt=0, le=1)
    repetition_penalty: float = Field(default=1.0, gt=0)
    presence_penalty: float = 0.0
    video_fps: float = Field(default=2.0, gt=0, le=1000, description="frames a second that the reasoner sees")

    @model_validator(mode="before")
    @classmethod
    def _known_fields(cls, given: Any) -> Any:
        """Drop null fields, fill in the prompt and the mode, and refuse unknown or unsupported fields."""
        if not isinstance(given, dict):
            return given
        fields = {name: value for name, value in given.items() if value is not None}
        if "prompt" not in fields and isinstance(fields.get("prompt_path"), str | os.PathLike):
            fields["prompt"] = read_prompt_file(Path(fields["prompt_path"]))
        fields["model_mode"] = mode_of(fields)
        if fields["model_mode"] not in get_args(Mode):
            raise ValueError(
                f"model_mode {fields['model_mode']!r:.60} is not supported; choose from {', '.join(_INPUT_KINDS)}"
            )
        for name in [name for name in fields if name not in cls.model_fields]:
            feature = next((feature for feature, no_ops in UNSUPPORTED.items() if name in no_ops), None)
            if feature is None:
                raise ValueError(f"{name} is not a supported field{_suggestion(name, cls.model_fields)}")
            if fields.pop(name) != UNSUPPORTED[feature][name]:
                raise ValueError(f"{name} is not supported: {feature} is not implemented")
        return fields

    def model_post_init(self, _: Any) -> None:
        """Apply the mode's defaults, and round `num_frames` up to 4n + 1.

        These defaults do not count as set, so that a checkpoint's own defaults can still replace them.
        """
        for name, default in mode_defaults(self.model_mode).items():
            if name not in self.model_fields_set:
                vars(self)[name] = default  # The model is frozen, so plain assignment would raise.
        vars(self)["num_frames"] += (1 - self.num_frames) % FRAMES_PER_LATENT

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Sample":
        """Return a copy in which `defaults` fill the fields that were not set explicitly."""
        return Sample.model_validate({**defaults, **{name: getattr(self, name) for name in self.model_fields_set}})

    @field_validator("name")
    @classmethod
    def _plain_name(cls, name: str) -> str:
        if not is_folder_name(name):
            raise ValueError(f"{name!r} cannot name a folder inside the output folder")
        return name

    @field_validator("extra")
    @classmethod
    def _recordable(cls, extra: dict[str, Any]) -> dict[str, Any]:
        """Convert `extra` to plain JSON values, so that a bad one fails now and not when the record is written."""
        if is_too_deep(extra):
            raise ValueError(f"it is nested more deeply than the limit of {MAX_DEPTH}")
        return json.loads(to_json(extra, inf_nan_mode="null"))

    @field_validator("prompt", "negative_prompt")
    @classmethod
    def _real_text(cls, text: str) -> str:
        text.encode()  # A lone surrogate raises a ValueError here, not later in the tokenizer.
        return text

    @field_validator(
        "duration_template", "resolution_template", "inverse_duration_template", "inverse_resolution_template"
    )
    @classmethod
    def _fillable(cls, template: str, info: Any) -> str:
        values = {"duration": 1.0, "fps": 24} if "duration" in info.field_name else {"height": 1, "width": 1}
        for _, name, style, _ in Formatter().parse(template):
            if name is not None and (name not in values or len(style or "") > 4 or "{" in (style or "")):
                raise ValueError(f"it may only use {' and '.join(f'{{{key}}}' for key in values)}, with short formats")
        template.format(**values).encode()
        return template

    @field_validator(*MEDIA_FIELDS)
    @classmethod
    def _reachable(cls, media: str) -> str:
        if "://" in media and urlsplit(media).scheme not in ("http", "https"):
            raise ValueError(f"{urlsplit(media).scheme}:// is not supported; give a path or an http(s) URL")
        if "://" in media and not (urlsplit(media).hostname and (urlsplit(media).port or 1)):
            raise ValueError(f"{media} names no host")
        if "://" not in media and not os.path.isfile(media):  # noqa: PTH113 (pathlib raises for a long name)
            raise ValueError(f"there is no file {media}")
        return media

    @field_validator("domain_name", "view_point")
    @classmethod
    def _listed(cls, name: str, info: Any) -> str:
        name = name.strip().lower()
        known = [*DOMAINS, ""] if info.field_name == "domain_name" else FRAMINGS
        if name not in known:
            raise ValueError(f"{name!r} is not one of {', '.join(filter(None, known))}{_suggestion(name, known)}")
        return name

    @model_validator(mode="after")
    def _consistent(self) -> "Sample":
        if self.model_mode == "reasoner" and not self.prompt.strip():
            raise ValueError("the reasoner needs a prompt that is not blank")
        if self.guidance_interval and not 0 <= self.guidance_interval[0] < self.guidance_interval[1] <= 1000:
            raise ValueError("guidance_interval must be [low, high] with 0 <= low < high <= 1000")
        if self.seed is not None and self.seed + self.num_outputs - 1 > MAX_SEED:
            raise ValueError(f"seed + num_outputs - 1 must be at most {MAX_SEED}")
        return self

    @model_validator(mode="after")
    def _has_what_the_mode_needs(self) -> "Sample":
        mode, takes = self.model_mode, _INPUT_KINDS[self.model_mode]
        if kind_of(self.vision_path) not in takes:
            wanted = "no vision_path" if takes == ("text",) else f"a vision_path with one {' or '.join(takes)}"
            raise ValueError(f"{mode} takes {wanted}")
        if mode.endswith("2image") and self.num_frames != 1:
            raise ValueError(f"{mode} makes one frame, so num_frames must be 1")
        if mode in VIDEO_MODES:
            clean, latents = self.condition_frame_indexes_vision, (self.num_frames - 1) // FRAMES_PER_LATENT + 1
            if bool(clean) != bool(self.vision_path) or not set(clean) < set(range(latents)):
                raise ValueError(
                    f"{mode} cannot take condition_frame_indexes_vision {list(clean)} with num_frames "
                    f"{self.num_frames}, which makes {latents} latent frames"
                )
            if self.resolution == "768" and self.num_frames > 1:
                raise ValueError("resolution 768 is for images only")
        if self.enable_sound and (mode not in VIDEO_MODES or self.num_frames == 1):
            raise ValueError(f"enable_sound needs several frames, in one of {', '.join(VIDEO_MODES)}")
        if self.sound_path and not self.enable_sound:
            raise ValueError("sound_path needs enable_sound")
        if mode == "audio_image2video" and not self.sound_path:
            raise ValueError(f"{mode} needs a sound_path")
        if mode in ACTION_MODES:
            self._check_action()
        elif self.action_path:
            raise ValueError(f"{mode} takes no action_path")
        return self

    def _check_action(self) -> None:
        if not self.domain_name:
            raise ValueError(f"{self.model_mode} needs a domain_name")
        width = DOMAINS[self.domain_name].width
        if self.model_mode == "forward_dynamics" and not self.action_path:
            raise ValueError("forward_dynamics needs an action_path")
        if self.model_mode != "forward_dynamics" and width is None:
            raise ValueError(f"{self.domain_name} has no fixed action width, so it works in forward_dynamics only")
        if width and self.raw_action_dim not in (None, width):
            raise ValueError(f"raw_action_dim is {self.raw_action_dim}, but {self.domain_name} has width {width}")

    @property
    def media(self) -> dict[str, str]:
        """The media that this sample reads, by field name.

        `action_path` counts only in forward dynamics, though upstream's samples also give it in the modes that predict
        actions.
        """
        unread = None if self.model_mode == "forward_dynamics" else "action_path"
        return {name: getattr(self, name) for name in MEDIA_FIELDS if getattr(self, name) and name != unread}


def _suggestion(name: object, known: Any) -> str:
    near = difflib.get_close_matches(str(name), known, n=1)
    return f"; did you mean {near[0]}?" if near else ""
