"""Reads sample files: JSON and YAML hold one sample, JSONL one for each line."""

import glob
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from ..errors import InputError, explain
from .schema import Sample, is_folder_name

MAX_FILE_BYTES = 256 << 20


@dataclass(frozen=True)
class Invalid:
    """A sample that `skip_invalid` passed over."""

    name: str
    message: str


def read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"{path} is larger than the limit of {MAX_FILE_BYTES >> 20} MiB")
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text (byte {error.start}); save it as UTF-8") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def _unique(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    fields: dict[Any, Any] = {}
    for name, value in pairs:
        if name in fields:
            raise ValueError(f"{name} is given twice")
        fields[name] = value
    return fields


class _YamlLoader(yaml.SafeLoader):
    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        _unique([(key.value, None) for key, _ in node.value if isinstance(key, yaml.ScalarNode)])
        return super().construct_mapping(node, deep)


def parse(text: str, where: str, is_yaml: bool = False) -> dict[str, Any]:
    try:
        fields = yaml.load(text, _YamlLoader) if is_yaml else json.loads(text, object_pairs_hook=_unique)
    except (ValueError, yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{where}: {error}") from None
    if not isinstance(fields, dict):
        raise InputError(f"{where}: expected an object of fields, found {type(fields).__name__}")
    return fields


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
    """The fields that are set, with the prompt file read."""
    layer = {name: value for name, value in fields.items() if value is not None}
    if isinstance(layer.get("prompt_path"), str | Path):
        layer["prompt_path"] = (folder / Path(layer["prompt_path"]).expanduser()).absolute()
        if "prompt" not in layer:
            layer["prompt"] = read_text(layer["prompt_path"]).strip()
    return layer


def load_samples(
    patterns: Sequence[str | Path], flags: Mapping[str, Any] | None = None, *, skip_invalid: bool = False
) -> tuple[list[Sample], list[Invalid]]:
    """The samples in these files and globs, sorted. `flags` override their fields, or alone make one sample."""
    overrides = _layer(flags or {}, Path.cwd())
    records = [(path.parent, *record) for path in _paths(patterns) for record in _records(path)]
    if not patterns:
        if "prompt" not in overrides:
            raise InputError("give sample files with -i, or a --prompt")
        records = [(Path.cwd(), "flags", "sample", {"model_mode": "text2image"})]
    samples, invalid = [], []
    for folder, where, name, fields in records:
        try:
            samples.append(Sample.model_validate({"name": name, **_layer(fields, folder), **overrides}))
        except (ValidationError, InputError) as error:
            message = f"{where}: {explain(error) if isinstance(error, ValidationError) else error}"
            if not skip_invalid:
                raise InputError(message) from None
            usable = next(filter(is_folder_name, (fields.get("name"), name, "invalid")))
            invalid.append(Invalid(str(usable), message))
    return samples, invalid
