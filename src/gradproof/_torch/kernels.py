"""Which kernels torch picks, and how precise they are."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode


@contextmanager
def plain_kernels() -> Iterator[None]:
    """Make torch build recurrent layers and attention from simple operators."""
    mkldnn, cudnn = torch._C._get_mkldnn_enabled(), torch._C._get_cudnn_enabled()
    try:
        torch._C._set_mkldnn_enabled(False)
        torch._C._set_cudnn_enabled(False)
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        torch._C._set_mkldnn_enabled(mkldnn)
        torch._C._set_cudnn_enabled(cudnn)


@contextmanager
def no_cudnn_rnn(model: nn.Module) -> Iterator[None]:
    """Keep a model's recurrent layers off cuDNN, which has no backward in eval mode."""
    before = torch._C._get_cudnn_enabled()
    try:
        torch._C._set_cudnn_enabled(before and not any(isinstance(part, nn.RNNBase) for part in model.modules()))
        yield
    finally:
        torch._C._set_cudnn_enabled(before)


class CheckedSizes(TorchFunctionMode):
    """Refuses sizes that torch's own kernels take without a word, and then crash or write out of bounds for."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is nn.functional.scaled_dot_product_attention:
            given = dict(zip(("query", "key", "value"), args, strict=False)) | kwargs
            if given["key"].size(-2) != given["value"].size(-2):
                raise RuntimeError("scaled_dot_product_attention needs as many values as keys")
            if 0 in given["query"].shape[1:-2]:  # torch 2.10 divides by their number
                raise RuntimeError("scaled_dot_product_attention needs at least one head")
        return func(*args, **kwargs)


def float32_precisions() -> dict[str, str]:
    """For each kind of float32 kernel, "ieee" if it keeps all digits, or else "tf32" or "bf16"."""
    backends: Any = torch.backends
    if hasattr(backends, "fp32_precision"):
        settings = backends.mkldnn.matmul, backends.cuda.matmul, backends.cudnn.conv
        found = ["ieee" if each.fp32_precision == "none" else str(each.fp32_precision) for each in settings]
    else:  # torch 2.8 has older flags for the same choices
        found = [
            {"highest": "ieee", "high": "tf32", "medium": "bf16"}[torch.get_float32_matmul_precision()],
            "tf32" if backends.cuda.matmul.allow_tf32 else "ieee",
            "tf32" if backends.cudnn.allow_tf32 else "ieee",
        ]
    return dict(zip(("cpu float32 matmul", "cuda float32 matmul", "cuda float32 convolution"), found, strict=True))


@contextmanager
def full_float32() -> Iterator[None]:
    """Make float32 kernels keep all their digits. On a GPU a convolution does not by default."""
    backends: Any = torch.backends
    on_gpu = torch.cuda.is_initialized()
    if hasattr(backends, "fp32_precision"):
        holders = [backends.mkldnn.matmul]
        holders += [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn] if on_gpu else []
        name, full, coarse = "fp32_precision", "ieee", ("tf32", "bf16")
    else:
        holders = [backends.cuda.matmul, backends.cudnn] if on_gpu else []
        name, full, coarse = "allow_tf32", False, (True,)  # type: ignore[assignment]
    before = [(holder, getattr(holder, name)) for holder in holders if getattr(holder, name) in coarse]
    try:
        for holder, _ in before:
            setattr(holder, name, full)
        yield
    finally:
        for holder, value in before:
            setattr(holder, name, value)


def cpu_matmul_is_exact() -> bool:
    """Whether products of float32 matrices on the CPU keep all their digits."""
    return float32_precisions()["cpu float32 matmul"] == "ieee"


def cpu_multiplies(dtype: torch.dtype) -> bool:
    """Whether torch has a fast CPU kernel for products of matrices in bfloat16, or in float16."""
    name = "_is_mkldnn_bf16_supported" if dtype == torch.bfloat16 else "_is_mkldnn_fp16_supported"
    return torch._C._has_mkldnn and torch._C._get_mkldnn_enabled() and bool(getattr(torch.ops.mkldnn, name)())
