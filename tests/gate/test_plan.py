"""What a plan refuses or changes, before any weight is read."""

import json
import shutil
from dataclasses import replace

import pytest

from cosmos_ref import Settings
from cosmos_ref.checkpoint.source import EMBEDDED, find_checkpoint
from cosmos_ref.errors import InputError
from cosmos_ref.plan import MAX_OUTPUTS, make_plan
from cosmos_ref.samples.actions import DOMAINS
from tests.support import image, question

NANO = find_checkpoint("tiny-nano")


def plan(samples, checkpoint=NANO, world=1, **settings):
    return make_plan(samples, Settings(**settings), checkpoint, world)


def nano_with(**fields):
    return replace(NANO, config=NANO.config.model_copy(update=fields))


def test_a_checkpoint_that_lacks_a_part_is_refused(sample_of):
    for sample, checkpoint, message in (
        (image(), replace(NANO, has_generator=False), "holds the reasoner alone"),
        (sample_of("sound"), nano_with(sound_gen=False), "no sound heads"),
        (sample_of("wam"), nano_with(action_gen=False), "no action heads"),
    ):
        with pytest.raises(InputError, match=message):
            plan([sample], checkpoint)
        assert [x.name for x in plan([sample, question()], checkpoint, skip_invalid_samples=True).samples] == [
            "question"
        ]


def test_action_heads_must_be_just_large_enough(sample_of):
    sample = sample_of("wam")
    domain = DOMAINS[sample.domain_name]
    enough = {"num_embodiment_domains": domain.id + 1, "action_dim": domain.width}
    assert plan([sample], nano_with(**enough)).samples
    for name, size in enough.items():
        with pytest.raises(InputError, match="too small"):
            plan([sample], nano_with(**enough | {name: size - 1}))


def test_the_first_part_that_an_override_drops_is_named(sample_of):
    overrides = ["model.config.action_gen=false", "model.config.load_vision_tokenizer=false"]
    with pytest.raises(InputError, match="load_vision_tokenizer"):
        plan([sample_of("wam")], experiment_overrides=overrides)


@pytest.mark.parametrize(
    ("defaults", "message"),
    [({"all": {"num_steps": -1}}, "with the defaults of .*num_steps"), ({"text2image": 3}, "an object of fields")],
)
def test_bad_defaults_of_a_checkpoint_are_named(tmp_path, defaults, message):
    folder = shutil.copytree(EMBEDDED / "tiny-edge", tmp_path / "copy")
    (folder / "sample_defaults.json").write_text(json.dumps(defaults))
    sample = type(image())(model_mode="text2image", prompt="a", seed=0)
    with pytest.raises(InputError, match=message):
        plan([sample], find_checkpoint(str(folder)))


@pytest.mark.parametrize(
    ("world", "settings", "message"),
    [
        (3, {"cp_size": 3, "cfgp_size": 1}, "cp 3 does not divide the model's 4 query heads$"),
        (24, {"dp_shard_size": 3, "cp_size": 4, "cfgp_size": 2}, "dp_shard 3 and cp x cfgp 8 divides the other$"),
        (3, {"cp_size": 2, "cfgp_size": 2}, "work with a world size of 4$"),
        (2, {"use_torch_compile": True}, "compiling needs whole towers"),
    ],
)
def test_a_mesh_that_cannot_work_is_refused(world, settings, message):
    with pytest.raises(InputError, match=message):
        plan([image()], world=world, **settings)


@pytest.mark.parametrize(("cfgp", "is_batched"), [(1, True), (2, False)])
def test_cfg_parallelism_turns_batched_cfg_off_and_says_so(cfgp, is_batched):
    made = plan([image()], world=2, cfgp_size=cfgp, use_batched_cfg=True)
    assert made.settings.use_batched_cfg == is_batched != bool(made.warnings)


def test_the_number_of_outputs_is_limited():
    most = [image(name=str(i), num_outputs=MAX_OUTPUTS // 100) for i in range(100)]
    assert plan(most).samples
    with pytest.raises(InputError, match=f"ask for {MAX_OUTPUTS + 1} outputs"):
        plan([*most, image()])
