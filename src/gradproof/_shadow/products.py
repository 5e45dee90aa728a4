"""Matrix products in half precision, on a CPU that has no instructions for them.

Torch's fallback sums in float32 and rounds once, but is up to a hundred times slower than a float32 product. That
product of the widened operands, rounded once, differs from it only in the order of the sums.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from gradproof import _torch
from gradproof._numerics import measures

aten = torch.ops.aten

_PRODUCTS = {aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default}
_HALF = (torch.bfloat16, torch.float16)
_LARGE = 2**22
"""The number of multiplications from which widening pays."""


def is_slow(func: Any, args: Any) -> bool:
    """Whether this call is a large product that would take the fallback."""
    if func not in _PRODUCTS:
        return False
    left, right = args[-2:]  # what is added to the product, if anything, comes first
    if right.dtype not in _HALF or right.ndim < 2:
        return False
    if not all(_torch.is_dense(tensor) and tensor.is_cpu and tensor.dtype == right.dtype for tensor in args):
        return False
    multiplications = left.numel() * right.shape[-1]
    return multiplications >= _LARGE and not _torch.cpu_multiplies(right.dtype)


def widened(func: Any, args: Any, kwargs: Any) -> Tensor:
    """The result of a slow product, computed in float32 and rounded to its own dtype."""
    with _torch.no_autocast():
        result: Tensor = func(*(tensor.float() for tensor in args), **kwargs)
        return result.to(args[-1].dtype)


def note(dtype: torch.dtype) -> str:
    """What a report says if products were widened."""
    name = measures.dtype_name(dtype)
    return f"This CPU is slow at {name}, so large matrix products were summed in float32 and rounded once."


def widening() -> AbstractContextManager[Any]:
    """A context in which slow products are widened. Compiled code must be switched off."""
    return nullcontext() if all(map(_torch.cpu_multiplies, _HALF)) else _Widening()


class _Widening(_torch.Mode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        return widened(func, args, kwargs) if is_slow(func, args) else func(*args, **kwargs)
