import pytest
import torch
import transformers

from cosmos_ref.errors import InputError
from cosmos_ref.generate import reasoner
from cosmos_ref.generate.reasoner import probabilities
from cosmos_ref.model.attention import KVCache
from cosmos_ref.model.rope import text_positions
from tests import media
from tests.parity.conftest import make_reasoner, tokenizer
from tests.support import engine_for, image, question, relative_error, run


def prompt_ids(text):
    turns = [{"role": "user", "content": text}]
    return tokenizer().apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")["input_ids"]


def saved(family, folder, **options):
    model = make_reasoner(family)
    model.save_pretrained(folder, max_shard_size="200KB", **options)
    tokenizer().save_pretrained(folder)
    return model


@pytest.mark.parametrize("original_names", [True, False])
@pytest.mark.parametrize("penalty", [1.0, 1.4])
def test_greedy_tokens_match(family, original_names, penalty, tmp_path):
    model = saved(family, tmp_path, save_original_format=original_names)
    sample = question(max_new_tokens=48, repetition_penalty=penalty)
    ids, eos = prompt_ids(sample.prompt), tokenizer().eos_token_id
    whole = model.generate(ids, max_new_tokens=48, do_sample=False, repetition_penalty=penalty, eos_token_id=eos)
    expected = whole[0, ids.shape[1] :].tolist()
    assert len(set(expected)) > 5
    for numerics in ("native", "portable"):
        assert run(sample, tmp_path, numerics=numerics)["token_ids"].tolist() == expected


@torch.no_grad()
def test_cached_logits_match_a_full_forward(family, tmp_path):
    ids = prompt_ids("Describe the room.")
    expected = saved(family, tmp_path)(ids).logits[0, 4:]
    model = engine_for([question()], tmp_path).model
    cache = KVCache(model.rope(text_positions(ids.shape[1])))
    logits = [model.prefill(model.embed_tokens(ids[0, :5]), cache)]
    logits += [model.next_logits(token, [cache])[0] for token in ids[0, 5:].split(1)]
    assert relative_error(torch.stack(logits), expected) < 1e-5


def test_a_reasoner_checkpoint_refuses_images(tmp_path):
    saved("edge", tmp_path)
    with pytest.raises(InputError, match="reasoner alone"):
        run(image(), tmp_path)


@pytest.mark.parametrize(("top_k", "top_p"), [(7, 1.0), (500, 0.6), (20, 0.8)])
def test_sampling_distribution_matches(top_k, top_p):
    logits = expected = 2 * torch.randn(1, 100, generator=torch.Generator().manual_seed(0))
    for step in (
        transformers.TemperatureLogitsWarper(0.7),
        transformers.TopKLogitsWarper(top_k),
        transformers.TopPLogitsWarper(top_p),
    ):
        expected = step(None, expected)
    actual = probabilities(logits[0], question(temperature=0.7, top_k=top_k, top_p=top_p))
    torch.testing.assert_close(actual, expected[0].softmax(-1))


def processor_for(family):
    """Built from the published figures, apart from the code under test."""
    t, normal = transformers, {"patch_size": 16, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    if family == "edge":
        return t.Cosmos3EdgeProcessor(t.Cosmos3EdgeImageProcessor(), tokenizer(), t.Cosmos3EdgeVideoProcessor())
    images = t.Qwen2VLImageProcessor(size={"shortest_edge": 65536, "longest_edge": 16777216}, **normal)
    videos = t.Qwen3VLVideoProcessor(size={"shortest_edge": 4096, "longest_edge": 25165824}, **normal)
    return t.Qwen3VLProcessor(images, tokenizer(), videos)


@pytest.mark.parametrize("kind", ["image", "video"])
def test_the_reasoner_sees_as_transformers_does(family, kind, sample_of, tmp_path, monkeypatch, record_property):
    model, logits = saved(family, tmp_path), []
    text = f"<|im_start|>user\n<|vision_start|><|{kind}_pad|><|vision_end|>What is this?<|im_end|>\n"
    given = {"images": [media.frames(1, 45, 70)[0]]}
    if kind == "video":  # Four of nine frames at 6 a second.
        metadata = {"fps": 4 / 9 * 6, "total_num_frames": 4, "frames_indices": [0, 1, 2, 3]}
        frames = media.frames(9, 44, 70)[[0, 3, 5, 8]]
        given = {"videos": [frames], "video_metadata": [metadata], "do_sample_frames": False, "return_metadata": True}
    inputs = processor_for(family)(
        text=[f"{text}<|im_start|>assistant\n"], return_tensors="pt", return_mm_token_type_ids=True, **given
    )
    inputs.pop("video_metadata", None)
    expected = model.generate(
        **inputs, max_new_tokens=8, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    monkeypatch.setattr(reasoner, "stage", lambda name, value: name == "logits" and logits.append(value))
    for numerics in ("native", "portable"):
        ids = run(sample_of(f"reasoner_{kind}"), tmp_path, numerics=numerics)["token_ids"]
        assert ids.tolist() == expected.sequences[0, -8:].tolist()
        record_property("error", error := relative_error(torch.stack(logits[-8:]), torch.cat(expected.logits)))
        assert error < 1e-4
