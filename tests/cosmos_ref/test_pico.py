"""The embedded trained checkpoint, and its recipe. `tools.evaluate_pico` gives the full figures."""

import json

import torch

from cosmos_ref.checkpoint.source import EMBEDDED
from cosmos_ref.model.tokenizer import Tokenizer
from cosmos_ref.train.pico.__main__ import make_pico
from tools.evaluate_pico import measure, untrained

PICO = EMBEDDED / "pico"


def files(folder):
    return {path.relative_to(folder): path for path in folder.rglob("*") if path.is_file()}


def test_it_fits_in_12_megabytes():
    assert sum(path.stat().st_size for path in files(PICO).values()) <= 12e6


def test_it_draws_what_is_asked_and_untrained_weights_do_not(tmp_path):
    assert min(measure("pico", 12, ["images"]).values()) >= 0.75
    assert max(measure(untrained("pico", tmp_path / "untrained"), 4, ["images"]).values()) == 0


def test_any_text_can_be_encoded():
    tokenizer = Tokenizer(PICO)
    assert "größer 円 🔴 {x}\t1" in tokenizer.text(tokenizer.chat("Größer 円 🔴 {X}\t1"))


def test_the_recipe_makes_a_checkpoint_like_the_embedded_one(tmp_path):
    before = torch.get_rng_state()
    made, embedded = files(make_pico(tmp_path, fraction=1e-4)), files(PICO)
    assert torch.equal(before, torch.get_rng_state())
    assert made.keys() == embedded.keys()
    for name in ("transformer/config.json", "config.json", "sample_defaults.json", "text_tokenizer/tokenizer.json"):
        new, old = (json.loads((root / name).read_text("utf-8")) for root in (tmp_path / "pico", PICO))
        assert new.get("model", new) == old.get("model", old), name
