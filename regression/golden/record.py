"""The contents of a golden, and their JSON form."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, get_args, get_origin

from ..digest import digest, dtype_name, is_tensor, plain

FORMAT = 3
PLAIN_FORMAT = 2
"""Format 3 adds the field `media`. A golden that has no use for it is written as format 2."""
PREVIEW_VALUES = 6
PREVIEW_CHARACTERS = 200


class DamagedGolden(ValueError):
    """A golden file cannot be read."""


class Digested(str):
    """An md5 that stands in for an output whose value is not available."""


@dataclass(frozen=True)
class Record:
    """The digests of one run's inputs, stages and outputs, with the details that help to explain a failure."""

    portable: int | None
    """The version of the portable arithmetic that the case used, or None for native arithmetic."""
    seed: int | None
    inputs: dict[str, str]
    stages: dict[str, str]
    outputs: dict[str, str]
    # The fields below, except `media`, only explain a failure and are never compared.
    previews: dict[str, str] = field(default_factory=dict)
    environment: dict[str, Any] = field(default_factory=dict)
    memory: dict[str, int] = field(default_factory=dict)
    keys: dict[str, str] = field(default_factory=dict)
    """State-dict key -> "dtype shape". There are too many to store in a golden, so only a probe fills this in."""
    modules: list[str] = field(default_factory=list)
    calls: dict[str, str] = field(default_factory=dict)
    """`modules` and `calls` hold the trace of module calls, as `call_trace.encode` returns it."""
    samples: dict[str, str] = field(default_factory=dict)
    """A few values of each stage."""
    sketches: dict[str, str] = field(default_factory=dict)
    """A thumbnail, the text or some values of each output."""
    media: dict[str, str] = field(default_factory=dict)
    """The properties of a command's pictures, videos and sounds, and the outlines of lossy ones. They are compared."""

    @property
    def results(self) -> tuple[dict[str, str], dict[str, str], dict[str, str]]:
        return self.inputs, self.stages, self.outputs

    def dumps(self) -> str:
        stored = {"format": FORMAT if self.media else PLAIN_FORMAT, **vars(self)}
        if not self.media:
            del stored["media"]
        return json.dumps(stored, indent=2) + "\n"

    @classmethod
    def loads(cls, text: str) -> "Record":
        try:
            stored = json.loads(text.removeprefix("\ufeff"))
        except json.JSONDecodeError as error:
            conflict = any(line.startswith("<<<<<<<") for line in text.splitlines())
            raise DamagedGolden("it holds merge-conflict markers" if conflict else f"it is not JSON: {error}") from None
        version = stored.pop("format", None) if isinstance(stored, dict) else None
        if version == PLAIN_FORMAT:
            version, stored = FORMAT, stored | {"media": {}}
        if isinstance(version, int) and version != FORMAT:
            advice = "upgrade" if version > FORMAT else "record it again"
            raise DamagedGolden(
                f"it has format {version}, and this release reads {PLAIN_FORMAT} and {FORMAT}; {advice}"
            )
        if version != FORMAT or stored.keys() != cls.__dataclass_fields__.keys():
            raise DamagedGolden("it does not have the fields of a golden")
        if not has_types(cls, stored):
            raise DamagedGolden("a field has the wrong type")
        return cls(**stored)


def read_text(golden: Path) -> str | None:
    """Return a golden's text with line endings normalized and no BOM, or None if there is no such file."""
    try:
        return golden.read_text(encoding="utf-8-sig", errors="replace")
    except FileNotFoundError:
        return None


def is_golden(path: Path) -> bool:
    """Return whether this file begins like a golden, even if the rest is damaged."""
    with path.open("rb") as file:
        return re.search(rb'"format": \d+,\s+"portable":', file.read(256)) is not None


def has_types(cls: Any, stored: dict[str, Any]) -> bool:
    """Return whether these values, read from JSON, have the types that the dataclass `cls` declares."""

    def fits(value: Any, kind: Any) -> bool:
        if (container := get_origin(kind)) in (dict, list):
            if not isinstance(value, container):
                return False
            return all(fits(item, get_args(kind)[-1]) for item in (value.values() if container is dict else value))
        return kind is Any or isinstance(value, kind)

    return all(fits(stored[declared.name], declared.type) for declared in fields(cls))


def named_outputs(value: Any) -> dict[str, Any]:
    """Return the outputs by name. A non-empty mapping with string keys is several outputs; anything else is one."""
    value = plain(value)
    named = isinstance(value, Mapping) and value and all(isinstance(key, str) for key in value)
    return dict(value) if named else {"output": value}


def summarize(value: Any) -> str:
    """Return a one-line preview of a value. For a tensor it gives the dtype, the shape and a few elements."""
    if isinstance(value, Digested):
        return "known by its digest alone"
    value = plain(value)
    if is_tensor(value):
        import torch

        count = min(value.numel(), PREVIEW_VALUES)
        spread = [i * (value.numel() - 1) // max(count - 1, 1) for i in range(count)]
        picked = value.detach().flatten()[torch.tensor(spread, dtype=torch.int64)].tolist()
        shown = " ".join(f"{item:.9g}" if isinstance(item, float) else str(item) for item in picked)
        return f"{dtype_name(value.dtype)} {list(value.shape)} {shown}".strip()
    if isinstance(value, Mapping | list | tuple):
        items = list(value.values() if isinstance(value, Mapping) else value)
        return f"{len(items)} items: {', '.join(map(summarize, items[:PREVIEW_VALUES]))}"[:PREVIEW_CHARACTERS]
    return repr(value[:PREVIEW_CHARACTERS] if isinstance(value, str | bytes) else value)


def flaws(name: str, value: Any) -> Iterator[str]:
    """Yield each reason why this output would make a bad golden: it is empty, is constant, or holds NaN.

    An empty or constant output would hide a change, and a NaN would record a bug as the expected result.
    """
    value = plain(value)
    if is_tensor(value):
        flat = value.detach().flatten()
        if not flat.numel():
            yield f"{name} is empty"
        elif flat.isnan().any():
            yield f"{name} holds NaN"
        elif flat.numel() > 1 and (flat == flat[0]).all():
            yield f"{name} is constant"
    elif isinstance(value, float) and math.isnan(value):
        yield f"{name} is NaN"
    elif value is None or (isinstance(value, str | bytes | Mapping | list | tuple) and not len(value)):
        yield f"{name} is empty"
    elif isinstance(value, Mapping | list | tuple):
        items = dict(value) if isinstance(value, Mapping) else dict(enumerate(value))
        all_numbers = all(isinstance(item, int | float) for item in items.values())
        if len(items) > 1 and all_numbers and len(set(items.values())) == 1:
            yield f"{name} is constant"
        for key, item in items.items():
            yield from flaws(f"{name}[{key!r}]", item)


def digests(values: Mapping[str, Any]) -> dict[str, str]:
    return {name: str(value) if isinstance(value, Digested) else digest(value) for name, value in values.items()}
