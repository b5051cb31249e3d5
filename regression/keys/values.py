"""The values of a checkpoint, as one digest for each tensor. One tensor is in memory at a time."""

import json
import os
from collections.abc import Mapping
from pathlib import Path

from ..checkpoint import CheckpointError, Contents, Entry, read_contents
from ..digest import digest
from ..files import write_atomically

FORMAT = 1
Location = str | os.PathLike[str]


def stored_digest(entry: Entry) -> str:
    from ..checkpoint.tensors import read_tensor

    return digest(read_tensor(entry))


def read_digests(source: Location | Mapping[str, str]) -> dict[str, str]:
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
    """Write the digest of each tensor to `path`. They hold for the same tensors in any format or sharding."""
    contents = checkpoint if isinstance(checkpoint, Contents) else read_contents(checkpoint)
    if contents.faults:
        raise CheckpointError("\n".join(contents.faults))
    if (path := Path(path)).exists():
        read_digests(path)  # Only digests are replaced, never a checkpoint that was named by mistake.
    digests = {key: stored_digest(entry) for key, entry in sorted(contents.entries.items()) if entry.dtype != "object"}
    write_atomically(path, (json.dumps({"format": FORMAT, "digests": digests}, indent=2) + "\n").encode())
    return digests
