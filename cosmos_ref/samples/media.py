"""Decodes images, video and sound. Frames are uint8 [frames, height, width, 3], upright as a viewer shows them."""

import warnings
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from ..errors import InputError
from .schema import kind_of

MAX_PIXELS, MAX_CLIP_PIXELS = 1 << 26, 1 << 31
"""The most pixels in one frame, and in all the frames that are kept."""
MAX_SEEN_FRAMES, MIN_SEEN_FRAMES = 768, 4
"""Bounds on the frames that the reasoner is shown. A shorter video gives fewer than the minimum."""
# Playlists and similar formats are left out, since they would make FFmpeg open other files or hosts.
_OPTIONS = {"format_whitelist": "mov,matroska,wav,flac,mp3,ogg,aac"}


def _check_size(path: Path, height: int, width: int, frames: int = 1) -> None:
    if height * width > MAX_PIXELS:
        raise InputError(f"{path} is {width}x{height}; the limit is {MAX_PIXELS} pixels a frame")
    if frames * height * width > MAX_CLIP_PIXELS:
        raise InputError(f"{frames} frames of {path} come to more than the limit of {MAX_CLIP_PIXELS} pixels")


def _image(path: Path) -> np.ndarray:
    try:
        with (
            warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),
            Image.open(path, formats=("PNG", "JPEG", "WEBP")) as stored,
        ):
            _check_size(path, stored.height, stored.width)
            image = ImageOps.exif_transpose(stored)
            if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip and not scale.
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            return np.array(image.convert("RGB"))
    except InputError:
        raise
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"cannot read the image {path}: {error}") from None


@contextmanager
def _stream(path: Path, kind: str) -> Iterator[Any]:
    """Open the file's first stream of `kind` ("video" or "audio"), and turn decoding errors into `InputError`."""
    import av

    try:
        with (
            path.open("rb") as file,
            av.open(file, "r", container_options=_OPTIONS) as opened,
        ):
            if not (streams := getattr(opened.streams, kind)):
                raise InputError(f"{path} holds no {kind}")
            yield streams[0]
    except InputError:
        raise
    except (av.FFmpegError, OSError, ValueError) as error:
        raise InputError(f"cannot read {path} as {kind}: {getattr(error, 'strerror', error)}") from None


def _decoded(stream: Any, path: Path, kept: int = 1) -> Iterator[Any]:
    """Yield the stream's frames, after checking that `kept` of them fit within the pixel limits."""
    if (codec := stream.codec_context) is None:
        raise InputError(f"{path} has a video codec that FFmpeg cannot decode")
    _check_size(path, codec.height, codec.width, kept)
    codec.options = {"max_pixels": str(MAX_PIXELS)}  # Frames may be larger than the header says.
    frame = None
    for frame in stream.container.decode(stream):
        yield frame
    if frame is None:
        raise InputError(f"{path} holds no frame")


def _stacked(frames: Sequence[Any]) -> np.ndarray:
    """Stack decoded frames as upright RGB, all at the size of the first."""
    size = {"width": frames[0].width, "height": frames[0].height}
    return np.stack([np.rot90(f.to_ndarray(format="rgb24", **size), round(f.rotation / 90)) for f in frames])


def read_frames(media: str, count: int = 1, keep: str = "first") -> np.ndarray:
    """Read an image as one frame, or at most `count` frames from the "first" or "last" end of a video."""
    path = Path(media)
    if kind_of(media) == "image":
        return _image(path)[None]
    with _stream(path, "video") as stream:
        frames = _decoded(stream, path, count)
        return _stacked(deque(islice(frames, count) if keep == "first" else frames, count))


def sample_frames(media: str, fps: float) -> tuple[np.ndarray, float]:
    """Return an even number of evenly spaced frames, about `fps` a second, and their actual frame rate."""
    path = Path(media)
    with _stream(path, "video") as stream:
        total, rate = sum(1 for _ in _decoded(stream, path)), float(stream.average_rate or 1)
    count = int(min(max(total / rate * fps, MIN_SEEN_FRAMES), MAX_SEEN_FRAMES, total)) // 2 * 2
    if not count:
        raise InputError(f"{path} has one frame; give the reasoner an image, or a video of two frames or more")
    wanted = {round(i * (total - 1) / (count - 1)) for i in range(count)}
    with _stream(path, "video") as stream:
        frames = _stacked([frame for index, frame in enumerate(_decoded(stream, path, count)) if index in wanted])
    return frames, count / total * rate


def read_sound(media: str, rate: int, channels: int, length: int) -> np.ndarray:
    """Read sound as float32 [channels, length] at the sample rate `rate`, cut or padded with silence."""
    import av

    path, resampler = Path(media), av.AudioResampler("fltp", rate=rate)
    pieces: list[np.ndarray] = []
    with _stream(path, "audio") as stream:
        have = 0
        for frame in stream.container.decode(stream):
            for piece in resampler.resample(frame):
                pieces.append(piece.to_ndarray())
                have += piece.samples
            if have >= length:
                break
        pieces += [piece.to_ndarray() for piece in resampler.resample(None)]
    if not pieces:
        raise InputError(f"{path} holds no sound")
    sound = np.concatenate(pieces, 1)[:, :length]
    if len(sound) > 2:
        raise InputError(f"{path} has {len(sound)} channels; only mono and stereo are supported")
    if len(sound) != channels:
        sound = sound.mean(0, keepdims=True).repeat(channels, 0)
    return np.pad(sound, ((0, 0), (0, length - sound.shape[1])))
