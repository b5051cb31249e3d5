"""The UniPC sampler for rectified flow: order 2, the bh2 variant, predicting the clean latent.

Steps are counted, never looked up by timestep, so schedules whose timesteps repeat work too.
"""

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from decimal import Context, Decimal

import numpy as np
from torch import Tensor

Steps = Generator[tuple[Tensor, float], Tensor, Tensor]
"""A sampler. It yields (latent, timestep), is sent the velocity (noise minus clean latent), and returns the result."""


@dataclass(frozen=True)
class Schedule:
    """The noise level of each step, and the timestep that the model is given for it."""

    sigmas: list[float]
    """The noise levels, descending: one for each step, and then a final 0."""
    timesteps: Sequence[float]


def make_schedule(steps: int, shift: float) -> Schedule:
    """Space the noise levels evenly, then warp them by `shift`. A shift above 1 spends more steps at high noise."""
    linear = [float(np.float32(0.999)) * (1 - i / steps) for i in range(steps)]
    shifted = [shift * s / (1 + (shift - 1) * s) for s in linear]
    return Schedule([*(float(np.float32(sigma)) for sigma in shifted), 0.0], [int(1000 * sigma) for sigma in shifted])


def _log(x: float) -> float:
    """Return the natural logarithm, identically on every machine. The last bit of `math.log` depends on the libc."""
    return float(Decimal(x).ln(Context(prec=30)))


def steps(x: Tensor, schedule: Schedule) -> Steps:
    """Sample from the noise `x`, as a `Steps` generator. The result is the last estimate of the clean latent."""
    sigmas = schedule.sigmas
    odds = [(1 - sigma) / sigma for sigma in sigmas[:-1]]  # exp(lambda), where lambda is the log of signal over noise.
    lambdas = [_log(value) for value in odds]

    def advance(x: Tensor, to: int, clean: Tensor) -> Tensor:
        """Move `x` from noise level `to - 1` to level `to`, taking the clean latent as constant in between."""
        return x * (sigmas[to] / sigmas[to - 1]) - clean * ((1 - sigmas[to]) * (odds[to - 1] / odds[to] - 1))

    history: list[Tensor] = []  # The last three estimates of the clean latent, newest first.
    previous = x  # The corrected latent of the step before.
    for i, timestep in enumerate(schedule.timesteps):
        history = [x - (yield x, timestep) * sigmas[i], *history[:2]]
        if i == len(schedule.timesteps) - 1:
            break
        # Corrector: redo the step that led here, now that the model has been evaluated at its end.
        if i == 1:
            x = advance(previous, i, history[1] + (history[0] - history[1]) * 0.5)
        elif i > 1:
            # h is the step in lambda, and r the offset of the oldest estimate in units of h. p1 and b1 - p1 solve
            # UniPC's 2 x 2 linear system, whose right-hand side is (b1, b2).
            h, e = lambdas[i] - lambdas[i - 1], odds[i - 1] / odds[i] - 1
            r, g1 = (lambdas[i - 2] - lambdas[i - 1]) / h, -e / h - 1
            b1, b2 = g1 / e, 2 * (-g1 / h - 0.5) / e
            p1 = (b1 - b2) / (1 - r)
            x = advance(
                previous, i, history[1] + (history[2] - history[1]) * (p1 / r) + (history[0] - history[1]) * (b1 - p1)
            )
        # Predictor: step to the next noise level, to second order once there are two estimates.
        previous, clean = x, history[0]
        if i > 0:
            r = (lambdas[i - 1] - lambdas[i]) / (lambdas[i + 1] - lambdas[i])
            clean = clean + (history[1] - history[0]) * (0.5 / r)
        x = advance(x, i + 1, clean)
    return history[0]
