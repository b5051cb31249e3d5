"""Every private API of torch, diffusers and transformers that this package uses, and what differs between versions.

tests/repository/test_private_apis.py names any of them that a new version has dropped.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn


@cache
def cpu_features() -> Mapping[str, Any]:
    """Return which instruction sets the processor has, under the names of `torch.cpu.get_capabilities`."""
    if hasattr(torch.cpu, "get_capabilities"):
        return torch.cpu.get_capabilities()
    with suppress(OSError):  # torch 2.10 lacks that function. Linux has the same names for the sets that matter.
        if found := re.search(r"(?m)^(?:flags|Features)\s*:(.*)", Path("/proc/cpuinfo").read_text()):
            return dict.fromkeys(found[1].split(), True)
    return {}


def onednn_linear(x: Tensor, weight: Tensor) -> Tensor:
    """Return `x @ weight.T` from oneDNN. For float32, torch itself would call MKL."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")


def lerp_all_(targets: list[Tensor], ends: list[Tensor], weight: float) -> None:
    """Move each target towards its end, in one launch."""
    torch._foreach_lerp_(targets, ends, weight)


def conv_forward(layer: nn.Conv2d, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Apply the layer's stride and padding with other weights."""
    return layer._conv_forward(x, weight, bias)


@contextmanager
def compile_limits(max_graphs: int) -> Iterator[None]:
    """Let a function be compiled `max_graphs` times, and keep dynamo from tying two sizes that happen to be equal."""
    shapes: Any = import_module("torch.fx.experimental._config")
    with torch._dynamo.config.patch(recompile_limit=max_graphs), shapes.patch(use_duck_shape=False):
        yield


def mark_static_address(x: Tensor) -> None:
    """Promise that the tensor stays at its address, so that a CUDA graph need not copy it."""
    torch._dynamo.mark_static_address(x)


def is_wan_causal_conv(kind: type) -> bool:
    """Whether this is the class of the Wan VAE's causal convolution in diffusers."""
    return kind.__name__ == "WanCausalConv3d"


def wan_padding(layer: Any) -> tuple[int, ...]:
    """Return the padding of such a convolution, in the order of `F.pad`."""
    return layer._padding


def sound_hop(tokenizer: Any) -> int:
    """Return how many samples one latent of diffusers' sound tokenizer stands for."""
    return tokenizer._hop_size


def model_from_config(kind: Any, config: Any) -> Any:
    """Build a transformers model that has no auto class."""
    return kind._from_config(config)
