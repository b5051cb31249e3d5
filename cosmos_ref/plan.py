"""Everything that is decided before a weight is read: the samples to run, the parts to build and the mesh."""

import secrets
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from .checkpoint.source import DEFAULTS_FILE, Checkpoint, find_checkpoint, read_config
from .errors import InputError, explain
from .parallel.dims import ParallelDims
from .parts import Parts, is_reasoner_only, reasoner_only_overrides, why_absent
from .samples.actions import DOMAINS
from .samples.files import MAX_OUTPUTS, Invalid
from .samples.prompts import canvas_of
from .samples.schema import ACTION_MODES, VIDEO_MODES, Sample
from .samples.sizes import FRAMES_PER_LATENT
from .settings import Settings

EDGE_FRAMES = 121
"""The default length of a video from the Edge family."""
PIXELS_PER_TOKEN = 32
"""The side of the square of pixels that one vision token covers."""


@dataclass(frozen=True)
class Job:
    """One output to make. A sample with `num_outputs` of n becomes n jobs."""

    folder: Path
    """Where the output is written, relative to the run's output folder."""
    sample: Sample


@dataclass(frozen=True)
class Plan:
    """A run's settings, checkpoint, resolved samples, parts to build and parallel layout."""

    settings: Settings
    checkpoint: Checkpoint
    samples: tuple[Sample, ...]
    parts: Parts
    dims: ParallelDims
    skipped: tuple[Invalid, ...] = ()
    warnings: tuple[str, ...] = ()

    def jobs(self) -> Iterator[Job]:
        """Yield a job for each output. The outputs of one sample take consecutive seeds."""
        for sample in self.samples:
            assert sample.seed is not None
            for i in range(sample.num_outputs):
                folder = Path(sample.name, str(i) if sample.num_outputs > 1 else "")
                yield Job(folder, sample.model_copy(update={"seed": sample.seed + i, "num_outputs": 1}))

    def unused_modules(self) -> dict[str, list[str]]:
        """Return the submodules of the network and of the VAE that are built but that no sample uses."""
        generating = [sample for sample in self.samples if sample.model_mode != "reasoner"]
        needed = {
            "lm_head": len(generating) < len(self.samples),
            "action": any(sample.model_mode in ACTION_MODES for sample in generating),
            "sound": any(sample.enable_sound for sample in generating),
        }
        return {
            "network": [name for name, is_needed in needed.items() if generating and not is_needed],
            "vae": [] if any(sample.vision_path for sample in generating) else ["wan.encoder", "wan.quant_conv"],
        }

    def batches(self, replica: int = 0, replicas: int = 1) -> list[list[Job]]:
        """Return the jobs of one replica in order, in batches that fit the budget of samples or tokens.

        A job that exceeds the budget by itself gets a batch of its own.
        """
        budget = self.settings.max_model_len or self.settings.max_num_seqs or 1
        batches: list[list[Job]] = []
        used = budget  # Makes the first job open a batch.
        for job in islice(self.jobs(), replica, None, replicas):
            cost = _estimated_tokens(job.sample) if self.settings.max_model_len else 1
            if used + cost > budget:
                batches.append([])
                used = 0
            batches[-1].append(job)
            used += cost
        return batches


def _estimated_tokens(sample: Sample) -> int:
    """Estimate how many tokens a sample generates. Its prompt is not counted."""
    if sample.model_mode == "reasoner":
        return sample.max_new_tokens
    canvas = canvas_of(sample)
    rows, columns = (max(side // PIXELS_PER_TOKEN, 1) for side in canvas.size)
    return rows * columns * (1 + (canvas.frames - 1) // FRAMES_PER_LATENT)


def with_seeds(samples: Iterable[Sample]) -> list[Sample]:
    """Draw a random seed for each sample that has none. This is the only nondeterministic step of planning."""
    return [s if s.seed is not None else s.model_copy(update={"seed": secrets.randbelow(2**31)}) for s in samples]


def choose_parts(samples: Sequence[Sample], settings: Settings, checkpoint: Checkpoint) -> Parts:
    """Apply the overrides, and drop what only generation uses if the samples or the checkpoint have no use for it."""
    parts = Parts().overridden(settings.experiment_overrides)
    if (settings.prune and is_reasoner_only(samples)) or not checkpoint.has_generator:
        return replace(parts.overridden(reasoner_only_overrides()), include_video=False)
    return parts


def _checkpoint_defaults(mode: str, checkpoint: Checkpoint) -> dict[str, Any]:
    defaults: dict[str, Any] = {} if mode in ("image2image", "reasoner") else {"resolution": checkpoint.resolution}
    if checkpoint.config.is_nemotron and mode in VIDEO_MODES:
        defaults["num_frames"] = EDGE_FRAMES
    if checkpoint.own_folder and (path := checkpoint.own_folder / DEFAULTS_FILE).is_file():
        by_mode = read_config(path)
        for fields in (by_mode.get("all"), by_mode.get(mode)):
            if not isinstance(fields, dict | None):
                raise InputError(f"{path} must hold an object of fields for each mode")
            defaults |= fields or {}
    return defaults


def resolve(sample: Sample, checkpoint: Checkpoint) -> Sample:
    """Return the sample with the checkpoint's defaults filled in. Raise `InputError` if it cannot run the sample."""
    config, mode = checkpoint.config, sample.model_mode
    try:
        sample = sample.with_defaults(_checkpoint_defaults(mode, checkpoint))
    except ValidationError as error:
        raise InputError(f"{sample.name}: with the defaults of {checkpoint.name}: {explain(error)}") from None
    problem = None
    if mode != "reasoner" and not checkpoint.has_generator:
        problem = "holds the reasoner alone, and cannot generate images"
    elif sample.enable_sound and not config.sound_gen:
        problem = "has no sound heads, so enable_sound is not possible"
    elif mode in ACTION_MODES:
        domain = DOMAINS[sample.domain_name]
        if not config.action_gen:
            problem = f"has no action heads, so {mode} is not possible"
        elif domain.id >= config.num_embodiment_domains or (domain.width or 0) > (config.action_dim or 0):
            problem = f"has action heads that are too small for {sample.domain_name}"
    if problem:
        raise InputError(f"{sample.name}: {checkpoint.name} {problem}")
    if checkpoint.fixed_sigmas and mode != "reasoner":
        return sample.model_copy(update={"guidance": 1.0, "num_steps": len(checkpoint.fixed_sigmas)})
    return sample


def _check_parts(sample: Sample, parts: Parts) -> None:
    """Raise `InputError` if the sample needs a part that is left out."""
    needed = []
    if sample.model_mode != "reasoner":
        needed += ["include_gen_pathway", "vision_gen", "load_vision_tokenizer"]
    if sample.model_mode in ACTION_MODES:
        needed.append("action_gen")
    if sample.enable_sound:
        needed.append("sound_gen")
    if absent := [flag for flag in needed if flag in parts.dropped]:
        raise InputError(f"{sample.name}: {why_absent(absent[0])}")


def _parallel_dims(settings: Settings, checkpoint: Checkpoint, world_size: int) -> ParallelDims:
    """Return the parallel layout. If the flags do not fit the world size, the error names the nearest that works."""

    def attempt(world: int) -> ParallelDims:
        sizes = (settings.dp_shard_size, settings.dp_replicate_size, settings.cp_size, settings.cfgp_size)
        dims = ParallelDims.for_inference(world, settings.parallelism_preset, *sizes)
        if (heads := checkpoint.config.num_attention_heads) % dims.cp:
            raise InputError(f"cp {dims.cp} does not divide the model's {heads} query heads")
        if max(dims.dp_shard, dims.cp * dims.cfgp) % min(dims.dp_shard, dims.cp * dims.cfgp):
            raise InputError(
                f"neither of dp_shard {dims.dp_shard} and cp x cfgp {dims.cp * dims.cfgp} divides the other"
            )
        return dims

    try:
        return attempt(world_size)
    except InputError as error:
        candidates = range(max(settings.dp_shard_size, 1), 2 * world_size + 64)
        for other in sorted(candidates, key=lambda size: abs(size - world_size)):
            try:
                attempt(other)
            except InputError:
                continue
            raise InputError(f"{error}; these flags work with a world size of {other}") from None
        raise


def make_plan(samples: Sequence[Sample], settings: Settings, checkpoint: Checkpoint, world_size: int = 1) -> Plan:
    """Resolve the samples against the checkpoint, then choose the parts to build and the parallel layout."""
    if (outputs := sum(sample.num_outputs for sample in samples)) > MAX_OUTPUTS:
        raise InputError(f"the samples ask for {outputs} outputs; the limit is {MAX_OUTPUTS}")
    resolved, skipped = [], []
    for sample in samples:
        try:
            resolved.append(resolve(sample, checkpoint))
        except InputError as error:
            if not settings.skip_invalid_samples:
                raise
            skipped.append(Invalid(sample.name, str(error)))
    parts = choose_parts(resolved, settings, checkpoint)
    for sample in resolved:
        _check_parts(sample, parts)
    dims = _parallel_dims(settings, checkpoint, world_size)
    warnings = []
    if settings.compiles and max(dims.dp_shard, dims.cp) > 1:
        raise InputError("compiling needs whole towers on each rank; pass --dp-shard-size 1 --cp-size 1")
    if dims.cfgp > 1 and settings.use_batched_cfg:
        settings = settings.model_copy(update={"use_batched_cfg": False})
        warnings.append("--use-batched-cfg is off, because CFG parallelism is on; --cfgp-size 1 turns that off instead")
    return Plan(settings, checkpoint, tuple(resolved), parts, dims, tuple(skipped), tuple(warnings))


def plan_run(samples: Sequence[Sample], settings: Settings, world_size: int = 1) -> Plan:
    """Find the checkpoint, draw the missing seeds, and make the plan."""
    checkpoint = find_checkpoint(settings.checkpoint_path, settings.config_file)
    return make_plan(with_seeds(samples), settings, checkpoint, world_size)
