"""Decoding text with the reasoner tower, one token at a time."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from regression import stage

from ..model.attention import DecodeCache
from ..model.network import Cosmos3
from ..model.rope import text_positions
from ..samples.schema import Sample

MIN_TEMPERATURE = 1e-6


def penalise(logits: Tensor, prompt: Sequence[int], output: Sequence[int], sample: Sample) -> Tensor:
    """The repetition penalty covers the prompt and the output; the presence penalty only the output."""

    def among(ids: Sequence[int]) -> Tensor:
        return torch.zeros_like(logits, dtype=torch.bool).index_fill(0, torch.tensor(ids, device=logits.device), True)

    if (penalty := sample.repetition_penalty) != 1:
        lowered = torch.where(logits > 0, logits / penalty, logits * penalty)
        logits = torch.where(among([*prompt, *output]), lowered, logits)
    if sample.presence_penalty and output:
        logits = torch.where(among(output), logits - sample.presence_penalty, logits)
    return logits


def probabilities(logits: Tensor, sample: Sample) -> Tensor:
    """After temperature, top-k (which keeps ties) and top-p (which drops a token once the mass before it exceeds p)."""
    logits = logits / max(sample.temperature, MIN_TEMPERATURE)
    if sample.top_k is not None and sample.top_k < len(logits):
        logits = logits.masked_fill(logits < logits.topk(sample.top_k).values[-1], -torch.inf)
    if sample.top_p is not None and sample.top_p < 1:
        ranked, order = logits.sort(descending=True, stable=True)
        mass = ranked.softmax(-1)
        beyond = mass.cumsum(-1) - mass > sample.top_p
        logits = logits.masked_fill(torch.zeros_like(beyond).scatter(0, order, beyond), -torch.inf)
    return logits.softmax(-1)


def decode(
    model: Cosmos3, sample: Sample, prompt: Sequence[int], eos: int, on_token: Callable[[], object]
) -> list[int]:
    """The new tokens, the closing `eos` among them if it came."""
    assert sample.seed is not None
    device = model.embed_tokens.weight.device
    generator = torch.Generator(device).manual_seed(sample.seed)
    cache = DecodeCache(model.rope(text_positions(len(prompt) + sample.max_new_tokens)))
    output: list[int] = []
    ids = torch.tensor(prompt, device=device)
    while len(output) < sample.max_new_tokens and eos not in output[-1:]:
        logits = model.next_logits(ids, cache)
        stage("logits", logits)
        logits = penalise(logits.float(), prompt, output, sample)
        if not logits.max().isfinite():
            raise FloatingPointError(f"the logits of token {len(output)} are not finite; the weights may be damaged")
        if sample.do_sample:
            ids = torch.multinomial(probabilities(logits, sample), 1, generator=generator)
        else:
            ids = logits.argmax(0, keepdim=True)
        output.append(int(ids))
        on_token()
    return output
