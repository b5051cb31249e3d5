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
    sigmas: list[float]
    """One more than there are steps; the last is 0."""
    timesteps: Sequence[float]


def make_schedule(steps: int, shift: float) -> Schedule:
    linear = [float(np.float32(0.999)) * (1 - i / steps) for i in range(steps)]
    shifted = [shift * s / (1 + (shift - 1) * s) for s in linear]
    return Schedule([*(float(np.float32(sigma)) for sigma in shifted), 0.0], [int(1000 * sigma) for sigma in shifted])


def _log(x: float) -> float:
    """`math.log` differs between C libraries in its last bit; this does not."""
    return float(Decimal(x).ln(Context(prec=30)))


def steps(x: Tensor, schedule: Schedule) -> Steps:
    sigmas = schedule.sigmas
    odds = [(1 - sigma) / sigma for sigma in sigmas[:-1]]  # exp(lambda)
    lambdas = [_log(value) for value in odds]

    def advance(x: Tensor, to: int, clean: Tensor) -> Tensor:
        """From level `to - 1` to level `to`, if the clean latent were constant in between."""
        return x * (sigmas[to] / sigmas[to - 1]) - clean * ((1 - sigmas[to]) * (odds[to - 1] / odds[to] - 1))

    history: list[Tensor] = []  # The last three estimates of the clean latent, newest first.
    previous = x
    for i, timestep in enumerate(schedule.timesteps):
        history = [x - (yield x, timestep) * sigmas[i], *history[:2]]
        if i == len(schedule.timesteps) - 1:
            break
        if i == 1:
            x = advance(previous, i, history[1] + (history[0] - history[1]) * 0.5)
        elif i > 1:
            h, e = lambdas[i] - lambdas[i - 1], odds[i - 1] / odds[i] - 1
            r, g1 = (lambdas[i - 2] - lambdas[i - 1]) / h, -e / h - 1
            b1, b2 = g1 / e, 2 * (-g1 / h - 0.5) / e
            p1 = (b1 - b2) / (1 - r)
            x = advance(
                previous, i, history[1] + (history[2] - history[1]) * (p1 / r) + (history[0] - history[1]) * (b1 - p1)
            )
        previous, clean = x, history[0]
        if i > 0:
            r = (lambdas[i - 1] - lambdas[i]) / (lambdas[i + 1] - lambdas[i])
            clean = clean + (history[1] - history[0]) * (0.5 / r)
        x = advance(x, i + 1, clean)
    return history[0]
