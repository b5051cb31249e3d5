import copy
import json
from dataclasses import fields

import pytest
import torch

from cosmos_ref.checkpoint.export import export_transformer
from cosmos_ref.checkpoint.source import find_checkpoint
from cosmos_ref.errors import InputError, PrunedError
from cosmos_ref.model.network import Cosmos3
from cosmos_ref.parts import OVERRIDE_KEYS, Parts, is_reasoner_only, reasoner_only_overrides
from cosmos_ref.plan import make_plan
from cosmos_ref.settings import Settings
from regression import digest
from tests.support import engine_for, image, question, run

FLAGS = [field.name for field in fields(Parts)]
WEIGHTS = {
    "include_gen_pathway": "generator",
    "vision_gen": "vision",
    "action_gen": "action",
    "sound_gen": "sound",
    "load_vision_tokenizer": "vae",
}


@pytest.mark.parametrize(
    ("samples", "expected"),
    [([], False), ([question()], True), ([question()] * 2, True), ([question(), image()], False), ([image()], False)],
)
def test_only_an_all_reasoner_list_is_pruned(samples, expected):
    assert is_reasoner_only(samples) is expected
    assert set(make_plan(samples, Settings(), find_checkpoint()).parts.dropped) == set(FLAGS if expected else [])
    assert make_plan(samples, Settings(prune=False), find_checkpoint()).parts.dropped == []


def test_the_overrides_are_upstreams_and_come_after_the_users():
    assert set(reasoner_only_overrides()) == {
        "model.config.load_vision_tokenizer=false",
        "model.config.vision_gen=false",
        "model.config.action_gen=false",
        "model.config.sound_gen=false",
        "model.config.vlm_config.model_instance.config.include_gen_pathway=false",
    }
    settings = Settings(experiment_overrides=["model.config.vision_gen=true"])
    assert not make_plan([question()], settings, find_checkpoint()).parts.vision_gen


@pytest.mark.parametrize("flag", WEIGHTS)
def test_each_flag_works_alone(flag):
    engine = engine_for([question()], "tiny-nano", prune=False, experiment_overrides=[f"{OVERRIDE_KEYS[flag]}=false"])
    assert set(engine.weights) == {"reasoner", *WEIGHTS.values()} - {WEIGHTS[flag]}
    assert digest(engine.run(question()).outputs) == digest(run(question(), "tiny-nano"))
    part = engine.components.vae if flag == "load_vision_tokenizer" else getattr(engine.model, WEIGHTS[flag])
    for use in (part, lambda: part.proj_in):
        with pytest.raises(PrunedError, match=f"{flag}=False"):
            use()


def test_images_do_not_need_the_action_and_sound_heads():
    overrides = ["model.config.action_gen=false", "model.config.sound_gen=false"]
    assert digest(run(image(), "tiny-nano", experiment_overrides=overrides)) == digest(run(image(), "tiny-nano"))


def test_generating_without_a_needed_part_is_explained():
    with pytest.raises(PrunedError, match="--no-prune"):
        engine_for([question()]).run(image())
    with pytest.raises(InputError, match=r"generation tower.*remove the override"):
        run(image(), experiment_overrides=[f"{OVERRIDE_KEYS['include_gen_pathway']}=false"])
    with pytest.raises(InputError, match="not supported"):
        run(image(), experiment_overrides=["model.config.precision=float16"])


def test_a_pruned_model_is_still_an_ordinary_module():
    model = copy.deepcopy(engine_for([question()]).model).to(torch.float32).train()
    assert "include_gen_pathway=False" in repr(model)


def test_no_pruning_flag_reaches_an_exported_config(tmp_path):
    config = find_checkpoint("tiny-nano").config
    pruned = engine_for([question()], "tiny-nano").model
    assert pruned.config.export() == config.export()
    with pytest.raises(PrunedError, match="lacks weights"):
        export_transformer(pruned, tmp_path)
    assert not list(tmp_path.iterdir())
    export_transformer(Cosmos3(config, Parts(load_vision_tokenizer=False, include_video=False)), tmp_path)
    written = json.loads((tmp_path / "config.json").read_text())
    # action_gen and sound_gen say what the checkpoint holds, which pruning does not change.
    assert {name: written[name] for name in FLAGS if name in written} == {"action_gen": True, "sound_gen": True}
