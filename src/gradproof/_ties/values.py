"""The only place where the audit reads weights: do two names hold the same values?"""

import torch
from torch import Tensor

from gradproof import _torch
from gradproof._numerics import measures, placement
from gradproof._report.words import amount


def difference(a: Tensor, b: Tensor) -> str | None:
    """Words for how two tensors differ by more than a cast, or None.

    A tensor without values differs from none. Of DTensors it reads only a part: ask `comparable` before trusting None.
    """
    if a.shape != b.shape:
        return f"have the shapes {list(a.shape)} and {list(b.shape)}"
    if not (common := _common(a, b)):
        return None
    a, b = common
    if a.is_meta or b.is_meta:
        return None
    a, b = (tensor.dequantize() if tensor.is_quantized else tensor for tensor in (a, b.to(a.device)))
    if a.dtype != b.dtype and a.is_floating_point() and b.is_floating_point():
        dtype = max(a.dtype, b.dtype, key=measures.eps)
        a, b = a.to(dtype), b.to(dtype)
    a, b = (
        placement.moved(tensor).double()
        if tensor.dtype.itemsize == 1 or not measures.is_float(tensor.dtype)
        else tensor
        for tensor in (a, b)
    )
    error = 0.0 if a.dtype == b.dtype and torch.equal(a, b) else measures.distance(a, b)
    size = max(measures.norm(measures.finite(a)), measures.norm(measures.finite(b)))
    return f"differ by {amount(min(error / size, 2.0) if size else 1.0)}" if error else None


def comparable(a: Tensor, b: Tensor) -> bool:
    """Whether `difference` reads the whole of this rank's part of one tensor, so that the ranks together read all."""
    if not a.numel() or not (is_distributed(a) or is_distributed(b)):
        return True
    common = _common(a, b)
    return bool(common) and 0 < common[0].numel() == min(_torch.local(tensor).numel() for tensor in (a, b))


def is_distributed(tensor: Tensor) -> bool:
    """Whether other ranks may hold some of its values."""
    return _torch.local(tensor) is not tensor


def _common(a: Tensor, b: Tensor) -> list[Tensor]:
    """The elements of which this rank holds both tensors' values. Sharded ones may be split along different dims.

    The list is empty on a rank outside a tensor's mesh, and where the ranks hold unlike terms of a sum.
    """
    terms = {(found.term, found.divisor) if (found := _torch.sharding(tensor)) else (0, 1) for tensor in (a, b)}
    outside = any(_torch.sharding(t) is None and _torch.local(t).shape != t.shape for t in (a, b))
    if outside or len(terms) > 1:
        return []
    parts = [measures.dense(_torch.local(tensor).detach()) for tensor in (a, b)]
    starts = [found.start if (found := _torch.sharding(tensor)) else (0,) * a.ndim for tensor in (a, b)]
    for dim in range(a.ndim) if any(map(_torch.sharding, (a, b))) else ():
        low = max(start[dim] for start in starts)
        length = max(0, min(start[dim] + part.shape[dim] for start, part in zip(starts, parts, strict=True)) - low)
        parts = [
            part.narrow(dim, low - start[dim] if length else 0, length)
            for start, part in zip(starts, parts, strict=True)
        ]
    return parts
