"""Everything that is decided before a weight is read: the samples to run, the parts to build and the mesh."""

import secrets
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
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
PIXELS_PER_TOKEN = 32


@dataclass(frozen=True)
class Job:
    """One output."""

    folder: Path
    """Relative to the output folder."""
    sample: Sample


@dataclass(frozen=True)
class Plan:
    settings: Settings
    checkpoint: Checkpoint
    samples: tuple[Sample, ...]
    parts: Parts
    dims: ParallelDims
    skipped: tuple[Invalid, ...] = ()
    warnings: tuple[str, ...] = ()

    def jobs(self) -> Iterator[Job]:
        for sample in self.samples:
            assert sample.seed is not None
            for i in range(sample.num_outputs):
                folder = Path(sample.name, str(i) if sample.num_outputs > 1 else "")
                yield Job(folder, sample.model_copy(update={"seed": sample.seed + i, "num_outputs": 1}))

    def unused_modules(self) -> dict[str, list[str]]:
        """For the network and the VAE, the submodules that are built but that none of the samples reaches."""
        requests = [sample for sample in self.samples if sample.model_mode != "reasoner"]
        needed = {
            "lm_head": len(requests) < len(self.samples),
            "action": any(sample.model_mode in ACTION_MODES for sample in requests),
            "sound": any(sample.enable_sound for sample in requests),
        }
        return {
            "network": [name for name, is_needed in needed.items() if requests and not is_needed],
            "vae": [] if any(sample.vision_path for sample in requests) else ["wan.encoder", "wan.quant_conv"],
        }

    def batches(self, replica: int = 0, replicas: int = 1) -> list[list[Job]]:
        """One replica's jobs, in order, up to the budget in samples or tokens. One that exceeds it runs alone."""
        budget = self.settings.max_model_len or self.settings.max_num_seqs or 1
        batches: list[list[Job]] = []
        used = budget
        for job in islice(self.jobs(), replica, None, replicas):
            cost = _tokens(job.sample) if self.settings.max_model_len else 1
            if used + cost > budget:
                batches.append([])
                used = 0
            batches[-1].append(job)
            used += cost
        return batches


def _tokens(sample: Sample) -> int:
    """An estimate, which leaves out the prompt."""
    if sample.model_mode == "reasoner":
        return sample.max_new_tokens
    canvas = canvas_of(sample)
    rows, columns = (max(side // PIXELS_PER_TOKEN, 1) for side in canvas.size)
    return rows * columns * (1 + (canvas.frames - 1) // FRAMES_PER_LATENT)


def with_seeds(samples: Iterable[Sample]) -> list[Sample]:
    """Draw a seed for each sample that has none. It is the one step that is not a function of its input."""
    return [s if s.seed is not None else s.model_copy(update={"seed": secrets.randbelow(2**31)}) for s in samples]


def choose_parts(samples: Sequence[Sample], settings: Settings, checkpoint: Checkpoint) -> Parts:
    parts = Parts().overridden(settings.experiment_overrides)
    if (settings.prune and is_reasoner_only(samples)) or not checkpoint.has_generator:
        return replace(parts.overridden(reasoner_only_overrides()), include_video=False)
    return parts


def _checkpoint_defaults(mode: str, checkpoint: Checkpoint) -> dict[str, Any]:
    defaults: dict[str, Any] = {} if mode in ("image2image", "reasoner") else {"resolution": checkpoint.resolution}
    if checkpoint.config.is_nemotron and mode in VIDEO_MODES:
        defaults["num_frames"] = EDGE_FRAMES
    if checkpoint.own_folder and (path := checkpoint.own_folder / DEFAULTS_FILE).is_file():
        for layer in map(read_config(path).get, ("all", mode)):
            if not isinstance(layer, dict | None):
                raise InputError(f"{path} must hold an object of fields for each mode")
            defaults |= layer or {}
    return defaults


def resolve(sample: Sample, checkpoint: Checkpoint) -> Sample:
    """The sample with the checkpoint's defaults, if the checkpoint can run it."""
    config, mode = checkpoint.config, sample.model_mode
    try:
        sample = sample.with_defaults(_checkpoint_defaults(mode, checkpoint))
    except ValidationError as error:
        raise InputError(f"{sample.name}: with the defaults of {checkpoint.name}: {explain(error)}") from None
    lack = None
    if mode != "reasoner" and not checkpoint.has_generator:
        lack = "holds the reasoner alone, and cannot generate images"
    elif sample.enable_sound and not config.sound_gen:
        lack = "has no sound heads, so enable_sound is not possible"
    elif mode in ACTION_MODES:
        domain = DOMAINS[sample.domain_name]
        if not config.action_gen:
            lack = f"has no action heads, so {mode} is not possible"
        elif domain.id >= config.num_embodiment_domains or (domain.width or 0) > (config.action_dim or 0):
            lack = f"has action heads that are too small for {sample.domain_name}"
    if lack:
        raise InputError(f"{sample.name}: {checkpoint.name} {lack}")
    if checkpoint.fixed_sigmas and mode != "reasoner":
        return sample.model_copy(update={"guidance": 1.0, "num_steps": len(checkpoint.fixed_sigmas)})
    return sample


def _check_parts(sample: Sample, parts: Parts) -> None:
    needed = ["include_gen_pathway", "vision_gen", "load_vision_tokenizer"] * (sample.model_mode != "reasoner")
    needed += ["action_gen"] * (sample.model_mode in ACTION_MODES) + ["sound_gen"] * sample.enable_sound
    if absent := [flag for flag in needed if flag in parts.dropped]:
        raise InputError(f"{sample.name}: {why_absent(absent[0])}")


def _dims(settings: Settings, checkpoint: Checkpoint, world_size: int) -> ParallelDims:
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
        for other in sorted(
            range(max(settings.dp_shard_size, 1), 2 * world_size + 64), key=lambda n: abs(n - world_size)
        ):
            with suppress(InputError):
                attempt(other)
                break
        else:
            raise
        raise InputError(f"{error}; these flags work with a world size of {other}") from None


def make_plan(samples: Sequence[Sample], settings: Settings, checkpoint: Checkpoint, world_size: int = 1) -> Plan:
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
    dims, warnings = _dims(settings, checkpoint, world_size), []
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
