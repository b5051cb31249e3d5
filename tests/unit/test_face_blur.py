import math
import shutil
from dataclasses import replace

import pytest
import torch

from cosmos_ref.checkpoint.source import EMBEDDED, find_checkpoint
from cosmos_ref.engine import Engine
from cosmos_ref.errors import InputError, PrunedError
from cosmos_ref.guardrails import FACE_BLUR_WEIGHTS, face_blur_weights
from cosmos_ref.guardrails.face_blur import FaceBlur, anchors, build_network, find_faces, pixelate_
from cosmos_ref.model.config import EDGE
from cosmos_ref.parts import Parts
from tests.support import engine_for, image, question, run


def test_anchors_go_by_level_row_column_and_size():
    grid = anchors(20, 33)
    assert len(grid) == 2 * (3 * 5 + 2 * 3 + 1 * 2)
    assert grid[[0, 1, 2, 10, 30, -1]].tolist() == [
        [4, 4, 16],
        [4, 4, 32],
        [12, 4, 16],
        [4, 12, 16],
        [8, 8, 64],
        [48, 16, 512],
    ]


def test_boxes_are_decoded_thresholded_and_suppressed():
    count = len(anchors(64, 64))
    offsets, logits = torch.zeros(count, 4), torch.tensor([[9.0, 0]]).repeat(count, 1)
    logits[[1, 3, 127, 60], 1] = torch.tensor([15, 14, 13, 9.8])  # The second overlaps the first; the last scores 0.69.
    offsets[127] = torch.tensor([2.6, 0, 5 * math.log(1.53), 0])
    assert find_faces(offsets, logits, 64, 64) == [[-12, -12, 20, 20], [43, 44, 92, 76]]


def test_only_faces_of_twenty_pixels_are_pixelated():
    before = torch.rand(3, 64, 64, generator=torch.Generator().manual_seed(0))
    frame = before.clone()
    pixelate_(frame, [[-5, -5, 20, 25], [40, 40, 59, 63], [-90, -90, -30, -30]])
    assert len(frame[0, :25, :20].unique()) == 25
    frame[:, :25, :20] = before[:, :25, :20]
    assert torch.equal(frame, before)


def test_full_size_checkpoints_fail_closed():
    with pytest.raises(InputError, match="--no-guardrails"):
        face_blur_weights(replace(find_checkpoint(), config=EDGE))


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    """A checkpoint with the real detector network, rigged to find a face at every anchor of side 256."""
    pytest.importorskip("retinaface.network", reason="NOT RUN: needs torchvision and retinaface-pytorch")
    folder = shutil.copytree(EMBEDDED / "tiny-edge", tmp_path_factory.mktemp("guarded") / "checkpoint")
    state = build_network().state_dict()
    for key, value in state.items():
        if "Head" in key:
            value.zero_()
    state["ClassHead.2.conv1x1.bias"][1] = 5
    (folder / FACE_BLUR_WEIGHTS).parent.mkdir()
    torch.save({"state_dict": {f"module.{key}": value for key, value in state.items()}}, folder / FACE_BLUR_WEIGHTS)
    return folder


def test_the_guardrail_runs_unless_turned_off(guarded):
    engine = engine_for([image()], guarded)
    assert sum(p.numel() for p in engine.face_blur.parameters()) == 27_293_600
    result, plain = engine.run(image()), run(image(), guarded, guardrails=False)
    assert result.guardrails == ["face_blur"]
    assert torch.equal(result.outputs["latents"], plain["latents"])
    assert len(result.outputs["vision"].unique()) < 1000 and not torch.equal(result.outputs["vision"], plain["vision"])


def test_include_video_drops_it_alone_and_no_frame_gets_past(guarded):
    assert not list(engine_for([question()], guarded).face_blur.parameters())
    engine = Engine(replace(engine_for([image()], guarded, guardrails=True).plan, parts=Parts(include_video=False)))
    assert {"generator", "vae"} <= set(engine.weights)
    with pytest.raises(PrunedError, match="include_video=False"):
        engine.run(image())


def test_the_load_is_strict(guarded, tmp_path):
    state = torch.load(guarded / FACE_BLUR_WEIGHTS)["state_dict"]
    del state["module.body.conv1.weight"]
    torch.save(state, tmp_path / "partial.pth")
    for name in ("partial.pth", "absent.pth"):
        with pytest.raises(InputError, match="--no-guardrails"):
            FaceBlur(tmp_path / name, torch.device("cpu"))
