import numpy as np
import pytest
import torch
from diffusers import Cosmos3OmniPipeline, UniPCMultistepScheduler

from cosmos_ref.checkpoint.source import EMBEDDED
from cosmos_ref.generate import unipc
from tests.parity.conftest import make_pipeline
from tests.support import FAMILIES, engine_for, image, relative_error, run, solve


def oracle(pipeline, height, width, steps=4, guidance=4.0, output_type="latent"):
    """diffusers, given upstream's prompts and noise."""
    pipeline.set_progress_bar_config(disable=True)
    shape = (1, pipeline.vae.config.z_dim, 1, height // 16, width // 16)
    size = f"This image is of {height}x{width} resolution."
    return pipeline(
        f"a red circle. {size}",
        negative_prompt=size,
        num_frames=1,
        height=height,
        width=width,
        num_inference_steps=steps,
        guidance_scale=guidance,
        latents=torch.from_numpy(np.random.RandomState(0).standard_normal(shape)).float(),
        use_system_prompt=False,
        add_resolution_template=False,
        add_duration_template=False,
        output_type=output_type,
    ).video


CASES = {
    "plain": ({}, {"resolution": "256", "aspect_ratio": "4,3", "num_steps": 8}, (256, 320)),
    "odd-latent": ({}, {"resolution": "720", "aspect_ratio": "9,16", "num_steps": 2, "guidance": 1}, (1280, 720)),
    "other-config": (
        {
            "attention_bias": True,
            "unified_3d_mrope_reset_spatial_ids": False,
            "enable_fps_modulation": False,
            "unified_3d_mrope_temporal_modality_margin": 7,
            "latent_patch_size": 1,
            "patch_latent_dim": 6,
        },
        {"resolution": "256"},
        (256, 256),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_latents_match(family, case, tmp_path, record_property):
    config, fields, size = CASES[case]
    pipeline, sample = make_pipeline(family, **config), image(**fields)
    pipeline.save_pretrained(tmp_path, max_shard_size="200KB")
    expected = oracle(pipeline, *size, sample.num_steps, sample.guidance)
    for batched in (False, True):
        error = relative_error(run(sample, tmp_path, use_batched_cfg=batched)["latents"], expected)
        record_property("error", error)
        assert error < 1e-4


@pytest.mark.parametrize("checkpoint", FAMILIES)
@pytest.mark.parametrize("numerics", ["native", "portable"])
def test_diffusers_loads_the_embedded_checkpoints_and_draws_the_same_pixels(checkpoint, numerics):
    pipeline = Cosmos3OmniPipeline.from_pretrained(EMBEDDED / checkpoint, dtype=torch.float32)
    expected = oracle(pipeline, 256, 256, output_type="pt").transpose(0, 1)
    assert expected.std() > 0.05
    assert relative_error(run(image(), checkpoint, dtype="float32", numerics=numerics)["vision"], expected) < 1e-4


def test_a_float32_time_embedder_among_bfloat16_weights_is_not_narrowed(tmp_path):
    pipeline = make_pipeline("edge")
    kept = pipeline.transformer.time_embedder.linear_1.weight.clone()
    for name, parameter in pipeline.transformer.named_parameters():
        parameter.data = parameter.data if "time_embedder" in name else parameter.data.bfloat16()
    pipeline.save_pretrained(tmp_path)
    model = engine_for([image()], tmp_path).model
    assert model.lm_head.weight.dtype is torch.bfloat16
    assert torch.equal(model.vision.time_embedder.linear_1.weight, kept)


def test_sampler_matches_at_200_steps():
    def velocity(x, _):
        return torch.sin(3 * x) + 0.5

    scheduler = UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=10.0)
    scheduler.set_timesteps(200, sigmas=np.linspace(0.999, 0, 201)[:-1])
    scheduler.set_begin_index(0)  # Otherwise it looks its place up by timestep, and the first two are equal.
    x = start = torch.linspace(-1, 1, 6)[None]
    for timestep in scheduler.timesteps:
        x = scheduler.step(velocity(x, timestep), timestep, x).prev_sample
    assert relative_error(solve(unipc.steps(start, unipc.make_schedule(200, 10)), velocity), x) < 1e-5
