"""The layout of an output folder of NVIDIA's Cosmos3 inference: its file names and its record.

This is all that `regression` knows of any one model. `cosmos-ref infer` writes the same layout, with digests added.
"""

import json
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

RECORD = "sample_outputs.json"
ARGS = "sample_args.json"
DEBUG_FILE = "output.safetensors"
BENCHMARK = "benchmark.json"
PROFILE = "profile.json.gz"
PREVIOUS = "previous-result"
NOT_RESULTS = (BENCHMARK, ARGS, PROFILE, "sample_data.*", "output.pickle", f"{PREVIOUS}/*")
"""Patterns of the files that lie beside records and are not compared."""
LOCATION_FIELDS = ("output_dir", "name")
"""The arguments that say where a sample was written, and so cannot explain a difference."""
INTEGER_OUTPUTS = ("token_ids",)
"""The outputs whose md5s must be equal under any tolerance."""
_HIGH_QUALITY = {"image_save_quality": 95, "video_save_quality": 10}


@dataclass
class SampleRecord:
    """The contents of a `sample_outputs.json`. The ones that upstream writes have no digests."""

    status: str
    message: str
    args: dict[str, Any]
    content: dict[str, Any]
    files: list[str]
    md5: dict[str, str]
    """The digest of each output before it was encoded."""
    file_md5: dict[str, str]
    """The md5 of each file as it was written."""
    context: dict[str, Any]
    """The seed, weights, settings and environment, which may explain a difference."""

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
