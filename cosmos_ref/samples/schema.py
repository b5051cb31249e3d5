"""One request, with upstream's field names and defaults."""

import difflib
from pathlib import Path
from string import Formatter
from typing import Annotated, Any, Literal, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator

Mode = Literal["text2image", "reasoner"]
Resolution = Annotated[Literal["256", "480", "704", "720", "768"], BeforeValidator(str)]
AspectRatio = Literal["1,1", "4,3", "3,4", "16,9", "9,16"]
MAX_SEED = 2**32 - 1

_LANDSCAPES = {  # (width, height) at 1:1, 4:3 and 16:9
    "256": ((256, 256), (320, 256), (320, 192)),
    "480": ((640, 640), (736, 544), (832, 480)),
    "704": ((960, 960), (1088, 832), (1280, 704)),
    "720": ((960, 960), (1104, 832), (1280, 720)),
    "768": ((1024, 1024), (1184, 880), (1360, 768)),
}
_OTHER_MODES = """
    image2image text2video image2video video2video audio_image2video forward_dynamics inverse_dynamics wam
""".split()
OTHER_FIELDS: dict[str, Any] = {
    **dict.fromkeys(("vision_path", "sound_path", "action_path", "defaults_file", "tensors_file", "pickle_file")),
    **dict.fromkeys(("edge", "blur", "depth", "seg", "wsm", "video_fps", "raw_action_dim", "negative_prompt_file")),
    **dict.fromkeys(("enable_sound", "prompt_upsampling", "autoregressive"), False),
    "model": "",
    "domain_name": "",
    "sigma_max": 80,
    "video_save_quality": 10,
    "image_size": 256,
    "action_chunk_size": 16,
    "view_point": "ego_view",
    "condition_video_keep": "first",
    "condition_frame_indexes_vision": [],
}
"""Upstream's fields for what is not implemented, each with the one value that asks for nothing."""


def is_folder_name(name: object) -> bool:
    if not isinstance(name, str) or not name.strip(". ") or name in ("console.log", "debug.log"):
        return False
    return name.isprintable() and not any(c in name for c in "/\\:") and len(name.encode()) <= 200


class Sample(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, protected_namespaces=())

    name: str = "sample"
    model_mode: Mode = Field(description="text2image or reasoner")
    extra: dict[str, Any] = {}
    seed: int | None = Field(default=None, ge=0, le=MAX_SEED, description="drawn, printed and recorded if not given")
    num_outputs: int = Field(default=1, ge=1, le=10_000, description="output i uses seed + i")

    prompt: str = Field(default="", description="the text, or a JSON object")
    prompt_path: Path | None = Field(default=None, description="a UTF-8 file to read if there is no prompt")
    negative_prompt: str = Field(default="", description="the text of the unconditional branch")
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
    resolution: Resolution | None = Field(
        default=None, description="256, 480, 704, 720 or 768; by default the checkpoint's"
    )
    aspect_ratio: AspectRatio = Field(default="1,1", description="1,1 or 4,3 or 3,4 or 16,9 or 9,16")
    fps: int = Field(default=24, ge=1)
    num_frames: int = Field(default=1, ge=1)
    image_save_quality: int = Field(default=95, ge=0, le=100, description="JPEG quality")

    max_new_tokens: int = Field(default=1024, ge=1, description="the reasoner's limit")
    do_sample: bool = Field(default=False, description="sample tokens instead of taking the likeliest")
    temperature: float = Field(default=1.0, gt=0, le=100)
    top_k: int | None = Field(default=None, ge=1)
    top_p: float | None = Field(default=None, gt=0, le=1)
    repetition_penalty: float = Field(default=1.0, gt=0)
    presence_penalty: float = 0.0

    @model_validator(mode="before")
    @classmethod
    def _known_fields(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        fields = {name: value for name, value in given.items() if value is not None}
        mode = fields.setdefault("model_mode", "text2image" if str(fields.get("num_frames")) == "1" else "text2video")
        if mode in _OTHER_MODES:
            origin = "" if given.get("model_mode") else " (implied, as model_mode is not set and num_frames is not 1)"
            raise ValueError(f"model_mode {mode}{origin} is not supported; choose from {', '.join(get_args(Mode))}")
        for name in [name for name in fields if name not in cls.model_fields]:
            if name not in OTHER_FIELDS:
                near = difflib.get_close_matches(str(name), cls.model_fields, n=1)
                raise ValueError(f"{name} is not a supported field" + (f"; did you mean {near[0]}?" if near else ""))
            if fields.pop(name) != OTHER_FIELDS[name]:
                raise ValueError(f"{name} is not supported: only text2image and the text reasoner are implemented")
        return fields

    @field_validator("name")
    @classmethod
    def _plain_name(cls, name: str) -> str:
        if not is_folder_name(name):
            raise ValueError(f"{name!r} cannot name a folder inside the output folder")
        return name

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
        template.format(**values)
        return template

    @model_validator(mode="after")
    def _consistent(self) -> "Sample":
        if self.model_mode == "reasoner" and not self.prompt.strip():
            raise ValueError("the reasoner needs a prompt that is not blank")
        if self.model_mode == "text2image" and self.num_frames != 1:
            raise ValueError(f"text2image makes one frame, but num_frames is {self.num_frames}")
        if self.guidance_interval and not 0 <= self.guidance_interval[0] < self.guidance_interval[1] <= 1000:
            raise ValueError("guidance_interval must be [low, high] with 0 <= low < high <= 1000")
        if self.seed is not None and self.seed + self.num_outputs - 1 > MAX_SEED:
            raise ValueError(f"seed + num_outputs - 1 must be at most {MAX_SEED}")
        return self

    @property
    def size(self) -> tuple[int, int]:
        """(height, width) in pixels. The plan fills in the resolution."""
        assert self.resolution is not None
        across, down = map(int, self.aspect_ratio.split(","))
        long, short = _LANDSCAPES[self.resolution][(1, 4, 16).index(max(across, down))]
        return (short, long) if across >= down else (long, short)
