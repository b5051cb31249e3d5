"""Gates commands that write files. Each case of a `regress.toml` becomes a test that uses the `golden` fixture."""

import os
import subprocess
import sys
import tomllib
from dataclasses import MISSING, dataclass, field, fields
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pytest

from .._internal.files import files_under
from .._internal.pytest_compat import ModuleWithoutPython
from ..golden.record import Digested, has_types
from ..outputs import lossy
from ..outputs.decoding import decode, file_md5, is_lossy
from ..outputs.folders import Folder
from .fixture import Golden

NAME = "regress.toml"
FORMAT = 1


def is_config(path: Path) -> bool:
    return path.name == NAME or path.name.endswith(f".{NAME}")


@dataclass(frozen=True)
class CommandCase:
    """One `[cases.NAME]` table of a `regress.toml`."""

    command: list[str]
    inputs: list[str] = field(default_factory=list)
    ignore: list[str] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)
    seed: int = 0
    stdout: bool = False
    native: bool = False
    device: str = "cpu"
    timeout: int | float = 3600

    @classmethod
    def parse(cls, name: str, given: Any) -> "CommandCase":
        """Build a case from its TOML table, or raise a `ValueError` that says what is wrong with it."""
        known = {declared.name: declared for declared in fields(cls)}
        if not isinstance(given, dict) or "command" not in given:
            raise ValueError(f"case {name!r} needs a command")
        if unknown := given.keys() - known.keys():
            raise ValueError(f"case {name!r} has no option {min(unknown)!r}; choose from {', '.join(known)}")
        case = cls(**given)
        defaults = vars(cls(command=[]))
        for option, value in given.items():
            if not has_types(cls, defaults | {option: value}):
                declared = known[option]
                kind = declared.type if declared.default is MISSING else type(defaults[option]).__name__
                raise ValueError(f"case {name!r}: {option} must be of type {kind}")
        if not case.command or not (case.stdout or case.uses("{out}")):
            raise ValueError(f"case {name!r}: the command must write to {{out}}, or the case set stdout = true")
        return case

    def uses(self, placeholder: str) -> bool:
        return any(placeholder in text for text in (*self.command, *self.env.values()))

    def check(self, golden: Golden, cwd: Path) -> None:
        """Run the command in `cwd`, and compare what it writes with the golden."""
        __tracebackhide__ = True
        seed = golden.seed(self.seed) if self.uses("{seed}") else self.seed
        with TemporaryDirectory() as out:
            try:
                golden.inputs(**{name: _input_md5s(cwd / name) for name in self.inputs})
                printed = self._run(cwd, {"{out}": out, "{seed}": str(seed), "{python}": sys.executable})
                outputs = self._outputs(golden, Folder.read(Path(out), self.ignore))
                if self.stdout:
                    outputs["stdout"] = printed
                if not outputs:
                    raise ValueError("the command wrote no file to {out}, or only ignored ones")
            except (ValueError, OSError, subprocess.TimeoutExpired) as error:
                raise pytest.fail.Exception(str(error), pytrace=False) from None
        assert outputs == (golden.native(self.device) if self.native else golden)

    def _run(self, cwd: Path, values: dict[str, str]) -> str:
        """Run the command with its placeholders replaced by `values`, and return what it printed."""

        def fill(text: str) -> str:
            for placeholder, value in values.items():
                text = text.replace(placeholder, value)
            return text

        done = subprocess.run(
            list(map(fill, self.command)),
            cwd=cwd,
            env=os.environ | {name: fill(value) for name, value in self.env.items()},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="backslashreplace",
            timeout=self.timeout,
        )
        if done.returncode:
            raise ValueError(f"the command exited with {done.returncode}:\n{done.stdout[-1500:]}{done.stderr[-3000:]}")
        return done.stdout.replace(values["{out}"], "{out}")

    def _outputs(self, golden: Golden, folder: Folder) -> dict[str, Any]:
        """Return the values to compare, and give `golden` the properties and outlines of the media files."""
        if folder.absent:
            raise ValueError(f"{folder.absent[0]} is in its sample's record, but was not written")
        outputs: dict[str, Any] = {}
        for prefix, record in folder.records.items():
            if record.status != "success":
                raise ValueError(f"sample {prefix or '.'} ended as {record.status}: {record.message}")
            outputs |= {f"{prefix}md5 of {name}": Digested(md5) for name, md5 in record.md5.items()}
            outputs |= {f"{prefix}{name}": value for name, value in record.content.items()}
        for name, path in folder.files.items():
            decoded, own_record = decode(path, name), folder.record_of(name)
            golden.describe_media(decoded.properties)
            if own_record and is_lossy(name) and not self.native and folder.matches_its_record(name):
                golden.show(decoded.values)  # Encoders vary by build, and the record's md5 covers their input.
                golden.describe_media(lossy.outlines(decoded, own_record.is_high_quality))
            else:
                outputs |= decoded.values
        return outputs


def _input_md5s(path: Path) -> Any:
    """Return the md5 of a file, or of each file in a folder, apart from hidden ones and `__pycache__`."""
    if path.is_dir():
        files = (Path(name) for name, file in files_under(path).items() if file.exists())
        visible = (x for x in files if not any(part.startswith(".") or part == "__pycache__" for part in x.parts))
        return {file.as_posix(): file_md5(path / file) for file in visible}
    return file_md5(path)


def read_cases(path: Path) -> dict[str, CommandCase]:
    config = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    if (version := config.pop("format", FORMAT)) != FORMAT:
        raise ValueError(f"it has format {version!r}, and this release reads {FORMAT}")
    cases = config.pop("cases", None)
    if config or not (cases and isinstance(cases, dict)):
        raise ValueError("it must hold one or more [cases.NAME] tables, and nothing else")
    return {name: CommandCase.parse(name, given) for name, given in cases.items()}


class CommandFile(ModuleWithoutPython):
    """Collects a `regress.toml`, with one test for each case."""

    def collect(self) -> list[pytest.Item]:
        try:
            cases = read_cases(self.path)
        except ValueError as error:
            raise self.CollectError(f"{self.path}: {error}") from None

        def test_of(case: CommandCase) -> Any:
            return lambda golden: case.check(golden, self.path.parent)

        return [pytest.Function.from_parent(self, name=name, callobj=test_of(case)) for name, case in cases.items()]
