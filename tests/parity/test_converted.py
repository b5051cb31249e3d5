"""diffusers and transformers load what `convert` writes, and plain language models answer as they do there."""

import json
import shutil

import pytest
import torch
import transformers

from cosmos_ref.checkpoint.source import EMBEDDED, find_checkpoint
from cosmos_ref.cli import main
from cosmos_ref.convert import convert
from cosmos_ref.errors import InputError
from regression import digest
from tests.parity.conftest import SIZES, make_reasoner, stir, tokenizer
from tests.support import FAMILIES, image, question, run

PLAIN = {
    "llama": {"tie_word_embeddings": True},
    "qwen2": {"rope_parameters": {"rope_type": "default", "rope_theta": 300.0}},
    "qwen3": {"rms_norm_eps": 0.01},
    "mistral": {"sliding_window": None},
}


def load(kind, folder, **options):
    model, loading = kind.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(loading.values()), loading
    return model


def save_plain(kind, folder, **changes):
    fields = SIZES | PLAIN.get(kind, {}) | {"eos_token_id": tokenizer().eos_token_id}
    config = transformers.AutoConfig.for_model(kind, **fields | changes)
    model = stir(transformers.AutoModelForCausalLM.from_config(config))
    if config.tie_word_embeddings:  # Otherwise each token would predict itself.
        model.get_input_embeddings().weight.data /= 16
    model.save_pretrained(folder, max_shard_size="200KB")
    tokenizer().save_pretrained(folder)
    return model


def greedy(model, words, prompt, count):
    ids = words.apply_chat_template(
        [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt"
    )
    whole = model.generate(**ids, max_new_tokens=count, do_sample=False, eos_token_id=words.eos_token_id)
    return whole[0, ids["input_ids"].shape[1] :].tolist()


def check_answers(source, model, tmp_path, count):
    """Through the command line: with and without a generation tower in the DCP, pruned and not."""
    words, prompt = transformers.AutoTokenizer.from_pretrained(source), "What is gravity?"
    ids = greedy(model, words, prompt, count)
    assert len(set(ids)) > 5
    for name, flags in (("alone", []), ("whole", ["--add-generator", "tiny-edge"])):
        assert main(["convert", str(source), "--to", "dcp", "-o", str(tmp_path / name), *flags]) == 0
        for prune in ("--prune", "--no-prune"):
            output = tmp_path / f"{name}{prune}"
            sample = ["--model-mode", "reasoner", "--prompt", prompt, "--max-new-tokens", str(count)]
            setup = ["--checkpoint-path", str(tmp_path / name), "--dtype", "float32", "--device", "cpu", prune]
            assert main(["infer", *sample, *setup, "-o", str(output)]) == 0
            text = (output / "sample/reasoner_text.txt").read_bytes().decode()
            assert text.strip() == words.decode(ids, skip_special_tokens=True).strip()
            record = json.loads((output / "sample/sample_outputs.json").read_text())
            assert ("generator" in json.dumps(record["weights"])) == (output.name == "whole--no-prune")


@pytest.mark.parametrize("kind", PLAIN)
def test_a_language_model_answers_as_in_transformers(kind, tmp_path):
    model = save_plain(kind, tmp_path / "source")
    check_answers(tmp_path / "source", model, tmp_path, 24)
    expected = greedy(model, tokenizer(), question().prompt, 16)
    assert run(question(), tmp_path / "source")["token_ids"].tolist() == expected
    convert(tmp_path / "whole", tmp_path / "back", "transformers")
    back = load(transformers.AutoModelForCausalLM, tmp_path / "back")
    assert digest({key: back.state_dict()[key] for key in model.state_dict()}) == digest(dict(model.state_dict()))
    assert greedy(back, tokenizer(), question().prompt, 16) == expected


@pytest.mark.download
def test_smollm2_answers_as_in_transformers(tmp_path):
    from huggingface_hub import snapshot_download

    source = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "*.txt", "model.*"])
    check_answers(source, load(transformers.AutoModelForCausalLM, source, dtype=torch.float32), tmp_path, 32)


@pytest.mark.parametrize(
    ("kind", "changes", "error"),
    [
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.0}}, "RoPE.*not supported"),
        ("llama", {"mlp_bias": True}, "unexpected.*\n.*mlp.*bias"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act"),
        ("mistral", {"sliding_window": 8}, "sliding-window attention is not supported"),
        ("gemma", {}, "not supported.*model_type"),
    ],
)
def test_a_language_model_that_is_no_reasoner_tower_is_refused(kind, changes, error, tmp_path):
    save_plain(kind, tmp_path / "source", **changes)
    with pytest.raises(InputError, match=error):
        convert(tmp_path / "source", tmp_path / "out", "dcp")


def check_pipeline(folder):
    from diffusers import Cosmos3OmniPipeline, Cosmos3OmniTransformer

    network = load(Cosmos3OmniTransformer, folder, subfolder="transformer")
    pipeline = Cosmos3OmniPipeline.from_pretrained(folder, transformer=network, enable_safety_checker=False)
    assert pipeline.vae.config.z_dim == network.config.latent_channel
    return network


def test_a_language_model_becomes_a_pipeline_only_with_a_generator(tmp_path):
    model = save_plain("llama", tmp_path / "source")
    with pytest.raises(InputError, match="--add-generator"):
        convert(tmp_path / "source", tmp_path / "out", "published")
    convert(tmp_path / "source", tmp_path / "out", "published", add_generator="tiny-edge")
    layer = check_pipeline(tmp_path / "out").layers[1]
    assert torch.equal(layer.mlp_moe_gen.up_proj.weight, model.model.layers[1].mlp.up_proj.weight)
    assert run(image(num_steps=1, resolution="256"), tmp_path / "out")["vision"].std() > 0


@pytest.mark.parametrize("name", FAMILIES)
def test_the_libraries_load_what_comes_back_from_a_dcp(name, tmp_path):
    convert(name, tmp_path / "dcp", "dcp")
    for to in ("published", "transformers"):
        convert(tmp_path / "dcp", tmp_path / to, to)
    check_pipeline(tmp_path / "published")
    load(transformers.AutoModelForImageTextToText, tmp_path / "published")
    expected = run(question(), name, dtype="float32")["token_ids"].tolist()
    model = load(transformers.AutoModelForImageTextToText, tmp_path / "transformers", dtype=torch.float32)
    words = transformers.AutoTokenizer.from_pretrained(tmp_path / "transformers")
    assert greedy(model, words, question().prompt, 16) == expected


def test_edge_without_its_encoder_is_a_plain_language_model(tmp_path):
    shutil.copytree(EMBEDDED / "tiny-edge", tmp_path / "blind", ignore=shutil.ignore_patterns("vision_encoder"))
    convert(tmp_path / "blind", tmp_path / "out", "transformers", dtype="float32")
    answer = greedy(load(transformers.AutoModelForCausalLM, tmp_path / "out"), tokenizer(), question().prompt, 16)
    assert answer == run(question(), dtype="float32")["token_ids"].tolist()


def test_a_vision_language_model_keeps_its_encoder(family, tmp_path):
    model, last = make_reasoner(family), tmp_path / "source"
    model.save_pretrained(last)
    tokenizer().save_pretrained(last)
    for step, to in enumerate(("dcp", "export", "published", "dcp", "transformers")):
        convert(last, last := tmp_path / str(step), to, add_generator="tiny-edge" if to == "export" else None)
        if to in ("published", "transformers"):
            back = load(transformers.AutoModelForImageTextToText, last)
            assert digest(dict(back.state_dict())) == digest(dict(model.state_dict()))
    assert type(back).__name__.startswith({"edge": "Cosmos3Edge", "qwen": "Qwen3VL"}[family])
    assert not find_checkpoint(last).has_generator
