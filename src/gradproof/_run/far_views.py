"""Arguments that are small views of a huge storage, such as a few rows of a data set or of a paged cache.

The guard and the tape work on whole storages, which for such a view would take gigabytes. So a check runs on a packed
copy. If the view's own elements lie far apart, a kernel's offsets may overflow, so one more run gets the real strides.
"""

import torch
from torch import Tensor, nn

from gradproof import _torch

_LARGE_BYTES = 2**26
_MOSTLY_UNUSED = 16
"""A view is worth packing if its memory is this many times the size of its elements."""


def is_small_part(tensor: Tensor) -> bool:
    """Whether a tensor is a small part of a huge storage. A parameter is known by its identity, so it never counts."""
    if isinstance(tensor, nn.Parameter) or not _torch.is_dense(tensor):
        return False
    return _dwarfs(tensor.untyped_storage().nbytes(), tensor)


def is_far_flung(tensor: Tensor) -> bool:
    """Whether the distance from a tensor's first element to its last is huge, and mostly unused."""
    span = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return _dwarfs(span * tensor.element_size(), tensor)


def packed(tensor: Tensor) -> Tensor:
    """A leaf with the same values in memory of its own."""
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def with_strides(tensor: Tensor, strides: tuple[int, ...]) -> Tensor:
    """A leaf with the same values, laid out by these strides. The memory between its elements is never touched."""
    result = torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=tensor.device)
    distinct = tuple(slice(1) if stride == 0 else slice(None) for stride in strides)  # an expanded dim holds one value
    result[distinct] = tensor.detach()[distinct]
    return result.requires_grad_(tensor.requires_grad)


def _dwarfs(size: int, tensor: Tensor) -> bool:
    return size >= max(_LARGE_BYTES, _MOSTLY_UNUSED * tensor.numel() * tensor.element_size())
