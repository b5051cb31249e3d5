"""Reads sample files: JSON and YAML hold one sample, JSONL one for each line."""

import glob
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from ..errors import InputError, explain
from .schema import MEDIA_FIELDS, NEGATIVE_PROMPT_FILE, Sample, is_folder_name, mode_of, negative_prompt_in
from .text import parse, read_text


@dataclass(frozen=True)
class Invalid:
    """A sample that `skip_invalid` passed over."""

    name: str
    message: str


def _paths(patterns: Sequence[str | Path]) -> list[Path]:
    found = set()
    for pattern in (str(Path(pattern).expanduser()) for pattern in patterns):
        # Only * is special, so that brackets in a folder's name stay text.
        starred = "*".join(map(glob.escape, pattern.split("*")))
        matches = glob.glob(starred, recursive=True) if "*" in pattern else [pattern]  # noqa: PTH207
        if not matches:
            raise InputError(f"no file matches {pattern}")
        found |= {Path(match).parent.resolve() / Path(match).name for match in matches}
    return sorted(found)


def _records(path: Path) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """Where each sample is, its default name, and its fields."""
    kind = path.suffix.lower()
    if kind not in (".json", ".jsonl", ".yaml", ".yml"):
        raise InputError(f"{path}: a sample file must end in .json, .jsonl, .yaml or .yml")
    text = read_text(path)
    if kind != ".jsonl":
        yield str(path), path.stem, parse(text, str(path), is_yaml=kind != ".json")
        return
    lines = [(f"{path}:{number}", line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if not lines:
        raise InputError(f"{path} holds no sample")
    for index, (where, line) in enumerate(lines):
        yield where, f"{path.stem}_{index}", parse(line, where)


def _layer(fields: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """The fields that are set, with paths made absolute and the prompt files read."""
    layer = {name: value for name, value in fields.items() if value is not None}
    for name in ("prompt_path", "negative_prompt_file", "defaults_file", *MEDIA_FIELDS):
        if isinstance(layer.get(name), str | Path) and not (name in MEDIA_FIELDS and "://" in str(layer[name])):
            layer[name] = (folder / Path(layer[name]).expanduser()).absolute()
    if isinstance(layer.get("prompt_path"), Path) and "prompt" not in layer:
        layer["prompt"] = read_text(layer["prompt_path"]).strip()
    if isinstance(path := layer.get("negative_prompt_file"), Path):
        del layer["negative_prompt_file"]
        # A copy of upstream's defaults names its own file, which need not have been copied with it.
        path = NEGATIVE_PROMPT_FILE if path.name == NEGATIVE_PROMPT_FILE.name and not path.exists() else path
        layer.setdefault("negative_prompt", negative_prompt_in(path))
    return layer


def _sample(fields: dict[str, Any]) -> Sample:
    if not isinstance(path := fields.get("defaults_file"), Path):
        return Sample.model_validate(fields)
    del fields["defaults_file"]
    defaults = _layer(parse(read_text(path), str(path)), path.parent)
    defaults.pop("model_mode", None)  # As upstream has it, the sample alone decides its mode.
    return Sample.model_validate(defaults | {"model_mode": mode_of(fields)} | fields)


def load_samples(
    patterns: Sequence[str | Path], flags: Mapping[str, Any] | None = None, *, skip_invalid: bool = False
) -> tuple[list[Sample], list[Invalid]]:
    """The samples in these files and globs, sorted. `flags` override their fields, or alone make one sample."""
    overrides = _layer(flags or {}, Path.cwd())
    records = [(path.parent, *record) for path in _paths(patterns) for record in _records(path)]
    if not patterns:
        if not overrides.keys() & {"prompt", "vision_path"}:
            raise InputError("give sample files with -i, or a --prompt")
        moves = overrides.keys() & {"vision_path", "num_frames", "enable_sound"}
        records = [(Path.cwd(), "flags", "sample", {} if moves else {"model_mode": "text2image"})]
    samples, invalid = [], []
    for folder, where, name, fields in records:
        try:
            samples.append(_sample({"name": name, **_layer(fields, folder), **overrides}))
        except (ValidationError, InputError) as error:
            message = f"{where}: {explain(error) if isinstance(error, ValidationError) else error}"
            if not skip_invalid:
                raise InputError(message) from None
            usable = next(filter(is_folder_name, (fields.get("name"), name, "invalid")))
            invalid.append(Invalid(str(usable), message))
    return samples, invalid
