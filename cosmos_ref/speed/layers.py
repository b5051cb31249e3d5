"""Faster bfloat16 linear and convolution layers. They keep their weights, keys and hooks, and sum in float32."""

from functools import cache

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from regression.portable import is_active as is_portable

from .. import _compat
from . import few_rows

_BLOCK = 1 << 22
"""The number of weights to upcast at a time. As float32, this many stay in the last-level cache."""
_SWAPPED_ROWS = (*range(9, 17), 32, 48, 64)
"""Row counts at which it is faster to make the input the right-hand operand, which oneDNN repacks on every call."""


@cache
def has_bfloat16_instructions() -> bool:
    """Return whether the CPU computes in bfloat16. If not, torch's bfloat16 matmuls are far slower than float32."""
    features = _compat.cpu_features()
    return torch.backends.mkldnn.is_available() and any(map(features.get, ("avx512_bf16", "amx_bf16", "bf16")))


def applies(x: Tensor, weight: Tensor) -> bool:
    """Return whether the faster paths apply: bfloat16 on CPU, with no gradients and native arithmetic.

    This is checked at each call, since a user may move, cast or train a loaded model.
    """
    is_bfloat16 = x.dtype is torch.bfloat16 and weight.dtype is torch.bfloat16
    return x.is_cpu and is_bfloat16 and not (x.requires_grad or weight.requires_grad or is_portable())


def _allocate(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[0])


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute a bfloat16 linear layer in the way that is fastest for this CPU and this number of rows."""
    upcasts = not has_bfloat16_instructions()
    if x.shape[0] <= (16 if upcasts else 8) and few_rows.fits(weight):
        y = few_rows.product(x, weight)
        return (y if bias is None else y + bias).bfloat16()
    if not upcasts:
        swaps = bias is None and len(x) in _SWAPPED_ROWS and few_rows.fits(weight)
        return F.linear(weight, x).T.contiguous() if swaps else F.linear(x, weight, bias)
    step, rows, out = max(_BLOCK // weight.shape[1], 1), x.float(), _allocate(x, weight, bias)
    wide = torch.empty_like(weight[:step], dtype=torch.float32)
    for start in range(0, len(weight), step):
        block = wide[: len(weight) - start].copy_(weight[start : start + step])
        y = (block @ rows.T).T if len(rows) < 1024 else rows @ block.T  # MKL prefers the longer side on the left.
        out[:, start : start + step] = y if bias is None else y + bias[start : start + step]
    return out


# As a custom op, `_linear` is a single node to torch.compile, and a memory audit sees which weights it reads.
_LIBRARY = torch.library.Library("cosmos_ref", "DEF")
_LIBRARY.define("linear(Tensor x, Tensor weight, Tensor? bias) -> Tensor")
_LIBRARY.impl("linear", _linear, "CPU")
_LIBRARY.impl("linear", _allocate, "Meta")


class Linear(nn.Linear):
    """An `nn.Linear` that uses the faster op on 2D inputs where `applies` allows it."""

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight
        uses_faster_op = x.ndim == 2 and applies(x, weight)
        return (torch.ops.cosmos_ref.linear.default if uses_faster_op else F.linear)(x, weight, self.bias)


def _conv_operands(x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
    """Convert a convolution's operands to the memory format and dtype that this CPU convolves fastest."""
    if not applies(x, weight):
        return x, weight, bias
    dtype = torch.bfloat16 if has_bfloat16_instructions() else torch.float32
    layout = torch.channels_last if weight.ndim == 4 else torch.channels_last_3d
    x, weight = (t.to(dtype, memory_format=layout) for t in (x, weight))
    return x, weight, None if bias is None else bias.to(dtype)


class Conv2d(nn.Conv2d):
    """An `nn.Conv2d` that runs channels-last where `applies` allows it, and in float32 if the CPU lacks bfloat16."""

    def forward(self, x: Tensor) -> Tensor:
        return _compat.conv_forward(self, *_conv_operands(x, self.weight, self.bias)).to(x.dtype)


@cache
def _faster_causal_conv(causal: type) -> type:
    """Return a faster subclass of `causal`, the class of the Wan VAE's causal convolution."""

    class CausalConv3d(causal):  # type: ignore[valid-type, misc]
        """The Wan VAE's convolution. For one output frame, it skips the zero padding before the clip's start."""

        def forward(self, x: Tensor, cache_x: Tensor | None = None) -> Tensor:
            if x.dtype is not torch.bfloat16 or is_portable():
                return super().forward(x, cache_x)
            weight, (left, _, top, _, zeros, _) = self.weight, _compat.wan_padding(self)
            if zeros and cache_x is not None:
                x, zeros = torch.cat((cache_x, x), 2), zeros - cache_x.shape[2]
            if x.shape[2] + zeros == weight.shape[2]:  # One frame comes out, so the first taps meet only zeros.
                weight = weight[:, :, zeros:]
            elif zeros:
                x = F.pad(x, (0, 0, 0, 0, zeros, 0))
            return F.conv3d(*_conv_operands(x, weight, self.bias), self.stride, (0, top, left)).to(x.dtype)

    return CausalConv3d


_FASTER: dict[type, type] = {nn.Linear: Linear, nn.Conv2d: Conv2d}


def accelerate(root: nn.Module) -> None:
    """Switch each layer to its faster class, in place. Results in float32 or portable arithmetic do not change."""
    for module in root.modules():
        kind: type = type(module)
        module.__class__ = _faster_causal_conv(kind) if _compat.is_wan_causal_conv(kind) else _FASTER.get(kind, kind)
