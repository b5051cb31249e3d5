"""Output sizes, as (height, width) in pixels."""

from typing import Literal

Tier = Literal["64", "256", "480", "704", "720", "768"]
AspectRatio = Literal["1,1", "4,3", "3,4", "16,9", "9,16"]
Size = tuple[int, int]

FRAMES_PER_LATENT = 4
EDIT_SIDE, EDIT_MULTIPLE = 512, 32
_LANDSCAPES = {  # At 1:1, 4:3 and 16:9. The first tier is for the embedded checkpoints; the rest are upstream's.
    "64": ((64, 64), (64, 80), (64, 96)),
    "256": ((256, 256), (256, 320), (192, 320)),
    "480": ((640, 640), (544, 736), (480, 832)),
    "704": ((960, 960), (832, 1088), (704, 1280)),
    "720": ((960, 960), (832, 1104), (720, 1280)),
    "768": ((1024, 1024), (880, 1184), (768, 1360)),
}


def sizes_of(tier: str) -> dict[str, Size]:
    """Return the output size for each aspect ratio of a resolution tier."""
    square, wide, wider = _LANDSCAPES[tier]
    return {"1,1": square, "4,3": wide, "3,4": wide[::-1], "16,9": wider, "9,16": wider[::-1]}


def action_canvas(tier: str, source: Size) -> tuple[str, Size]:
    """Return the tier's aspect ratio and size whose shape is nearest to that of `source`."""
    canvases = sizes_of(tier) | ({"2,3": (768, 512)} if tier == "480" else {})
    return min(canvases.items(), key=lambda item: abs(item[1][0] / item[1][1] - source[0] / source[1]))


def edit_size(source: Size) -> Size:
    """Return image2image's default size: `source` scaled to a long side of 512, rounded down to multiples of 32."""
    scale = EDIT_SIDE / max(source)
    height, width = (max(int(side * scale) // EDIT_MULTIPLE, 1) * EDIT_MULTIPLE for side in source)
    return height, width
