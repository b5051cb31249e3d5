"""What the tests of training share."""

import multiprocessing
from contextlib import nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import torch
import torch.distributed as dist

from cosmos_ref.train.data import WorldData
from cosmos_ref.train.settings import TrainSettings
from cosmos_ref.train.trainer import Trainer, train
from regression.checkpoint import read_contents
from regression.checkpoint.tensors import read_tensor

QUICK = {"checkpoint_path": "tiny-edge", "steps": 4, "warmup_steps": 2, "muon_rate": 0.01, "scenes": 4}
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
        "alike": patch.object(WorldData, "batch", lambda data, step, _: batch(data, step, 0)),
    }
    with twists[twist]:
        return train(TrainSettings(**QUICK | changes), Path(folder))


def _rank(rank, ranks, rendezvous, runs):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store=dist.FileStore(rendezvous, ranks), rank=rank, world_size=ranks)
    for fields in runs:
        run(**fields)
    dist.destroy_process_group()


def fork_server():
    """Processes are forked from a server that pays for the imports once."""
    models = [
        "diffusers.models.autoencoders.autoencoder_kl_wan",
        "transformers.models.cosmos3_edge.modeling_cosmos3_edge",
    ]
    multiprocessing.set_forkserver_preload([__name__, *models])
    return multiprocessing.get_context("forkserver")


def on_ranks(ranks, *runs):
    """Several runs in one process group."""
    method = fork_server().get_start_method()
    with TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(_rank, (ranks, f"{folder}/store", runs), ranks, start_method=method)
