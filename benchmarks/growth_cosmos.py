"""How the time of `cosmos_ref` grows with its input. The checkpoints are tiny, so the model's time hides no overhead.

A function of `n` and `folder` builds an input of size `n` there and, unless it says otherwise, returns seconds.
"""

import json
from pathlib import Path

from cosmos_ref import Sample, Settings, load, load_samples
from tests import media
from tests.support import image, question

from .measuring import Work, command, timed

CPU = ("--device", "cpu")


def sample_file(n: int, folder: Path, **fields: object) -> Path:
    """Write a file of `n` samples, and return its path."""
    fields = {"prompt": "a red circle", "seed": 0, "num_steps": 2, "max_new_tokens": 4} | fields
    lines = (json.dumps({"name": f"sample{i}", "model_mode": "text2image"} | fields) for i in range(n))
    path = folder / "samples.jsonl"
    path.write_text("\n".join(lines))
    return path


def infer(n: int, folder: Path, *flags: object, **fields: object) -> float:
    return command(folder, "cosmos_ref", "infer", *CPU, "-i", sample_file(n, folder, **fields), "-o", "out", *flags)


def questions(n: int, folder: Path, *flags: object) -> float:
    return infer(n, folder, *flags, model_mode="reasoner")


def finished(n: int, folder: Path) -> float:
    """Time a second `infer`, which finds every sample already done."""
    questions(n, folder)
    return questions(n, folder)


def reproduce(n: int, folder: Path) -> float:
    questions(n, folder)
    return command(folder, "cosmos_ref", "reproduce", "out", *CPU)


def memory(n: int, folder: Path) -> float:
    return command(folder, "cosmos_ref", "memory", *CPU, "-i", sample_file(n, folder, model_mode="reasoner"))


def train(n: int, folder: Path) -> float:
    return command(folder, "cosmos_ref", "train", *CPU, "--checkpoint-path", "pico", "--steps", n, "-o", "run")


def clip(n: int, folder: Path) -> float:
    """Time the generation of a video of `n` frames."""
    return infer(1, folder, model_mode="text2video", num_frames=n, negative_prompt="blur")


def watched(n: int, folder: Path) -> float:
    """Time a question about a video of `n` frames."""
    return infer(1, folder, model_mode="reasoner", vision_path=str(media.write_video(folder / "a.mp4", n, 64, 64)))


def read(n: int, folder: Path) -> float:
    path = sample_file(n, folder)
    return timed(lambda: load_samples([str(path)], {}))[0]


def run(*samples: Sample) -> float:
    """Return the seconds that one batch takes on an engine that is already loaded."""
    engine = load(Settings(checkpoint_path="tiny-edge", device="cpu"), samples)
    engine.components.prompter.tokenizer.stop_ids.clear()  # Seeded weights would end an answer by chance.
    return timed(lambda: engine.run_batch(samples))[0]


WORK: dict[str, tuple[int, Work]] = {
    "`cosmos-ref infer`, images": (30, infer),
    "`cosmos-ref infer`, questions": (200, questions),
    "`cosmos-ref infer`, questions in one batch": (100, lambda n, folder: questions(n, folder, "--max-num-seqs", n)),
    "`cosmos-ref infer`, samples that are finished": (200, finished),
    "`cosmos-ref infer`, frames made": (121, clip),
    "`cosmos-ref infer`, frames watched": (60, watched),
    "`cosmos-ref reproduce`, samples": (100, reproduce),
    "`cosmos-ref memory`, samples": (20, memory),
    "`cosmos-ref train`, steps": (5, train),
    "`load_samples`, samples": (5000, read),
    "`Engine.run`, characters of an image's prompt": (1000, lambda n, _: run(image(prompt="x" * n))),
    "`Engine.run`, characters of a question": (1000, lambda n, _: run(question(prompt="x" * n))),
    "`Engine.run`, penalised tokens": (400, lambda n, _: run(question(max_new_tokens=n, repetition_penalty=1.1))),
    "`Engine.run`, steps": (100, lambda n, _: run(image(num_steps=n))),
    "`Engine.run_batch`, images": (20, lambda n, _: run(*(image(seed=i, resolution="64") for i in range(n)))),
}
