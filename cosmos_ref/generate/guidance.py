"""Classifier-free guidance."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Guidance:
    """One sample's settings for classifier-free guidance."""

    scale: float
    interval: tuple[float, float] | None = None
    """Guidance applies only strictly between these two timesteps. None means at every step."""
    normalize: bool = False
    """Whether to cap the guided velocity's norm at the conditional velocity's."""

    def applies(self, timestep: float) -> bool:
        """Return whether this step is guided, and so needs the unconditional branch."""
        return self.scale != 1 and (self.interval is None or self.interval[0] < timestep < self.interval[1])

    def combine(self, conditional: Tensor, unconditional: Tensor) -> Tensor:
        guided = unconditional + (conditional - unconditional) * self.scale
        if self.normalize:
            guided = guided * (conditional.norm() / (guided.norm() + 1e-8)).clamp(max=1)
        return guided
