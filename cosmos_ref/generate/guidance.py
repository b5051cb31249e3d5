"""Classifier-free guidance."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Guidance:
    scale: float
    interval: tuple[float, float] | None = None
    normalize: bool = False

    def applies(self, timestep: float) -> bool:
        return self.scale != 1 and (self.interval is None or self.interval[0] < timestep < self.interval[1])

    def combine(self, conditional: Tensor, unconditional: Tensor) -> Tensor:
        guided = unconditional + (conditional - unconditional) * self.scale
        if self.normalize:
            guided = guided * (conditional.norm() / (guided.norm() + 1e-8)).clamp(max=1)
        return guided
