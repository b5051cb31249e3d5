"""What an output folder holds: its files, and the records of its samples."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any

from .decoding import file_md5
from .files import files_under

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
DEBUG_FILE = "output.safetensors"
INTEGER_OUTPUTS = ("token_ids",)
"""The outputs whose md5s must be equal under any tolerance."""
_HIGH_QUALITY = {"image_save_quality": 95, "video_save_quality": 10}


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
                {
                    f"{key} of output {number}" if number > 1 else key: value
                    for number, output in enumerate(outputs, 1)
                    for key, value in (output.get("content") or {}).items()
                },
                [PurePosixPath(file.replace("\\", "/")).name for output in outputs for file in output.get("files", ())],
                dict(stored.get("md5") or {}),
                dict(stored.get("file_md5") or {}),
                {key: stored[key] for key in ("seed", "weights", "settings", "environment") if key in stored},
            )
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"{path} is not a sample's record ({type(error).__name__}: {error})") from None

    @property
    def is_high_quality(self) -> bool:
        """Whether its pictures and videos were encoded at the default quality or better."""
        asked = [(self.args.get(name, least), least) for name, least in _HIGH_QUALITY.items()]
        return all(isinstance(quality, int | float) and quality >= least for quality, least in asked)


@dataclass
class Folder:
    files: dict[str, Path] = field(default_factory=dict)
    records: dict[str, SampleRecord] = field(default_factory=dict)
    """By the prefix that their files' names have: `name/`, or nothing for the folder itself."""
    absent: list[str] = field(default_factory=list)
    """Files that a record lists, and that are not there."""
    left_out: list[str] = field(default_factory=list)

    @classmethod
    def read(cls, root: Path, ignore: Iterable[str] = ()) -> "Folder":
        """Logs and hidden files are left out; so are timings, arguments and pickles where there are records."""
        if not root.is_dir():
            raise ValueError(f"{root} is not a folder")
        paths = files_under(root)
        patterns = [*IGNORED, *ignore]
        if any(path.name == RECORD for path in paths.values()):
            patterns += [*_BESIDE_RECORDS, *(f"*/{pattern}" for pattern in _BESIDE_RECORDS)]

        def is_ignored(name: str) -> bool:
            return any(fnmatchcase(name, pattern) for pattern in patterns)

        folder = cls()
        for name, path in paths.items():
            if is_ignored(name):
                folder.left_out.append(name)
            elif not path.exists():
                raise ValueError(f"{path} is a broken link")
            elif path.name == RECORD:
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
