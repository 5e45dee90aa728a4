"""The same values, laid out in memory in the ways that real tensors are.

Each tensor lies in a larger block whose other elements are NaN. A kernel that ignores strides, or runs past the end,
then gives a wrong result where it would otherwise crash or get away with it.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from gradproof import _torch
from gradproof._conformance.cases import PLAIN
from gradproof._numerics import measures
from gradproof._shadow.replay import overwrite

GIVEN = "given"
EXPANDED = "expanded"
OFFSET = "offset"
LAYOUTS = {
    "transposed": "transposed",
    "permuted": "permuted, as by .transpose(-2, -3)",
    "sliced": "a slice of wider rows",
    "strided": "a slice with a step of 2",
    EXPANDED: "expanded",
    OFFSET: "one element into its memory",
    "channels-last": "channels-last",
}
"""Each layout, and how a sentence says that a tensor has it."""

_TAIL = 64


def applies(tensor: Tensor, layout: str) -> bool:
    """Whether the layout differs from packed memory for this tensor."""
    if not _torch.is_dense(tensor) or not tensor.numel():
        return False
    strides, offset = _strides(tensor, layout)
    packed = _packed(tensor.shape, range(tensor.ndim))
    return bool(offset) or any(a != b for a, b, size in zip(strides, packed, tensor.shape, strict=True) if size > 1)


def repeated(tensor: Tensor) -> Tensor:
    """The values that a tensor has once it is expanded: its first slice throughout."""
    if not applies(tensor, EXPANDED):
        return tensor
    values = tensor.detach().narrow(_first_long(tensor), 0, 1).expand(tensor.shape).contiguous()
    return values.requires_grad_(tensor.requires_grad)


def arranged(tensor: Tensor, layout: str = PLAIN) -> Tensor:
    """A copy in a block of its own, outside any graph."""
    tensor = tensor.detach()
    if not _torch.is_dense(tensor):
        return tensor.clone()
    strides, offset = _strides(tensor, layout)
    reach = 1 + sum(stride * (size - 1) for stride, size in zip(strides, tensor.shape, strict=True) if size)
    # An integer may be an index, so its block is filled with a valid one.
    filler = math.nan if measures.is_float(tensor.dtype) else tensor.reshape(-1)[0].item() if tensor.numel() else 0
    block = tensor.new_full((offset + max(reach, tensor.numel()) + _TAIL,), filler)
    result = tensor.new_empty(0).set_(block.untyped_storage(), offset, tensor.shape, strides)
    overwrite(result, tensor)
    return result


def _strides(tensor: Tensor, layout: str) -> tuple[Sequence[int], int]:
    shape, order = list(tensor.shape), list(range(tensor.ndim))
    if layout == GIVEN:
        return tensor.stride(), int(tensor.storage_offset())
    if layout == "transposed":
        order[-2:] = order[-2:][::-1]
    elif layout == "permuted" and len(order) > 2:
        order[-3:-1] = order[-3:-1][::-1]
    elif layout == "channels-last" and len(order) in (4, 5):
        order.append(order.pop(1))
    elif layout == "sliced" and len(order) > 1:
        shape[-1] += 8
    strides = _packed(shape, order)
    if layout == "strided":
        strides = [2 * stride for stride in strides]
    elif layout == EXPANDED and measures.is_float(tensor.dtype) and tensor.numel() > 1:
        strides[_first_long(tensor)] = 0
    return strides, int(layout == OFFSET)


def _packed(shape: Sequence[int], order: Sequence[int]) -> list[int]:
    strides, step = [0] * len(shape), 1
    for dim in reversed(order):
        strides[dim], step = step, step * max(shape[dim], 1)
    return strides


def _first_long(tensor: Tensor) -> int:
    return next(dim for dim, size in enumerate(tensor.shape) if size > 1)


def is_plain(tensor: Tensor) -> bool:
    """Whether it is packed, and starts its memory."""
    return tensor.layout != torch.strided or not applies(tensor, GIVEN)
