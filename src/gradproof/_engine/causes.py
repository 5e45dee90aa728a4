"""The likely cause of a wrong gradient, from how it relates to the right one."""

import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from gradproof._engine import measures

Shapes = Sequence[tuple[str, tuple[int, ...]]]
"""Named shapes, in which a stray factor may turn up as a size."""

_FIT = 1e-4


def explain(got: Tensor, expected: Tensor, shapes: Shapes, indices: Sequence[Tensor] = ()) -> str:
    """Finish the sentence "The gradient ...". `indices` are integer tensors that may address its rows."""
    got, expected = measures.wide(got), measures.wide(expected)
    wrong = (got - expected).abs() > 2e-6 * (expected.abs() + measures.rms(expected))
    count = int(wrong.sum())
    if not measures.norm(got):
        return "is zero"
    if not measures.norm(expected):
        return "is not zero, though the result does not change with the input; for a surrogate, use allow="
    if count > 1 and (whole := _whole(got, expected, shapes)):
        return whole
    where = _where(wrong, expected, indices)
    if where is not None:
        part = _whole(got[wrong], expected[wrong], shapes) if measures.norm(got[wrong]) else "is zero"
        size = measures.distance(got[wrong], expected[wrong]) / (measures.norm(expected[wrong]) or math.nan)
        return f"{part or (f'is off by {percent(size)}' if size == size else 'is not zero')} {where}"
    size = measures.distance(got, expected) / measures.norm(expected)
    for dim in _dims(got):
        if _fits_by_slice(got, expected, dim):
            return f"is off by a different factor for each index of dim {dim}, by {percent(size)} in all"
    return f"is off by {percent(size)}"


def factor(ratio: float, shapes: Shapes) -> str:
    """Words for a gradient that is `ratio` times the right one."""
    if abs(ratio + 1) < _FIT:
        return "has the wrong sign"
    if ratio < 0:
        return f"has the wrong sign, and {factor(-ratio, shapes)}"
    size = max(ratio, 1 / ratio)
    digits = 2 if size >= 1.0095 else 4 if size >= 1.0005 else 6
    words = f"is {size:.{digits}f} times too {'large' if ratio > 1 else 'small'}"
    return next((f"{words}; {reason}" for reason in _sizes(size, shapes)), words)


def percent(share: float) -> str:
    """Such as "0.31%" or "140%"."""
    return f"{100 * share:.2g}%" if share < 0.995 else f"{100 * share:,.0f}%"


def amount(share: float) -> str:
    """A percentage, or a power of ten where that reads better."""
    return percent(share) if 1e-4 <= share < 1e6 else f"{share:.0e}"


def _sizes(size: float, shapes: Shapes) -> Iterator[str]:
    forms: list[tuple[Callable[[int], float], str]] = [
        (lambda n: n, "{n} is the size of {of}"),
        (lambda n: n**0.5, "that is the square root of {n}, the size of {of}"),
        (lambda n: n / (n - 1), "that is n/(n-1) for n={n}, the size of {of}"),
    ]
    sizes = [(n, f"dim {dim} of {name}") for name, shape in shapes for dim, n in enumerate(shape)]
    sizes += [(torch.Size(shape).numel(), name) for name, shape in shapes if len(shape) > 1]
    for form, words in forms:
        for n, of in sizes:
            if n > 1 and abs(form(n) - size) < 1e-3 * (size - 1):
                yield words.format(n=n, of=of)


def _close(a: Tensor, b: Tensor, against: float) -> bool:
    return measures.distance(a, b) <= _FIT * 10 * against


def _whole(got: Tensor, expected: Tensor, shapes: Shapes) -> str | None:
    error, power = measures.distance(got, expected), measures.norm(expected) ** 2
    ratio = measures.dot(got, expected) / power if power else 0.0
    if ratio and _close(got, ratio * expected, min(error, measures.norm(got))):
        return factor(ratio, shapes)
    if got.is_complex() and _close(got, expected.conj(), error):
        return "is the conjugate of the right one"
    if got.ndim > 1 and got.shape[-1] == got.shape[-2] and _close(got, expected.mT, error):
        return "is transposed"
    if got.ndim > 1 and _close(got, expected.mT.reshape(got.shape), error):
        return "is transposed in memory"
    return None


def _dims(tensor: Tensor) -> list[int]:
    return [dim for dim, size in enumerate(tensor.shape) if 1 < size < tensor.numel()]


def _fits_by_slice(got: Tensor, expected: Tensor, dim: int) -> bool:
    a, b = (measures.real(t).movedim(dim, 0).flatten(1) for t in (got, expected))
    ratios = ((a * b).sum(1, keepdim=True) / b.square().sum(1, keepdim=True)).nan_to_num()
    return _close(a, ratios * b, measures.distance(a, b))


def _where(wrong: Tensor, expected: Tensor, indices: Sequence[Tensor]) -> str | None:
    """Words for the part of a tensor that is wrong, if it is only a part."""
    count, total = int(wrong.sum()), wrong.numel()
    if count == 0 or count > 0.9 * int((wrong | (expected != 0)).sum()):
        return None
    if count == 1:
        return f"in 1 element of {total:,}"
    rows = wrong.reshape(len(wrong), -1).any(1)
    for index in indices:
        if index.numel() and int(index.min()) >= 0 and int(index.max()) < len(rows):
            repeated = index.reshape(-1).bincount(minlength=len(rows)) > 1
            if torch.equal(rows, repeated):
                return "only in rows whose index is repeated, where the parts must be added and not stored"
    for dim in range(wrong.ndim):
        hit = wrong.movedim(dim, 0).reshape(wrong.shape[dim], -1).any(1)
        k = int(hit.sum())
        if 2 * k <= len(hit) and (hit[-k:].all() or hit[:k].all()):
            return f"only in the {'last' if hit[-1] else 'first'} {k} of the {len(hit):,} indices of dim {dim}"
    if wrong.reshape(-1)[-count:].all():
        return f"only in the last {count:,} elements"
    return f"in {count:,} elements of {total:,}"
