"""What one training step learns from."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Stream:
    """One modality of a `Flow`. The tensors are [prompts, examples, tokens, values]."""

    clean: Tensor
    noise: Tensor
    noisy: Tensor
    """bool [tokens]. The other tokens are given as they are."""


@dataclass(frozen=True)
class Flow:
    """Generation examples of one shape. Several share each prompt, whose text is then encoded once."""

    name: str
    weight: float
    """Of its loss."""
    prompts: list[list[int]]
    positions: Tensor
    """[prompts, tokens, 3], vision first."""
    sigma: Tensor
    """[prompts, examples]."""
    vision: Stream
    action: Stream | None = None
    """At its raw width."""
    domain: int = 0


@dataclass(frozen=True)
class Dialogue:
    """A question and its reply, for next-token prediction."""

    ids: list[int]
    reply_start: int
    positions: Tensor
    """[tokens, 3]."""
    media_rows: Sequence[int] = ()
    media: Sequence[Tensor] = ()
    """The vision encoder's outputs: what replaces those rows' embeddings, then what is added after the first layers."""


@dataclass(frozen=True)
class Batch:
    flows: list[Flow]
    dialogues: list[Dialogue]
