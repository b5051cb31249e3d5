"""Computes the md5 of a value. The encoding is part of the golden format, and docs/goldens.md specifies it."""

import dataclasses
import hashlib
import sys
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor


def _isinstance_lazy(value: object, module: str, name: str) -> bool:
    """Test `isinstance` without importing `module`: a value cannot come from a module that is not loaded."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def plain(value: Any) -> Any:
    """Convert `value` to a tensor, a mapping, a sequence or a Python scalar. Nested values are left as they are."""
    if _isinstance_lazy(value, "numpy", "ndarray") or _isinstance_lazy(value, "numpy", "generic"):
        import numpy as np
        import torch

        if _isinstance_lazy(value, "numpy.ma", "MaskedArray") and np.ma.is_masked(value):
            return {"data": value.filled(0), "mask": value.mask}
        if value.dtype.kind in "USO":
            return value.tolist()
        return torch.from_numpy(np.array(value, dtype=value.dtype.newbyteorder("="), order="C"))
    if is_module(value):
        return value.state_dict()
    if _isinstance_lazy(value, "PIL.Image", "Image"):
        import numpy as np

        return plain(np.asarray(value.convert("RGBA") if value.mode in ("P", "PA") else value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type | Mapping):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return value


def is_tensor(value: object) -> bool:
    return _isinstance_lazy(value, "torch", "Tensor")


def is_module(value: object) -> bool:
    return _isinstance_lazy(value, "torch.nn", "Module")


def unobserved() -> AbstractContextManager[None]:
    """Hide our own tensor ops from torch modes, which would slow them down or count them.

    Do not use it on tensor subclasses, whose own dispatch is switched off too.
    """
    from ._internal.torch_compat import no_modes

    return no_modes()


def tensor_bytes(x: "Tensor") -> Any:
    """Return a tensor's bytes in row-major order, with one bit pattern for all NaNs of 16 bits or more."""
    import torch

    if x.is_meta or x.is_quantized or x.layout != torch.strided:
        raise TypeError("only dense tensors that hold data have a digest")
    x = x.detach().cpu().resolve_conj().resolve_neg()
    if x.is_complex():
        x = torch.view_as_real(x)
    if not x.numel():
        return b""
    if x.is_floating_point() and x.element_size() > 1 and x.amax().isnan():
        x = x.masked_fill(x.isnan(), torch.nan)  # Processors disagree on the bits of a NaN.
    flat = x.contiguous().as_strided((x.numel(),), (1,)).view(torch.uint8)
    # `flat.numpy()` would stop the caller's tensor from ever being resized.
    return torch.from_dlpack(torch.to_dlpack(flat)).numpy()


def digest(value: Any) -> str:
    """Return the md5 of a tensor, or of any nest of tensors, arrays, images, text and numbers.

    A tensor's dtype and shape count. Its device and strides do not, nor does the order of a mapping's keys. A value of
    any other type raises TypeError.
    """
    value = plain(value)
    body: Any
    if is_tensor(value):
        head, body = f"tensor {dtype_name(value.dtype)} {list(value.shape)}", tensor_bytes(value)
    elif isinstance(value, bytes | bytearray):
        head, body = "bytes", value
    elif isinstance(value, str):
        head, body = "str", value.encode("utf-8", "surrogatepass")
    elif value is None or isinstance(value, bool):
        head, body = str(value), b""
    elif isinstance(value, int):
        head, body = "int", f"{value:d}".encode()
    elif isinstance(value, float):
        head, body = "float", value.hex().encode()
    elif isinstance(value, Mapping):
        head, body = "mapping", "".join(sorted(digest(key) + digest(item) for key, item in value.items())).encode()
    elif isinstance(value, list | tuple):
        head, body = "sequence", "".join(map(digest, value)).encode()
    else:
        raise TypeError(f"a {type(value).__qualname__} has no digest; pass its tensors, arrays, text or numbers")
    md5 = hashlib.md5(f"{head}\n".encode(), usedforsecurity=False)
    md5.update(body)
    return md5.hexdigest()
