"""Reads text, JSON and YAML files, with errors that name the file."""

import json
import re
from pathlib import Path
from typing import Any

import yaml

from .errors import InputError

MAX_FILE_BYTES = 256 << 20
MAX_JSON_CHARACTERS, MAX_YAML_CHARACTERS = 16 << 20, 1 << 20
"""Limits on the text of one object, which takes many times as much memory once it is parsed."""
MAX_DEPTH = 64


def read_text(path: Path, limit: int = MAX_FILE_BYTES) -> str:
    """Read a regular UTF-8 file of at most `limit` bytes, or raise `InputError`."""
    try:
        if path.stat().st_size > limit:
            raise InputError(f"{path} is larger than the limit of {limit >> 20} MiB")
        if not path.is_file():  # A device or a pipe has no size, and may never end.
            raise InputError(f"{path} is not a file")
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text (byte {error.start}); save it as UTF-8") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def _without_duplicates(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    fields: dict[Any, Any] = {}
    for name, value in pairs:
        if name in fields:
            raise ValueError(f"{name} is given twice")
        fields[name] = value
    return fields


class _YamlLoader(yaml.SafeLoader):
    """A safe loader that also refuses duplicate keys, and aliases that expand too far."""

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Track each node's size with aliases expanded, since a few lines of them can stand for gigabytes."""
        is_alias = self.check_event(yaml.AliasEvent)
        node: Any = super().compose_node(parent, index)
        if not is_alias:
            if isinstance(node, yaml.MappingNode):
                content_size = sum(key.size + value.size for key, value in node.value)
            elif isinstance(node, yaml.SequenceNode):
                content_size = sum(item.size for item in node.value)
            else:
                content_size = len(node.value)
            node.size = 1 + content_size
        # An alias to a node that contains it has no size yet, and would expand without end.
        if getattr(node, "size", None) is None or node.size > 2 * MAX_YAML_CHARACTERS:
            raise ValueError(f"its aliases expand past the limit of {MAX_YAML_CHARACTERS} characters")
        return node

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        if isinstance(node, yaml.MappingNode):
            _without_duplicates([(key.value, None) for key, _ in node.value if isinstance(key, yaml.ScalarNode)])
        return super().construct_mapping(node, deep)


def is_too_deep(value: Any) -> bool:
    """Return whether dicts, lists and tuples are nested in `value` beyond `MAX_DEPTH`."""
    level = [value]
    for _ in range(MAX_DEPTH):
        nested = (x.values() if isinstance(x, dict) else x for x in level if isinstance(x, dict | list | tuple))
        if not (level := [item for items in nested for item in items]):
            return False
    return True


def parse(text: str, where: str, is_yaml: bool = False) -> dict[str, Any]:
    """Parse one JSON or YAML object, or raise `InputError`. `where` names the text's source in error messages."""
    limit = MAX_YAML_CHARACTERS if is_yaml else MAX_JSON_CHARACTERS
    if len(text) > limit:
        raise InputError(f"{where} is longer than the limit of {limit} characters")
    too_deep = f"{where} is nested more deeply than the limit of {MAX_DEPTH}"
    try:
        fields = yaml.load(text, _YamlLoader) if is_yaml else json.loads(text, object_pairs_hook=_without_duplicates)
    except RecursionError:
        raise InputError(too_deep) from None
    except Exception as error:  # For a tag on the wrong value, PyYAML passes on whatever its constructor raises.
        raise InputError(f"{where}: {error}") from None
    if not isinstance(fields, dict):
        raise InputError(f"{where}: expected an object of fields, found {type(fields).__name__}")
    if is_too_deep(fields):
        raise InputError(too_deep)
    return fields


def line_of(field: str, text: str) -> int:
    """Return the line, counted from 1, of the key `field` in JSON or YAML `text`.

    If the key occurs several times, the least indented one is taken. If it does not occur, the line is 1.
    """
    found = re.finditer(rf"""(?<![\w-])["']?{re.escape(field)}["']?\s*:""", text)
    starts = (match.start() for match in found)
    outermost = min(starts, key=lambda start: start - text.rfind("\n", 0, start), default=0)
    return text.count("\n", 0, outermost) + 1
