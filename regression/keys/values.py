"""Computes, saves and reads a digest for each entry of a checkpoint. One tensor is in memory at a time."""

import io
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .._internal.files import write_atomically
from ..checkpoint import CheckpointError, Contents, Entry, read_contents
from ..digest import digest

FORMAT = 1
Location = str | os.PathLike[str]


def _archive_digest(archive: bytes) -> str:
    """Return the digest of the value in a `torch.save` archive, or of its bytes if it cannot be loaded safely."""
    import torch

    try:
        return digest(torch.load(io.BytesIO(archive), map_location="cpu", weights_only=True))
    except Exception:  # torch raises several kinds, and `digest` refuses some types that load.
        return digest(archive)


def object_digest(value: Any) -> str:
    """Return the digest that `stored_digest` gives once DCP has saved this value, which is not a tensor."""
    import torch

    torch.save(value, archive := io.BytesIO())
    return _archive_digest(archive.getvalue())


def stored_digest(entry: Entry) -> str:
    """Read one entry of a checkpoint and return its digest."""
    from ..checkpoint.tensors import read_tensor

    if entry.dtype != "object":
        return digest(read_tensor(entry))
    if len(entry.chunks) != 1:
        raise CheckpointError("its bytes are not on record")
    (chunk,) = entry.chunks
    with chunk.file.open("rb") as file:
        file.seek(chunk.start)
        return _archive_digest(file.read(min(chunk.length, chunk.file.stat().st_size)))


def read_digests(source: Location | Mapping[str, str]) -> dict[str, str]:
    """Return the digests in a file that `save_digests` wrote, or a copy of `source` if it is a mapping."""
    if isinstance(source, Mapping):
        return dict(source)
    try:
        fields = json.loads(Path(source).read_bytes())
        version, digests = fields["format"], dict(fields["digests"])
    except (ValueError, KeyError, TypeError, RecursionError):
        raise CheckpointError(f"{source} is not a file of digests; `regress keys --save-digests` writes one") from None
    if version != FORMAT:
        raise CheckpointError(f"{source} has format {version!r}, and this release reads {FORMAT}")
    return digests


def save_digests(checkpoint: Location | Contents, path: Location) -> dict[str, str]:
    """Write the digest of each entry to `path`, and return them. They do not depend on format or sharding."""
    contents = checkpoint if isinstance(checkpoint, Contents) else read_contents(checkpoint)
    if contents.faults:
        raise CheckpointError("\n".join(contents.faults))
    if (path := Path(path)).exists():
        read_digests(path)  # Raises for any other file, so a checkpoint named by mistake is never overwritten.
    digests = {key: stored_digest(entry) for key, entry in sorted(contents.entries.items())}
    write_atomically(path, (json.dumps({"format": FORMAT, "digests": digests}, indent=2) + "\n").encode())
    return digests
