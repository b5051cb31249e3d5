"""What can move the bits of native arithmetic. Only the fields named here are read, so a record holds no secret."""

import os
import platform
from contextlib import suppress
from pathlib import Path
from typing import Any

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


def _processor() -> str:
    with suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        for line in lines:
            if line.startswith(("model name", "CPU part")):
                return line.partition(":")[2].strip()
    return platform.processor()


def environment() -> Environment:
    """The machine, versions and torch settings now in force. GPU fields appear once the process has used CUDA."""
    import numpy
    import torch

    backends = torch.backends
    record: Environment = {
        "system": f"{platform.system()} {platform.machine()}",
        "processor": _processor(),
        "instruction_set": backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "python": ".".join(platform.python_version_tuple()[:2]),
        "torch": str(torch.__version__),
        "numpy": numpy.__version__,
        "deterministic_algorithms": torch.are_deterministic_algorithms_enabled(),
        "onednn_matmul_precision": backends.mkldnn.matmul.fp32_precision,  # type: ignore[attr-defined]
    }
    if torch.cuda.is_initialized():
        attention = ("flash", "mem_efficient", "cudnn", "math")
        record |= {
            "gpu": torch.cuda.get_device_name(),
            "cuda": torch.version.cuda,
            "cudnn": backends.cudnn.version(),
            "cudnn_benchmark": backends.cudnn.benchmark,
            "cuda_matmul_precision": backends.cuda.matmul.fp32_precision,
            "cudnn_conv_precision": backends.cudnn.conv.fp32_precision,  # type: ignore[attr-defined]
            "attention_backends": [name for name in attention if getattr(backends.cuda, f"{name}_sdp_enabled")()],
        }
    return record | {name: os.environ[name] for name in _VARIABLES if name in os.environ}


def differences(then: Environment, now: Environment) -> list[str]:
    names = {**then, **now}
    return [f"{name}: {then.get(name)} -> {now.get(name)}" for name in names if then.get(name) != now.get(name)]
