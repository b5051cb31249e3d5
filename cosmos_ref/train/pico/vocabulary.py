"""pico's tokenizer: lower-cased bytes, plus one token for each known word and each fixed part of a prompt."""

import re

from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers

from ...samples.prompts import negative_prompt, positive_prompt
from .. import language
from ..data import request


def _fixed_parts() -> list[str]:
    """Return the fixed texts that inference puts around the user's words, in lower case and longest first."""
    parts = ["user\n", "assistant\n", *(f"<0.{tenths} seconds>" for tenths in range(10))]
    parts += [negative_prompt(*request(mode, "")) for mode in ("text2image", "text2video")]
    for mode in ("text2image", "text2video", "forward_dynamics"):
        parts += positive_prompt(*request(mode, "@!")).split("@!")
    return sorted({part.lower() for part in parts if part}, key=lambda part: (-len(part), part))


def make_tokenizer() -> Tokenizer:
    fixed = _fixed_parts()
    words = sorted({word for text in language.phrases() for word in re.findall("[a-z]+", text)})
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    whole = (as_bytes.pre_tokenize_str(text)[0][0] for text in (*fixed, *words, *(f" {word}" for word in words)))
    pieces = dict.fromkeys((*sorted(as_bytes.alphabet()), *whole))
    # With no merges, a piece that is not in the vocabulary falls apart into its bytes.
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, [], ignore_merges=True))
    split = pre_tokenizers.Split(Regex("|".join((*map(re.escape, fixed), " ?[a-z]+"))), "isolated")
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.Lowercase(), pre_tokenizers.Sequence([split, as_bytes])
    return tokenizer
