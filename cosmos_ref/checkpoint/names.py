"""Maps the live model's state dict keys to the names that each checkpoint layout stores them under.

Layouts differ in names only: no tensor is transposed, split or fused.
"""

import re
from collections.abc import Container
from enum import Enum

from torch import Tensor

from ..errors import InputError
from ..model.network import Cosmos3


class Layout(Enum):
    """A checkpoint's naming scheme. Each value is an index into the stored names of a row of `_ROWS`."""

    DCP = 0
    PUBLISHED = 1
    TRANSFORMERS = 2
    EXPORT = 3
    """What upstream's `export_model` writes."""
    LANGUAGE_MODEL = 4
    """A plain Llama or Qwen model, which loads as a reasoner tower."""


# The columns are the live model's key prefix, then its name in the DCP, published and transformers layouts. "-" means
# that the layout does not store it. The first row that matches a key is used, and the rest of the key is kept.
# "#" stands for a layer's number and "*" for one word. Words in capitals are expanded by _ABBREVIATIONS.
_TABLE = """
embed_tokens                    LM.embed_tokens              embed_tokens             HF.embed_tokens
lm_head                         net.language_model.lm_head   lm_head                  lm_head
reasoner.norm                   LM.norm                      norm                     HF.norm
reasoner.A.o_proj               LM.A.o_proj                  A.to_out                 HF.A.o_proj
reasoner.A.*_proj               LM.A.*_proj                  A.to_*                   HF.A.*_proj
reasoner.A.*_norm               LM.A.*_norm                  A.norm_*                 HF.A.*_norm
reasoner.L                      LM.L                         L                        HF.L
generator.norm                  LM.norm_moe_gen              norm_moe_gen             -
generator.text_key_norms.#      LM.A.k_norm_und_for_gen      A.k_norm_und_for_gen     -
generator.A.o_proj              LM.A.o_proj_moe_gen          A.to_add_out             -
generator.A.*_proj              LM.A.*_proj_moe_gen          A.add_*_proj             -
generator.A.*_norm              LM.A.*_norm_moe_gen          A.norm_added_*           -
generator.L.*                   LM.L.*_moe_gen               L.*_moe_gen              -
vision.time_embedder.linear_1   net.time_embedder.mlp.0      time_embedder.linear_1   -
vision.time_embedder.linear_2   net.time_embedder.mlp.2      time_embedder.linear_2   -
vision.proj_in                  net.vae2llm                  proj_in                  -
vision.proj_out                 net.llm2vae                  proj_out                 -
action.proj_in                  net.action2llm               action_proj_in           -
action.proj_out                 net.llm2action               action_proj_out          -
action.modality_embed           net.action_modality_embed    action_modality_embed    -
sound.proj_in                   net.sound2llm                audio_proj_in            -
sound.proj_out                  net.llm2sound                audio_proj_out           -
sound.modality_embed            net.sound_modality_embed     audio_modality_embed     -
"""
_ABBREVIATIONS = {
    "LM": "net.language_model.model",
    "HF": "model.language_model",
    "L": "layers.#",
    "A": "layers.#.self_attn",
}
_NEMOTRON_MLP = {".up_proj.": ".fc1.", ".down_proj.": ".fc2."}  # transformers' names, for this family alone.

VISION_ENCODER = (
    r"(net\.language_model\.visual|model\.net\.language_model\.visual|model\.visual|model\.projector"
    r"|blocks|patch_embed|pos_embed|merger|deepstack_merger_list)\..+"
)
"""A regular expression for the vision encoder's stored keys, in any layout."""


def _expand(name: str) -> str:
    return ".".join(_ABBREVIATIONS.get(word, word) for word in name.split("."))


def _rows() -> list[tuple[re.Pattern[str], list[str]]]:
    """Compile each row of `_TABLE` to a pattern for the live key, and a replacement template for each `Layout`."""
    rows = []
    for line in _TABLE.strip().splitlines():
        live, dcp, published, transformers = map(_expand, line.split())
        export = f"model.{dcp}"
        language_model = transformers.replace(_ABBREVIATIONS["HF"], "model")
        stored = [dcp, published, transformers, export, language_model]
        pattern = live.replace(".", r"\.").replace("#", r"(?P<layer>\d+)").replace("*", r"(?P<word>\w+)")
        templates = [name.replace("#", r"\g<layer>").replace("*", r"\g<word>") for name in stored]
        rows.append((re.compile(rf"{pattern}(?=\.|$)"), templates))
    return rows


_ROWS = _rows()


def stored_name(live: str, layout: Layout, nemotron: bool = False) -> str:
    """Return the name that `layout` stores a live key under. Raise `KeyError` if it does not store that key."""
    for pattern, templates in _ROWS:
        if (match := pattern.match(live)) and templates[layout.value] != "-":
            name = match.expand(templates[layout.value]) + live[match.end() :]
            if layout is Layout.TRANSFORMERS and nemotron:
                for ours, theirs in _NEMOTRON_MLP.items():
                    name = name.replace(ours, theirs)
            return name
    raise KeyError(f"{live} has no name in the {layout.name.lower()} layout")


def stored_state(model: Cosmos3, layout: Layout) -> dict[str, Tensor]:
    """Return the model's state dict under the key names of `layout`, ready for `dcp.save` or `dcp.load`."""
    nemotron = model.config.is_nemotron
    return {stored_name(key, layout, nemotron): tensor for key, tensor in model.state_dict().items()}


def layout_of(keys: Container[str]) -> Layout:
    """Detect a checkpoint's layout from the name of its token embedding, which every checkpoint has."""
    names = {layout: stored_name("embed_tokens.weight", layout) for layout in Layout}
    for layout, name in names.items():
        if name in keys or ema_name(name) in keys:
            return layout
    raise InputError(f"the checkpoint has no token embedding under any known name: {', '.join(names.values())}")


def ema_name(name: str) -> str:
    """Return the name of the EMA copy of a DCP key. A name from another layout is returned unchanged."""
    return re.sub(r"^net\.", "net_ema.", name)
