"""Reads sample files: JSON and YAML hold one sample, JSONL one for each line."""

import glob
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from ..errors import InputError, explain
from ..io import line_of, parse, read_text
from .schema import (
    MEDIA_FIELDS,
    NEGATIVE_PROMPT_FILE,
    Sample,
    is_folder_name,
    mode_of,
    read_negative_prompt_file,
    read_prompt_file,
)

MAX_OUTPUTS = 100_000


@dataclass(frozen=True)
class Invalid:
    """An invalid sample that was skipped because of `skip_invalid`."""

    name: str
    message: str


def _paths(patterns: Sequence[str | Path]) -> list[Path]:
    """Expand the glob patterns to a sorted list of distinct absolute paths."""
    found = set()
    for pattern in map(os.path.expanduser, map(str, patterns)):
        # Only * is special, so that brackets in a folder's name stay text.
        starred = "*".join(map(glob.escape, pattern.split("*")))
        matches = glob.glob(starred, recursive=True) if "*" in pattern else [pattern]  # noqa: PTH207
        if not matches:
            raise InputError(f"no file matches {pattern}")
        found |= {Path(match).parent.resolve() / Path(match).name for match in matches}
    return sorted(found)


@dataclass(frozen=True)
class _Source:
    """One sample before validation, with the place where it was written."""

    fields: dict[str, Any]
    name: str = "sample"
    """The name to use if the fields give none."""
    path: Path | None = None
    line: int = 1
    text: str = ""
    """The file's text, for finding a field's line. It is empty for a line of JSONL."""

    def place(self, problem: str) -> str:
        """Return "file:line" for the first field that `problem` names, or "flags" if there is no file."""
        if not self.path:
            return "flags"
        field = next((word for word in re.findall(r"\w+", problem[:200]) if word in self.fields), None)
        line = line_of(field, self.text) if field and self.text else self.line
        return f"{self.path}:{line}"


def _sources(path: Path) -> Iterator[_Source]:
    kind = path.suffix.lower()
    if kind not in (".json", ".jsonl", ".yaml", ".yml"):
        raise InputError(f"{path}: a sample file must end in .json, .jsonl, .yaml or .yml")
    text = read_text(path)
    if kind != ".jsonl":
        yield _Source(parse(text, str(path), is_yaml=kind != ".json"), path.stem, path, text=text)
        return
    if text.count("\n") > 2 * MAX_OUTPUTS:
        raise InputError(f"{path} has more lines than the limit of {2 * MAX_OUTPUTS}")
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if not lines:
        raise InputError(f"{path} holds no sample")
    for index, (number, line) in enumerate(lines):
        yield _Source(parse(line, f"{path}:{number}"), f"{path.stem}_{index}", path, number)


def _resolved(fields: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Return the fields that are not null, with paths made absolute from `folder` and prompt files read."""
    layer = {name: value for name, value in fields.items() if value is not None}
    for name in ("prompt_path", "negative_prompt_file", "defaults_file", *MEDIA_FIELDS):
        if isinstance(layer.get(name), str | Path) and not (name in MEDIA_FIELDS and "://" in str(layer[name])):
            if any(unicodedata.category(character) in ("Cc", "Cs") for character in str(layer[name])):
                raise InputError(f"{name}: {layer[name]!r} holds a control character; in JSON, double each backslash")
            layer[name] = (folder / os.path.expanduser(layer[name])).absolute()  # noqa: PTH111
    if isinstance(layer.get("prompt_path"), Path) and "prompt" not in layer:
        layer["prompt"] = read_prompt_file(layer["prompt_path"])
    if isinstance(path := layer.get("negative_prompt_file"), Path):
        del layer["negative_prompt_file"]
        # Upstream's defaults name upstream's negative prompt file. If that was not copied with them, use ours.
        if path.name == NEGATIVE_PROMPT_FILE.name and not path.exists():
            path = NEGATIVE_PROMPT_FILE
        layer.setdefault("negative_prompt", read_negative_prompt_file(path))
    return layer


def _sample(fields: dict[str, Any]) -> Sample:
    """Validate `fields`, after filling gaps from their `defaults_file` if they name one."""
    if not isinstance(path := fields.get("defaults_file"), Path):
        return Sample.model_validate(fields)
    del fields["defaults_file"]
    defaults = _resolved(parse(read_text(path), str(path)), path.parent)
    defaults.pop("model_mode", None)  # As in upstream, the sample alone decides its mode.
    return Sample.model_validate(defaults | {"model_mode": mode_of(fields)} | fields)


def load_samples(
    patterns: Sequence[str | Path], flags: Mapping[str, Any] | None = None, *, skip_invalid: bool = False
) -> tuple[list[Sample], list[Invalid]]:
    """Load the samples in these files and globs, in path order, and return the valid and the skipped ones.

    `flags` override the fields of every sample. With no files, they make one sample by themselves.
    """
    overrides = _resolved(flags or {}, Path.cwd())
    sources: Iterable[_Source] = (source for path in _paths(patterns) for source in _sources(path))
    if not patterns:
        if not overrides.keys() & {"prompt", "vision_path"}:
            raise InputError("give sample files with -i, or a --prompt")
        mode_hints = overrides.keys() & {"vision_path", "num_frames", "enable_sound"}
        sources = [_Source({} if mode_hints else {"model_mode": "text2image"})]
    samples, invalid, places = [], [], []
    for source in sources:
        try:
            fields = _resolved(source.fields, source.path.parent if source.path else Path.cwd())
            samples.append(_sample({"name": source.name, **fields, **overrides}))
            name = samples[-1].name
        except (ValidationError, InputError) as error:
            problem = explain(error) if isinstance(error, ValidationError) else str(error)
            if not skip_invalid:
                raise InputError(f"{source.place(problem)}: {problem}") from None
            name = str(next(filter(is_folder_name, (source.fields.get("name"), source.name, "invalid"))))
            invalid.append(Invalid(name, f"{source.place(problem)}: {problem}"))
        places.append((name, source.place("name")))
        if len(places) > MAX_OUTPUTS:
            raise InputError(f"{places[-1][1]}: there are more samples than the limit of {MAX_OUTPUTS}")
    check_names(places)
    return samples, invalid


def check_names(places: Iterable[tuple[str, str]]) -> None:
    """Refuse two samples with the same name. `places` holds each sample's name and where it was written.

    Names that some file systems treat as the same count as equal.
    """
    seen: dict[str, str] = {}
    for name, place in places:
        if (key := unicodedata.normalize("NFD", name).casefold().rstrip(". ")) in seen:
            raise InputError(
                f"{place}: name: {name!r} is also the name at {seen[key]}; they would overwrite each other"
            )
        seen[key] = place
