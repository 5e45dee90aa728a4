"""The same values, laid out in memory in the ways that real tensors are.

Each tensor lies in a larger block whose other elements are NaN. A kernel that ignores strides, or runs past the end,
then gives a wrong result where it would otherwise crash or get away with it.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from gradproof import _torch
from gradproof._numerics import measures
from gradproof._shadow.replay import overwrite

# Layouts are strings because users name them in `known_failures`.
CONTIGUOUS = "contiguous"
GIVEN = "given"  # the strides of the user's own sample
TRANSPOSED = "transposed"
PERMUTED = "permuted"
SLICED = "sliced"
STRIDED = "strided"
EXPANDED = "expanded"
OFFSET = "offset"
CHANNELS_LAST = "channels-last"

UNUSUAL = {
    TRANSPOSED: "transposed",
    PERMUTED: "permuted, as by .transpose(-2, -3)",
    SLICED: "a slice of wider rows",
    STRIDED: "a slice with a step of 2",
    EXPANDED: "expanded",
    OFFSET: "one element into its memory",
    CHANNELS_LAST: "channels-last",
}
"""Each layout that a sweep tries, and how a sentence says that a tensor has it."""

_GUARD_ELEMENTS = 64
"""The elements after a tensor's end. They catch one overrun of the widest vector."""

_ROW_PADDING = 8
"""How much wider the rows are that a sliced tensor is cut from."""


def applies(tensor: Tensor, layout: str) -> bool:
    """Whether the layout differs from contiguous memory for this tensor."""
    if not _torch.is_dense(tensor) or not tensor.numel():
        return False
    if _storage_offset(tensor, layout):
        return True
    contiguous = _packed_strides(tensor.shape, range(tensor.ndim))
    dims = zip(_strides(tensor, layout), contiguous, tensor.shape, strict=True)
    return any(stride != usual for stride, usual, size in dims if size > 1)


def is_contiguous_from_start(tensor: Tensor) -> bool:
    """Whether a tensor's own layout is the one that a sweep starts with anyway."""
    return tensor.layout != torch.strided or not applies(tensor, GIVEN)


def expanded_values(tensor: Tensor) -> Tensor:
    """The values that a tensor has once it is expanded: its first slice throughout."""
    if not applies(tensor, EXPANDED):
        return tensor
    first_slice = tensor.detach().narrow(_first_long_dim(tensor), 0, 1)
    return first_slice.expand(tensor.shape).contiguous().requires_grad_(tensor.requires_grad)


def copy_with_layout(tensor: Tensor, layout: str) -> Tensor:
    """A copy in a block of its own, outside any graph."""
    tensor = tensor.detach()
    if not _torch.is_dense(tensor):
        return tensor.clone()
    strides = _strides(tensor, layout)
    offset = _storage_offset(tensor, layout)
    span = 1 + sum(stride * (size - 1) for stride, size in zip(strides, tensor.shape, strict=True) if size)
    block = tensor.new_full((offset + max(span, tensor.numel()) + _GUARD_ELEMENTS,), _filler(tensor))
    result = tensor.new_empty(0).set_(block.untyped_storage(), offset, tensor.shape, strides)
    overwrite(result, tensor)
    return result


def _filler(tensor: Tensor) -> float:
    """What lies around a tensor's elements."""
    if measures.is_float(tensor.dtype):
        return math.nan
    # An integer may be an index, so its block is filled with a valid one.
    return tensor.reshape(-1)[0].item() if tensor.numel() else 0


def _storage_offset(tensor: Tensor, layout: str) -> int:
    if layout == GIVEN:
        return int(tensor.storage_offset())
    return 1 if layout == OFFSET else 0


def _strides(tensor: Tensor, layout: str) -> Sequence[int]:
    if layout == GIVEN:
        return tensor.stride()
    shape = list(tensor.shape)
    if layout == SLICED and tensor.ndim > 1:
        shape[-1] += _ROW_PADDING
    strides = _packed_strides(shape, _memory_order(tensor.ndim, layout))
    if layout == STRIDED:
        return [2 * stride for stride in strides]
    # Integers stay as they are, since repeating an index or an offset may make the call invalid.
    if layout == EXPANDED and measures.is_float(tensor.dtype) and tensor.numel() > 1:
        strides[_first_long_dim(tensor)] = 0
    return strides


def _memory_order(ndim: int, layout: str) -> list[int]:
    """The dims, from the one with the largest stride to the one with the smallest."""
    order = list(range(ndim))
    if layout == TRANSPOSED and ndim > 1:
        order[-2], order[-1] = order[-1], order[-2]
    elif layout == PERMUTED and ndim > 2:
        order[-3], order[-2] = order[-2], order[-3]
    elif layout == CHANNELS_LAST and ndim in (4, 5):
        order.append(order.pop(1))
    return order


def _packed_strides(shape: Sequence[int], order: Sequence[int]) -> list[int]:
    """The strides that leave no gaps, with the dims in this order in memory."""
    strides = [0] * len(shape)
    step = 1
    for dim in reversed(order):
        strides[dim] = step
        step *= max(shape[dim], 1)
    return strides


def _first_long_dim(tensor: Tensor) -> int:
    return next(dim for dim, size in enumerate(tensor.shape) if size > 1)
