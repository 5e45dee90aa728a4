"""The versions, seed and flags that can make two runs differ."""

import functools
import os
import platform
import sys
from importlib import metadata
from typing import Any

import torch

from gradproof import _torch

_PACKAGES = ("numpy", "transformers", "accelerate", "peft", "triton", "flash_attn", "deepspeed", "lightning")
_VARIABLES = ("CUBLAS_WORKSPACE_CONFIG", "NVIDIA_TF32_OVERRIDE", "PYTHONHASHSEED")


def describe(device: torch.device) -> dict[str, Any]:
    """As they are now, for a model on `device`."""
    backends: Any = torch.backends
    found = {
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "gradproof": _own_version(),
        **{name: str(getattr(sys.modules[name], "__version__", "")) for name in _PACKAGES if name in sys.modules},
        "system": f"{sys.platform} {platform.machine()} {backends.cpu.get_cpu_capability()}",
        "device": device.type,
        "threads": torch.get_num_threads(),
        "seed": torch.initial_seed(),
        "default dtype": str(torch.get_default_dtype()).removeprefix("torch."),
        "deterministic algorithms": torch.are_deterministic_algorithms_enabled(),
        **_torch.float32_precisions(),
        "cudnn benchmark": backends.cudnn.benchmark,
        "cudnn deterministic": backends.cudnn.deterministic,
        "flash attention": backends.cuda.flash_sdp_enabled(),
        **{name: os.environ[name] for name in _VARIABLES if name in os.environ},
    }
    if device.type == "cuda":
        found |= {
            "gpu": torch.cuda.get_device_name(device),
            "cuda": torch.version.cuda,
            "cudnn": backends.cudnn.version(),
        }
    return found


@functools.cache
def _own_version() -> str:
    try:
        return metadata.version("gradproof")
    except metadata.PackageNotFoundError:
        return "unknown"
