"""Faster bfloat16 linear and convolution layers. They keep their weights, keys and hooks, and sum in float32."""

from functools import cache

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from regression.portable import is_active as is_portable

from .. import _compat
from . import few_rows

_BLOCK = 1 << 22
"""Weights widened at a time. As float32 they stay in the last-level cache."""
_SWAPPED_ROWS = (*range(9, 17), 32, 48, 64)
"""oneDNN repacks the right-hand operand on every call. For these few rows, it pays to put them there."""


@cache
def has_bfloat16_instructions() -> bool:
    """Without them, torch's bfloat16 products run at a small part of its float32 speed."""
    able = _compat.cpu_features()
    return torch.backends.mkldnn.is_available() and any(map(able.get, ("avx512_bf16", "amx_bf16", "bf16")))


def applies(x: Tensor, weight: Tensor) -> bool:
    """Asked at each call, since a user may move, cast or train a loaded model."""
    is_bfloat16 = x.dtype is torch.bfloat16 and weight.dtype is torch.bfloat16
    return x.is_cpu and is_bfloat16 and not (x.requires_grad or weight.requires_grad or is_portable())


def _allocate(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[0])


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    widens = not has_bfloat16_instructions()
    if x.shape[0] <= (16 if widens else 8) and few_rows.fits(weight):
        y = few_rows.product(x, weight)
        return (y if bias is None else y + bias).bfloat16()
    if not widens:
        swaps = bias is None and len(x) in _SWAPPED_ROWS and few_rows.fits(weight)
        return F.linear(weight, x).T.contiguous() if swaps else F.linear(x, weight, bias)
    step, rows, out = max(_BLOCK // weight.shape[1], 1), x.float(), _allocate(x, weight, bias)
    wide = torch.empty_like(weight[:step], dtype=torch.float32)
    for start in range(0, len(weight), step):
        block = wide[: len(weight) - start].copy_(weight[start : start + step])
        y = (block @ rows.T).T if len(rows) < 1024 else rows @ block.T  # MKL prefers the longer side on the left.
        out[:, start : start + step] = y if bias is None else y + bias[start : start + step]
    return out


# As an op, it is one step to the compiler, and its reads are seen by a memory audit.
_LIBRARY = torch.library.Library("cosmos_ref", "DEF")
_LIBRARY.define("linear(Tensor x, Tensor weight, Tensor? bias) -> Tensor")
_LIBRARY.impl("linear", _linear, "CPU")
_LIBRARY.impl("linear", _allocate, "Meta")


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight
        is_ours = x.ndim == 2 and applies(x, weight)
        return (torch.ops.cosmos_ref.linear.default if is_ours else F.linear)(x, weight, self.bias)


def _arranged(x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
    """In the layout and the type that this processor convolves fastest."""
    if not applies(x, weight):
        return x, weight, bias
    dtype = torch.bfloat16 if has_bfloat16_instructions() else torch.float32
    layout = torch.channels_last if weight.ndim == 4 else torch.channels_last_3d
    x, weight = (t.to(dtype, memory_format=layout) for t in (x, weight))
    return x, weight, None if bias is None else bias.to(dtype)


class Conv2d(nn.Conv2d):
    def forward(self, x: Tensor) -> Tensor:
        return _compat.conv_forward(self, *_arranged(x, self.weight, self.bias)).to(x.dtype)


@cache
def _without_zeros(causal: type) -> type:
    class CausalConv3d(causal):  # type: ignore[valid-type, misc]
        """The Wan VAE's convolution, doing no work on the zeros that stand before a clip's first frame."""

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
            return F.conv3d(*_arranged(x, weight, self.bias), self.stride, (0, top, left)).to(x.dtype)

    return CausalConv3d


_FASTER: dict[type, type] = {nn.Linear: Linear, nn.Conv2d: Conv2d}


def accelerate(root: nn.Module) -> None:
    """Give each layer its faster form. In float32 or portable arithmetic, that does just what the plain one does."""
    for module in root.modules():
        kind: type = type(module)
        module.__class__ = _without_zeros(kind) if _compat.is_wan_causal_conv(kind) else _FASTER.get(kind, kind)
