import json
import math
import shutil

import av
import numpy as np
import pytest
import torch

from cosmos_ref.checkpoint.source import EMBEDDED, find_checkpoint
from cosmos_ref.cli import main
from cosmos_ref.errors import InputError, PrunedError
from cosmos_ref.guardrails import FACE_BLUR_WEIGHTS, load_guardrails
from cosmos_ref.guardrails.face_blur import anchors, find_faces, pixelate_
from tests.guarded import write_detector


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


@pytest.mark.parametrize(("shift", "count"), [(14.0, 1), (14.3, 2)])
def test_overlap_counts_both_end_pixels(shift, count):
    """Two boxes of 33 pixels overlap by 0.4 when one is shifted by 33 * 3 / 7 = 14.14."""
    offsets, logits = torch.zeros(len(anchors(64, 64)), 4), torch.tensor([[9.0, 0]]).repeat(len(anchors(64, 64)), 1)
    logits[[1, 3], 1] = torch.tensor([15.0, 14])
    offsets[3, 0] = (shift - 8) / 3.2
    assert len(find_faces(offsets, logits, 64, 64)) == count


def test_only_faces_of_twenty_pixels_are_pixelated():
    before = torch.rand(3, 64, 64, generator=torch.Generator().manual_seed(0))
    frame = before.clone()
    pixelate_(frame, [[-5, -5, 20, 25], [40, 40, 59, 63], [-90, -90, -30, -30]])
    assert len(frame[0, :25, :20].unique()) == 25
    frame[:, :25, :20] = before[:, :25, :20]
    assert torch.equal(frame, before)


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    return write_detector(shutil.copytree(EMBEDDED / "tiny-edge", tmp_path_factory.mktemp("guarded") / "checkpoint"))


def load(folder, device="cpu", include_video=True, offload=False):
    return load_guardrails(find_checkpoint(folder), torch.device(device), include_video=include_video, offload=offload)


def test_every_frame_is_blurred(guarded):
    pixels = torch.rand(3, 2, 64, 96, generator=torch.Generator().manual_seed(0))
    guardrails = load(guarded)
    assert sum(p.numel() for p in guardrails.parameters()) == 27_293_600
    blurred, ran = guardrails.filter_frames(pixels)
    assert ran == ["face_blur"]
    assert all(len(frame.unique()) < 200 for frame in blurred.unbind(1)) and len(pixels.unique()) > 30_000
    assert torch.equal(load(guarded, offload=True).filter_frames(pixels)[0], blurred)


@pytest.mark.parametrize(("offload", "home"), [(False, "meta"), (True, "cpu")])
def test_offloaded_weights_stay_on_the_host(guarded, offload, home):
    assert {t.device.type for t in load(guarded, "meta", offload=offload).state_dict().values()} == {home}


@pytest.mark.parametrize(("frames", "file"), [(1, "vision.jpg"), (5, "vision.mp4")])
def test_every_saved_frame_is_blurred_unless_it_is_turned_off(guarded, device, tmp_path, frames, file):
    def written(flag):
        """The record, and for each frame the typical step from a pixel to its neighbour."""
        fields = ["--prompt", "a", "--negative-prompt", "b", "--num-frames", frames, "--num-steps", 1, "--seed", 0]
        setup = ["--resolution", 64, "--checkpoint-path", guarded, "--device", device, "-o", tmp_path / flag, flag]
        assert main(["infer", *map(str, fields + setup)]) == 0
        with av.open(tmp_path / flag / "sample" / file) as container:
            grey = np.stack([frame.to_ndarray(format="gray") for frame in container.decode(video=0)]).astype(int)
        record = json.loads((tmp_path / flag / "sample/sample_outputs.json").read_bytes())
        return record, np.median(np.abs(np.diff(grey)), (1, 2))

    (on, smooth), (off, rough) = written("--guardrails"), written("--no-guardrails")
    assert len(smooth) == frames and smooth.max() <= 2 and rough.min() > 10, "a saved frame is not blurred"
    assert on["guardrails"] == ["blocklist", "face_blur"] and not off["guardrails"]
    assert on["md5"]["latents"] == off["md5"]["latents"] and on["md5"]["vision"] != off["md5"]["vision"]


def test_the_detector_sees_each_frame_as_bgr_less_its_mean(guarded):
    guardrails, seen = load(guarded), []
    guardrails.face_blur.network.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    guardrails.filter_frames(torch.tensor([1, 0.5, 0]).view(3, 1, 1, 1).expand(3, 1, 32, 40))
    assert seen[0].shape == (1, 3, 32, 40) and seen[0][0, :, 0, 0].tolist() == [0 - 104, 127 - 117, 255 - 123]


def test_include_video_drops_it_alone_and_no_frame_gets_past(guarded):
    guardrails = load(guarded, include_video=False)
    assert not list(guardrails.parameters())
    assert guardrails.check_text("a red circle") == ["blocklist"]
    with pytest.raises(PrunedError, match="include_video=False"):
        guardrails.filter_frames(torch.zeros(3, 1, 32, 32))


def test_the_load_is_strict(guarded, tmp_path):
    folder = shutil.copytree(guarded, tmp_path / "copy", ignore=shutil.ignore_patterns("*.pth"))
    with pytest.raises(InputError, match=r"(?s)--no-guardrails.*Resnet50_Final"):
        load(folder)
    state = torch.load(guarded / FACE_BLUR_WEIGHTS)["state_dict"]
    del state["module.body.conv1.weight"]
    torch.save(state, folder / FACE_BLUR_WEIGHTS)
    with pytest.raises(InputError, match=r"(?s)--no-guardrails.*body\.conv1"):
        load(folder)
