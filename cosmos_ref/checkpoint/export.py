"""Helpers for all code that writes a checkpoint, and the export of a network in the published layout."""

import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from safetensors.torch import save_file
from torch import Tensor

from regression._internal.files import partial_name

from ..errors import InputError, PrunedError
from ..model.network import Cosmos3
from ..model.pruned import Pruned
from .names import Layout, stored_state

UNIPC = {"_class_name": "UniPCMultistepScheduler", "prediction_type": "flow_prediction", "use_flow_sigmas": True}
"""The scheduler's config, for a checkpoint that is not distilled."""


def pipeline_index(has_sound: bool, **options: Any) -> dict[str, Any]:
    """Return the contents of `model_index.json`, which tells diffusers the class of each component."""
    return {
        "_class_name": "Cosmos3OmniPipeline",
        **options,
        "scheduler": ["diffusers", UNIPC["_class_name"]],
        "text_tokenizer": ["transformers", "PreTrainedTokenizerFast"],
        "transformer": ["diffusers", "Cosmos3OmniTransformer"],
        "vae": ["diffusers", "AutoencoderKLWan"],
    } | ({"sound_tokenizer": ["diffusers", "Cosmos3AVAEAudioTokenizer"]} if has_sound else {})


def write_json(path: Path, fields: dict[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(fields, indent=2) + "\n", encoding="utf-8")


@contextmanager
def claimed(folder: Path, refusal: str) -> Iterator[None]:
    """Lock `folder` against other processes. If one holds it already, raise `InputError` with the text `refusal`.

    The lock is released if its process dies.
    """
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / ".lock").acquire(timeout=0)
    except Timeout:
        raise InputError(refusal) from None
    with lock:
        yield


@contextmanager
def staged(output: Path) -> Iterator[Path]:
    """Yield an empty staging folder, and rename it to `output` if the block succeeds.

    A staging folder that a killed process left behind is replaced.
    """
    work = output.with_name(partial_name(output))
    with claimed(work, f"another process is writing {output}"):
        folder = work / "checkpoint"
        try:
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            yield folder
            for path in filter(Path.is_file, folder.rglob("*")):
                with path.open("r+b") as file:
                    os.fsync(file.fileno())
            if output.is_dir():
                output.rmdir()  # Fails, as the rename does, if something was put there meanwhile.
            folder.rename(output)
        finally:
            shutil.rmtree(folder, ignore_errors=True)  # First, while the lock file in `work` still exists.
            shutil.rmtree(work, ignore_errors=True)


def save_dcp(
    state: Mapping[str, Tensor], folder: Path, planner: Any = None, no_dist: bool = False, **writer_options: Any
) -> None:
    """Call `dcp.save`, but let a full disk raise `OSError` and Ctrl-C raise `KeyboardInterrupt`.

    `writer_options` are passed to `dcp.FileSystemWriter`.
    """
    import torch.distributed.checkpoint as dcp

    class Writer(dcp.FileSystemWriter):
        def write_data(self, plan: Any, planner: Any) -> Any:
            try:
                return super().write_data(plan, planner)
            except RuntimeError as error:  # `torch.save` fails again as it closes its archive, which hides the cause.
                if isinstance(error.__context__, OSError | KeyboardInterrupt):
                    raise error.__context__ from None
                raise

    try:
        dcp.save(dict(state), storage_writer=Writer(folder, **writer_options), planner=planner, no_dist=no_dist)
    except dcp.CheckpointException as error:  # It is a BaseException, which `except Exception` would miss.
        raise error.failures[min(error.failures)][0] from None


def export_transformer(model: Cosmos3, folder: Path, **extra_config: Any) -> None:
    """Write the `transformer/` folder of a pipeline."""
    if any(isinstance(part, Pruned) for part in model.children()):
        raise PrunedError(
            f"a model built with {', '.join(model.parts.dropped)} off lacks weights that its config declares"
        )
    write_json(folder / "config.json", model.config.export() | extra_config)
    save_file(stored_state(model, Layout.PUBLISHED), folder / "diffusion_pytorch_model.safetensors", {"format": "pt"})
