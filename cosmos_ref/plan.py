"""Everything that is decided before a weight is read: the samples to run, the parts to build and the mesh."""

import secrets
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from pydantic import ValidationError

from .checkpoint.source import Checkpoint
from .errors import InputError, explain
from .parallel.dims import ParallelDims
from .parts import Parts, is_reasoner_only, reasoner_only_overrides, why_absent
from .samples.schema import Sample
from .settings import Settings

_IMAGES_NEED = ("include_gen_pathway", "vision_gen", "load_vision_tokenizer")


@dataclass(frozen=True)
class Plan:
    settings: Settings
    checkpoint: Checkpoint
    samples: tuple[Sample, ...]
    parts: Parts
    dims: ParallelDims


def with_seeds(samples: Iterable[Sample]) -> list[Sample]:
    """Draw a seed for each sample that has none. It is the one step that is not a function of its input."""
    return [s if s.seed is not None else s.model_copy(update={"seed": secrets.randbelow(2**31)}) for s in samples]


def check_names(names: Iterable[str]) -> None:
    """Case is ignored, as some file systems ignore it."""
    if repeated := [name for name, count in Counter(name.casefold() for name in names).items() if count > 1]:
        raise InputError(f"several samples are named {repeated[0]!r}, and would overwrite each other")


def choose_parts(samples: Sequence[Sample], settings: Settings, checkpoint: Checkpoint) -> Parts:
    parts = Parts().overridden(settings.experiment_overrides)
    if (settings.prune and is_reasoner_only(samples)) or not checkpoint.has_generator:
        return replace(parts.overridden(reasoner_only_overrides()), include_video=False)
    return parts


def make_plan(samples: Sequence[Sample], settings: Settings, checkpoint: Checkpoint, world_size: int = 1) -> Plan:
    parts = choose_parts(samples, settings, checkpoint)
    resolved = []
    for sample in samples:
        if sample.model_mode != "reasoner":
            if not checkpoint.has_generator:
                raise InputError(
                    f"{sample.name}: {checkpoint.name} holds the reasoner alone, and cannot generate images"
                )
            if checkpoint.is_distilled:
                raise InputError(
                    f"{sample.name}: {checkpoint.name} needs the fixed-step sampler, which is not supported"
                )
            if absent := [flag for flag in _IMAGES_NEED if flag in parts.dropped]:
                raise InputError(f"{sample.name}: {why_absent(absent[0])}")
            try:
                sample = Sample.model_validate(
                    {**dict(sample), "resolution": sample.resolution or checkpoint.resolution}
                )
            except ValidationError as error:
                raise InputError(f"{checkpoint.name}: {explain(error)}") from None
        resolved.append(sample)
    if world_size > 1:
        raise InputError(f"running on {world_size} ranks is not supported; start one process")
    sizes = (settings.dp_shard_size, settings.dp_replicate_size, settings.cp_size, settings.cfgp_size)
    dims = ParallelDims.for_inference(world_size, settings.parallelism_preset, *sizes)
    return Plan(settings, checkpoint, tuple(resolved), parts, dims)
