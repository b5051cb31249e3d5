"""What an output folder holds, decoded, so that a file's encoding does not count. Nothing that is read can run code."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from .checkpoint import read_contents

RECORD = "sample_outputs.json"
IGNORED = ("*.log", ".*", "*/.*")
_BESIDE_RECORDS = (
    "benchmark.json",
    "sample_args.json",
    "profile.json.gz",
    "sample_data.*",
    "output.pickle",
    "previous-result/*",
)
_LOSSY = (".jpg", ".jpeg", ".webp", ".mp4", ".mov", ".mkv", ".webm", ".avi", ".mp3", ".m4a")
_PICTURES = (".png", ".jpg", ".jpeg", ".bmp", ".webp", ".gif", ".tif", ".tiff")
_MEDIA = (*_LOSSY, ".wav", ".flac")
_TEXTS = (".txt", ".md", ".csv", ".tsv", ".jsonl", ".yaml", ".yml")


def file_md5(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()


def is_lossy(name: str) -> bool:
    return name.lower().endswith(_LOSSY)


def _picture(path: Path) -> dict[str, Any]:
    from PIL import Image, ImageSequence

    with Image.open(path) as image:
        mode = "RGBA" if image.mode in ("P", "PA") else image.mode
        pages = [np.asarray(page.convert(mode)) for page in ImageSequence.Iterator(image)]
    return {"": pages[0] if len(pages) == 1 else np.stack(pages)}


def _media(path: Path) -> dict[str, Any]:
    import av

    parts: dict[str, Any] = {}
    # Given a file object and no protocol, FFmpeg cannot follow a playlist that poses as a video.
    with path.open("rb") as file, av.open(file, options={"protocol_whitelist": "none"}) as container:
        video, sound = container.streams.video[:1], container.streams.audio[:1]
        pictures, samples = [], []
        for frame in container.decode(*video, *sound):
            if isinstance(frame, av.VideoFrame):
                pictures.append(frame.to_ndarray(format="rgb24"))
            else:
                samples.append(frame.to_ndarray())
        if video:
            parts |= {"": np.stack(pictures), "frame rate": str(video[0].average_rate)}
        if sound:
            parts |= {"sound": np.concatenate(samples, -1), "sample rate": sound[0].rate}
    return parts


def _tensors(path: Path) -> dict[str, Any]:
    from .checkpoint.tensors import read_tensor

    return {key: read_tensor(entry) for key, entry in read_contents(path).entries.items()}


def _decode(path: Path) -> dict[str, Any]:
    suffix = path.suffix.lower()
    if suffix in _PICTURES:
        return _picture(path)
    if suffix in _MEDIA:
        return _media(path)
    if suffix == ".safetensors":
        return _tensors(path)
    if suffix == ".npy":
        return {"": np.load(path, allow_pickle=False)}
    if suffix == ".npz":
        with np.load(path, allow_pickle=False) as archive:
            return dict(archive)
    if suffix == ".json":
        return {"": json.dumps(json.loads(path.read_bytes()), indent=1, sort_keys=True, ensure_ascii=False)}
    if suffix in _TEXTS:
        return {"": path.read_bytes().decode(errors="backslashreplace").replace("\r\n", "\n")}
    return {"": f"{path.stat().st_size} bytes, md5 {file_md5(path)}" if path.stat().st_size else ""}


def decode(path: Path, name: str) -> dict[str, Any]:
    """The values in a file, called `name` or `name: part`. A file of an unknown type stands for its md5."""
    try:
        return {f"{name}: {part}" if part else name: value for part, value in _decode(path).items()}
    except ImportError as error:
        raise ValueError(f"reading {path} needs the package {error.name}") from None
    except Exception as error:  # Each decoder has errors of its own.
        raise ValueError(f"cannot read {path}: {error}") from None


@dataclass
class SampleRecord:
    """A `sample_outputs.json`. Upstream's has no digests."""

    status: str
    message: str
    args: dict[str, Any]
    content: dict[str, Any]
    files: list[str]
    md5: dict[str, str]
    file_md5: dict[str, str]
    context: dict[str, Any]
    """What can explain a difference: the seed, weights, settings and environment."""

    @classmethod
    def read(cls, path: Path) -> "SampleRecord":
        try:
            stored = json.loads(path.read_bytes())
            outputs = stored["outputs"]
            return cls(
                str(stored["status"]),
                str(stored.get("message") or ""),
                dict(stored.get("args") or {}),
                {key: value for output in outputs for key, value in (output.get("content") or {}).items()},
                [PurePosixPath(file.replace("\\", "/")).name for output in outputs for file in output.get("files", ())],
                dict(stored.get("md5") or {}),
                dict(stored.get("file_md5") or {}),
                {key: stored[key] for key in ("seed", "weights", "settings", "environment") if key in stored},
            )
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"{path} is not a sample's record ({type(error).__name__}: {error})") from None


@dataclass
class Folder:
    files: dict[str, Path] = field(default_factory=dict)
    records: dict[str, SampleRecord] = field(default_factory=dict)
    """By the prefix that their files' names have: `name/`, or nothing for the folder itself."""
    absent: list[str] = field(default_factory=list)
    """Files that a record lists, and that are not there."""

    @classmethod
    def read(cls, root: Path, ignore: Iterable[str] = ()) -> "Folder":
        """Logs and hidden files are left out; so are timings, arguments and pickles where there are records."""
        if not root.is_dir():
            raise ValueError(f"{root} is not a folder")
        paths = {path.relative_to(root).as_posix(): path for path in sorted(root.rglob("*")) if path.is_file()}
        patterns = [*IGNORED, *ignore]
        if any(path.name == RECORD for path in paths.values()):
            patterns += [*_BESIDE_RECORDS, *(f"*/{pattern}" for pattern in _BESIDE_RECORDS)]

        def is_ignored(name: str) -> bool:
            return any(fnmatchcase(name, pattern) for pattern in patterns)

        folder = cls()
        for name, path in paths.items():
            if is_ignored(name):
                continue
            if path.name == RECORD:
                folder.records[name.removesuffix(RECORD)] = SampleRecord.read(path)
            else:
                folder.files[name] = path
        listed = (prefix + file for prefix, record in folder.records.items() for file in record.files)
        folder.absent = [name for name in listed if name not in paths and not is_ignored(name)]
        return folder

    def record_of(self, name: str) -> SampleRecord | None:
        return self.records.get(name[: name.rfind("/") + 1])

    def is_vouched_for(self, name: str) -> bool:
        """Whether a record has digests from before the encoder, and this is still the file that was written."""
        record = self.record_of(name)
        return bool(record and record.md5 and record.file_md5.get(self.files[name].name) == file_md5(self.files[name]))
