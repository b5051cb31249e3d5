"""`cosmos-ref convert`, judged by the files that it writes, as the safetensors library and torch read them."""

import json
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

from cosmos_ref.checkpoint.source import EMBEDDED
from cosmos_ref.cli import main
from cosmos_ref.convert import writers
from regression import digest
from tests.support import FAMILIES, distilled, image, question, run, save_dcp

pytestmark = pytest.mark.filterwarnings("ignore:.*single process")


def convert(source, to, output, *flags):
    assert main(["convert", str(source), "--to", to, "-o", str(output), *map(str, flags)]) == 0
    return output


def read_safetensors(folder):
    return {key: x for file in sorted(folder.glob("*.safetensors")) for key, x in load_file(file).items()}


def read_dcp(folder):
    entries = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    state = {key: torch.zeros(entry.size, dtype=entry.properties.dtype) for key, entry in entries.items()}
    dcp.load(state, checkpoint_id=folder, no_dist=True)
    return state


def values(state):
    """The tensors, whatever their names."""
    return sorted(map(digest, state.values()))


@pytest.fixture(scope="module", params=FAMILIES)
def start(request, tmp_path_factory):
    """A family's name, and its DCP."""
    return request.param, convert(request.param, "dcp", tmp_path_factory.mktemp("start") / "dcp")


def test_every_layout_holds_the_weights_and_gives_the_outputs(start, sample_of, tmp_path, monkeypatch):
    monkeypatch.setattr(writers, "SHARD_BYTES", 200_000)
    name, as_dcp = start
    network, encoder = (read_safetensors(EMBEDDED / name / part) for part in ("transformer", "vision_encoder"))
    export = convert(as_dcp, "export", tmp_path / "export")
    published = convert(export, "published", tmp_path / "published")
    reasoner = convert(published, "transformers", tmp_path / "reasoner")

    stored = read_dcp(as_dcp / "model")
    assert values(stored) == values(network | (encoder if name == "tiny-nano" else {}))
    assert digest(read_safetensors(export)) == digest({f"model.{key}": x for key, x in stored.items()})
    for part in ("transformer", "vision_encoder", "vae", "sound_tokenizer"):
        assert digest(read_safetensors(published / part)) == digest(read_safetensors(EMBEDDED / name / part))
    assert set(values(encoder)) < set(values(read_safetensors(reasoner))) < set(values(network | encoder))
    for folder, index in ((published, "model"), (published / "transformer", "diffusion_pytorch_model")):
        listed = json.loads((folder / f"{index}.safetensors.index.json").read_bytes())
        held = {key: load_file(folder / file)[key] for key, file in listed["weight_map"].items()}
        assert network.keys() <= held.keys() and listed["metadata"]["total_size"] == sum(
            x.nbytes for x in held.values()
        )
    assert len(list(published.glob("transformer/*.safetensors"))) > 1

    for sample, folders in (
        (image(resolution="64", num_steps=1), (as_dcp, export, published)),
        (sample_of("reasoner_image", max_new_tokens=3), (as_dcp, export, published, reasoner)),
    ):
        assert {digest(run(sample, folder)) for folder in folders} == {digest(run(sample, name))}


@pytest.mark.parametrize(
    ("flags", "factor", "dtype"),
    [
        ([], 1.7, torch.float32),
        (["--dtype", "bfloat16"], 1.7, torch.bfloat16),
        (["--no-use-ema-weights"], 1.1, torch.float32),
    ],
    ids=["ema", "ema-cast", "no-ema"],
)
def test_the_ema_choice_and_the_cast(start, tmp_path, flags, factor, dtype):
    """Neither factor is a power of two, so a cast has to round."""
    before = read_dcp(start[1] / "model")
    trained = {key: x.float() * 1.1 for key, x in before.items()}
    averaged = {key.replace("net.", "net_ema.", 1): x.float() * 1.7 for key, x in before.items()}
    source = save_dcp(trained | averaged, tmp_path / "iter_5/model")
    export = convert(source, "export", tmp_path / "export", "--config-file", start[1], *flags)
    expected = {f"model.{key}": (x.float() * factor).to(dtype) for key, x in before.items()}
    assert digest(read_safetensors(export)) == digest(expected), "the export does not hold the weights that were chosen"
    assert json.loads((export / "config.json").read_bytes())["model"]["config"]["ema"] == {"enabled": False}


def test_a_cast_to_float32_keeps_the_values_and_the_outputs(tmp_path):
    wide = convert("tiny-edge", "published", tmp_path / "wide", "--dtype", "float32")
    for part in ("transformer", "vision_encoder"):
        source = read_safetensors(EMBEDDED / "tiny-edge" / part)
        assert digest(read_safetensors(wide / part)) == digest({key: x.float() for key, x in source.items()})
    assert digest(run(question(), wide)) == digest(run(question(), dtype="float32"))


def test_the_config_of_a_dcp_describes_its_weights(start):
    name, folder = start
    config = json.loads((folder / "model/config.json").read_bytes())["model"]["config"]
    keys = read_dcp(folder / "model")
    tower = config["vlm_config"]["model_instance"]["config"]
    assert tower["include_visual"] == any(".visual." in key for key in keys) == (name == "tiny-nano")
    assert config["sound_gen"] == any("sound" in key for key in keys)
    assert config["action_gen"] == any("action" in key for key in keys)
    assert config["fixed_step_sampler_config"] is None


@pytest.mark.parametrize("name", FAMILIES)
def test_a_reasoner_becomes_a_language_model_and_gets_a_generator(name, tmp_path):
    blind = shutil.copytree(EMBEDDED / name, tmp_path / "blind", ignore=shutil.ignore_patterns("vision_encoder"))
    plain = convert(blind, "transformers", tmp_path / "plain")
    assert json.loads((plain / "config.json").read_bytes())["architectures"][0].endswith("ForCausalLM")
    whole = convert(plain, "dcp", tmp_path / "whole", "--add-generator", name)
    assert '"include_visual": false' in (whole / "model/config.json").read_text()
    sample = question(max_new_tokens=4)
    assert {digest(run(sample, folder)) for folder in (plain, whole)} == {digest(run(sample, name))}
    assert run(image(resolution="64", num_steps=1), whole)["vision"].std() > 0


def test_a_distilled_model_keeps_its_sampler(tmp_path):
    source, sample = distilled("tiny-edge", tmp_path), image(resolution="64")
    published = convert(convert(source, "dcp", tmp_path / "dcp"), "published", tmp_path / "published")
    assert digest(run(sample, published)) == digest(run(sample, source)) != digest(run(sample))
