"""What a file holds, decoded, so that its encoding does not count. Nothing that is read can run code."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from .._internal.extras import import_from_media_extra
from ..checkpoint import read_contents
from ..digest import digest

_LOSSY = (".jpg", ".jpeg", ".webp", ".mp4", ".mov", ".mkv", ".webm", ".avi", ".mp3", ".m4a")
_PICTURES = (".png", ".jpg", ".jpeg", ".bmp", ".webp", ".gif", ".tif", ".tiff")
_MEDIA = (*_LOSSY, ".wav", ".flac")
_TEXTS = (".txt", ".md", ".csv", ".tsv", ".jsonl", ".yaml", ".yml")
_ORIENTATION = 274  # The EXIF tag.
_ICC_HEADER = 128  # It holds the date on which the profile was made.


@dataclass
class Decoded:
    values: dict[str, Any]
    properties: dict[str, str] = field(default_factory=dict)
    """What else decides how the file is shown or played, such as its rotation and timing."""
    is_signal: bool = False
    """Whether its integers measure light or sound. Others may be ids or labels, which cannot be close."""
    sounds: list[str] = field(default_factory=list)
    """The names of the values that are sound."""


def file_md5(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()


def is_lossy(name: str) -> bool:
    return name.lower().endswith(_LOSSY)


def _as_bytes(path: Path) -> str:
    return f"{path.stat().st_size} bytes, md5 {file_md5(path)}" if path.stat().st_size else ""


def _listing(numbers: list[Any]) -> str:
    return (
        str(numbers) if len(numbers) <= 8 else f"{len(numbers)} from {numbers[0]} to {numbers[-1]}, {digest(numbers)}"
    )


def _loses_depth(image: Any) -> bool:
    """Pillow has no mode for several channels of 16 bits, and keeps only their upper halves."""
    bits = getattr(image, "tag_v2", {}).get(258, ())  # TIFF's BitsPerSample.
    is_deep = 16 in bits or any(";16B" in str(tile.args) for tile in image.tile)
    return is_deep and len(image.getbands()) > 1


def _picture(path: Path) -> Decoded:
    from PIL import Image, ImageSequence

    with Image.open(path) as image:
        mode, is_deep, info = image.mode, _loses_depth(image), dict(image.info)
        has_palette, pages, durations = mode in ("P", "PA"), [], []
        for page in ImageSequence.Iterator(image):
            pages.append(np.asarray(page.convert("RGBA") if has_palette or page.mode in ("P", "PA") else page))
            durations.append(page.info.get("duration"))
        profile = info.get("icc_profile")
        properties = {
            "orientation": image.getexif().get(_ORIENTATION, 1),
            "colours": mode if mode in ("CMYK", "LAB", "YCbCr") else "RGB or grey",
            "colour profile": digest(profile[_ICC_HEADER:]) if profile else None,
            "gamma": info.get("gamma"),
            "transparent colour": None if has_palette else info.get("transparency"),
            "frame durations": _listing(durations) if len(pages) > 1 else None,
            "loops": info.get("loop") if len(pages) > 1 else None,
        }
    values: dict[str, Any]
    if is_deep:
        values = {"": _media(path).values[""][0] if len(pages) == 1 else _as_bytes(path)}
    elif len({(page.shape, page.dtype) for page in pages}) > 1:
        values = {f"page {number}": page for number, page in enumerate(pages, 1)}
    else:
        values = {"": pages[0] if len(pages) == 1 else np.stack(pages)}
    return Decoded(values, {name: str(value) for name, value in properties.items()}, mode in ("RGB", "RGBA"))


def _pixels(frame: Any) -> np.ndarray:
    """Return RGB, with the frame's alpha and its bits beyond the eighth if it has them."""
    parts = frame.format.components
    has_alpha = frame.format.has_palette or any(part.is_alpha for part in parts) or len(parts) in (2, 4)
    formats = ("rgb48le", "rgba64le") if max(part.bits for part in parts) > 8 else ("rgb24", "rgba")
    return frame.to_ndarray(format=formats[has_alpha])


def _frames(container: Any) -> Iterator[tuple[int, Any]]:
    """Yield each frame with its stream's index. Of subtitles and other data, the packets stand for frames."""
    av = import_from_media_extra("av")
    # FFmpeg's own decoders for WebM drop the alpha channel.
    with_alpha = {
        stream.index: av.CodecContext.create("libvpx-vp9" if stream.codec_context.name == "vp9" else "libvpx", "r")
        for stream in container.streams.video
        if stream.codec_context.name in ("vp8", "vp9") and "alpha_mode" in map(str.lower, stream.metadata)
    }
    for packet in container.demux():
        index = packet.stream.index
        if packet.stream.type not in ("video", "audio"):
            frames = [packet] if packet.size else []
        else:
            frames = with_alpha[index].decode(packet) if index in with_alpha else packet.decode()
        yield from ((index, frame) for frame in frames)


def _media(path: Path) -> Decoded:
    av = import_from_media_extra("av")
    values: dict[str, Any] = {}
    properties: dict[str, Any] = {}
    sounds = []
    # Given a file object and no protocol, FFmpeg cannot follow a playlist that poses as a video.
    with path.open("rb") as file, av.open(file, options={"protocol_whitelist": "none"}) as container:
        contents: dict[int, list[Any]] = defaultdict(list)
        times: dict[int, list[float | None]] = defaultdict(list)
        turns: dict[int, str] = {}
        for index, frame in _frames(container):
            time_base = container.streams[index].time_base
            times[index].append(None if frame.pts is None else round(float(frame.pts * time_base), 3))
            if isinstance(frame, av.VideoFrame):
                contents[index].append(_pixels(frame))
                if (matrix := frame.side_data.get("DISPLAYMATRIX")) is not None:
                    turns[index] = str((np.frombuffer(matrix, "=i4")[[0, 1, 3, 4]] / 65536).round(3).tolist())
            else:
                contents[index].append(frame.to_ndarray() if isinstance(frame, av.AudioFrame) else bytes(frame))
        for number, stream in enumerate(container.streams.video, 1):
            place = f" of video {number}" if number > 1 else ""
            values[place.removeprefix(" of ")] = np.stack(contents.pop(stream.index))
            values[f"frame rate{place}"] = str(stream.average_rate)
            properties[f"frame times{place}"] = _listing(times[stream.index])
            properties[f"rotation and mirroring{place}"] = turns.get(stream.index, "[1.0, 0.0, 0.0, 1.0]")
            properties[f"shape of a pixel{place}"] = stream.sample_aspect_ratio or 1
        for number, stream in enumerate(container.streams.audio, 1):
            place = f" {number}" if number > 1 else ""
            sounds.append(f"sound{place}")
            values[sounds[-1]] = np.concatenate(contents.pop(stream.index), -1)
            values[f"sample rate{place}"] = stream.codec_context.sample_rate
            properties[f"channels of sound{place}"] = stream.codec_context.channels
            properties[f"start of sound{place}"] = times[stream.index][0]
        properties["other streams"] = [digest([packets, times[index]]) for index, packets in sorted(contents.items())]
    return Decoded(values, {name: str(value) for name, value in properties.items()}, True, sounds)


def _tensors(path: Path) -> dict[str, Any]:
    from ..checkpoint.tensors import read_tensor

    if (contents := read_contents(path)).faults:
        raise ValueError(contents.faults[0])
    return {key: read_tensor(entry) for key, entry in contents.entries.items()}


def _arrays(path: Path) -> dict[str, Any]:
    """Calling `np.save` again on an open file appends an array, which one `np.load` would not see."""
    with path.open("rb") as file:
        arrays = [np.load(file, allow_pickle=False)]
        while file.peek(1):
            arrays.append(np.load(file, allow_pickle=False))
    return {f"array {number}" if number > 1 else "": array for number, array in enumerate(arrays, 1)}


def _data(path: Path) -> dict[str, Any]:
    suffix = path.suffix.lower()
    if suffix == ".safetensors":
        return _tensors(path)
    if suffix == ".npy":
        return _arrays(path)
    if suffix == ".npz":
        with np.load(path, allow_pickle=False) as archive:
            return dict(archive)
    if suffix == ".json":
        return {"": json.dumps(json.loads(path.read_bytes()), indent=1, sort_keys=True, ensure_ascii=False)}
    if suffix in _TEXTS:
        return {"": path.read_bytes().decode(errors="backslashreplace").replace("\r\n", "\n")}
    return {"": _as_bytes(path)}


def decode(path: Path, name: str) -> Decoded:
    """Return what a file holds, each part called `name` or `name: part`. An unknown type stands for its md5."""
    suffix = path.suffix.lower()
    try:
        found = _picture(path) if suffix in _PICTURES else _media(path) if suffix in _MEDIA else Decoded(_data(path))
    except Exception as error:  # Each decoder has errors of its own.
        raise ValueError(f"cannot read {path}: {error}") from None

    def named(parts: dict[str, Any]) -> dict[str, Any]:
        return {f"{name}: {part}" if part else name: value for part, value in parts.items()}

    return Decoded(
        named(found.values), named(found.properties), found.is_signal, [f"{name}: {x}" for x in found.sounds]
    )
