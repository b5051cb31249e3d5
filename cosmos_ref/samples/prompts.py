"""The texts of the two guidance branches: the user's prompts, with the size of the output written into them."""

import json

from .schema import Sample


def _with_sentences(text: str, sentences: list[str]) -> str:
    for sentence in sentences:
        text = f"{text.strip().rstrip('.')}. {sentence}"
    return text


def _json_object(text: str) -> dict | None:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def positive_prompt(sample: Sample) -> str:
    height, width = sample.size
    if (fields := _json_object(sample.prompt)) is None:
        return _with_sentences(sample.prompt, [sample.resolution_template.format(height=height, width=width)])
    still = {name: value for name, value in fields.items() if name not in ("duration", "fps")}
    return json.dumps(still | {"resolution": {"H": height, "W": width}, "aspect_ratio": sample.aspect_ratio})


def negative_prompt(sample: Sample) -> str:
    height, width = sample.size
    if sample.negative_metadata_mode == "inverse":
        sentences = [
            sample.inverse_duration_template.format(duration=sample.num_frames / sample.fps, fps=sample.fps),
            sample.inverse_resolution_template.format(height=height, width=width),
        ]
    elif sample.negative_metadata_mode == "same" or sample.negative_prompt_keep_metadata:
        sentences = [sample.resolution_template.format(height=height, width=width)]
    else:
        return sample.negative_prompt
    return _with_sentences(sample.negative_prompt, sentences).lstrip(".").strip()
