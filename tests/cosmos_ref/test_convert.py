"""Conversions that are too slow for the gate."""

import pytest
from PIL import Image

from cosmos_ref.cli import main
from regression import digest
from tests.gate.test_convert_sources import TARGETS
from tests.support import FAMILIES, image, python, question, run


@pytest.fixture(scope="module")
def photo(tmp_path_factory):
    path = tmp_path_factory.mktemp("media") / "photo.png"
    Image.linear_gradient("L").resize((96, 64)).convert("RGB").save(path)
    return path


@pytest.mark.parametrize("name", FAMILIES)
def test_every_layout_gives_the_same_outputs(name, photo, tmp_path):
    samples = [question(vision_path=str(photo)), image(num_steps=1)]
    expected = [digest(run(sample, name, dtype="float32")) for sample in samples]
    for to in TARGETS:
        assert main(["convert", name, "--to", to, "-o", str(tmp_path / to)]) == 0
        count = 1 if to == "transformers" else 2
        assert [digest(run(sample, tmp_path / to, dtype="float32")) for sample in samples[:count]] == expected[:count]


def test_it_runs_with_no_gpu_and_no_rendezvous(tmp_path):
    """Even where a launcher's variables have been left set, with nobody to meet."""
    script = "import torch, cosmos_ref.cli; print(cosmos_ref.cli.main(), torch.distributed.is_initialized())"
    arguments = ("convert", "tiny-edge", "--to", "dcp", "-o", tmp_path)
    assert python("-c", script, *arguments, CUDA_VISIBLE_DEVICES="", RANK="1", WORLD_SIZE="2").endswith("0 False\n")
