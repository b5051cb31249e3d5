"""A run's folder, in upstream's layout: `config.yaml` and `checkpoints/iter_N/{model,optim,scheduler,trainer}`."""

import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import yaml
from torch import Tensor

from regression import check_keys
from regression.checkpoint import read_contents
from regression.checkpoint.tensors import read_tensor

from ..checkpoint.source import read_config
from ..errors import InputError
from .optimizer import shard_like

FORMAT = 1
State = Mapping[str, Mapping[str, Tensor]]
"""Folder -> key -> the live tensor."""


def _write_whole(path: Path, text: str) -> None:
    partial = path.with_name(f".partial-{path.name}")
    partial.write_text(text, encoding="utf-8")
    partial.replace(path)


class RunFolder:
    def __init__(self, root: Path) -> None:
        self.root, self._checkpoints = root, root / "checkpoints"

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
        self.root.mkdir(parents=True, exist_ok=True)
        _write_whole(self.root / "config.yaml", yaml.safe_dump({"format": FORMAT, "train": dict(description)}))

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
            _write_whole(self._checkpoints / "latest_checkpoint.txt", f"{folder.name}\n")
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
