"""Decoding text with the reasoner tower, one token at a time."""

from collections.abc import Callable, Container, Generator, Sequence
from itertools import groupby

import torch
from torch import Tensor

from regression import stage

from ..model.attention import KVCache
from ..model.encoder import VisionEncoder, VisionInputs
from ..model.network import Cosmos3
from ..model.rope import text_positions
from ..samples.schema import Sample

MIN_TEMPERATURE = 1e-6


def penalise(logits: Tensor, prompt: Sequence[int], output: Sequence[int], sample: Sample) -> Tensor:
    """Apply the repetition penalty to prompt and output tokens, and the presence penalty to output tokens only."""

    def mask_of(ids: Sequence[int]) -> Tensor:
        return torch.zeros_like(logits, dtype=torch.bool).index_fill(0, torch.tensor(ids, device=logits.device), True)

    if (penalty := sample.repetition_penalty) != 1:
        lowered = torch.where(logits > 0, logits / penalty, logits * penalty)
        logits = torch.where(mask_of([*prompt, *output]), lowered, logits)
    if sample.presence_penalty and output:
        logits = torch.where(mask_of(output), logits - sample.presence_penalty, logits)
    return logits


def probabilities(logits: Tensor, sample: Sample) -> Tensor:
    """Return the distribution to sample from, after temperature, top-k and top-p.

    Top-k keeps ties. Top-p drops a token once the mass of the tokens ranked before it exceeds p.
    """
    logits = logits / max(sample.temperature, MIN_TEMPERATURE)
    if sample.top_k is not None and sample.top_k < len(logits):
        logits = logits.masked_fill(logits < logits.topk(sample.top_k).values[-1], -torch.inf)
    if sample.top_p is not None and sample.top_p < 1:
        ranked, order = logits.sort(descending=True, stable=True)
        mass = ranked.softmax(-1)
        beyond = mass.cumsum(-1) - mass > sample.top_p
        logits = logits.masked_fill(torch.zeros_like(beyond).scatter(0, order, beyond), -torch.inf)
    return logits.softmax(-1)


def prompt_positions(ids: Sequence[int], vision_inputs: VisionInputs | None) -> Tensor:
    """Return the (t, h, w) RoPE position of each prompt token, float32 [tokens, 3].

    Text counts up on all three axes. Each frame is a grid of positions, offset by the next free position.
    """
    if vision_inputs is None:
        return text_positions(len(ids))
    rows, columns = (side // vision_inputs.merge for side in vision_inputs.grid[0, 1:].tolist())
    grid = torch.cartesian_prod(*(torch.arange(count, dtype=torch.float32) for count in (1, rows, columns)))
    parts, start = [], 0
    for is_frame, run in groupby(ids, lambda token: token == vision_inputs.pad):
        parts.append((grid if is_frame else text_positions(len(list(run)))) + start)
        start = int(parts[-1].max()) + 1
    return torch.cat(parts)


def _embed(
    model: Cosmos3, ids: Tensor, vision: tuple[VisionInputs, VisionEncoder] | None
) -> tuple[Tensor, list[Tensor]]:
    """Return the prompt's embeddings, with vision features at the placeholder tokens, and the DeepStack features."""
    x = model.embed_tokens(ids)
    if vision is None:
        return x, []
    vision_inputs, encoder = vision
    features, deepstack = encoder(vision_inputs.patches, vision_inputs.grid)
    stage("vision features", (features, deepstack))
    is_media = (ids == vision_inputs.pad)[:, None]
    deepstack_features = [torch.zeros_like(x).masked_scatter(is_media, extra.to(x.dtype)) for extra in deepstack]
    return x.masked_scatter(is_media, features.to(x.dtype)), deepstack_features


def decode_step(model: Cosmos3, requests: Sequence[tuple[Tensor, KVCache]]) -> Sequence[Tensor]:
    """Return the next logits of each sequence, given its latest token and its KV cache, from one shared forward."""
    return model.next_logits(torch.cat([token for token, _ in requests]), [cache for _, cache in requests]).unbind()


def generate_tokens(
    model: Cosmos3,
    sample: Sample,
    prompt: Sequence[int],
    stop_ids: Container[int],
    on_token: Callable[[], object],
    vision: tuple[VisionInputs, VisionEncoder] | None = None,
) -> Generator[tuple[Tensor, KVCache], Tensor, list[int]]:
    """Generate one sample's reply, and return its token ids. If it ends by itself, the last is one of `stop_ids`.

    This is a generator for `run_batched`: after the prefill, it yields each new token with the KV cache, and is sent
    the next logits.
    """
    assert sample.seed is not None
    device = model.embed_tokens.weight.device
    generator = torch.Generator(device).manual_seed(sample.seed)
    positions = prompt_positions(prompt, vision[0] if vision else None)
    # The reply's positions continue from the largest position in the prompt.
    cache = KVCache(model.rope(torch.cat((positions, text_positions(sample.max_new_tokens) + positions.max() + 1))))
    embedded, deepstack_features = _embed(model, torch.tensor(prompt, device=device), vision)
    logits = model.prefill(embedded, cache, deepstack_features)
    output: list[int] = []
    while True:
        stage("logits", logits)
        logits = penalise(logits.float(), prompt, output, sample)
        if not logits.max().isfinite():
            raise FloatingPointError(f"the logits of token {len(output)} are not finite; the weights may be damaged")
        if sample.do_sample:
            token = torch.multinomial(probabilities(logits, sample), 1, generator=generator)
        else:
            token = logits.argmax(0, keepdim=True)
        output.append(int(token))
        on_token()
        if len(output) == sample.max_new_tokens or output[-1] in stop_ids:
            return output
        logits = yield token, cache
