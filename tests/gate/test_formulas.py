"""What no library does as upstream does it, against the formulas."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms import functional as TF

from cosmos_ref import Sample
from cosmos_ref.generate import conditioning, diffusion, fixed_step
from cosmos_ref.generate.diffusion_cache import DiffusionCache, indicator
from cosmos_ref.generate.packing import Item, positions_of
from cosmos_ref.model.config import EDGE
from cosmos_ref.samples.actions import DOMAINS
from cosmos_ref.samples.prompts import Canvas, canvas_of, negative_prompt, positive_prompt
from cosmos_ref.samples.sizes import action_canvas, edit_size
from regression import digest
from tests import media
from tests.support import SIGMAS, distilled, engine_for, image, relative_error, run, solve, table


@pytest.fixture
def embedded(monkeypatch):
    """The (items, latents, timestep) of each step."""
    seen, embed = [], diffusion.embed
    monkeypatch.setattr(diffusion, "embed", lambda model, *rest: seen.append(rest) or embed(model, *rest))
    return seen


def test_domains_are_upstreams():
    rows = [row for row in table("action_domains.tsv") if row["domain"] != "no_action"]
    assert {r["domain"]: (int(r["id"]), int(r["raw_width"].replace("-", "0")) or None) for r in rows} == DOMAINS


def test_defaults_by_mode_and_checkpoint():
    clip = Sample(prompt="a")
    assert (clip.model_mode, clip.num_steps, clip.guidance, clip.shift, clip.num_frames) == (
        "text2video",
        35,
        6,
        10,
        189,
    )
    assert isinstance(json.loads(clip.negative_prompt), dict) and "\n" not in clip.negative_prompt
    assert clip.with_defaults({"num_frames": 121}).num_frames == 121
    assert [Sample(num_frames=n).with_defaults({"num_frames": 121}).num_frames for n in (2, 24, 25)] == [5, 25, 25]


def test_sizes():
    assert [edit_size(size) for size in ((45, 70), (3000, 100))] == [(320, 512), (512, 32)]
    assert [action_canvas("480", size) for size in ((720, 1280), (300, 200))] == [
        ("16,9", (480, 832)),
        ("2,3", (768, 512)),
    ]


def test_prompts_of_video_and_actions(sample_of):
    clip, canvas = Sample(prompt='{"fps": 1, "a": 2}', fps=10), Canvas(29, (480, 832), "16,9")
    expected = {"fps": 10.0, "a": 2, "duration": "2s", "resolution": {"H": 480, "W": 832}, "aspect_ratio": "16,9"}
    assert positive_prompt(clip, canvas) == json.dumps(expected)
    assert negative_prompt(clip, canvas).endswith(
        "}. The video is 2.9 seconds long and is of 10 FPS. This video is of 480x832 resolution."
    )
    action = sample_of("wam", prompt=" ")
    assert positive_prompt(action, canvas_of(action)) == negative_prompt(action, canvas_of(action)) == ""


def test_resizing_equals_torchvisions():
    frames = media.frames(2, 45, 131)
    source = torch.from_numpy(frames).permute(0, 3, 1, 2)
    assert torch.equal(
        conditioning.cover(frames, (64, 96)), TF.center_crop(TF.resize(source.float(), [64, 187]), [64, 96])
    )
    padded, content = conditioning.fit(frames, (64, 96))
    shrunk = TF.resize(source, [33, 96], TF.InterpolationMode.BICUBIC)
    assert content == (33, 96) and torch.equal(padded, TF.pad(shrunk, [0, 0, 0, 31], padding_mode="reflect").float())


def test_a_second_clip_follows_the_first_and_sound_runs_beside_it():
    clip = Item("vision", torch.zeros(1, 4, 2, 3, 2), patch=2)
    sound = Item("sound", torch.zeros(1, 4, 2, 1, 1))
    assert (positions_of([clip, clip, sound], EDGE, 7, fps=16) - torch.tensor([15007, 0, 0]))[1::2].tolist() == [
        [0, 1, 0],
        [1.5, 1, 0],
        [3, 1, 0],
        [4.5, 1, 0],
        [pytest.approx(24 / 25, abs=1e-3), 0, 0],
    ]


def test_editing_keeps_the_source_clean_and_draws_a_second_image(sample_of, embedded):
    sample = sample_of("image2image", resolution=None, aspect_ratio=None, num_steps=2)
    engine = engine_for([sample], dtype="float32")
    outputs = engine.run(sample).outputs
    resized = Image.open(sample.vision_path).resize((512, 320), Image.LANCZOS)
    source = engine.components.vae.encode(torch.from_numpy(np.array(resized)).permute(2, 0, 1)[:, None] / 127.5 - 1)
    for items, latents, _ in embedded:
        assert [bool(item.noisy.any()) for item in items] == [False, True]
        assert relative_error(latents[0], source) < 1e-5
    assert torch.equal(embedded[0][1][1], diffusion.initial_noise(source.shape, 0))
    assert outputs["vision"].shape == (3, 1, 320, 512) and relative_error(outputs["latents"], source) > 0.1
    text = engine.components.prompter.tokenizer.inner.decode(engine.components.prompter(sample).ids[1])
    assert text.startswith("<|im_start|>system\nYou are a helpful assistant who will edit images based on the user's")


def test_a_given_sound_stays_clean_and_steers_the_video(sample_of, embedded, tmp_path):
    sample = sample_of("audio_image2video")
    engine = engine_for([sample], "tiny-nano", dtype="float32")
    outputs = engine.run(sample).outputs
    pcm = np.frombuffer(Path(sample.sound_path).read_bytes()[44:], "<i2").reshape(-1, 2).T
    sound = torch.nn.functional.pad(torch.tensor(pcm / 32768).float(), (0, 14400 - 9000))
    expected = engine.components.sound_tokenizer.inner.encode(sound[None]).latent_dist.sample(
        torch.Generator().manual_seed(0)
    )
    assert expected.shape == (1, 64, 8) and relative_error(outputs["sound_latents"], expected[0]) < 1e-5
    assert not embedded[0][0][1].noisy_tokens.any()
    other = sample_of("audio_image2video", sound_path=media.write_sound(tmp_path / "b.wav", 4000, 22050, 1))
    assert relative_error(engine.run(other).outputs["latents"], outputs["latents"]) > 1e-3


def test_the_fixed_step_sampler():
    start, noisy = torch.linspace(-1, 1, 6), torch.arange(6) > 1
    x = start
    for i, (sigma, following) in enumerate(zip(SIGMAS, [*SIGMAS[1:], 0], strict=True)):
        clean = x - sigma * (torch.sin(3 * x) + sigma)
        x = (1 - following) * clean + following * torch.randn(6, generator=torch.Generator().manual_seed(5 + i))
        x[:2] = start[:2]
    steps = fixed_step.steps(start, fixed_step.make_schedule(SIGMAS), noisy, 5)
    torch.testing.assert_close(solve(steps, lambda x, timestep: torch.sin(3 * x) + timestep / 1000), x)


def test_a_distilled_checkpoint_takes_its_own_steps_with_no_guidance(tmp_path, embedded):
    result = engine_for([image()], distilled("tiny-edge", tmp_path)).run(image(num_steps=9))
    assert [timestep for _, _, timestep in embedded] == [1000 * sigma for sigma in SIGMAS]
    assert (result.sample.guidance, result.sample.num_steps) == (1, 4)


@pytest.mark.parametrize("timestep", [999, 400, 0.5])
def test_the_caches_indicator_is_the_spectral_filter(timestep):
    latent = torch.randn(1, 2, 3, 8, 5, generator=torch.Generator().manual_seed(0))
    b = timestep / 1000 if timestep > 1 else timestep
    powers = torch.meshgrid(*(1 / (torch.fft.fftfreq(n).double().abs() ** 3 + 1e-16) for n in (3, 8, 5)), indexing="ij")
    gain = math.prod((1 - b) * s / ((1 - b) ** 2 * s + b**2 + 1e-16) for s in powers)
    expected = torch.fft.ifftn(torch.fft.fftn(latent.double(), dim=(2, 3, 4)) * gain / gain.mean(), dim=(2, 3, 4)).real
    assert relative_error(indicator(latent, timestep), expected) < 1e-5


def test_the_cache_accumulates_drift_and_extrapolates():
    cache = DiffusionCache(threshold=0.25, order=2)
    skips = [cache.can_skip(torch.tensor(1.1**step), is_last=step == 5) for step in range(6)]
    assert skips == [False, True, True, False, True, False]
    for step, value in ((0, 99), (1, 1), (2, 4), (5, 25)):
        cache.store(step, torch.tensor(value))
    assert float(cache.residual(7)) == pytest.approx(49)


def test_the_cache_is_off_by_default_and_skips_forwards_when_on(sample_of):
    def traced(sample, **settings):
        engine, calls = engine_for([sample], dtype="float32", **settings), []
        engine.model.generator.register_forward_hook(lambda *_: calls.append(1))
        return engine.run(sample).outputs["latents"], len(calls)

    sample = image(num_steps=30, resolution="64")
    (exact, full), (rough, fewer) = traced(sample), traced(sample, diffusion_cache=True)
    assert full == 60 > fewer and 0 < relative_error(rough, exact) < 0.5
    assert torch.equal(traced(sample, diffusion_cache=True, diffusion_cache_thresh=0)[0], exact)
    inverse = sample_of("inverse_dynamics", num_steps=9)
    assert digest(run(inverse, diffusion_cache=True)) == digest(run(inverse))


def test_the_cache_watches_a_clip_with_one_frame_left_to_generate(sample_of):
    sample = sample_of(
        "video2video",
        resolution="64",
        aspect_ratio="1,1",
        num_frames=9,
        condition_frame_indexes_vision=[0, 1],
        num_steps=12,
    )
    assert digest(run(sample, diffusion_cache=True, diffusion_cache_thresh=10)) != digest(run(sample))
