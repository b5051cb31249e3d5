"""The diffusion cache (SeaCache, arXiv 2602.18993): skips the tower while the latent changes little. It is lossy."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor


def indicator(latent: Tensor, timestep: float) -> Tensor:
    """Return the latent with those frequencies damped that are mostly noise at this timestep.

    The cache measures change on this signal. The filter is separable, real and even, so along each axis it is a product
    with a circulant matrix.
    """
    # A noisy latent is a * clean + b * noise. `gain` is its Wiener filter, given a power spectrum of 1 / frequency^3.
    b = min(max(timestep / 1000 if timestep > 1 else timestep, 1e-6), 1 - 1e-6)
    a = 1 - b
    for axis in (2, 3, 4):
        n = latent.shape[axis]
        k = torch.arange(n, device=latent.device)
        frequency = k.minimum(n - k) / n
        power = 1 / (frequency * frequency * frequency + 1e-16)
        gain = a * power / (a * a * power + b * b + 1e-16)
        response = (k[:, None] * k % n * (2 * math.pi / n)).cos() @ (gain / gain.sum())
        latent = (latent.movedim(axis, -1) @ response[(k[:, None] - k) % n]).movedim(-1, axis)
    return latent


@dataclass
class DiffusionCache:
    """The diffusion cache's state for one guidance branch of one sample."""

    threshold: float
    """Steps are skipped until the indicator's relative changes add up to this."""
    order: int
    """The degree of the polynomial that extrapolates the residuals."""
    _drift: float = 0
    _previous: Tensor | None = None
    _residuals: dict[int, Tensor] = field(default_factory=dict)
    """The tower's output minus its input, at the latest steps that ran in full."""

    def can_skip(self, signal: Tensor, is_last: bool) -> bool:
        """Record this step's `indicator`, `signal`, and return whether the tower may be skipped.

        The first and the last step always run.
        """
        previous, self._previous = self._previous, signal
        if previous is not None and not is_last:
            self._drift += float((signal - previous).abs().mean() / (previous.abs().mean() + 1e-16))
            if self._drift < self.threshold:
                return True
        self._drift = 0
        return False

    def store(self, step: int, residual: Tensor) -> None:
        """Record the residual of a step that ran, and keep only the latest `order + 1`."""
        self._residuals = dict([*self._residuals.items(), (step, residual)][-self.order - 1 :])

    def residual(self, step: int) -> Tensor:
        """Extrapolate the residual to `step`, with the Lagrange polynomial through the stored residuals."""
        terms = [
            residual.float()
            * math.prod((step - other) / (known - other) for other in self._residuals if other != known)
            for known, residual in self._residuals.items()
        ]
        return sum(terms[1:], terms[0])
