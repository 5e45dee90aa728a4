"""A sample's tensor at another size, with values of the same kind.

A tensor is resized by taking a *window* on it, which may start anywhere and wraps around at its ends. What an operator
may rely on is then restored: order, bounds and the lack of repeats.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_SHORTEST_SORTED = 4
"""Fewer values are often in order by chance."""

_MOST_POOLED = 4096
"""This many of a tensor's values describe their distribution well enough."""


class IndexBound(NamedTuple):
    """The size that integers are indices into: `old` in the sample, and `new` in the case."""

    old: int
    new: int


def window(tensor: Tensor, shape: Sequence[int], starts: Sequence[int]) -> Tensor:
    """The part that begins at `starts`, wrapping around."""
    for dim, (size, start) in enumerate(zip(shape, starts, strict=True)):
        if size != tensor.shape[dim] or start:
            tensor = tensor.index_select(dim, (torch.arange(size) + start) % tensor.shape[dim])
    return tensor


def floats(tensor: Tensor, shape: Sequence[int], starts: Sequence[int], generator: torch.Generator) -> Tensor:
    """A window on floating-point values. Sorted ones, such as the edges of bins, stay sorted."""
    result = window(tensor, shape, starts)
    if not tensor.is_floating_point():  # complex values have no order
        return result
    if any(new > old for new, old in zip(shape, tensor.shape, strict=True)):
        result = _without_repeats(result, tensor, generator)
    if tensor.ndim and tensor.shape[-1] >= _SHORTEST_SORTED and tensor.dtype.itemsize > 1:
        steps = tensor.diff()
        if (steps >= 0).all() or (steps <= 0).all():
            return result.sort(descending=bool((steps < 0).any())).values
    return result


def _without_repeats(wrapped: Tensor, original: Tensor, generator: torch.Generator) -> Tensor:
    """Beyond the original's size come new values from the same distribution, so that nothing ties."""
    pool = original.reshape(-1)
    if len(pool) > _MOST_POOLED:
        pool = pool[torch.randint(len(pool), (_MOST_POOLED,), generator=generator)]
    pool = pool.double().sort().values
    if 2 * len(pool.unique()) <= len(pool) or not pool.isfinite().all():  # a mask or the like, whose pattern matters
        return wrapped
    # Each new value lies between two neighbours in the sorted pool.
    places = torch.rand(wrapped.shape, generator=generator, dtype=torch.float64) * (len(pool) - 1)
    fresh = torch.lerp(pool[places.floor().long()], pool[places.ceil().long()], places.frac()).to(original.dtype)
    kept = tuple(slice(min(new, old)) for new, old in zip(wrapped.shape, original.shape, strict=True))
    fresh[kept] = wrapped[kept]
    return fresh


def integers(tensor: Tensor, shape: Sequence[int], starts: Sequence[int], bound: IndexBound | None) -> Tensor | None:
    """A window on integers that may be indices or offsets into a size that changes as `bound` says.

    Order, a last value at the bound, and having no repeats are kept; None where that is impossible.
    """
    if tensor.dtype == torch.bool or _stays_the_same(tensor, shape, starts, bound):
        return window(tensor, shape, starts)
    values = tensor.long()
    distinct = values.numel() > 2 and not _has_repeats(values)
    if _look_like_offsets(values):
        result = _offsets(values, shape[0], starts[0], bound)
    else:
        result = _indices(values, shape, starts, bound, distinct)
    if result is None or (distinct and _has_repeats(result)):
        return None
    narrowed = result.to(tensor.dtype)
    return narrowed if torch.equal(narrowed.long(), result) else None


def _stays_the_same(tensor: Tensor, shape: Sequence[int], starts: Sequence[int], bound: IndexBound | None) -> bool:
    same_bound = bound is None or bound.old == bound.new
    return same_bound and tuple(shape) == tensor.shape and not any(starts)


def _has_repeats(values: Tensor) -> bool:
    return len(values.unique()) < values.numel()


def _look_like_offsets(values: Tensor) -> bool:
    """Whether they are a vector that starts at 0 and never falls."""
    return values.ndim == 1 and len(values) > 1 and bool(values[0] == 0) and bool((values.diff() >= 0).all())


def _offsets(values: Tensor, count: int, start: int, bound: IndexBound | None) -> Tensor | None:
    """Rising values whose steps are a window on the sample's, scaled to the new bound."""
    if not count:  # what they cut into parts would belong to none, and torch's own kernels crash on that
        return None
    last = int(values[-1])
    if bound is None:
        bound = IndexBound(last, last)
    if last == bound.old:
        lengths = window(values.diff(), [count - 1], [start])
    else:  # the last part runs on to the bound, with no offset for its end
        lengths = window(values.diff(append=values.new_tensor([bound.old])), [count], [start])
    edges = torch.cat([values[:1], lengths.cumsum(0)])
    return edges[:count] * bound.new // max(int(edges[-1]), 1)


def _indices(
    values: Tensor, shape: Sequence[int], starts: Sequence[int], bound: IndexBound | None, distinct: bool
) -> Tensor | None:
    """A window on the values, scaled to the new bound."""
    result = window(values, shape, starts)
    if bound is None:
        return result
    if not bound.new and result.numel():  # no index is valid
        return None
    if distinct and values.min() >= 0 and bound.new != bound.old and result.numel() <= bound.new:
        # Scaling could make two of them equal, so they are spread evenly instead, in the same order.
        ranks = result.reshape(-1).argsort(stable=True).argsort()
        return (ranks * bound.new // max(result.numel(), 1)).view(result.shape)
    # A negative value is a mark, such as ignore_index.
    return torch.where(result < 0, result, result * bound.new // bound.old)
