"""Reads text, JSON and YAML files, with errors that name the file."""

import json
from pathlib import Path
from typing import Any

import yaml

from ..errors import InputError

MAX_FILE_BYTES = 256 << 20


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
