"""Upstream's example samples give upstream's output layout."""

import hashlib

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file

from regression import digest
from tests.gate.test_infer_flags import record
from tests.support import DATA, python


def test_upstreams_examples_write_upstreams_layout(tmp_path):
    inputs = (DATA / "inputs/omni/t2i.json", DATA / "inputs/reasoner/reasoner.json")
    flags = ("--seed=0", "--debug", "--no-diffusion-cache", "--checkpoint-path=tiny-edge")  # pico draws it grey.
    python("-m", "cosmos_ref", "infer", "-i", *inputs, "-o", tmp_path, *flags)
    each = ("output.safetensors", "sample_args.json", "sample_outputs.json")
    assert {
        path.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("*") if path.is_file() and path.name != ".lock"
    } == {
        "console.log",
        "debug.log",
        *(f"t2i/{name}" for name in (*each, "vision.jpg")),
        *(f"reasoner/{name}" for name in (*each, "reasoner_text.txt")),
    }
    picture, tensors = record(tmp_path / "t2i"), load_file(tmp_path / "t2i/output.safetensors")
    assert (picture["status"], picture["seed"], picture["args"]["resolution"]) == ("success", 0, "256")
    assert picture["md5"] == {name: digest(tensors[name]) for name in ("latents", "vision")}
    assert tensors["latents"].shape == (1, 16, 1, 16, 16)
    jpeg = tmp_path / "t2i/vision.jpg"
    assert picture["file_md5"]["vision.jpg"] == hashlib.md5(jpeg.read_bytes()).hexdigest()
    shown = torch.from_numpy(np.array(Image.open(jpeg))).float().mean(-1) / 255
    assert torch.corrcoef(torch.stack((shown.flatten(), tensors["vision"].mean(0).flatten())))[0, 1] > 0.8
    text = (tmp_path / "reasoner/reasoner_text.txt").read_text("utf-8")
    assert text and record(tmp_path / "reasoner")["outputs"][0]["content"] == {"reasoner_text": text}
