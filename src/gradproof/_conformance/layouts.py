"""The same values, laid out in memory in the ways that real tensors are.

Each tensor lies in a larger block whose other elements are NaN. A kernel that ignores strides, or runs past the end,
then gives a wrong result where it would otherwise crash or get away with it.

A *far* tensor has few elements in a huge block, as when a sample's rows are 2**31 bytes apart. Only the memory right
behind its rows is ever touched, so the system never has to supply the rest.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from gradproof import _torch
from gradproof._numerics import measures
from gradproof._report import GradproofError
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
    OFFSET: "a view with a storage offset of 1",
    CHANNELS_LAST: "channels-last",
}
"""Each layout that a sweep tries, and how a sentence says that a tensor has it."""

_GUARD_ELEMENTS = 64
"""The elements after a tensor's end. They catch one overrun of the widest vector."""

_ROW_PADDING = 8
"""How much wider the rows are that a sliced tensor is cut from. So much is watched behind a far row too."""

_FAR_ELEMENTS = 2**20
_FAR_FACTOR = 16
"""A block is not worth filling once it has more elements than the first, and this many times the tensor's."""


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
    size = offset + max(_span(tensor.shape, strides), tensor.numel()) + _GUARD_ELEMENTS
    far = layout == GIVEN and is_far(tensor)
    block = _untouched_block(tensor, size) if far else tensor.new_full((size,), _filler(tensor)).untyped_storage()
    result = tensor.new_empty(0).set_(block, offset, tensor.shape, strides)
    if far:
        with_row_ends(result).fill_(_filler(tensor))
    overwrite(result, tensor)
    return result


def is_far(tensor: Tensor) -> bool:
    """Whether nearly all of a huge block lies between or before the tensor's elements."""
    if not _torch.is_dense(tensor) or not tensor.numel():
        return False
    reach = int(tensor.storage_offset()) + _span(tensor.shape, tensor.stride())
    return reach > max(_FAR_ELEMENTS, _FAR_FACTOR * tensor.numel())


def with_row_ends(copy: Tensor) -> Tensor:
    """A view of a tensor from `copy_with_layout`, with a few more elements behind each of its rows."""
    size_by_stride = [(stride, size) for stride, size in zip(copy.stride(), copy.shape, strict=True) if size > 1]
    row = max((size for stride, size in size_by_stride if stride == 1), default=1)
    outer = [(stride, size) for stride, size in size_by_stride if stride > 1]
    shape = [size for _, size in outer] + [row + _ROW_PADDING]
    return copy.detach().as_strided(shape, [stride for stride, _ in outer] + [1])


def _span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The elements from a tensor's first to its last."""
    return 1 + sum(stride * (size - 1) for stride, size in zip(strides, shape, strict=True) if size)


def _untouched_block(like: Tensor, size: int) -> torch.UntypedStorage:
    """Not from `torch.empty`, which fills its result under deterministic algorithms."""
    size_in_bytes = size * like.element_size()
    try:
        return torch.UntypedStorage(size_in_bytes, device=like.device)
    except RuntimeError as error:
        raise GradproofError(
            f"A sample's strides span {size_in_bytes / 2**30:.1f} GiB, and {like.device} has no room for a copy with "
            "the same strides. Free some memory, or use smaller strides."
        ) from error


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
