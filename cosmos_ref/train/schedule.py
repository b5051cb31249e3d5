"""The learning-rate schedule."""


def rate_factor(step: int, steps: int, warmup: int) -> float:
    """Return the learning-rate multiplier for `step`, which runs from 0 to `steps - 1`.

    It rises over `warmup` steps, holds at 1, and falls linearly over the second half of the run.
    """
    return min((step + 1) / max(warmup, 1), 1.0, 2 * (steps - step) / steps)
