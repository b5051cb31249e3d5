"""Compares the speed of decoding text with that of transformers."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, Any

import torch

from cosmos_ref import Engine, Sample
from tests.support import question

from .measuring import OnStep, Times, against, header, in_turn, measure_reads, row
from .models import Bench, words

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# Answers run from a word to a paragraph, and short ones are the more common: 8 to 256 tokens in equal ratios.
LENGTHS = [round(8 * 32 ** (i * 7 % 16 / 15)) for i in range(16)]


def model_of(folder: str | Path, device: str) -> "PreTrainedModel":
    """Load a checkpoint with transformers, in bfloat16."""
    from transformers import AutoModelForImageTextToText

    return AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.bfloat16).to(device)


def run_peer(
    model: "PreTrainedModel", prompts: list[list[int]], lengths: list[int], on_token: OnStep, **options: Any
) -> None:
    """Have transformers decode `lengths[i]` tokens after `prompts[i]`, in one batch that is padded on the left."""
    width = max(map(len, prompts))
    ids = torch.tensor([[-1] * (width - len(prompt)) + prompt for prompt in prompts], device=model.device)
    ends = torch.tensor(lengths, device=model.device) + width

    def is_done(so_far: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
        on_token()
        return so_far.shape[1] >= ends

    options |= {"max_new_tokens": max(lengths), "stopping_criteria": [is_done], "eos_token_id": None, "pad_token_id": 0}
    whole = model.generate(ids.clamp(0), attention_mask=(ids >= 0).long(), do_sample=False, **options)
    assert whole.shape[1] == width + max(lengths)


def run_ours(engine: Engine, samples: list[Sample], on_token: OnStep) -> None:
    results = engine.run_batch(samples, on_token)
    assert [len(result.outputs["token_ids"]) for result in results] == [sample.max_new_tokens for sample in samples]


def reasoning(bench: Bench) -> None:
    """Print the table of tokens a second, for one prompt and for a batch."""
    engines = bench.engines([question()])
    peer = model_of(bench.converted("transformers"), bench.device)
    kinds: dict[str, dict[str, Any]] = {"transformers": {}}
    if bench.compiles and bench.device == "cuda":
        # transformers compiles when its KV cache is static, and only on an accelerator.
        kinds["transformers, compiled"] = {"cache_implementation": "static"}
    for engine in engines.values():
        engine.components.prompter.tokenizer.stop_ids.clear()  # Seeded weights would end an answer by chance.
    model = engines["ours"].model
    bytes_per_token = sum(p.nbytes for part in (model.reasoner, model.lm_head) for p in part.parameters())

    def contend(
        samples: list[Sample], warm_up: bool, after_round: Callable[[], object] = lambda: None
    ) -> dict[str, Times]:
        prompts = [bench.prompter(sample).ids[0] for sample in samples]
        lengths = [sample.max_new_tokens for sample in samples]
        contenders = {kind: partial(run_peer, peer, prompts, lengths, **options) for kind, options in kinds.items()}
        contenders |= {kind: partial(run_ours, engine, samples) for kind, engine in engines.items()}
        return in_turn(contenders, bench.rounds, warm_up, after_round)

    def show(name: str, rates: dict[str, float], limit: float | None = None) -> None:
        theirs, ours = max(rates[kind] for kind in kinds), max(rates[kind] for kind in engines)
        share = f"{against(ours * bytes_per_token / limit, 0.85, '%')} of {limit / 1e9:.1f} GB/s" if limit else ""
        row(name, *(f"{rate:.3g}" for rate in rates.values()), against(ours / theirs, 2), share)

    header("Reasoner: tokens a second", "Work", *kinds, *engines, "Ratio", "Share of the read limit")
    sample = bench.with_length(question(max_new_tokens=48), 30)
    limits: list[float] = []
    times = contend([sample], warm_up=True, after_round=partial(measure_reads, bench.device, bytes_per_token, limits))
    rates = {kind: 1 / median(steps) for kind, (steps, _) in times.items()}
    show("one prompt, from token to token", rates, median(limits))
    batch = [question(prompt=words(5 + 3 * i, i), max_new_tokens=length) for i, length in enumerate(LENGTHS)]
    times = contend(batch, warm_up=bench.compiles)
    rates = {kind: sum(LENGTHS) / median(calls) for kind, (_, calls) in times.items()}
    show(f"16 prompts, answers of {min(LENGTHS)} to {max(LENGTHS)} tokens, whole call", rates)
