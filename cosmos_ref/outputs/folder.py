"""Reads and writes one sample's folder.

Its record, `sample_outputs.json`, holds the md5 of each output file. It is written last, so a folder that has one is
complete.
"""

import json
import shutil
from hashlib import md5
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any

from filelock import FileLock

from regression.outputs.decoding import file_md5
from regression.outputs.upstream import ARGS, DEBUG_FILE, PREVIOUS, RECORD

from ..errors import InputError
from ..io import parse, read_text

FORMAT = 1
PRODUCTS = ("vision.jpg", "vision.mp4", "reasoner_text.txt", DEBUG_FILE)


def read_record(folder: Path) -> dict[str, Any]:
    """Parse the folder's record. Raise `InputError` if its format is newer than this release can read."""
    record = parse(read_text(folder / RECORD), str(folder / RECORD))
    if isinstance(version := record.get("format"), int) and version > FORMAT:
        raise InputError(f"{folder / RECORD} has format {version}, and this release reads up to {FORMAT}; upgrade")
    return record


def altered_files(folder: Path, record: dict[str, Any]) -> list[str]:
    """Return the names of the record's output files that are missing or have another md5."""
    listed = {name: record["file_md5"][name] for name in PRODUCTS if name in record["file_md5"]}
    return [
        name
        for name, expected in listed.items()
        if not (folder / name).is_file() or file_md5(folder / name) != expected
    ]


def write_folder(
    folder: Path, args: dict[str, Any], files: dict[str, bytes], content: Any = None, **fields: Any
) -> None:
    """Write `files`, the sample's `args`, and a record that also holds `content` and `fields`.

    An earlier result stays complete, in place or in `previous-result/`, until a new result is complete.
    """
    record = {"format": FORMAT, "args": args, "status": None, "message": None, "stack_trace": None, "outputs": []}
    if files:
        record["outputs"] = [{"content": content, "files": [str(folder.absolute() / name) for name in files]}]
        record["file_md5"] = {name: md5(data, usedforsecurity=False).hexdigest() for name, data in files.items()}
    texts = {ARGS: json.dumps(args), RECORD: json.dumps(record | fields, indent=2)}
    everything = files | {name: text.encode() for name, text in texts.items()}
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".lock"):
        for abandoned in folder.glob(".partial-*"):
            shutil.rmtree(abandoned)
        with TemporaryDirectory(prefix=".partial-", dir=folder) as staging_name:
            staging = Path(staging_name)
            for name, data in everything.items():
                (staging / name).write_bytes(data)
            earlier = [folder / name for name in (RECORD, ARGS, *PRODUCTS) if (folder / name).exists()]
            has_earlier_result = folder / RECORD in earlier and any(path.name in PRODUCTS for path in earlier)
            if has_earlier_result:
                (staging / PREVIOUS).mkdir()
                for path in earlier:
                    shutil.copy2(path, staging / PREVIOUS)
                _discard_previous(folder, staging)
                (staging / PREVIOUS).rename(folder / PREVIOUS)
            # The old record is removed first and the new one is moved in last.
            for path in earlier:
                path.unlink()
            for name in everything:
                (staging / name).replace(folder / name)
            if files:  # A failure or a skip has no files, and keeps the previous result.
                _discard_previous(folder, staging)


def _discard_previous(folder: Path, staging: Path) -> None:
    """Remove `previous-result/` atomically, by moving it into the staging folder, which is deleted later."""
    if (previous := folder / PREVIOUS).exists():
        previous.rename(Path(mkdtemp(dir=staging), PREVIOUS))
