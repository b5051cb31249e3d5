"""How the time of `cosmos_ref` grows with its input, on embedded checkpoints so that the model hides nothing."""

import json

from cosmos_ref import Settings, load, load_samples
from tests import media
from tests.support import image, question

from .measuring import command, timed

CPU = ("--device", "cpu")


def sample_file(n, folder, **fields):
    fields = {"prompt": "a red circle", "seed": 0, "num_steps": 2, "max_new_tokens": 4} | fields
    lines = (json.dumps({"name": f"sample{i}", "model_mode": "text2image"} | fields) for i in range(n))
    (path := folder / "samples.jsonl").write_text("\n".join(lines))
    return path


def infer(n, folder, *flags, **fields):
    return command(folder, "cosmos_ref", "infer", *CPU, "-i", sample_file(n, folder, **fields), "-o", "out", *flags)


def questions(n, folder, *flags):
    return infer(n, folder, *flags, model_mode="reasoner")


def finished(n, folder):
    questions(n, folder)
    return questions(n, folder)


def reproduce(n, folder):
    questions(n, folder)
    return command(folder, "cosmos_ref", "reproduce", "out", *CPU)


def memory(n, folder):
    return command(folder, "cosmos_ref", "memory", *CPU, "-i", sample_file(n, folder, model_mode="reasoner"))


def train(n, folder):
    return command(folder, "cosmos_ref", "train", *CPU, "--checkpoint-path", "pico", "--steps", n, "-o", "run")


def clip(n, folder):
    return infer(1, folder, model_mode="text2video", num_frames=n, negative_prompt="blur")


def watched(n, folder):
    return infer(1, folder, model_mode="reasoner", vision_path=str(media.write_video(folder / "a.mp4", n, 64, 64)))


def read(n, folder):
    path = sample_file(n, folder)
    return timed(lambda: load_samples([str(path)], {}))[0]


def run(*samples):
    engine = load(Settings(checkpoint_path="tiny-edge", device="cpu"), samples)
    engine.components.prompter.tokenizer.stop_ids.clear()
    return timed(lambda: engine.run_batch(samples))[0]


WORK = {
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
