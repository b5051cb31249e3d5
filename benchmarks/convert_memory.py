"""Measures the peak memory of `cosmos-ref convert` on Edge with 2 and 14 layers. Needs Linux, and 8 GB of disk."""

import argparse
import shutil
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from cosmos_ref.checkpoint.export import write_json
from cosmos_ref.checkpoint.names import Layout, stored_state
from cosmos_ref.checkpoint.source import EMBEDDED, NETWORK_CONFIG
from cosmos_ref.convert.writers import Lazy, write_safetensors
from cosmos_ref.model.config import EDGE
from cosmos_ref.model.network import Cosmos3
from tests.support import python

CHILD = "import cosmos_ref.cli; assert not cosmos_ref.cli.main(); print(open('/proc/self/status').read())"


def build(folder: Path, layers: int) -> int:
    """Write Edge's network with this many layers and every weight 1, and return the weights' size in bytes."""
    config = EDGE.model_copy(update={"num_hidden_layers": layers})
    with torch.device("meta"):
        state = stored_state(Cosmos3(config).bfloat16(), Layout.PUBLISHED)
    shutil.copytree(EMBEDDED / "tiny-edge/text_tokenizer", folder / "text_tokenizer")
    write_json(folder / NETWORK_CONFIG, config.export())
    ones = {key: Lazy(like, partial(torch.ones_like, like, device="cpu")) for key, like in state.items()}
    write_safetensors(folder / "transformer", "diffusion_pytorch_model", ones)
    return sum(like.nbytes for like in state.values())


def main() -> None:
    argparse.ArgumentParser(prog="python -m benchmarks.convert_memory", description=__doc__).parse_args()
    for layers in (2, 14):
        with TemporaryDirectory() as scratch:
            last = Path(scratch) / "source"
            size = build(last, layers)
            for to in ("dcp", "export", "published", "transformers"):
                status = python("-c", CHILD, "convert", last, "--to", to, "-o", last.with_name(to))
                peak = int(status.partition("VmHWM:")[2].split()[0])
                print(f"{size / 2**30:.2f} GiB of weights, {last.name} to {to}: {peak / 2**20:.2f} GiB", flush=True)
                shutil.rmtree(last)
                last = last.with_name(to)


if __name__ == "__main__":
    main()
