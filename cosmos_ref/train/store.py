"""A run's folder, in upstream's layout: `config.yaml` and `checkpoints/iter_N/{model,optim,scheduler,trainer}`."""

import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import yaml
from torch import Tensor

from regression import check_keys
from regression._internal.files import write_atomically
from regression.checkpoint import read_contents
from regression.checkpoint.tensors import read_tensor

from ..checkpoint.export import claimed, save_dcp
from ..checkpoint.source import read_config
from ..errors import InputError
from .optimizer import shard_like

FORMAT = 1
State = Mapping[str, Mapping[str, Tensor]]
"""The trainer's own tensors (not copies), by checkpoint subfolder and then by key."""


class RunFolder:
    """The output folder of a training run, with its description and its checkpoints."""

    def __init__(self, root: Path) -> None:
        self.root, self._checkpoints = root, root / "checkpoints"
        self._partial = self._checkpoints / ".partial"

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Lock the folder during the block, since two runs in one folder would mix their checkpoints."""
        with claimed(self.root, f"another run is training in {self.root}"):
            try:
                yield
            finally:
                shutil.rmtree(self._partial, ignore_errors=True)

    def check(self, description: Mapping[str, Any]) -> None:
        """Refuse a folder that holds anything but a run of this description."""
        path = self.root / "config.yaml"
        if not path.is_file():
            if self.root.exists() and any(not entry.name.startswith(".") for entry in self.root.iterdir()):
                raise InputError(f"{self.root} is neither empty nor a training run")
            return
        stored = read_config(path)
        if stored.get("format") != FORMAT or not isinstance(old := stored.get("train"), dict):
            raise InputError(f"{path} is not a training run of format {FORMAT}, so it cannot be resumed")
        changes = [f"{key} was {old.get(key)}, not {new}" for key, new in description.items() if old.get(key) != new]
        if changes:
            raise InputError(f"{self.root} holds another run: {'; '.join(changes)}")

    def begin(self, description: Mapping[str, Any]) -> None:
        """Write the run's description, and clean up after an earlier run that was killed while saving."""
        text = yaml.safe_dump({"format": FORMAT, "train": dict(description)})
        write_atomically(self.root / "config.yaml", text.encode())
        if self._partial.exists():
            shutil.rmtree(self._partial)
        self._write_latest_marker()

    def _write_latest_marker(self) -> None:
        if latest := self.latest():
            write_atomically(self._checkpoints / "latest_checkpoint.txt", f"{latest.name}\n".encode())

    def latest(self) -> Path | None:
        """Return the newest checkpoint folder, if any. A folder is named `iter_N` only once it is complete."""
        found = (path for path in self._checkpoints.glob("iter_*") if re.fullmatch(r"iter_\d{9}", path.name))
        return max(found, default=None)

    def save(self, step: int, state: State) -> Path:
        """Save `state` as the checkpoint of `step`, and return its folder. Every rank must call this."""
        folder = self._checkpoints / f"iter_{step:09d}"
        dist.barrier()
        for name, tensors in state.items():
            save_dcp(tensors, self._partial / name)
        if dist.get_rank() == 0:
            self._partial.rename(folder)
            self._write_latest_marker()
        dist.barrier()
        return folder


@torch.no_grad()
def load(folder: Path, state: State) -> None:
    """Copy a checkpoint into `state`, however many ranks saved it. `dcp.load` is not used, since it unpickles."""
    for name, tensors in state.items():
        contents = read_contents(folder / name)
        wanted = {key: torch.empty(x.shape, dtype=x.dtype, device="meta") for key, x in tensors.items()}
        if not (report := check_keys(wanted, contents)).ok:
            raise InputError(f"cannot resume from {folder / name}\n{report.text(limit=10)}")
        for key, tensor in tensors.items():
            tensor.copy_(shard_like(read_tensor(contents.entries[key]), tensor))
