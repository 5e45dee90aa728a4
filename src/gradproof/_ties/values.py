"""The only place where the audit reads weights: do two names hold the same values?"""

from dataclasses import dataclass

import torch
from torch import Tensor

from gradproof import _torch
from gradproof._numerics import measures, placement
from gradproof._report.words import amount


@dataclass(frozen=True)
class ValueMismatch:
    """How two tensors differ: in their shapes, or else by a relative error."""

    shape: torch.Size
    other_shape: torch.Size
    relative_error: float = 1.0

    def describe(self) -> str:
        """Words that can follow "they"."""
        if self.shape != self.other_shape:
            return f"have the shapes {list(self.shape)} and {list(self.other_shape)}"
        return f"differ by {amount(self.relative_error)}"


def mismatch(a: Tensor, b: Tensor) -> ValueMismatch | None:
    """How two tensors differ by more than a cast, or None.

    A tensor without values differs from none. Of DTensors it reads only a part: ask `comparable` before trusting None.
    """
    if a.shape != b.shape:
        return ValueMismatch(a.shape, b.shape)
    parts = _common_parts(a, b)
    if not parts or any(part.is_meta for part in parts):
        return None
    error = _relative_error(*_in_common_dtype(*parts))
    return ValueMismatch(a.shape, b.shape, error) if error else None


def comparable(a: Tensor, b: Tensor) -> bool:
    """Whether `mismatch` reads the whole of this rank's part of one tensor, so that the ranks together read all."""
    if not a.numel() or not (is_distributed(a) or is_distributed(b)):
        return True
    parts = _common_parts(a, b)
    smaller_shard = min(_torch.local(a).numel(), _torch.local(b).numel())
    return bool(parts) and 0 < parts[0].numel() == smaller_shard


def is_distributed(tensor: Tensor) -> bool:
    """Whether other ranks may hold some of its values."""
    return _torch.local(tensor) is not tensor


def _in_common_dtype(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Floats are rounded to the coarser of their dtypes, so that a tensor equals its own cast."""
    a, b = (tensor.dequantize() if tensor.is_quantized else tensor for tensor in (a, b.to(a.device)))
    if a.dtype != b.dtype and a.is_floating_point() and b.is_floating_point():
        coarser = max(a.dtype, b.dtype, key=measures.eps)
        a, b = a.to(coarser), b.to(coarser)
    return _with_arithmetic(a), _with_arithmetic(b)


def _with_arithmetic(tensor: Tensor) -> Tensor:
    """torch takes no norm of integers, booleans or 8-bit floats."""
    if tensor.dtype.itemsize == 1 or not measures.is_float(tensor.dtype):
        return placement.moved(tensor).double()
    return tensor


def _relative_error(a: Tensor, b: Tensor) -> float:
    """Against the larger of the two, so that finite values give at most 2. Unequal infinities give that too."""
    if a.dtype == b.dtype and torch.equal(a, b):
        return 0.0
    distance = measures.distance(a, b)
    if not distance:
        return 0.0
    size = max(measures.norm(measures.finite(a)), measures.norm(measures.finite(b)))
    return min(distance / size, 2.0) if size else 1.0


def _common_parts(a: Tensor, b: Tensor) -> list[Tensor]:
    """The elements of which this rank holds both tensors' values. Sharded ones may be split along different dims.

    The list is empty on a rank outside a tensor's mesh, and where the ranks hold unlike terms of a sum.
    """
    if _is_outside_mesh(a) or _is_outside_mesh(b) or _term_of_sum(a) != _term_of_sum(b):
        return []
    parts = [measures.dense(_torch.local(tensor).detach()) for tensor in (a, b)]
    if not _torch.sharding(a) and not _torch.sharding(b):
        return parts
    for dim in range(a.ndim):
        parts = _overlap_along(dim, parts, [_shard_start(a, dim), _shard_start(b, dim)])
    return parts


def _overlap_along(dim: int, shards: list[Tensor], starts: list[int]) -> list[Tensor]:
    """The shards cut to the indices along `dim` that all of them hold. `starts` has where each begins in the whole."""
    low = max(starts)
    high = min(start + shard.shape[dim] for shard, start in zip(shards, starts, strict=True))
    if high <= low:
        return [shard.narrow(dim, 0, 0) for shard in shards]
    return [shard.narrow(dim, low - start, high - low) for shard, start in zip(shards, starts, strict=True)]


def _is_outside_mesh(tensor: Tensor) -> bool:
    return _torch.sharding(tensor) is None and _torch.local(tensor).shape != tensor.shape


def _term_of_sum(tensor: Tensor) -> tuple[int, int]:
    """Which term this rank holds where the ranks' parts add up to the tensor, and what divides that sum."""
    sharding = _torch.sharding(tensor)
    return (sharding.term, sharding.divisor) if sharding else (0, 1)


def _shard_start(tensor: Tensor, dim: int) -> int:
    sharding = _torch.sharding(tensor)
    return sharding.start[dim] if sharding else 0
