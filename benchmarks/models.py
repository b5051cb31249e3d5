"""The checkpoint that is measured, and its prompts."""

import json
import shutil
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from cosmos_ref import Settings, load
from cosmos_ref.checkpoint import seeded
from cosmos_ref.checkpoint.export import staged
from cosmos_ref.checkpoint.source import find_checkpoint
from cosmos_ref.convert import convert
from cosmos_ref.generate.prompting import Prompter
from cosmos_ref.model.config import EDGE
from cosmos_ref.model.tokenizer import Tokenizer
from cosmos_ref.samples.actions import FRAMINGS
from cosmos_ref.samples.schema import mode_defaults
from tests.support import DATA

WORDS = "a robot arm lifts one red cup from the wooden table and sets it down beside two plates".split()


def words(count, start=0):
    return " ".join(WORDS[(start + i) % len(WORDS)] for i in range(count))


def build_edge(folder):
    """Its tokenizer learns the texts that it will be given, so that a word is about one token, as in a real one."""
    seeded.build(EDGE, folder, "edge", json.loads((DATA / "edge.json").read_text())["vae/config.json"])
    texts = [words(40), *FRAMINGS.values(), *map(str, mode_defaults("image2video").values())]
    texts += ["user\nassistant\n This image is of resolution. The video is seconds long and is of FPS. cinematography"]
    texts += ["framing actions time description duration fps resolution aspect_ratio"]
    tokenizer = Tokenizer(folder).inner.train_new_from_iterator(texts, 4096, show_progress=False)
    shutil.rmtree(folder / "text_tokenizer")
    tokenizer.save_pretrained(folder / "text_tokenizer")


@dataclass
class Bench:
    folder: Path
    """Where checkpoints and media are kept."""
    given: Path | None
    device: str
    rounds: int
    compiles: bool

    @cached_property
    def checkpoint(self):
        if not self.given and not (self.folder / "edge").exists():
            with staged(self.folder / "edge") as folder:
                build_edge(folder)
        return self.given or self.folder / "edge"

    def converted(self, layout):
        if not (path := self.folder / f"{self.checkpoint.name}-{layout}").exists():
            convert(self.checkpoint, path, layout)
        return path

    @cached_property
    def prompter(self):
        return Prompter(find_checkpoint(self.checkpoint))

    def with_length(self, sample, tokens):
        """`sample`, with a prompt that comes to about that many tokens with its templates."""
        short, long = (len(self.prompter(sample.model_copy(update={"prompt": words(n)})).ids[0]) for n in (1, 101))
        return sample.model_copy(update={"prompt": words(max(1 + round((tokens - short) * 100 / (long - short)), 1))})

    def settings(self, **changes):
        return Settings(checkpoint_path=str(self.checkpoint), device=self.device, guardrails=False, **changes)

    def engines(self, samples):
        compiled = {"use_cuda_graphs" if self.device == "cuda" else "use_torch_compile": True}
        kinds = {"ours": {}} | ({"ours, compiled": compiled} if self.compiles else {})
        return {name: load(self.settings(**changes), samples) for name, changes in kinds.items()}
