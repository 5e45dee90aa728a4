"""The only place where the audit reads weights: do two names hold the same values?"""

import torch
from torch import Tensor

from gradproof._engine import causes, measures, private


def difference(a: Tensor, b: Tensor) -> str | None:
    """Words for how two tensors differ by more than a cast, or None. A tensor without values differs from none."""
    if a.shape != b.shape:
        return f"have the shapes {list(a.shape)} and {list(b.shape)}"
    a, b = _common(a, b)
    if a.is_meta or b.is_meta:
        return None
    a, b = (tensor.dequantize() if tensor.is_quantized else tensor for tensor in (a, b.to(a.device)))
    if a.dtype != b.dtype and a.is_floating_point() and b.is_floating_point():
        dtype = max(a.dtype, b.dtype, key=measures.eps)
        a, b = a.to(dtype), b.to(dtype)
    a, b = (
        tensor.double() if tensor.dtype.itemsize == 1 or not measures.is_float(tensor.dtype) else tensor
        for tensor in (a, b)
    )
    error = 0.0 if a.dtype == b.dtype and torch.equal(a, b) else measures.distance(a, b)
    size = max(measures.norm(measures.finite(a)), measures.norm(measures.finite(b)))
    return f"differ by {causes.amount(min(error / size, 2.0) if size else 1.0)}" if error else None


def _common(a: Tensor, b: Tensor) -> list[Tensor]:
    """The elements of which this rank holds both tensors' values. Sharded ones may be split along different dims."""
    parts = [measures.dense(private.local(tensor).detach()) for tensor in (a, b)]
    starts = [found.start if (found := private.sharding(tensor)) else (0,) * a.ndim for tensor in (a, b)]
    for dim in range(a.ndim) if any(map(private.sharding, (a, b))) else ():
        low = max(start[dim] for start in starts)
        length = max(0, min(start[dim] + part.shape[dim] for start, part in zip(starts, parts, strict=True)) - low)
        parts = [
            part.narrow(dim, low - start[dim] if length else 0, length)
            for start, part in zip(starts, parts, strict=True)
        ]
    return parts
