"""The golden cases. They use portable arithmetic, so the same files hold on every machine and device."""

import pytest

from regression.residency import bytes_by_module
from tests.support import FAMILIES, engine_for, image, question

IMAGES = {
    "float32": ({}, {"dtype": "float32"}),
    "bfloat16": ({}, {"dtype": "bfloat16"}),
    "no-guidance": ({"guidance": 1, "aspect_ratio": "16,9"}, {"dtype": "float32"}),
    "interval-normalized": (
        {"num_steps": 6, "shift": 5, "guidance": 7, "guidance_interval": (600, 970), "normalize_cfg": True},
        {"dtype": "float32"},
    ),
    "json-batched": (
        {"prompt": '{"scene": "a café", "fps": 9}', "negative_prompt": "blur.", "negative_metadata_mode": "inverse"},
        {"dtype": "float32", "use_batched_cfg": True},
    ),
}
QUESTIONS = {
    "float32": ({}, {"dtype": "float32"}),
    "bfloat16": ({}, {"dtype": "bfloat16"}),
    "penalties": ({"repetition_penalty": 1.5, "presence_penalty": 0.7, "max_new_tokens": 32}, {"dtype": "float32"}),
    "sampled": ({"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.8}, {"dtype": "float32"}),
}


def check(golden, sample, checkpoint, device, settings):
    engine = engine_for([sample], checkpoint, device=device, numerics="portable", **settings)
    golden.inputs(weights=engine.weights, prompt=sample.prompt)
    golden.keys(engine.model)
    golden.memory(bytes_by_module(engine.resident()))
    assert engine.run(sample).outputs == golden


@pytest.mark.parametrize("case", IMAGES)
@pytest.mark.parametrize("checkpoint", FAMILIES)
def test_text2image(golden, device, checkpoint, case):
    fields, settings = IMAGES[case]
    check(golden, image(seed=golden.seed(0), **fields), checkpoint, device, settings)


@pytest.mark.parametrize("case", QUESTIONS)
@pytest.mark.parametrize("checkpoint", FAMILIES)
def test_reasoner(golden, device, checkpoint, case):
    fields, settings = QUESTIONS[case]
    seed = golden.seed(0) if fields.get("do_sample") else 0
    check(golden, question(seed=seed, **fields), checkpoint, device, settings)
