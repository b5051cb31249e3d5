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
from .schema import MEDIA_FIELDS, NEGATIVE_PROMPT_FILE, Sample, is_folder_name, mode_of, negative_prompt_in, prompt_in

MAX_OUTPUTS = 100_000


@dataclass(frozen=True)
class Invalid:
    """A sample that `skip_invalid` passed over."""

    name: str
    message: str


def _paths(patterns: Sequence[str | Path]) -> list[Path]:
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
    """One sample as it was written."""

    fields: dict[str, Any]
    name: str = "sample"
    """Unless the fields give one."""
    path: Path | None = None
    line: int = 1
    text: str = ""
    """The whole file, if the sample is all of it."""

    def place(self, problem: str) -> str:
        """The file, and the line of the first field that `problem` names."""
        field = next((word for word in re.findall(r"\w+", problem[:200]) if word in self.fields), None)
        return (
            f"{self.path}:{line_of(field, self.text) if field and self.text else self.line}" if self.path else "flags"
        )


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


def _layer(fields: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """The fields that are set, with paths made absolute and the prompt files read."""
    layer = {name: value for name, value in fields.items() if value is not None}
    for name in ("prompt_path", "negative_prompt_file", "defaults_file", *MEDIA_FIELDS):
        if isinstance(layer.get(name), str | Path) and not (name in MEDIA_FIELDS and "://" in str(layer[name])):
            if any(unicodedata.category(character) in ("Cc", "Cs") for character in str(layer[name])):
                raise InputError(f"{name}: {layer[name]!r} holds a control character; in JSON, double each backslash")
            layer[name] = (folder / os.path.expanduser(layer[name])).absolute()  # noqa: PTH111
    if isinstance(layer.get("prompt_path"), Path) and "prompt" not in layer:
        layer["prompt"] = prompt_in(layer["prompt_path"])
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
    sources: Iterable[_Source] = (source for path in _paths(patterns) for source in _sources(path))
    if not patterns:
        if not overrides.keys() & {"prompt", "vision_path"}:
            raise InputError("give sample files with -i, or a --prompt")
        moves = overrides.keys() & {"vision_path", "num_frames", "enable_sound"}
        sources = [_Source({} if moves else {"model_mode": "text2image"})]
    samples, invalid, places = [], [], []
    for source in sources:
        try:
            fields = _layer(source.fields, source.path.parent if source.path else Path.cwd())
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
    """Each sample's name, and where it stands. Names that some file systems take for one count as equal."""
    seen: dict[str, str] = {}
    for name, place in places:
        if (key := unicodedata.normalize("NFD", name).casefold().rstrip(". ")) in seen:
            raise InputError(
                f"{place}: name: {name!r} is also the name at {seen[key]}; they would overwrite each other"
            )
        seen[key] = place
