"""The video guardrail: RetinaFace finds faces, which are then pixelated."""

import warnings
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..errors import InputError

MEAN_BGR = (104, 117, 123)
ANCHORS = {8: (16, 32), 16: (64, 128), 32: (256, 512)}  # Each feature level's stride -> its anchor sides.
MIN_SCORE, MAX_OVERLAP = 0.7, 0.4
MAX_CANDIDATES, MAX_FACES = 5000, 750
MIN_SIDE, BLOCKS = 20, 5


def build_network() -> nn.Module:
    """Build RetinaFace with a ResNet-50 backbone, without loading any weights."""
    try:
        from retinaface.network import RetinaFace
    except ImportError as error:
        raise InputError(
            f"face blur cannot start ({error}); run `pip install torchvision` and "
            "`pip install --no-deps retinaface-pytorch==0.0.7`"
        ) from None
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # torchvision warns about `pretrained`.
        return RetinaFace("Resnet50", False, 256, {"layer2": 1, "layer3": 2, "layer4": 3}, 256)


def anchors(height: int, width: int) -> Tensor:
    """Return the anchor boxes as (centre x, centre y, side) in pixels, ordered by level, row, column and size."""
    levels = []
    for stride, sides in ANCHORS.items():
        ys, xs = ((torch.arange(-(-length // stride)) + 0.5) * stride for length in (height, width))
        levels.append(torch.cartesian_prod(ys, xs, torch.tensor(sides, dtype=torch.float32))[:, [1, 0, 2]])
    return torch.cat(levels)


def find_faces(offsets: Tensor, logits: Tensor, height: int, width: int) -> list[list[int]]:
    """Decode the per-anchor outputs and apply NMS. Return each face's (x1, y1, x2, y2), likeliest first."""
    scores, order = logits.softmax(-1)[:, 1].sort(descending=True, stable=True)
    chosen = order[scores > MIN_SCORE][:MAX_CANDIDATES]
    anchor, offsets = anchors(height, width)[chosen], offsets[chosen]
    centres = anchor[:, :2] + offsets[:, :2] * 0.1 * anchor[:, 2:]
    sides = anchor[:, 2:] * (offsets[:, 2:] * 0.2).exp()
    boxes = torch.cat((centres - sides / 2, centres + sides / 2), 1)
    faces: list[list[int]] = []
    while len(boxes) and len(faces) < MAX_FACES:  # Sides count both end pixels, which torchvision's NMS does not.
        faces.append([int(corner) for corner in boxes[0].tolist()])
        shared = (boxes[:, 2:].minimum(boxes[0, 2:]) - boxes[:, :2].maximum(boxes[0, :2]) + 1).clamp_min(0).prod(1)
        areas = (boxes[:, 2:] - boxes[:, :2] + 1).prod(1)
        boxes = boxes[1:][(shared / (areas[0] + areas - shared))[1:] <= MAX_OVERLAP]
    return faces


def pixelate_(frame: Tensor, faces: list[list[int]]) -> None:
    """Pixelate the faces in `frame` [3, height, width], in place. Faces with a side below `MIN_SIDE` are skipped."""
    for x1, y1, x2, y2 in faces:
        face = frame[None, :, max(y1, 0) : max(y2, 0), max(x1, 0) : max(x2, 0)]
        if min(x2 - x1, y2 - y1) >= MIN_SIDE and face.numel():
            face.copy_(F.interpolate(F.interpolate(face, (BLOCKS, BLOCKS), mode="bilinear"), face.shape[2:]))


class FaceBlur(nn.Module):
    def __init__(self, weights: Path, device: torch.device, offload: bool = False) -> None:
        """With `offload`, the weights live on the host, and `device` holds a copy only during a call."""
        super().__init__()
        self.device = device
        with torch.device("meta"):
            self.network = build_network()
        try:
            state = torch.load(weights, map_location="cpu", weights_only=True)
            state = {key.removeprefix("module."): value for key, value in state.get("state_dict", state).items()}
            self.network.load_state_dict(state, strict=True, assign=True)
        except Exception as error:  # Whatever the cause, there must be no run with a partly loaded detector.
            raise InputError(f"cannot load the face detector from {weights}: {error}") from None
        self.to("cpu" if offload else device).requires_grad_(False).eval()

    def forward(self, pixels: Tensor) -> Tensor:
        """Return a copy of `pixels` [3, frames, height, width] in [0, 1], with the detected faces pixelated."""
        pixels = pixels.clone()
        weights = {key: tensor.to(self.device) for key, tensor in self.network.state_dict().items()}
        for frame in pixels.unbind(1):
            bgr = (frame.float() * 255).trunc().flip(0) - frame.new_tensor(MEAN_BGR)[:, None, None]
            offsets, logits, _ = torch.func.functional_call(self.network, weights, bgr[None].to(self.device))
            if not (offsets.isfinite().all() and logits.isfinite().all()):
                raise FloatingPointError("the face detector's output is not finite")
            pixelate_(frame, find_faces(offsets[0].cpu(), logits[0].cpu(), *frame.shape[1:]))
        return pixels
