"""Ways to change a copy of the project. A change that finds nothing to alter raises `Stale`."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

Change = Callable[[Path], None]
"""Alters the copy of the project whose root it is given."""
StateDict = dict[str, "Tensor"]

WEIGHTS = "cosmos_ref/checkpoint/embedded/tiny-edge/transformer/diffusion_pytorch_model.safetensors"


class Stale(Exception):
    """A planted change no longer fits the project's code, and must be written again."""


@dataclass(frozen=True)
class Trial:
    """A fault or a harmless change, with the cases of the gate that are run on it."""

    name: str
    changes: list[Change]
    tests: list[str]
    """Cases of the gate, as paths under tests/gate. An empty string stands for the whole gate."""
    says: tuple[str, ...] = ()
    """Regular expressions that the gate's output must all match for a fault to count as traced. Empty if harmless."""
    options: tuple[str, ...] = ("--golden-no-recheck",)
    """Options for pytest."""

    def apply(self, root: Path) -> None:
        """Make every change in the copy of the project at `root`."""
        for change in self.changes:
            try:
                change(root)
            except (Stale, OSError, KeyError) as error:
                raise Stale(f"{self.name!r} no longer applies: {error}") from None


def edit(file: str, old: str, new: str) -> Change:
    """Replace the only occurrence of `old` in `file`, which is under cosmos_ref/ unless it starts with tests/."""

    def change(root: Path) -> None:
        path = root / (file if file.startswith("tests/") else f"cosmos_ref/{file}")
        text = path.read_text("utf-8")
        if (count := text.count(old)) != 1 or old == new:
            raise Stale(f"{file} holds {old!r} {count} times")
        path.write_text(text.replace(old, new), "utf-8")

    return change


def configure(code: str) -> Change:
    """Append `code` to conftest.py, so that it runs when pytest starts."""

    def change(root: Path) -> None:
        with (root / "tests/conftest.py").open("a", encoding="utf-8") as file:
            file.write(f"\n{code}\n")

    return change


def rename(old: str, new: str) -> Change:
    """Replace every whole word that matches the regular expression `old`, in cosmos_ref and the gate's modules."""

    def change(root: Path) -> None:
        total = 0
        for path in (*root.glob("cosmos_ref/**/*.py"), *root.glob("tests/gate/*.py")):
            text, count = re.subn(rf"\b{old}\b", new, path.read_text("utf-8"))
            path.write_text(text, "utf-8")
            total += count
        if not total:
            raise Stale(f"nothing is called {old}")

    return change


def weights(alter: Callable[[StateDict], object], metadata: dict[str, str] | None = None) -> Change:
    """Save tiny-edge's network again, after `alter` has changed its state dict in place."""

    def change(root: Path) -> None:
        from safetensors.torch import load, save

        before = (root / WEIGHTS).read_bytes()
        state = {key: tensor.clone() for key, tensor in load(before).items()}
        alter(state)
        if (after := save(state, metadata or {"format": "pt"})) == before:
            raise Stale("the checkpoint is as it was")
        (root / WEIGHTS).write_bytes(after)

    return change


def delete(pattern: str) -> Change:
    """Delete the files that match a glob pattern."""

    def change(root: Path) -> None:
        if not (paths := list(root.glob(pattern))):
            raise Stale(f"there is no {pattern}")
        for path in paths:
            path.unlink()

    return change
