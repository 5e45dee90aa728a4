"""Sizes of tensors and of errors, safe against overflow, NaN and sparse layouts."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from gradproof._numerics import placement

_PIECE = 2**18


def is_float(dtype: torch.dtype) -> bool:
    """Whether values of this dtype can carry a gradient."""
    return dtype.is_floating_point or dtype.is_complex


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype that stands for `dtype` in the shadow."""
    return torch.complex128 if dtype.is_complex else torch.float64 if dtype.is_floating_point else dtype


def dense(tensor: Tensor) -> Tensor:
    """The tensor in the ordinary strided layout."""
    return tensor if tensor.layout == torch.strided else tensor.to_dense()


def wide(tensor: Tensor) -> Tensor:
    """The values in float64 or complex128, on the shadow's device and outside any graph."""
    return dense(placement.moved(tensor.detach())).to(wide_dtype(tensor.dtype))


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """The values in another dtype. Finite ones stay finite, so that a mask of `finfo.min` is still that."""
    if tensor.dtype == dtype:
        return tensor
    limits = torch.finfo(dtype)
    exact = placement.moved(tensor).double()
    return torch.where(exact.isfinite(), exact.clamp(limits.min, limits.max), exact).to(dtype).to(tensor.device)


def real(tensor: Tensor) -> Tensor:
    """A complex tensor as pairs of real numbers, which is how autograd treats it."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def finite(tensor: Tensor) -> Tensor:
    """The tensor with zeros for NaN and infinity."""
    return tensor if all_finite(tensor) else torch.where(tensor.isfinite(), tensor, 0)


def all_finite(tensor: Tensor) -> bool:
    """Whether there is no NaN and no infinity."""
    tensor = real(dense(tensor.detach()))
    if tensor.dtype.itemsize == 1:
        tensor = tensor.float()
    return bool(tensor.sum().isfinite()) or bool(tensor.isfinite().all())


def any_nonzero(tensor: Tensor) -> bool:
    """Whether some element is not zero. The first one usually tells, which saves reading the others."""
    tensor = dense(tensor)
    return tensor.numel() > 0 and bool(tensor[(0,) * tensor.ndim].item() or peak(tensor))


def norm(tensor: Tensor) -> float:
    """The Euclidean norm."""
    tensor = real(dense(tensor.detach()))
    if tensor.dtype.itemsize < 4:
        return total(norm(part.float()) for (part,) in pieces(tensor))
    result = float(torch.linalg.vector_norm(tensor))
    if 1e-15 < result < 1e15 or not tensor.numel():
        return result
    top = peak(tensor)  # the squares may have overflowed or underflowed
    return top * float(torch.linalg.vector_norm(tensor / top)) if 0 < top < math.inf else top


def peak(tensor: Tensor) -> float:
    """The largest magnitude."""
    if not tensor.numel():
        return 0.0
    if tensor.numel() > _PIECE and tensor.is_floating_point() and tensor.dtype.itemsize > 1:
        tensor = torch.stack(tensor.detach().aminmax())  # with no temporary of its size
    return float(tensor.detach().abs().max())


def rms(tensor: Tensor) -> float:
    """The root mean square of the finite elements."""
    size = norm(tensor)
    return (size if math.isfinite(size) else norm(finite(tensor))) / math.sqrt(max(tensor.numel(), 1))


def pieces(*tensors: Tensor) -> Iterable[tuple[Tensor, ...]]:
    """Tensors of one shape in matching parts that fit the cache.

    Arithmetic makes temporaries, and fresh memory of the whole size costs more than the arithmetic.
    """
    first = tensors[0]
    if first.numel() <= _PIECE or first.device.type != "cpu" or any(each.shape != first.shape for each in tensors):
        return [tensors]
    if first.ndim == 2 and all(each.stride(0) < each.stride(1) for each in tensors):  # as a weight's `.t()` is
        return pieces(*(each.T for each in tensors))
    rows = max(1, _PIECE * len(first) // first.numel())
    parts = zip(*(each.split(rows) for each in tensors), strict=True)
    if first.numel() <= 2 * _PIECE * len(first):
        return parts
    return (piece for part in parts for piece in pieces(*(each[0] for each in part)))


def dot(a: Tensor, b: Tensor) -> float:
    """The real inner product, in float64."""
    parts = pieces(dense(a), dense(b))
    return sum(float(torch.dot(real(wide(x)).reshape(-1), real(wide(y)).reshape(-1))) for x, y in parts)


def product_norm(a: Tensor, b: Tensor) -> float:
    """The norm of the finite elements of `a * b`."""
    return total(norm(finite(x * y)) for x, y in pieces(a, b))


def distance(a: Tensor, b: Tensor) -> float:
    """The norm of the difference. Equal infinities and NaNs do not count; unequal ones make it infinite."""
    a, b = dense(a.detach()), dense(b.detach())
    if a.shape != b.shape:
        return math.inf
    return total(_distance(x, y) for x, y in pieces(a, b))


def _distance(a: Tensor, b: Tensor) -> float:
    if a.dtype != b.dtype or a.device != b.device or a.dtype.itemsize < 4:
        a, b = wide(a), wide(b)
    result = norm(a - b)
    if math.isfinite(result):
        return result
    result = norm(torch.where((a == b) | (a.isnan() & b.isnan()), 0, a - b))
    return result if math.isfinite(result) else math.inf


def total(norms: Iterable[float]) -> float:
    """The norm of several tensors together, from the norm of each."""
    return math.hypot(*norms)


def eps(dtype: torch.dtype) -> float:
    """The spacing of a dtype's values at 1."""
    return torch.finfo(dtype).eps


def is_coarser(dtype: torch.dtype, than: torch.dtype | None) -> bool:
    """Whether a floating-point dtype has fewer digits than another. Any has fewer than none."""
    return dtype.is_floating_point and (than is None or eps(dtype) > eps(than))


def coarsest(dtypes: Iterable[torch.dtype]) -> torch.dtype:
    """The dtype with the fewest digits."""
    return max(dtypes, key=eps)


def dtype_name(dtype: torch.dtype) -> str:
    """Such as "bfloat16"."""
    return str(dtype).removeprefix("torch.")


def unravel(position: int, shape: Iterable[int]) -> tuple[int, ...]:
    """The index of the element at a row-major position."""
    index = []
    for size in reversed(tuple(shape)):
        position, rest = divmod(position, size)
        index.append(rest)
    return tuple(reversed(index))


def worst_element(got: Tensor, expected: Tensor) -> dict[str, Any]:
    """The index, and both values, of the element that is furthest off."""
    got, expected = wide(got), wide(expected)
    error = (got - expected).abs().nan_to_num(nan=math.inf)
    index = unravel(int(error.argmax()), got.shape)
    values = {"got": got[index].item(), "expected": expected[index].item()}
    return {"index": list(index), **values, "heatmap": heatmap(error)}


def heatmap(error: Tensor) -> dict[str, Any]:
    """The largest error in each cell of a coarse grid. Columns span the last dimension, rows all the others."""
    plane = error.reshape(1, -1, error.shape[-1] if error.ndim else 1).clamp(max=1e300)
    grid = torch.nn.functional.adaptive_max_pool2d(plane, (min(plane.shape[1], 24), min(plane.shape[2], 48)))[0]
    return {"shape": list(error.shape), "cells": [[float(f"{cell:.2g}") for cell in row] for row in grid.tolist()]}


def random_signed_sizes(like: Tensor, generator: torch.Generator, dtype: torch.dtype | None = None) -> Tensor:
    """Packed values of either sign and of size 0.5 to 1.5.

    Unlike Gaussian values, none is near zero, so no element is left out of a probe by chance.
    """
    shape = (*like.shape, 2) if like.is_complex() else like.shape
    values = torch.empty(shape, dtype=torch.float32, device="cpu").uniform_(-1, 1, generator=generator)
    values.add_(torch.copysign(values.new_tensor(0.5), values))
    return (torch.view_as_complex(values) if like.is_complex() else values).to(like.device, dtype or like.dtype)


def incoming_gradient(output: Tensor, generator: torch.Generator, held_by: torch.dtype | None = None) -> Tensor:
    """A random gradient to start a backward from, 0 at infinite outputs, whose values `held_by` holds too."""
    seed = random_signed_sizes(output, generator, None if output.is_complex() else held_by).to(output.dtype)
    if output.numel() == 1 and not output.is_complex():  # well away from 1, so that ignoring it shows
        seed = seed.sign() + seed / 2
    return seed if all_finite(output) else torch.where(output.isfinite(), seed, 0)
