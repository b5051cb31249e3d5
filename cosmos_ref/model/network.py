"""The Mixture-of-Transformers: a reasoner tower for text and a generation tower for everything else."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from ..parts import Parts, why_absent
from .attention import Branch, JointAttention, KVCache, TextContext, TextRecorder
from .config import ModelConfig
from .heads import VisionHeads, action_heads, embedding, sound_heads
from .pruned import Pruned
from .rope import Rope, make_rope, text_positions
from .tower import RMSNorm, Tower


class GenerationTower(Tower):
    """A tower that also owns the norms for the prompt's keys, if the config has them."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config, config.qk_norm_for_diffusion)
        norms = (RMSNorm(config, config.head_dim) for _ in self.layers)
        self.text_key_norms = nn.ModuleList(norms) if config.has_text_key_norm else None


class Cosmos3(nn.Module):
    """The token embedding, both towers and their heads. A part that `parts` turns off is a `Pruned` placeholder."""

    def __init__(self, config: ModelConfig, parts: Parts = Parts()) -> None:  # noqa: B008
        super().__init__()
        self.config, self.parts = config, parts

        def part(flag: str, build: Callable[[ModelConfig], nn.Module]) -> Any:
            return build(config) if getattr(parts, flag) else Pruned(why_absent(flag))

        self.embed_tokens = embedding(config.vocab_size, config.hidden_size)
        self.reasoner = Tower(config, config.qk_norm_for_text)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.generator: GenerationTower = part("include_gen_pathway", GenerationTower)
        self.vision: VisionHeads = part("vision_gen", VisionHeads)
        self.action = part("action_gen", action_heads) if config.action_gen else None
        self.sound = part("sound_gen", sound_heads) if config.sound_gen else None

    def rope(self, positions: Tensor) -> Rope:
        return make_rope(self.config, positions, self.embed_tokens.weight)

    def prefill(self, embedded: Tensor, cache: KVCache, deepstack_features: Sequence[Tensor] = ()) -> Tensor:
        """Run the embedded prompt through the reasoner, filling an empty `cache`. Return the next token's logits."""
        cache.advance(len(embedded))
        return self.lm_head(self.reasoner(embedded, cache, deepstack_features)[-1:])[0]

    def next_logits(self, ids: Tensor, caches: Sequence[KVCache]) -> Tensor:
        """Append one of `ids` to the sequence in each of `caches`. Return the logits, [sequences, vocabulary]."""
        for cache in caches:
            cache.advance(1)
        return self.lm_head(self.reasoner(self.embed_tokens(ids), JointAttention(caches)))

    def encode_text(self, ids: Tensor) -> TextContext:
        """Run a generation prompt through the reasoner tower, and return its keys and values for all steps."""
        recorder = TextRecorder(self.rope(text_positions(len(ids))), self.generator.text_key_norms)
        self.reasoner(self.embed_tokens(ids), recorder)
        return recorder.context

    def forward(self, tokens: Tensor, branches: Sequence[Branch]) -> Tensor:
        """Run the generation tower on embedded `tokens`, [tokens, hidden], packed in the order of `branches`."""
        return self.generator(tokens, JointAttention(branches))
