"""A run's folder, in upstream's layout: `config.yaml` and `checkpoints/iter_N/{model,optim,scheduler,trainer}`."""

import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import yaml
from filelock import FileLock, Timeout
from torch import Tensor

from regression import check_keys
from regression.checkpoint import read_contents
from regression.checkpoint.tensors import read_tensor
from regression.files import write_atomically

from ..checkpoint.source import read_config
from ..errors import InputError
from .optimizer import shard_like

FORMAT = 1
State = Mapping[str, Mapping[str, Tensor]]
"""Folder -> key -> the live tensor."""


class RunFolder:
    def __init__(self, root: Path) -> None:
        self.root, self._checkpoints = root, root / "checkpoints"

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Two runs in one folder would mix their checkpoints."""
        self.root.mkdir(parents=True, exist_ok=True)
        try:
            held = FileLock(self.root / ".lock").acquire(timeout=0)
        except Timeout:
            raise InputError(f"another run is training in {self.root}") from None
        with held:
            yield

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

    def describe(self, description: Mapping[str, Any]) -> None:
        text = yaml.safe_dump({"format": FORMAT, "train": dict(description)})
        write_atomically(self.root / "config.yaml", text.encode())

    def latest(self) -> Path | None:
        """A folder gets such a name only once it is complete."""
        found = (path for path in self._checkpoints.glob("iter_*") if re.fullmatch(r"iter_\d{9}", path.name))
        return max(found, default=None)

    def save(self, step: int, state: State) -> Path:
        """Called on every rank."""
        folder = self._checkpoints / f"iter_{step:09d}"
        partial, first = folder.with_name(".partial"), dist.get_rank() == 0
        if first and partial.exists():
            shutil.rmtree(partial)
        dist.barrier()
        for name, tensors in state.items():
            dcp.save(dict(tensors), checkpoint_id=partial / name)
        if first:
            partial.rename(folder)
            write_atomically(self._checkpoints / "latest_checkpoint.txt", f"{folder.name}\n".encode())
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
