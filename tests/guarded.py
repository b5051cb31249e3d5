"""Guardrail folders whose verdicts are known: the real networks, with rigged weights."""

from itertools import pairwise

import pytest
import torch

from cosmos_ref.guardrails import FACE_BLUR_WEIGHTS
from cosmos_ref.guardrails.face_blur import build_network


def write_lists(root, lists):
    for kind, lines in lists.items():
        (root / "blocklist" / kind).mkdir(parents=True)
        (root / "blocklist" / kind / "list").write_text(lines, encoding="utf-8")
    return root


def write_classifier(root, verdicts):
    """A Qwen3 whose layers add nothing, so that a text's last word is followed by its scripted verdict."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast, Qwen3Config, Qwen3ForCausalLM

    words = dict.fromkeys(["<unk>", "<|im_end|>", *verdicts, *verdicts.values()])
    ids = {word: i for i, word in enumerate(words)}
    inner = Tokenizer(models.WordLevel(ids, unk_token="<unk>"))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="<|im_end|>")
    tokenizer.chat_template = "{{ messages[0].content }}"
    tokenizer.save_pretrained(root / "qwen3guard")
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = Qwen3Config(vocab_size=len(ids), num_hidden_layers=1, max_position_embeddings=200, eos_token_id=1, **sizes)
    model = Qwen3ForCausalLM(config).requires_grad_(False)
    for name, parameter in model.named_parameters():
        parameter.fill_("norm" in name)
    model.model.embed_tokens.weight.copy_(torch.eye(len(ids), 16))
    for turn in verdicts.items():
        for before, after in pairwise((*turn, "<|im_end|>")):
            model.lm_head.weight[ids[after], ids[before]] = 1
    model.save_pretrained(root / "qwen3guard")
    return root


def write_detector(root):
    """A RetinaFace that finds a face at every anchor of side 256."""
    pytest.importorskip("retinaface.network", reason="NOT RUN: needs torchvision and retinaface-pytorch")
    with torch.device("meta"):
        state = {key: torch.zeros_like(x, device="cpu") for key, x in build_network().state_dict().items()}
    state["ClassHead.2.conv1x1.bias"][1] = 5
    (root / FACE_BLUR_WEIGHTS).parent.mkdir()
    torch.save({"state_dict": {f"module.{key}": value for key, value in state.items()}}, root / FACE_BLUR_WEIGHTS)
    return root
