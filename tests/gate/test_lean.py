"""`infer` holds only the weights that its samples read, and encodes a shared prompt once. No bit may move."""

import shutil
from pathlib import Path

import pytest

from cosmos_ref import Settings, infer
from cosmos_ref.checkpoint import mapped
from cosmos_ref.checkpoint.source import EMBEDDED
from cosmos_ref.model.network import Cosmos3
from cosmos_ref.model.pruned import Pruned
from cosmos_ref.runtime.engine import Engine
from regression import CheckpointError, digest
from tests.media import EVERY_MODE
from tests.support import engine_for, image, question


@pytest.fixture
def weights(tmp_path):
    """The network's file in a copy of tiny-edge, where it can be mapped."""
    file = next(shutil.copytree(EMBEDDED / "tiny-edge", tmp_path / "copy").glob("transformer/*.safetensors"))
    with file.open("rb") as handle:
        if not mapped._take_lease(handle):
            pytest.skip("NOT RUN: files are mapped only where Linux grants a lease")
    return file


@pytest.fixture(autouse=True)
def map_small_tensors(monkeypatch):
    monkeypatch.setattr(mapped, "MIN_BYTES", 1)


def lean(samples, checkpoint="tiny-edge", **settings):
    return Engine(engine_for(samples, checkpoint, **settings).plan, prune_to_samples=True)


@pytest.mark.parametrize(("checkpoint", "mode"), EVERY_MODE)
def test_outputs_and_weight_digests_are_those_of_the_whole_model(checkpoint, mode, sample_of):
    whole = engine_for([sample := sample_of(mode)], checkpoint)
    part = Engine(whole.plan, prune_to_samples=True)
    assert digest(part.run(sample).outputs) == digest(whole.run(sample).outputs)
    assert part.weights == whole.weights


def test_what_no_sample_reaches_is_left_out(sample_of):
    def held(*samples, **settings):
        engine = lean(samples, "tiny-nano", **settings)
        parts = {name: getattr(engine.model, name) for name in ("lm_head", "action", "sound")}
        parts["encoder"] = engine.components.vae.wan.encoder
        return {name for name, part in parts.items() if not isinstance(part, Pruned)}

    assert held(image()) == set()
    assert held(image(), question()) == {"lm_head"}
    assert held(sample_of("wam")) == {"action", "encoder"}
    assert held(sample_of("sound")) == {"sound"}
    assert held(image(), prune=False) == {"lm_head", "action", "sound", "encoder"}


def test_pages_are_handed_back_between_stages(weights):
    def resident():
        blocks = Path("/proc/self/smaps").read_text().split(str(weights))[1:]
        return sum(int(block.partition("Rss:")[2].split()[0]) for block in blocks)

    before, engine, during = resident(), lean([image()], str(weights.parents[1])), []
    engine.run_batch([image()], lambda: during.append(resident()))
    assert min(during) > before >= resident()


@pytest.mark.parametrize("mode", ["r+b", "wb"], ids=["changed", "truncated"])
@pytest.mark.parametrize("sample", [image(), question()], ids=["image", "text"])
def test_a_file_that_is_written_during_the_run_fails_it_at_once(weights, mode, sample):
    def write():
        steps.append(1)
        with weights.open(mode) as handle:
            handle.write(b"\0\0")

    engine, steps = lean([sample], str(weights.parents[1])), []
    with pytest.raises(CheckpointError, match=f"{weights.name} was written to during the run"):
        engine.run_batch([sample], write)
    assert len(steps) == 1


def test_a_file_that_cannot_be_leased_is_copied(weights):
    expected = digest(lean([image()]).run(image()).outputs)
    with weights.open("r+b") as handle:
        engine = lean([image()], str(weights.parents[1]))
        handle.truncate(0)
    assert digest(engine.run(image()).outputs) == expected


@pytest.mark.parametrize("batch", [1, 3])
def test_a_shared_prompt_is_encoded_once(batch, tmp_path, monkeypatch):
    calls, encode = [], Cosmos3.encode_text
    monkeypatch.setattr(Cosmos3, "encode_text", lambda model, ids: calls.append(ids) or encode(model, ids))
    samples = [image(name=name, prompt=name, resolution="64") for name in "abc"]
    assert infer(samples, tmp_path / "all", Settings(device="cpu", numerics="portable", max_num_seqs=batch))
    assert len(calls) == len(samples) + 1
    assert infer(samples[-1:], tmp_path / "alone", Settings(device="cpu", numerics="portable"))
    assert (tmp_path / "all/c/vision.jpg").read_bytes() == (tmp_path / "alone/c/vision.jpg").read_bytes()
