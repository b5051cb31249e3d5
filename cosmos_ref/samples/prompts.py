"""Builds the prompts of the two guidance branches: the user's text plus the output's duration and resolution."""

import json
from dataclasses import dataclass

from .actions import FRAMINGS
from .media import read_frames
from .schema import ACTION_MODES, Sample
from .sizes import Size, action_canvas, edit_size, sizes_of

EDITING_SYSTEM_PROMPT = "You are a helpful assistant who will edit images based on the user's instructions."


@dataclass(frozen=True)
class Canvas:
    """The clip that a sample generates."""

    frames: int
    size: Size
    aspect_ratio: str | None


def canvas_of(sample: Sample) -> Canvas:
    """Return the frame count and size of the sample's output. Action modes and image2image may read the input."""
    if sample.model_mode not in ACTION_MODES and sample.resolution and sample.aspect_ratio:
        return Canvas(sample.num_frames, sizes_of(sample.resolution)[sample.aspect_ratio], sample.aspect_ratio)
    assert sample.vision_path, "the plan fills in the resolution"
    _, height, width, _ = read_frames(sample.vision_path).shape
    if sample.model_mode not in ACTION_MODES:
        return Canvas(1, edit_size((height, width)), sample.aspect_ratio)
    aspect_ratio, size = action_canvas(sample.image_size, (height, width))
    return Canvas(sample.action_chunk_size + 1, size, aspect_ratio)


def _with_metadata(text: str, sample: Sample, canvas: Canvas, inverse: bool = False) -> str:
    """Append sentences on the output's duration and resolution to `text`. `inverse` uses the negated templates."""
    duration = sample.inverse_duration_template if inverse else sample.duration_template
    resolution = sample.inverse_resolution_template if inverse else sample.resolution_template
    sentences = [resolution.format(height=canvas.size[0], width=canvas.size[1])]
    if canvas.frames > 1 or inverse:
        sentences.insert(0, duration.format(duration=canvas.frames / sample.fps, fps=sample.fps))
    for sentence in sentences:
        text = f"{text.strip().rstrip('.')}. {sentence}"
    return text


def _json_object(text: str) -> dict | None:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def _action_fields(sample: Sample, canvas: Canvas) -> dict:
    minutes, seconds = divmod(round(canvas.frames / sample.fps), 60)
    text = sample.prompt.strip()
    action = {"time": f"0:00-{minutes}:{seconds:02d}", "description": text if text[-1] in ".!?" else f"{text}."}
    return {"cinematography": {"framing": FRAMINGS[sample.view_point]}, "actions": [action]}


def positive_prompt(sample: Sample, canvas: Canvas) -> str:
    """Return the conditional branch's text. Action modes and JSON prompts get the metadata as JSON fields."""
    if sample.model_mode in ACTION_MODES and not sample.prompt.strip():
        return ""
    fields = _action_fields(sample, canvas) if sample.model_mode in ACTION_MODES else _json_object(sample.prompt)
    if fields is None:
        return _with_metadata(sample.prompt, sample, canvas)
    fields |= {"duration": f"{canvas.frames // sample.fps}s", "fps": float(sample.fps)}
    if canvas.frames == 1:
        del fields["duration"], fields["fps"]
    fields["resolution"] = dict(zip("HW", canvas.size, strict=True))
    if canvas.aspect_ratio:
        fields["aspect_ratio"] = canvas.aspect_ratio
    return json.dumps(fields)


def negative_prompt(sample: Sample, canvas: Canvas) -> str:
    """Return the unconditional branch's text, with the metadata that the sample asks for."""
    plain = sample.negative_metadata_mode == "none" and not sample.negative_prompt_keep_metadata
    if plain or sample.model_mode in ACTION_MODES:
        return sample.negative_prompt
    inverse = sample.negative_metadata_mode == "inverse"
    return _with_metadata(sample.negative_prompt, sample, canvas, inverse).lstrip(".").strip()
