"""Chooses the device, and sets torch up for inference on it."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from regression import portable

from ..errors import InputError


def pick_device(name: str, world_size: int = 1) -> torch.device:
    """Return the device that `--device` names. Under torchrun, `cuda` means this rank's GPU."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cuda" and world_size > 1:
        name = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    kind, _, index = name.partition(":")
    if name != "cpu" and (kind != "cuda" or not (index.isdecimal() or name == kind)):
        raise InputError(f"the device must be auto, cpu, cuda or cuda:N, not {name!r}")
    if kind == "cuda" and int(index or 0) >= torch.cuda.device_count():
        raise InputError(f"there is no device {name}: torch sees {torch.cuda.device_count()} GPUs")
    return torch.device(name)


@contextmanager
def inference_context(device: torch.device, *, is_portable: bool, is_sharded: bool) -> Iterator[None]:
    """Run the block without autograd or TF32, and with the chosen arithmetic. Every setting is restored afterwards."""
    with ExitStack() as stack:
        stack.enter_context(torch.no_grad() if is_sharded else torch.inference_mode())  # FSDP needs no_grad.
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
            # Turn TF32 off, as upstream does, so that float32 has its full precision.
            for backend in (torch.backends.cuda.matmul, torch.backends.cudnn.conv):  # type: ignore[attr-defined]
                if backend.fp32_precision == "tf32":
                    stack.callback(setattr, backend, "fp32_precision", "tf32")
                    backend.fp32_precision = "ieee"
        if is_portable:
            stack.enter_context(portable())
        yield
