"""Key coverage of a DCP checkpoint, beside loading it with `torch.distributed.checkpoint`."""

import warnings
from statistics import median

import torch
import torch.distributed.checkpoint as dcp

from cosmos_ref.checkpoint.names import Layout, stored_state
from cosmos_ref.checkpoint.source import find_checkpoint
from cosmos_ref.model.network import Cosmos3
from regression import check_keys

from .measuring import against, header, in_turn, row


def keys(bench):
    folder = bench.converted("dcp") / "model"
    with torch.device("meta"):
        state = stored_state(Cosmos3(find_checkpoint(bench.checkpoint).config).bfloat16(), Layout.DCP)
    allocated = {key: torch.zeros_like(like, device="cpu") for key, like in state.items()}

    def cover(_):
        report = check_keys(state, folder)
        assert report.ok and report.matched == len(state), str(report)

    def load(_):
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # That there is no process group.
            dcp.load(allocated, checkpoint_id=folder, no_dist=True)

    theirs, ours = (median(calls) for _, calls in in_turn({0: load, 1: cover}, bench.rounds, warm_up=True).values())
    header("Key coverage: seconds, with the files in the page cache", "Keys", "`dcp.load`", "`check_keys`", "Ratio")
    row(str(len(state)), f"{theirs:.3g}", f"{ours:.3g}", against(theirs / ours, 20))
