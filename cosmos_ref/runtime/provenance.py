"""A result's provenance: the fields of its record that decide whether a rerun may keep it."""

from collections.abc import Sequence
from functools import cache
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import regression
from regression import digest
from regression.digest import dtype_name
from regression.outputs.decoding import file_md5
from regression.portable import VERSION

from ..plan import Job
from .engine import Engine

_LIBRARIES = ("av", "diffusers", "numba", "pillow", "tokenizers", "transformers")


def _source_digest(root: Path) -> str:
    return digest({path.relative_to(root).as_posix(): path.read_text(encoding="utf-8") for path in root.rglob("*.py")})


@cache
def code_identity() -> dict[str, str]:
    """Return a digest of the source of `cosmos_ref` and of `regression`, and the versions of their libraries."""
    roots = (Path(__file__).parents[1], Path(regression.__file__).parent)
    # CPU runs use numba if it is installed, and work without it.
    libraries = {name: version(name) for name in _LIBRARIES if name != "numba" or find_spec(name)}
    return {root.name: _source_digest(root) for root in roots} | libraries


def _setup(engine: Engine) -> dict[str, Any]:
    """Return the provenance that all jobs of a run share: its weights, settings and code."""
    settings, checkpoint, dims = engine.plan.settings, engine.plan.checkpoint, engine.plan.dims
    requested = settings.model_dump(mode="json", exclude={"resume", "keep_going", "skip_invalid_samples"})
    effective = {
        "checkpoint_path": checkpoint.name,
        "config_file": str(settings.config_file.expanduser().absolute()) if settings.config_file else None,
        "device": str(engine.device),
        "dtype": dtype_name(engine.model.embed_tokens.weight.dtype),
        **{f"{axis}_size": getattr(dims, axis) for axis in ("dp_shard", "dp_replicate", "cp", "cfgp")},
    }
    return {
        "weights": {
            "checkpoint": checkpoint.name,
            "revision": getattr(checkpoint.weights, "revision", None),
            "cast": settings.dtype,
            "md5": engine.weights | {"config": engine.components.config_digest},
        },
        "settings": requested | effective,
        "portable_version": VERSION if settings.numerics == "portable" else None,
        "pruned": engine.plan.parts.dropped,
        "code": code_identity(),
    }


def provenance(job: Job, batch: Sequence[Job], engine: Engine) -> dict[str, Any]:
    """Return the fields of a job's record that say what its outputs came from."""
    return {
        "seed": job.sample.seed,
        "input_md5": {name: file_md5(Path(media)) for name, media in job.sample.media.items()},
        "batch": [other.folder.as_posix() for other in batch],
        **_setup(engine),
        "environment": engine.environment(),
    }
