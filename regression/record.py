"""What a golden holds, and its text form."""

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any

from .digest import digest, dtype_name, is_tensor, plain
from .environment import Environment

FORMAT = 1
PREVIEW_VALUES = 6
PREVIEW_CHARACTERS = 200


class DamagedGolden(ValueError):
    """A golden file cannot be read."""


@dataclass(frozen=True)
class Record:
    portable: int | None
    """The version of the portable arithmetic that the case used, or None for native arithmetic."""
    seed: int | None
    inputs: dict[str, str]
    stages: dict[str, str]
    outputs: dict[str, str]
    previews: dict[str, str]
    """Enough of each output to explain a failure. Never compared."""
    environment: Environment

    @property
    def results(self) -> tuple[dict[str, str], dict[str, str], dict[str, str]]:
        return self.inputs, self.stages, self.outputs

    def dumps(self) -> str:
        return json.dumps({"format": FORMAT, **asdict(self)}, indent=2) + "\n"

    @classmethod
    def loads(cls, text: str) -> "Record":
        try:
            fields = json.loads(text.removeprefix("\ufeff"))
        except json.JSONDecodeError as error:
            conflict = any(line.startswith("<<<<<<<") for line in text.splitlines())
            raise DamagedGolden("it holds merge-conflict markers" if conflict else f"it is not JSON: {error}") from None
        version = fields.pop("format", None) if isinstance(fields, dict) else None
        if isinstance(version, int) and version > FORMAT:
            raise DamagedGolden(f"it has format {version}, and this release reads up to {FORMAT}; upgrade")
        if version != FORMAT or fields.keys() != cls.__dataclass_fields__.keys():
            raise DamagedGolden("it does not have the fields of a golden")
        record = cls(**fields)
        if not all(isinstance(part, dict) for part in (*record.results, record.previews, record.environment)):
            raise DamagedGolden("a field has the wrong type")
        return record


def named_outputs(value: Any) -> dict[str, Any]:
    """A mapping with text keys is several outputs; anything else is one."""
    value = plain(value)
    named = isinstance(value, Mapping) and value and all(isinstance(key, str) for key in value)
    return dict(value) if named else {"output": value}


def preview(value: Any) -> str:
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
        return f"{len(items)} items: {', '.join(map(preview, items[:PREVIEW_VALUES]))}"[:PREVIEW_CHARACTERS]
    return repr(value[:PREVIEW_CHARACTERS] if isinstance(value, str | bytes) else value)


def flaws(name: str, value: Any) -> Iterator[str]:
    """Why this output would make a golden that cannot fail, or that enshrines a fault."""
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
        if (
            len(items) > 1
            and all(isinstance(item, int | float) for item in items.values())
            and len({*items.values()}) == 1
        ):
            yield f"{name} is constant"
        for key, item in items.items():
            yield from flaws(f"{name}[{key!r}]", item)


def digests(values: Mapping[str, Any]) -> dict[str, str]:
    return {name: digest(value) for name, value in values.items()}
