"""Describes the hardware, versions and settings that can change the bits of native arithmetic.

Only the fields and environment variables named here are read, so a record holds no secret.
"""

import os
import platform
import subprocess
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import cache
from itertools import takewhile
from pathlib import Path
from typing import Any

from .digest import digest

Environment = dict[str, Any]

_VARIABLES = (
    "ATEN_CPU_CAPABILITY",
    "CUBLAS_WORKSPACE_CONFIG",
    "DNNL_DEFAULT_FPMATH_MODE",
    "DNNL_MAX_CPU_ISA",
    "MKL_CBWR",
    "MKL_ENABLE_INSTRUCTIONS",
    "NVIDIA_TF32_OVERRIDE",
    "ONEDNN_DEFAULT_FPMATH_MODE",
    "ONEDNN_MAX_CPU_ISA",
    "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE",
)
_OPTIONAL_FIELDS = ("device", "gpu", "cuda", "cudnn")
_CPUINFO_FIELDS = ("model name", "cpu family", "model", "CPU implementer", "CPU part")
_ATTENTION = ("flash", "mem_efficient", "cudnn", "math")


@cache
def _processor() -> str:
    """Return the CPU's name, with its family and model numbers: virtual machines give many CPUs one name."""
    with suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        first_cpu = {}
        for line in takewhile(str.strip, lines):  # A blank line ends the first CPU's entry.
            key, _, value = line.partition(":")
            first_cpu[key.strip()] = value.strip()
        if found := [first_cpu[key] for key in _CPUINFO_FIELDS if key in first_cpu]:
            return " ".join(found)
    if platform.system() == "Darwin":
        with suppress(OSError, subprocess.CalledProcessError):
            return subprocess.check_output(["sysctl", "-n", "machdep.cpu.brand_string"], text=True).strip()
    return platform.processor()


def environment(device: Any = None) -> Environment:
    """Return the machine, the versions and the torch settings now in force.

    The GPU is included if `device` is a CUDA device or, with no `device`, once the process has used CUDA.
    """
    import numpy
    import torch

    backends: Any = torch.backends
    record: Environment = {
        "system": f"{platform.system()} {platform.machine()}",
        "processor": _processor(),
        "instruction_set": backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "python": ".".join(platform.python_version_tuple()[:2]),
        "torch": str(torch.__version__),
        "numpy": numpy.__version__,
        "deterministic_algorithms": torch.are_deterministic_algorithms_enabled(),
        "onednn": backends.mkldnn.enabled,
        "onednn_matmul_precision": backends.mkldnn.matmul.fp32_precision,
        "onednn_conv_precision": backends.mkldnn.conv.fp32_precision,
        "tf32_matmul": backends.cuda.matmul.fp32_precision == "tf32",
        "tf32_conv": backends.cudnn.conv.fp32_precision == "tf32",
        "attention_backends": " ".join(name for name in _ATTENTION if getattr(backends.cuda, f"{name}_sdp_enabled")()),
    }
    kind = None if device is None else torch.device(device).type
    if kind == "cuda" or (kind is None and torch.cuda.is_initialized()):
        record |= {
            "gpu": torch.cuda.get_device_name(device),
            "cuda": torch.version.cuda,
            "cudnn": backends.cudnn.version() if backends.cudnn.enabled else None,
            "cudnn_benchmark": backends.cudnn.benchmark,
            "cudnn_deterministic": backends.cudnn.deterministic,
            "bfloat16_reduction": backends.cuda.matmul.allow_bf16_reduced_precision_reduction,
            "float16_reduction": backends.cuda.matmul.allow_fp16_reduced_precision_reduction,
        }
    elif kind not in (None, "cpu"):
        record["device"] = kind
    return record | {name: os.environ[name] for name in _VARIABLES if name in os.environ}


def environment_id(record: Environment) -> str:
    """Return a short hash that identifies this exact environment."""
    return digest(record)[:10]


def matches(record: Environment, selector: str) -> bool:
    """Return whether `record` matches every part of `selector`.

    A selector reads `field=pattern; field=pattern`, with shell wildcards. The field `id` is `identity(record)`.
    """
    fields = record | {"id": environment_id(record)}
    matched = []
    for part in selector.split(";"):
        name, separator, pattern = (text.strip() for text in part.partition("="))
        if not separator or name not in (*fields, *_OPTIONAL_FIELDS, *_VARIABLES):
            raise ValueError(f"{part.strip()!r} is not FIELD=PATTERN with a field among {', '.join(fields)}, gpu, cuda")
        matched.append(name in fields and fnmatchcase(str(fields[name]).lower(), pattern.lower()))
    return all(matched)


def differences(then: Environment, now: Environment) -> list[str]:
    """Return a line `field: old -> new` for each field that differs."""
    names = {**then, **now}
    return [f"{name}: {then.get(name)} -> {now.get(name)}" for name in names if then.get(name) != now.get(name)]


def in_ci() -> bool:
    return os.environ.get("CI", "").lower() not in ("", "0", "false")
