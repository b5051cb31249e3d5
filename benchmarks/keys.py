"""Compares the time to check a DCP checkpoint's keys with the time to load it with `torch.distributed.checkpoint`."""

import warnings
from statistics import median

import torch
import torch.distributed.checkpoint as dcp

from cosmos_ref.checkpoint.names import Layout, stored_state
from cosmos_ref.checkpoint.source import find_checkpoint
from cosmos_ref.model.network import Cosmos3
from regression import check_keys

from .measuring import OnStep, against, header, in_turn, row
from .models import Bench


def keys(bench: Bench) -> None:
    """Print the table of key coverage."""
    folder = bench.converted("dcp") / "model"
    with torch.device("meta"):
        state = stored_state(Cosmos3(find_checkpoint(bench.checkpoint).config).bfloat16(), Layout.DCP)
    allocated = {key: torch.zeros_like(like, device="cpu") for key, like in state.items()}

    def cover(_: OnStep) -> None:
        report = check_keys(state, folder)
        assert report.ok and report.matched == len(state), str(report)

    def load(_: OnStep) -> None:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # It warns that there is no process group.
            dcp.load(allocated, checkpoint_id=folder, no_dist=True)

    times = in_turn({"load": load, "cover": cover}, bench.rounds, warm_up=True)
    theirs, ours = median(times["load"].calls), median(times["cover"].calls)
    header("Key coverage: seconds, with the files in the page cache", "Keys", "`dcp.load`", "`check_keys`", "Ratio")
    row(str(len(state)), f"{theirs:.3g}", f"{ours:.3g}", against(theirs / ours, 20))
