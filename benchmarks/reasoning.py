"""Decoding text, beside transformers."""

from functools import partial
from statistics import median

import torch

from tests.support import question

from .measuring import against, header, in_turn, measure_reads, row
from .models import words

# Answers run from a word to a paragraph, and short ones are the more common: 8 to 256 tokens in equal ratios.
LENGTHS = [round(8 * 32 ** (i * 7 % 16 / 15)) for i in range(16)]


def model_of(folder, device):
    from transformers import AutoModelForImageTextToText

    return AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.bfloat16).to(device)


def run_peer(model, prompts, lengths, on_token, **options):
    """One batch, padded on the left."""
    width = max(map(len, prompts))
    ids = torch.tensor([[-1] * (width - len(prompt)) + prompt for prompt in prompts], device=model.device)
    ends = torch.tensor(lengths, device=model.device) + width

    def is_done(so_far, *_, **__):
        on_token()
        return so_far.shape[1] >= ends

    options |= {"max_new_tokens": max(lengths), "stopping_criteria": [is_done], "eos_token_id": None, "pad_token_id": 0}
    whole = model.generate(ids.clamp(0), attention_mask=(ids >= 0).long(), do_sample=False, **options)
    assert whole.shape[1] == width + max(lengths)


def run_ours(engine, samples, on_token):
    results = engine.run_batch(samples, on_token)
    assert [len(result.outputs["token_ids"]) for result in results] == [sample.max_new_tokens for sample in samples]


def reasoning(bench):
    engines = bench.engines([question()])
    peer = model_of(bench.converted("transformers"), bench.device)
    kinds = {"transformers": {}}
    if bench.compiles and bench.device == "cuda":  # It compiles when its cache is static, and only on an accelerator.
        kinds["transformers, compiled"] = {"cache_implementation": "static"}
    for engine in engines.values():
        engine.components.prompter.tokenizer.stop_ids.clear()  # Seeded weights would end an answer by chance.

    def contend(samples, *how):
        asked = [bench.prompter(sample).ids[0] for sample in samples], [sample.max_new_tokens for sample in samples]
        contenders = {kind: partial(run_peer, peer, *asked, **options) for kind, options in kinds.items()}
        contenders |= {kind: partial(run_ours, engine, samples) for kind, engine in engines.items()}
        return in_turn(contenders, bench.rounds, *how)

    def show(name, rates, limit=None):
        theirs, ours = (max(map(rates.get, names)) for names in (kinds, engines))
        share = f"{against(ours * read / limit, 0.85, '%')} of {limit / 1e9:.1f} GB/s" if limit else ""
        row(name, *(f"{rate:.3g}" for rate in rates.values()), against(ours / theirs, 2), share)

    header("Reasoner: tokens a second", "Work", *kinds, *engines, "Ratio", "Share of the read limit")
    model = engines["ours"].model
    read = sum(p.nbytes for part in (model.reasoner, model.lm_head) for p in part.parameters())
    sample, limits = bench.with_length(question(max_new_tokens=48), 30), []
    times = contend([sample], True, partial(measure_reads, bench.device, read, limits))
    rates = {kind: 1 / median(steps) for kind, (steps, _) in times.items()}
    show("one prompt, from token to token", rates, median(limits))
    batch = [question(prompt=words(5 + 3 * i, i), max_new_tokens=length) for i, length in enumerate(LENGTHS)]
    rates = {kind: sum(LENGTHS) / median(calls) for kind, (_, calls) in contend(batch, bench.compiles).items()}
    show(f"16 prompts, answers of {min(LENGTHS)} to {max(LENGTHS)} tokens, whole call", rates)
