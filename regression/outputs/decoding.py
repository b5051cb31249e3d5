"""Decodes output files, so that their contents are compared and not their encoding. No file can run code here."""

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
_ICC_HEADER = 128  # The size of a colour profile's header, which is skipped because it holds a date.


@dataclass
class Decoded:
    """The contents of one file, as named values."""

    values: dict[str, Any]
    properties: dict[str, str] = field(default_factory=dict)
    """The metadata that affects how the file is shown or played, such as its rotation and timing."""
    is_signal: bool = False
    """Whether its integers measure light or sound. Other integers may be ids or labels, which must match exactly."""
    sounds: list[str] = field(default_factory=list)
    """The names of the values that are sound."""


def file_md5(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()


def is_lossy(name: str) -> bool:
    return name.lower().endswith(_LOSSY)


def _size_and_md5(path: Path) -> str:
    return f"{path.stat().st_size} bytes, md5 {file_md5(path)}" if path.stat().st_size else ""


def _listing(numbers: list[Any]) -> str:
    """Return a short list in full, and a long one as its length, ends and digest."""
    if len(numbers) <= 8:
        return str(numbers)
    return f"{len(numbers)} from {numbers[0]} to {numbers[-1]}, {digest(numbers)}"


def _loses_depth(image: Any) -> bool:
    """Whether Pillow would drop bits: it has no mode for several 16-bit channels, and keeps their upper 8 bits."""
    bits = getattr(image, "tag_v2", {}).get(258, ())  # TIFF's BitsPerSample.
    has_16_bits = 16 in bits or any(";16B" in str(tile.args) for tile in image.tile)
    return has_16_bits and len(image.getbands()) > 1


def _picture(path: Path) -> Decoded:
    from PIL import Image, ImageSequence

    with Image.open(path) as image:
        mode, loses_depth, info = image.mode, _loses_depth(image), dict(image.info)
        has_palette = mode in ("P", "PA")
        pages, durations = [], []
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
    if loses_depth:  # FFmpeg keeps all 16 bits.
        values = {"": _media(path).values[""][0] if len(pages) == 1 else _size_and_md5(path)}
    elif len({(page.shape, page.dtype) for page in pages}) > 1:
        values = {f"page {number}": page for number, page in enumerate(pages, 1)}
    else:
        values = {"": pages[0] if len(pages) == 1 else np.stack(pages)}
    return Decoded(values, {name: str(value) for name, value in properties.items()}, is_signal=mode in ("RGB", "RGBA"))


def _pixels(frame: Any) -> np.ndarray:
    """Return a video frame as RGB, or as RGBA if it has alpha. A frame of more than 8 bits comes back with 16."""
    parts = frame.format.components
    has_alpha = frame.format.has_palette or any(part.is_alpha for part in parts) or len(parts) in (2, 4)
    rgb, rgba = ("rgb48le", "rgba64le") if max(part.bits for part in parts) > 8 else ("rgb24", "rgba")
    return frame.to_ndarray(format=rgba if has_alpha else rgb)


def _frames(container: Any) -> Iterator[tuple[int, Any]]:
    """Yield (stream index, frame) for each frame. For subtitles and other data streams, yield the packets."""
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
    """Decode every stream of a video or sound file with FFmpeg."""
    av = import_from_media_extra("av")
    values: dict[str, Any] = {}
    properties: dict[str, Any] = {}
    sounds = []
    # Given a file object and no protocol, FFmpeg cannot follow a playlist that poses as a video.
    with path.open("rb") as file, av.open(file, options={"protocol_whitelist": "none"}) as container:
        contents: dict[int, list[Any]] = defaultdict(list)
        times: dict[int, list[float | None]] = defaultdict(list)
        rotations: dict[int, str] = {}
        for index, frame in _frames(container):
            time_base = container.streams[index].time_base
            times[index].append(None if frame.pts is None else round(float(frame.pts * time_base), 3))
            if isinstance(frame, av.VideoFrame):
                contents[index].append(_pixels(frame))
                if (matrix := frame.side_data.get("DISPLAYMATRIX")) is not None:
                    # The upper left 2x2 of the 3x3 matrix, whose entries are in 16.16 fixed point.
                    rotations[index] = str((np.frombuffer(matrix, "=i4")[[0, 1, 3, 4]] / 65536).round(3).tolist())
            else:
                contents[index].append(frame.to_ndarray() if isinstance(frame, av.AudioFrame) else bytes(frame))
        for number, stream in enumerate(container.streams.video, 1):
            place = f" of video {number}" if number > 1 else ""
            values[place.removeprefix(" of ")] = np.stack(contents.pop(stream.index))
            values[f"frame rate{place}"] = str(stream.average_rate)
            properties[f"frame times{place}"] = _listing(times[stream.index])
            properties[f"rotation and mirroring{place}"] = rotations.get(stream.index, "[1.0, 0.0, 0.0, 1.0]")
            properties[f"shape of a pixel{place}"] = stream.sample_aspect_ratio or 1
        for number, stream in enumerate(container.streams.audio, 1):
            place = f" {number}" if number > 1 else ""
            sounds.append(f"sound{place}")
            values[sounds[-1]] = np.concatenate(contents.pop(stream.index), -1)
            values[f"sample rate{place}"] = stream.codec_context.sample_rate
            properties[f"channels of sound{place}"] = stream.codec_context.channels
            properties[f"start of sound{place}"] = times[stream.index][0]
        properties["other streams"] = [digest([packets, times[index]]) for index, packets in sorted(contents.items())]
    return Decoded(values, {name: str(value) for name, value in properties.items()}, is_signal=True, sounds=sounds)


def _tensors(path: Path) -> dict[str, Any]:
    from ..checkpoint.tensors import read_tensor

    contents = read_contents(path)
    if contents.faults:
        raise ValueError(contents.faults[0])
    return {key: read_tensor(entry) for key, entry in contents.entries.items()}


def _arrays(path: Path) -> dict[str, Any]:
    """Read every array of a .npy file. Repeated `np.save` calls append arrays, and one `np.load` reads just one."""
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
    return {"": _size_and_md5(path)}


def decode(path: Path, name: str) -> Decoded:
    """Decode a file, naming each of its parts `name` or `name: part`. A file of unknown type gives its size and md5."""
    suffix = path.suffix.lower()
    try:
        if suffix in _PICTURES:
            found = _picture(path)
        elif suffix in _MEDIA:
            found = _media(path)
        else:
            found = Decoded(_data(path))
    except Exception as error:  # Each decoder has errors of its own.
        raise ValueError(f"cannot read {path}: {error}") from None

    def named(parts: dict[str, Any]) -> dict[str, Any]:
        return {f"{name}: {part}" if part else name: value for part, value in parts.items()}

    sounds = [f"{name}: {sound}" for sound in found.sounds]
    return Decoded(named(found.values), named(found.properties), found.is_signal, sounds)
