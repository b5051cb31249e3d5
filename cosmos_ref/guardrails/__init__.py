"""Which guardrails a run has. One that is called for and cannot run stops the run; it is never passed over."""

from pathlib import Path

from ..checkpoint.source import Checkpoint
from ..errors import InputError

FACE_BLUR_WEIGHTS = "face_blur_filter/Resnet50_Final.pth"


def face_blur_weights(checkpoint: Checkpoint) -> Path | None:
    """A checkpoint asks for face blur by holding the detector's folder."""
    if checkpoint.is_full_size:
        raise InputError(
            f"{checkpoint.name} calls for NVIDIA's text guardrails (the blocklist and Qwen3Guard), which are not "
            "implemented; pass --no-guardrails to run without any"
        )
    path = checkpoint.folder() / FACE_BLUR_WEIGHTS
    return path if path.parent.is_dir() else None
