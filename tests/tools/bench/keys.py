"""Key coverage of an Edge DCP, against loading it with `torch.distributed.checkpoint`. Needs 8 GiB of memory."""

import statistics
import time
import warnings
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp

from cosmos_ref.checkpoint.names import Layout, stored_state
from cosmos_ref.model.config import EDGE
from cosmos_ref.model.network import Cosmos3
from regression import check_keys

ROUNDS = 3


def measure(dcp_folder: Path) -> tuple[float, float]:
    """The median seconds of `check_keys` and of `dcp.load`. `dcp_folder` is the one that holds `.metadata`."""
    with torch.device("meta"):
        state = stored_state(Cosmos3(EDGE).bfloat16(), Layout.DCP)
    allocated = {key: torch.zeros_like(like, device="cpu") for key, like in state.items()}
    ours, peer = [], []
    for _ in range(1 + ROUNDS):  # The first round fills the page cache and makes the late imports, and is not counted.
        start = time.perf_counter()
        report = check_keys(state, dcp_folder)
        ours.append(time.perf_counter() - start)
        assert report.ok and report.matched == len(state), str(report)
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # That there is no process group.
            start = time.perf_counter()
            dcp.load(allocated, checkpoint_id=dcp_folder, no_dist=True)
            peer.append(time.perf_counter() - start)
    return statistics.median(ours[1:]), statistics.median(peer[1:])
