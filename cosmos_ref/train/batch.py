"""The data of one training step."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Stream:
    """One modality of a `Flow`. The tensors are [prompts, examples, tokens, values]."""

    clean: Tensor
    noise: Tensor
    noisy: Tensor
    """A bool mask [tokens] of the tokens to noise. The others stay clean, as conditioning."""


@dataclass(frozen=True)
class Flow:
    """Generation examples of one shape. Several share each prompt, whose text is then encoded once."""

    name: str
    weight: float
    """The weight of this flow's loss."""
    prompts: list[list[int]]
    positions: Tensor
    """The RoPE positions, as [prompts, tokens, 3], with the vision tokens first."""
    sigma: Tensor
    """The noise level of each example, as [prompts, examples]."""
    vision: Stream
    action: Stream | None = None
    """The actions at the embodiment's own width, before padding to the model's `action_dim`."""
    domain: int = 0


@dataclass(frozen=True)
class Dialogue:
    """A question and its reply, for next-token prediction."""

    ids: list[int]
    reply_start: int
    positions: Tensor
    """The RoPE positions, as [tokens, 3]."""
    media_rows: Sequence[int] = ()
    media: Sequence[Tensor] = ()
    """The vision encoder's outputs: embeddings for `media_rows`, then deepstack features for the first layers."""


@dataclass(frozen=True)
class Batch:
    """One rank's examples for a step: flows for the generation tower, and dialogues for the reasoner."""

    flows: list[Flow]
    dialogues: list[Dialogue]
