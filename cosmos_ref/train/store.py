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
"""Folder -> key -> the live tensor."""


class RunFolder:
    def __init__(self, root: Path) -> None:
        self.root, self._checkpoints = root, root / "checkpoints"
        self._partial = self._checkpoints / ".partial"

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Two runs in one folder would mix their checkpoints."""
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
        if stored.get("format") != FORMAT or not isinstance(then := stored.get("train"), dict):
            raise InputError(f"{path} is not a training run of format {FORMAT}, so it cannot be resumed")
        if changes := [
            f"{key} was {then.get(key)}, not {now}" for key, now in description.items() if then.get(key) != now
        ]:
            raise InputError(f"{self.root} holds another run: {'; '.join(changes)}")

    def begin(self, description: Mapping[str, Any]) -> None:
        """Describe the run, and make good what a killed one left undone."""
        text = yaml.safe_dump({"format": FORMAT, "train": dict(description)})
        write_atomically(self.root / "config.yaml", text.encode())
        if self._partial.exists():
            shutil.rmtree(self._partial)
        self._name_the_latest()

    def _name_the_latest(self) -> None:
        if latest := self.latest():
            write_atomically(self._checkpoints / "latest_checkpoint.txt", f"{latest.name}\n".encode())

    def latest(self) -> Path | None:
        """A folder gets such a name only once it is complete."""
        found = (path for path in self._checkpoints.glob("iter_*") if re.fullmatch(r"iter_\d{9}", path.name))
        return max(found, default=None)

    def save(self, step: int, state: State) -> Path:
        """Called on every rank."""
        folder = self._checkpoints / f"iter_{step:09d}"
        dist.barrier()
        for name, tensors in state.items():
            save_dcp(tensors, self._partial / name)
        if dist.get_rank() == 0:
            self._partial.rename(folder)
            self._name_the_latest()
        dist.barrier()
        return folder


@torch.no_grad()
def load(folder: Path, state: State) -> None:
    """Fill the live tensors, however many ranks saved them. `dcp.load` is not used, since it unpickles."""
    for name, tensors in state.items():
        contents = read_contents(folder / name)
        wanted = {key: torch.empty(x.shape, dtype=x.dtype, device="meta") for key, x in tensors.items()}
        if not (report := check_keys(wanted, contents)).ok:
            raise InputError(f"cannot resume from {folder / name}\n{report.text(limit=10)}")
        for key, tensor in tensors.items():
            tensor.copy_(shard_like(read_tensor(contents.entries[key]), tensor))
