"""Writes a network in the published layout."""

import json
from pathlib import Path
from typing import Any

from safetensors.torch import save_file

from ..errors import PrunedError
from ..model.network import Cosmos3
from ..model.pruned import Pruned
from .names import Layout, stored_state


def write_json(path: Path, fields: dict[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(fields, indent=2) + "\n", encoding="utf-8")


def export_transformer(model: Cosmos3, folder: Path, **extra_config: Any) -> None:
    """Write the `transformer/` folder of a pipeline."""
    if any(isinstance(part, Pruned) for part in model.children()):
        raise PrunedError(
            f"a model built with {', '.join(model.parts.dropped)} off lacks weights that its config declares"
        )
    write_json(folder / "config.json", model.config.export() | extra_config)
    save_file(stored_state(model, Layout.PUBLISHED), folder / "diffusion_pytorch_model.safetensors", {"format": "pt"})
