"""Each mode that diffusers has, from raw media to pixels, sound and actions."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from diffusers import Cosmos3OmniPipeline
from diffusers.pipelines.cosmos import pipeline_cosmos3_omni as omni
from PIL import Image

from cosmos_ref.checkpoint.source import EMBEDDED
from tests import media
from tests.support import FAMILIES, relative_error, run

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm:FutureWarning")


@pytest.fixture
def oracle(monkeypatch):
    """diffusers, with upstream's noise, which restarts for each modality."""

    def noise(shape, **_):
        return torch.from_numpy(np.random.RandomState(0).standard_normal(shape)).float()

    def call(checkpoint, prompt, shift=10.0, **arguments):
        pipeline = Cosmos3OmniPipeline.from_pretrained(EMBEDDED / checkpoint, dtype=torch.float32)
        pipeline.scheduler.register_to_config(flow_shift=shift)
        pipeline.set_progress_bar_config(disable=True)
        settings = {"use_system_prompt": False, "add_resolution_template": False, "add_duration_template": False}
        return pipeline(prompt, num_inference_steps=3, output_type="pt", **settings, **arguments)

    monkeypatch.setattr(omni, "randn_tensor", noise)
    return call


def pictures(*shape):
    return [Image.fromarray(frame) for frame in media.frames(*shape)]


def close(actual, expected, record_property):
    assert expected.std() > 0.01
    record_property("error", error := relative_error(actual, expected))
    assert error < 1e-4


@pytest.mark.parametrize(
    ("checkpoint", "mode", "sound"),
    [(name, mode, False) for name in FAMILIES for mode in ("text2video", "image2video", "video2video")]
    + [("tiny-nano", "text2video", True), ("tiny-nano", "image2video", True)],
)
def test_video(oracle, sample_of, checkpoint, mode, sound, tmp_path, record_property):
    fields = {"enable_sound": sound, "num_frames": 13}
    given = {"image": pictures(1, 45, 70)[0]} if mode == "image2video" else {}
    if mode == "video2video":  # Of the target's size, since diffusers stretches where upstream crops.
        fields["vision_path"] = media.write_video(tmp_path / "clip.mp4", 9, 64, 96)
        given = {"video": pictures(9, 64, 96), "condition_video_keep": "last"}
    shape = "The video is 1.1 seconds long and is of 12 FPS. This video is of 64x96 resolution."
    given |= {"negative_prompt": f"blur. {shape}", "num_frames": 13, "height": 64, "width": 96, "fps": 12}
    expected = oracle(checkpoint, f"it moves. {shape}", guidance_scale=6, enable_sound=sound, **given)
    outputs = run(sample_of(mode, **fields), checkpoint, dtype="float32")
    close(outputs["vision"], expected.video.transpose(0, 1), record_property)
    if sound:
        close(outputs["sound"], expected.sound, record_property)


@pytest.mark.parametrize("mode", ["forward_dynamics", "inverse_dynamics", "wam"])
@pytest.mark.parametrize("checkpoint", FAMILIES)
def test_actions(oracle, sample_of, checkpoint, mode, tmp_path, record_property):
    """The clip is shorter than the chunk, and is padded to the canvas: by reflection, or for wam by its edge."""
    shape = (7, 48, 80) if mode == "wam" else (7, 112, 176)
    video = media.write_video(tmp_path / "clip.mp4", *shape)
    sample = sample_of(mode, vision_path=video, image_size=256, view_point="wrist_view")
    given = torch.tensor(json.loads(Path(sample.action_path).read_text())) if sample.action_path else None
    condition = omni.CosmosActionCondition(
        mode.replace("wam", "policy"), 8, "pusht", 256, given, video=pictures(*shape), view_point="wrist_view"
    )
    expected = oracle(checkpoint, "it moves", action=condition, fps=5, guidance_scale=sample.guidance)
    outputs = run(sample, checkpoint, dtype="float32")
    close(outputs["vision"], expected.video.transpose(0, 1), record_property)
    if mode == "forward_dynamics":
        assert "action" not in outputs
    else:
        close(outputs["action"], expected.action[0], record_property)
