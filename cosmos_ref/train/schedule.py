"""The learning rate over a run."""


def rate_factor(step: int, steps: int, warmup: int) -> float:
    """For step 0 to `steps - 1`: it rises over `warmup` steps, holds, and falls linearly over the second half."""
    return min((step + 1) / max(warmup, 1), 1.0, 2 * (steps - step) / steps)
