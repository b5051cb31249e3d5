"""Encodes each prompt once, however many samples share it."""

from collections.abc import Sequence

import torch

from ..model.attention import TextContext
from ..model.network import Cosmos3


class PromptKVCache:
    """Holds the prompts of one batch, so that the next can reuse a negative prompt and memory stays bounded."""

    def __init__(self, model: Cosmos3) -> None:
        self._model = model
        self._contexts: dict[tuple[int, ...], TextContext] = {}

    def keep_only(self, prompts: Sequence[Sequence[int]]) -> None:
        self._contexts = {key: self._contexts[key] for key in map(tuple, prompts) if key in self._contexts}

    def __call__(self, ids: Sequence[int]) -> TextContext:
        if (key := tuple(ids)) not in self._contexts:
            self._contexts[key] = self._model.encode_text(
                torch.tensor(ids, device=self._model.embed_tokens.weight.device)
            )
        return self._contexts[key]
