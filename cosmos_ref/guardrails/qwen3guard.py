"""The text classifier: a small language model that labels a user's message."""

import re
from pathlib import Path

import torch
from torch import nn

from ..errors import InputError

MAX_REPLY_TOKENS = 128


class Qwen3Guard(nn.Module):
    def __init__(self, folder: Path, device: torch.device) -> None:
        from transformers import AutoModelForCausalLM, AutoTokenizer

        super().__init__()
        local_only = {"trust_remote_code": False, "local_files_only": True}
        try:
            self.tokenizer = AutoTokenizer.from_pretrained(folder, **local_only)
            model, loading = AutoModelForCausalLM.from_pretrained(
                folder, dtype=torch.bfloat16, use_safetensors=True, output_loading_info=True, **local_only
            )
            if faults := {kind: sorted(found)[:5] for kind, found in loading.items() if found}:
                raise ValueError(f"the weights do not fit the model: {faults}")
            if not self.tokenizer.chat_template:
                raise ValueError("its tokenizer has no chat template")
        except Exception as error:  # Whatever the cause, there must be no run with a partly loaded classifier.
            raise InputError(f"cannot load Qwen3Guard from {folder}: {error}") from None
        self.model = model.to(device).requires_grad_(False).eval()

    def reply(self, text: str) -> str:
        """Return the model's greedy reply to `text`, which should contain a safety label."""
        # Break up special tokens, so that the text cannot end its own turn and answer for itself.
        for token in self.tokenizer.get_added_vocab():
            text = text.replace(token, f"{token[0]} {token[1:]}")
        turns = [{"role": "user", "content": text}]
        ids = self.tokenizer.apply_chat_template(turns, return_dict=False)
        if len(ids) + MAX_REPLY_TOKENS > (limit := self.model.config.max_position_embeddings):
            raise ValueError(f"the text comes to {len(ids)} tokens, and the limit is {limit - MAX_REPLY_TOKENS}")
        prompt = torch.tensor([ids], device=self.model.device)
        generated = self.model.generate(
            prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=MAX_REPLY_TOKENS, do_sample=False
        )
        return self.tokenizer.decode(generated[0, len(ids) :], skip_special_tokens=True)

    def forward(self, text: str) -> str | None:
        """Return the reason why `text` is refused, or None if it passes. Only the label "Unsafe" refuses."""
        reply = " ".join(self.reply(text).split())
        labels = re.findall(r"Safety: (Safe|Controversial|Unsafe)\b", reply)
        if not labels:
            raise ValueError(f"its reply has no safety label: {reply[:80]!r}")
        return f"it answered {reply[:200]!r}" if "Unsafe" in labels else None
