"""Encodes each prompt once, however many samples share it."""

from collections.abc import Sequence

import torch

from ..model.attention import TextContext
from ..model.network import Cosmos3


class PromptKVCache:
    """Caches the keys and values of generation prompts, by their token ids.

    It keeps only one batch's prompts. That bounds its memory, and still lets the next batch reuse a negative prompt.
    """

    def __init__(self, model: Cosmos3) -> None:
        self._model = model
        self._contexts: dict[tuple[int, ...], TextContext] = {}

    def keep_only(self, prompts: Sequence[Sequence[int]]) -> None:
        """Evict every prompt that is not among `prompts`."""
        self._contexts = {key: self._contexts[key] for key in map(tuple, prompts) if key in self._contexts}

    def __call__(self, ids: Sequence[int]) -> TextContext:
        """Return a prompt's keys and values, running the reasoner tower only if they are not cached."""
        if (key := tuple(ids)) not in self._contexts:
            device = self._model.embed_tokens.weight.device
            self._contexts[key] = self._model.encode_text(torch.tensor(ids, device=device))
        return self._contexts[key]
