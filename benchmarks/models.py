"""The checkpoint that is measured, and its prompts."""

import json
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from cosmos_ref import Engine, Sample, Settings, load
from cosmos_ref.checkpoint import seeded
from cosmos_ref.checkpoint.export import staged
from cosmos_ref.checkpoint.source import find_checkpoint
from cosmos_ref.convert import Target, convert
from cosmos_ref.generate.prompting import Prompter
from cosmos_ref.model.config import EDGE
from cosmos_ref.model.tokenizer import Tokenizer
from cosmos_ref.samples.actions import FRAMINGS
from cosmos_ref.samples.schema import mode_defaults
from tests.support import DATA

WORDS = "a robot arm lifts one red cup from the wooden table and sets it down beside two plates".split()


def words(count: int, start: int = 0) -> str:
    """Return a prompt of `count` words, cycling through `WORDS` from index `start`."""
    return " ".join(WORDS[(start + i) % len(WORDS)] for i in range(count))


def build_edge(folder: Path) -> None:
    """Write a checkpoint of Edge's size with seeded weights.

    Its tokenizer is trained on the texts that it will be given, so that a word is about one token, as in a real one.
    """
    seeded.build(EDGE, folder, "edge", json.loads((DATA / "edge.json").read_text())["vae/config.json"])
    texts = [words(40), *FRAMINGS.values(), *map(str, mode_defaults("image2video").values())]
    texts += ["user\nassistant\n This image is of resolution. The video is seconds long and is of FPS. cinematography"]
    texts += ["framing actions time description duration fps resolution aspect_ratio"]
    tokenizer = Tokenizer(folder).inner.train_new_from_iterator(texts, 4096, show_progress=False)
    shutil.rmtree(folder / "text_tokenizer")
    tokenizer.save_pretrained(folder / "text_tokenizer")


@dataclass
class Bench:
    """The options of a benchmark run, and the checkpoint and engines that they call for."""

    folder: Path
    """Where checkpoints and media are kept."""
    given: Path | None
    """The checkpoint that --checkpoint names."""
    device: str
    rounds: int
    compiles: bool
    """Whether compiled models are timed too."""

    @cached_property
    def checkpoint(self) -> Path:
        """The given checkpoint, or else Edge with seeded weights, which is built on first use."""
        if not self.given and not (self.folder / "edge").exists():
            with staged(self.folder / "edge") as folder:
                build_edge(folder)
        return self.given or self.folder / "edge"

    def converted(self, layout: Target) -> Path:
        """Return the checkpoint in another layout. It is converted on first use."""
        if not (path := self.folder / f"{self.checkpoint.name}-{layout}").exists():
            convert(self.checkpoint, path, layout)
        return path

    @cached_property
    def prompter(self) -> Prompter:
        return Prompter(find_checkpoint(self.checkpoint))

    def with_length(self, sample: Sample, tokens: int) -> Sample:
        """Return `sample` with a prompt that comes to about that many tokens, its templates included."""

        def with_words(count: int) -> Sample:
            return sample.model_copy(update={"prompt": words(count)})

        short, long = (len(self.prompter(with_words(count)).ids[0]) for count in (1, 101))
        count = 1 + round((tokens - short) * 100 / (long - short))  # Interpolate between 1 word and 101.
        return with_words(max(count, 1))

    def settings(self, **changes: Any) -> Settings:
        return Settings(checkpoint_path=str(self.checkpoint), device=self.device, guardrails=False, **changes)

    def engines(self, samples: Sequence[Sample]) -> dict[str, Engine]:
        """Load the eager engine and, if `compiles` is set, a compiled one. The keys are the tables' column names."""
        engines = {"ours": load(self.settings(), samples)}
        if self.compiles:
            flag = "use_cuda_graphs" if self.device == "cuda" else "use_torch_compile"
            engines["ours, compiled"] = load(self.settings(**{flag: True}), samples)
        return engines
