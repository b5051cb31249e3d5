"""Compares the speed of denoising with that of diffusers, and batched guidance with sequential guidance."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, Any

import torch
from PIL import Image

from cosmos_ref import Engine, Sample, load
from cosmos_ref.model.attention import Branch
from cosmos_ref.model.network import Cosmos3
from cosmos_ref.samples.prompts import canvas_of, negative_prompt, positive_prompt
from tests import media
from tests.support import image

from .measuring import OnStep, against, header, in_turn, measure_gemm, row

if TYPE_CHECKING:
    from diffusers import Cosmos3OmniPipeline

    from .models import Bench

STEPS = 3


def pipeline_of(checkpoint: str | Path, device: str, compiles: bool = False) -> "Cosmos3OmniPipeline":
    """Load a checkpoint with diffusers, in bfloat16."""
    from diffusers import Cosmos3OmniPipeline

    pipeline = Cosmos3OmniPipeline.from_pretrained(checkpoint, dtype=torch.bfloat16).to(device)
    pipeline.set_progress_bar_config(disable=True)
    if compiles:
        pipeline.transformer.compile_repeated_blocks()
    return pipeline


def run_peer(pipeline: "Cosmos3OmniPipeline", sample: Sample, on_step: OnStep) -> None:
    """Run a sample through diffusers, with the same texts, sizes and media that our engine would use."""
    from diffusers.pipelines.cosmos.pipeline_cosmos3_omni import CosmosActionCondition

    canvas = canvas_of(sample)
    picture = Image.open(sample.vision_path) if sample.vision_path else None
    given: dict[str, Any]
    if sample.model_mode == "wam":
        action = ("policy", sample.action_chunk_size, sample.domain_name, int(sample.image_size))
        given = {"prompt": sample.prompt, "action": CosmosActionCondition(*action, None, video=[picture])}
    else:
        given = {"prompt": positive_prompt(sample, canvas), "negative_prompt": negative_prompt(sample, canvas)}
        given |= {"image": picture, "num_frames": canvas.frames, "height": canvas.size[0], "width": canvas.size[1]}
    given |= dict.fromkeys(("use_system_prompt", "add_resolution_template", "add_duration_template"), False)
    given |= {"num_inference_steps": sample.num_steps, "guidance_scale": sample.guidance, "fps": sample.fps}
    video = pipeline(**given, output_type="pt", callback_on_step_end=lambda *_: on_step() or {}).video
    assert video.shape == (canvas.frames, 3, *canvas.size), video.shape


def run_ours(engine: Engine, sample: Sample, on_step: OnStep) -> None:
    engine.run_batch([sample], on_step)


def count_flops(counts: list[int], model: Cosmos3, arguments: tuple[torch.Tensor, Sequence[Branch]]) -> None:
    """A forward pre-hook that appends each branch's FLOPs: those of the linear layers and attention's two products."""
    weights = sum(p.numel() for p in model.generator.parameters() if p.ndim == 2)
    width = model.config.num_hidden_layers * model.config.num_attention_heads * model.config.head_dim
    _, branches = arguments
    for branch in branches:
        keys = branch.length + branch.text.keys[0].shape[1]
        counts.append(branch.length * (2 * weights + 4 * width * keys))


def _work(bench: "Bench") -> Iterator[tuple[str, Sample, float, float | None]]:
    """Yield each row's name, sample, target speed-up over diffusers, and target share of the GEMM limit."""
    picture = str(media.write_image(bench.folder / "picture.png", 192, 320))
    still = partial(image, num_steps=STEPS)
    clip = partial(still, model_mode="image2video", vision_path=picture, resolution="256", num_frames=17)
    wam = still(model_mode="wam", vision_path=picture, domain_name="pusht", fps=5)
    yield "text2image, 256 tier", bench.with_length(still(resolution="256"), 2000), 15, None
    yield "text2image, 480 tier", bench.with_length(still(resolution="480"), 2000), 5, None
    yield "text2image, 480 tier", bench.with_length(still(resolution="480"), 30), 2, 0.75
    yield "image2video, 17 frames, 256 tier", clip(), 2, None
    yield "the same, no negative prompt", clip(negative_prompt=""), 2, None
    yield "wam, 16 actions, 256 tier", wam, 2, None
    if bench.device == "cuda":
        yield "image2video, 121 frames, 480 tier", clip(resolution="480", num_frames=121), 2, None


def generation(bench: "Bench") -> None:
    """Print the table of seconds a denoising step, for diffusers and for our engine."""
    work = [*_work(bench)]
    engines = bench.engines([sample for _, sample, *_ in work])
    peers = {"diffusers": pipeline_of(bench.checkpoint, bench.device)}
    if bench.compiles:
        peers["diffusers, compiled"] = pipeline_of(bench.checkpoint, bench.device, compiles=True)
    title = f"Generation: seconds a step, and in brackets for a whole call of {STEPS} steps"
    header(title, "Work", "Prompt and negative tokens", *peers, *engines, "Ratio a step", "Share of the GEMM limit")
    for name, sample, ratio, share in work:
        contenders = {kind: partial(run_peer, pipeline, sample) for kind, pipeline in peers.items()}
        contenders |= {kind: partial(run_ours, engine, sample) for kind, engine in engines.items()}
        limits: list[float] = []
        counts: list[int] = []
        with engines["ours"].model.register_forward_pre_hook(partial(count_flops, counts)):
            times = in_turn(contenders, bench.rounds, bench.compiles, partial(measure_gemm, bench.device, limits))
        rounds = bench.rounds + 1 if bench.compiles else bench.rounds  # The hook also sees the warm-up round.
        flops = sum(counts) / STEPS / rounds
        theirs = min(median(times[kind].steps) for kind in peers)
        ours = min(median(times[kind].steps) for kind in engines)
        branches = 1 if sample.guidance == 1 else 2
        tokens = ", ".join(str(len(ids)) for ids in bench.prompter(sample).ids[:branches])
        cells = (f"{median(steps):.3g} ({median(calls):.3g})" for steps, calls in times.values())
        used = f"{against(flops / ours / median(limits), share, '%')} of {median(limits) / 1e9:.0f} GFLOP/s"
        row(name, tokens, *cells, against(theirs / ours, ratio), used)


def cfg(bench: "Bench") -> None:
    """Print the table of seconds a step with sequential and with batched classifier-free guidance."""
    engine = load(bench.settings(), [image()])
    engine.components.vae.decode = lambda latents: latents  # Only the steps are timed.

    def run(sample: Sample, batched: bool, on_step: OnStep) -> None:
        # The pipeline reads its settings from the components' plan. Replacing that saves loading a second model.
        engine.components.plan = replace(engine.plan, settings=bench.settings(use_batched_cfg=batched))
        run_ours(engine, sample, on_step)

    header("Guidance: seconds a step", "text2image", "Tokens a branch", "Sequential", "Batched", "Gain")
    for tier in ("64", "256", "480", "720"):
        sample = image(resolution=tier, num_steps=STEPS)
        contenders = {"sequential": partial(run, sample, False), "batched": partial(run, sample, True)}
        times = in_turn(contenders, bench.rounds)
        apart, joined = median(times["sequential"].steps), median(times["batched"].steps)
        height, width = canvas_of(sample).size
        row(f"{tier} tier", str(height * width // 32**2), f"{apart:.3g}", f"{joined:.3g}", f"{apart / joined:.2f}x")
