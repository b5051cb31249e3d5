"""What the tests of training share. As a module under torchrun, it makes several runs in one process group."""

import json
import sys
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import torch.distributed as dist

from cosmos_ref.train.data import WorldData
from cosmos_ref.train.settings import TrainSettings
from cosmos_ref.train.trainer import Trainer, train
from regression.checkpoint import read_contents
from regression.checkpoint.tensors import read_tensor

QUICK = {"checkpoint_path": "tiny-edge", "steps": 4, "warmup_steps": 2, "muon_rate": 0.01, "scenes": 1}
QUICK |= {"dtype": "float32", "device": "cpu"}


def stored(checkpoint):
    """Every tensor of a `checkpoints/iter_N`."""
    entries = ((part.name, read_contents(part).entries) for part in checkpoint.iterdir())
    return {f"{part}/{key}": read_tensor(entry) for part, each in entries for key, entry in each.items()}


def run(folder, twist=None, **changes):
    """With `idle`, a step only counts, so that what was loaded is saved again. With `alike`, ranks share a batch."""
    batch = WorldData.batch
    twists = {
        None: nullcontext(),
        "idle": patch.object(
            Trainer, "step", lambda trainer, _: trainer.state()["trainer"]["iteration"].add_(1) and {}
        ),
        "alike": patch.object(WorldData, "batch", lambda data, step, _, size: batch(data, step, 0, size)),
    }
    with twists[twist]:
        return train(TrainSettings(**QUICK | changes), Path(folder))


if __name__ == "__main__":
    dist.init_process_group("gloo")
    for fields in json.loads(sys.argv[1]):
        run(**fields)
    dist.destroy_process_group()
