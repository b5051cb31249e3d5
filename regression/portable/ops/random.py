"""Random values that depend only on the seed. The bits come from the CPU's Mersenne Twister, whatever the device."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..rules import BLOCK, round_to, rule
from .arithmetic import divide, mul
from .functions import rounded
from .indexing import topk
from .sums import cumsum

Generator = torch.Generator | None
_OFFSET_STEP = 4  # The offset of a CUDA generator must be a multiple of this.
_twins: dict[tuple[int, int], torch.Generator] = {}
"""Maps a device generator's (seed, offset) to a CPU generator in the matching state, to avoid replaying its draws."""


def _words(count: int, generator: Generator) -> Tensor:
    """Draw `count` random 63-bit integers on the CPU."""
    words = torch.empty(count, dtype=torch.int64, device="cpu")
    if generator is None or generator.device.type == "cpu":
        return words.random_(generator=generator)
    # For a device generator, draw from a CPU generator with the same seed: its twin. The device generator's offset
    # only records how many words have been drawn.
    seed, offset = generator.initial_seed(), generator.get_offset()
    twin = _twins.pop((seed, offset), None)
    if twin is None:
        twin = torch.Generator().manual_seed(seed)
        for drawn in range(0, offset // _OFFSET_STEP, BLOCK):
            _words(min(BLOCK, offset // _OFFSET_STEP - drawn), twin)
    words.random_(generator=twin)
    offset = offset + count * _OFFSET_STEP
    generator.set_offset(offset)
    if len(_twins) >= 64:
        _twins.clear()
    _twins[seed, offset] = twin
    return words


def _fraction(words: Tensor, bits: int) -> Tensor:
    """Return the low `bits` bits of each word as a float64 in [0, 1)."""
    return (words & ((1 << bits) - 1)).double().mul_(2.0**-bits)


def _fill(x: Tensor, generator: Generator, transform: Callable[[Tensor], Tensor]) -> Tensor:
    """Fill `x` with `transform` of one random word for each element, in row-major order whatever the strides."""
    values = torch.empty(x.numel(), dtype=x.dtype, device="cpu")
    for part in values.split(BLOCK):
        samples = transform(_words(len(part), generator))
        part.copy_(round_to(samples, x.dtype) if x.is_floating_point() else samples)
    return x.copy_(values.view(x.shape))


@rule("uniform_")
def uniform_(x: Tensor, low: float = 0, high: float = 1, *, generator: Generator = None) -> Tensor:
    # Draw no more bits than the dtype's significand holds, so that no fraction rounds up to 1.
    bits = math.frexp(2 / torch.finfo(x.dtype).eps)[1] - 1
    return _fill(x, generator, lambda words: _fraction(words, bits) * (high - low) + low)


@rule("normal_")
def normal_(x: Tensor, mean: float = 0, std: float = 1, *, generator: Generator = None) -> Tensor:
    def box_muller(words: Tensor) -> Tensor:
        radius, angle = _fraction(words >> 28, 35) + 2.0**-36, _fraction(words, 28) * (2 * math.pi)
        return rounded(lambda m, u, angle: m.sqrt(-2 * m.log(u)) * m.cos(angle), radius, angle).double() * std + mean

    if x.is_complex():
        normal_(torch.view_as_real(x), mean, std / math.sqrt(2), generator=generator)
        return x
    return _fill(x, generator, box_muller)


@rule("exponential_")
def exponential_(x: Tensor, rate: float = 1, *, generator: Generator = None) -> Tensor:
    return _fill(x, generator, lambda words: rounded(lambda m, u: -m.log(u) / rate, _fraction(words, 52) + 2.0**-53))


@rule("bernoulli_")
def bernoulli_(x: Tensor, p: Tensor | float = 0.5, *, generator: Generator = None) -> Tensor:
    return x.copy_(uniform_(torch.empty_like(x, dtype=torch.float64), generator=generator) < p)


@rule("random_")
def random_(x: Tensor, *bounds: int | None, generator: Generator = None) -> Tensor:
    if x.is_floating_point():
        largest_value = int(2 / torch.finfo(x.dtype).eps)
    else:
        largest_value = 1 if x.dtype is torch.bool else torch.iinfo(x.dtype).max
    if len(bounds) == 2:
        low, high = bounds
    else:
        low, high = 0, (bounds[0] if bounds else None)
    span = (largest_value + 1 if high is None else high) - (low or 0)
    if span < 1:
        raise RuntimeError(f"the lower bound {low} must be below the upper bound {high}")
    return _fill(x, generator, lambda words: (words % span if span < 1 << 63 else words) + (low or 0))


def _register_factories(name: str, fill: Callable[..., Tensor]) -> None:
    """Register the rules for `name` and `<name>_like`, which allocate a tensor and call `fill` on it."""

    @rule(name)
    def new(*args: Any, generator: Generator = None, **options: Any) -> Tensor:
        if name == "randint":
            options["dtype"] = options.get("dtype") or torch.int64
        return fill(torch.empty(args[-1], **options), *args[:-1], generator=generator)

    @rule(f"{name}_like")
    def like(x: Tensor, *bounds: int, generator: Generator = None, **options: Any) -> Tensor:
        return fill(torch.empty_like(x, **options), *bounds, generator=generator)


_register_factories("rand", uniform_)
_register_factories("randn", normal_)
_register_factories("randint", random_)


@rule("normal")
def normal(
    mean: Tensor | float,
    std: Tensor | float = 1,
    size: Sequence[int] | None = None,
    *,
    generator: Generator = None,
    **options: Any,
) -> Tensor:
    given = [value for value in (mean, std) if isinstance(value, Tensor)]
    blank = torch.empty(size, **options) if size is not None else torch.empty_like(torch.broadcast_tensors(*given)[0])
    return round_to(normal_(blank.double(), generator=generator) * std + mean, blank.dtype)


@rule("bernoulli")
def bernoulli(x: Tensor, p: Tensor | float | None = None, *, generator: Generator = None) -> Tensor:
    return bernoulli_(torch.empty_like(x), x if p is None else p, generator=generator)


@rule("randperm")
def randperm(count: int, *, generator: Generator = None, **options: Any) -> Tensor:
    options["dtype"] = options.get("dtype") or torch.int64
    return torch.empty(count, **options).copy_(_words(count, generator).argsort(stable=True))


@rule("multinomial")
def multinomial(weights: Tensor, count: int, replacement: bool = False, *, generator: Generator = None) -> Tensor:
    if not (weights.isfinite().all() and (weights >= 0).all() and (weights > 0).any(-1).all()):
        raise RuntimeError("probabilities must be finite and not negative, and each row needs one above zero")
    if count > 1 and not replacement:
        # The exponential race: the `count` largest values of weight / Exp(1) are a sample without replacement.
        times = exponential_(torch.empty_like(weights, dtype=torch.float64), generator=generator)
        return topk(divide(weights.double(), times), count)[1]
    edges = cumsum(weights.double(), -1).contiguous()
    draws = uniform_(edges.new_empty(*weights.shape[:-1], count), generator=generator)
    return torch.searchsorted(edges, draws * edges[..., -1:], right=True)


@rule("native_dropout")
def native_dropout(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    keep = torch.ones_like(x, dtype=torch.bool)
    if train is False:
        return x.clone(), keep
    return mul(x * bernoulli_(keep, 1 - p), 1 / (1 - p) if p < 1 else 0.0), keep
