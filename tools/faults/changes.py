"""Ways to change a copy of the project. One that finds nothing to change raises."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

WEIGHTS = "cosmos_ref/checkpoint/embedded/tiny-edge/transformer/diffusion_pytorch_model.safetensors"


class Stale(Exception):
    """The project has moved on, and the change must be written again."""


@dataclass(frozen=True)
class Trial:
    name: str
    changes: list[Callable[[Path], None]]
    tests: list[str]
    """Cases of the gate, as paths under tests/gate."""
    says: tuple[str, ...] = ()
    """For a fault, regular expressions that the gate's output must all match for it to count as traced."""
    options: tuple[str, ...] = ("--golden-no-recheck",)

    def apply(self, root):
        for change in self.changes:
            try:
                change(root)
            except (Stale, OSError, KeyError) as error:
                raise Stale(f"{self.name!r} no longer applies: {error}") from None


def edit(file, old, new):
    """`file` is under cosmos_ref/, unless it starts with tests/."""

    def change(root):
        path = root / (file if file.startswith("tests/") else f"cosmos_ref/{file}")
        text = path.read_text("utf-8")
        if (count := text.count(old)) != 1 or old == new:
            raise Stale(f"{file} holds {old!r} {count} times")
        path.write_text(text.replace(old, new), "utf-8")

    return change


def configure(code):
    """Run `code` when pytest starts."""

    def change(root):
        with (root / "tests/conftest.py").open("a", encoding="utf-8") as file:
            file.write(f"\n{code}\n")

    return change


def rename(old, new):
    def change(root):
        total = 0
        for path in (*root.glob("cosmos_ref/**/*.py"), *root.glob("tests/gate/*.py")):
            text, count = re.subn(rf"\b{old}\b", new, path.read_text("utf-8"))
            path.write_text(text, "utf-8")
            total += count
        if not total:
            raise Stale(f"nothing is called {old}")

    return change


def weights(alter, metadata=None):
    """`alter` changes the state dict of tiny-edge in place."""

    def change(root):
        from safetensors.torch import load, save

        before = (root / WEIGHTS).read_bytes()
        alter(state := {key: x.clone() for key, x in load(before).items()})
        if (after := save(state, metadata or {"format": "pt"})) == before:
            raise Stale("the checkpoint is as it was")
        (root / WEIGHTS).write_bytes(after)

    return change


def delete(pattern):
    def change(root):
        if not (paths := list(root.glob(pattern))):
            raise Stale(f"there is no {pattern}")
        for path in paths:
            path.unlink()

    return change
