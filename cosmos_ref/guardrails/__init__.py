"""Chooses and loads a run's guardrails. If a required one cannot run, the run stops; it is never skipped."""

import os
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn

from ..checkpoint.source import Checkpoint, download
from ..errors import InputError
from ..model.pruned import Pruned
from ..parts import why_absent
from .blocklist import BUILT_IN, Blocklist
from .face_blur import FaceBlur
from .qwen3guard import Qwen3Guard

FACE_BLUR_WEIGHTS = "face_blur_filter/Resnet50_Final.pth"
LOCAL_COPIES = "COSMOS_GUARDRAIL_DIR"
NVIDIA_ASSETS = ("nvidia/Cosmos-Guardrail1", "d6d4bfa899a71454a700907664f3e88f503950cf")
QWEN3GUARD = ("Qwen/Qwen3Guard-Gen-0.6B", "fada3b2f655b89601929198343c94cd2f64d93cc")


class Blocked(RuntimeError):
    """A guardrail refused a text, or could not judge it."""

    def __init__(self, guardrail: str, reason: str) -> None:
        super().__init__(guardrail, reason)
        self.guardrail, self.reason = guardrail, reason

    def __str__(self) -> str:
        return f"blocked by the guardrail {self.guardrail}: {self.reason}"


class Guardrails(nn.Module):
    """The text checks (blocklist and Qwen3Guard) and the video filter (face blur) of a run."""

    def __init__(self, blocklist: Blocklist, qwen3guard: Qwen3Guard | None, face_blur: nn.Module | None) -> None:
        super().__init__()
        self.blocklist, self.qwen3guard, self.face_blur = blocklist, qwen3guard, face_blur

    def check_text(self, text: str) -> list[str]:
        """Return the names of the guardrails that passed `text`. Raise `Blocked` if one refuses it or fails."""
        checks: dict[str, Callable[[str], str | None]] = {"blocklist": self.blocklist}
        if self.qwen3guard is not None and text.strip():
            checks["qwen3guard"] = self.qwen3guard
        for name, check in checks.items():
            try:
                reason = check(text)
            except Exception as error:  # Whatever the cause, text that was not judged must not pass.
                raise Blocked(name, f"it could not judge the text ({type(error).__name__}: {error})") from error
            if reason is not None:
                raise Blocked(name, reason)
        return list(checks)

    def filter_frames(self, pixels: Tensor) -> tuple[Tensor, list[str]]:
        """Filter `pixels` [3, frames, height, width] in [0, 1]. Also return the names of the guardrails that ran."""
        return (pixels, []) if self.face_blur is None else (self.face_blur(pixels), ["face_blur"])


def _declared_folder(checkpoint: Checkpoint, name: str) -> Path | None:
    """Return the checkpoint's own folder for the guardrail `name`, if it has one.

    A checkpoint declares a guardrail by holding its folder. A broken symlink also declares it, and then fails to load.
    """
    root = checkpoint.own_folder
    return root / name if root and os.path.lexists(root / name) else None


def _assets(checkpoint: Checkpoint, name: str) -> Path | None:
    """Return the folder of one guardrail, downloading it if necessary, or None if the checkpoint does not need it."""
    if (declared := _declared_folder(checkpoint, name)) or not checkpoint.is_full_size:
        return declared
    if local := os.environ.get(LOCAL_COPIES):
        if not (root := Path(local).expanduser()).is_dir():
            raise InputError(f"{LOCAL_COPIES} is {local}, which is not a folder")
        if os.path.lexists(root / name):
            return root / name
    if name == "qwen3guard":
        return download(*QWEN3GUARD, "*.json", "*.jinja", "*.txt", "*.safetensors")
    files = [f"blocklist/{kind}/*" for kind in Blocklist.KINDS] if name == "blocklist" else [FACE_BLUR_WEIGHTS]
    return download(*NVIDIA_ASSETS, *files) / name


def load_guardrails(checkpoint: Checkpoint, device: torch.device, *, include_video: bool, offload: bool) -> Guardrails:
    """Load all three guardrails for a full-size checkpoint. Any other gets a blocklist and those that it declares."""
    blur_folder, _, blur_file = FACE_BLUR_WEIGHTS.partition("/")
    try:
        blocklist = Blocklist(_assets(checkpoint, "blocklist") or BUILT_IN)
        folder = _assets(checkpoint, "qwen3guard")
        qwen3guard = Qwen3Guard(folder, torch.device("cpu") if offload else device) if folder else None
        face_blur: nn.Module | None = None
        if include_video and (folder := _assets(checkpoint, blur_folder)):
            face_blur = FaceBlur(folder / blur_file, device, offload)
        elif checkpoint.is_full_size or _declared_folder(checkpoint, blur_folder):
            face_blur = Pruned(why_absent("include_video"))
    except (InputError, OSError) as error:
        raise InputError(
            f"a guardrail of {checkpoint.name} cannot load; pass --no-guardrails to run without any\n{error}"
        ) from None
    return Guardrails(blocklist, qwen3guard, face_blur)
