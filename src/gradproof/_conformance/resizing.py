"""A sample's tensor at another size, with values of the same kind."""

from collections.abc import Sequence

import torch
from torch import Tensor


def floats(tensor: Tensor, shape: Sequence[int], starts: Sequence[int], generator: torch.Generator) -> Tensor:
    """A window on the tensor. Sorted values, such as the edges of bins, stay sorted."""
    result = _extended(tensor, shape, starts, generator)
    if tensor.ndim and tensor.shape[-1] > 3 and tensor.is_floating_point() and tensor.dtype.itemsize > 1:
        steps = tensor.diff()
        if (steps >= 0).all() or (steps <= 0).all():
            return result.sort(descending=bool((steps < 0).any())).values
    return result


def _extended(tensor: Tensor, shape: Sequence[int], starts: Sequence[int], generator: torch.Generator) -> Tensor:
    """Beyond the tensor's ends come new values from the same distribution, so that nothing ties."""
    result = window(tensor, shape, starts)
    if all(new <= old for new, old in zip(shape, tensor.shape, strict=True)) or not tensor.is_floating_point():
        return result
    pool = tensor.reshape(-1)
    pool = pool[torch.randint(len(pool), (4096,), generator=generator)] if len(pool) > 4096 else pool
    pool = pool.double().sort().values
    if 2 * len(pool.unique()) <= len(pool) or not pool.isfinite().all():  # a mask or the like, whose pattern matters
        return result
    places = torch.rand(tuple(shape), generator=generator, dtype=torch.float64) * (len(pool) - 1)
    fresh = torch.lerp(pool[places.floor().long()], pool[places.ceil().long()], places.frac()).to(tensor.dtype)
    known = tuple(slice(min(new, old)) for new, old in zip(shape, tensor.shape, strict=True))
    fresh[known] = result[known]
    return fresh


def integers(
    tensor: Tensor, shape: Sequence[int], starts: Sequence[int], bounds: tuple[int, int] | None
) -> Tensor | None:
    """A window on a tensor that may hold indices or offsets into a size that goes from `bounds[0]` to `bounds[1]`.

    Order, a last value at the bound, and having no repeats are kept; None where that is impossible.
    """
    if (
        tensor.dtype == torch.bool
        or not tensor.numel()
        or (tuple(shape) == tensor.shape and not any(starts) and (bounds is None or bounds[0] == bounds[1]))
    ):
        return window(tensor, shape, starts)
    values = tensor.long()
    distinct = values.numel() > 2 and len(values.unique()) == values.numel()
    if values.ndim == 1 and len(values) > 1 and values[0] == 0 and (values.diff() >= 0).all():
        if not shape[0]:  # what they cut into parts would belong to none, and torch's own kernels crash on that
            return None
        result = _offsets(values, shape[0], starts[0], bounds)
    else:
        result = window(values, shape, starts)
        if bounds is not None and not bounds[1] and result.numel():  # no index is valid
            return None
        if bounds is not None and distinct and values.min() >= 0 and result.numel() <= bounds[1] != bounds[0]:
            ranks = result.reshape(-1).argsort(stable=True).argsort()
            result = (ranks * bounds[1] // max(result.numel(), 1)).view(result.shape)
        elif bounds is not None:  # a negative value is a mark, such as ignore_index
            result = torch.where(result < 0, result, result * bounds[1] // bounds[0])
    if (distinct and len(result.unique()) < result.numel()) or not torch.equal(result.to(tensor.dtype).long(), result):
        return None
    return result.to(tensor.dtype)


def window(tensor: Tensor, shape: Sequence[int], starts: Sequence[int]) -> Tensor:
    """The part that begins at `starts`, wrapping around."""
    for dim, (size, start) in enumerate(zip(shape, starts, strict=True)):
        if size != tensor.shape[dim] or start:
            tensor = tensor.index_select(dim, (torch.arange(size) + start) % tensor.shape[dim])
    return tensor


def _offsets(values: Tensor, count: int, start: int, bounds: tuple[int, int] | None) -> Tensor:
    """Rising values whose steps are a window on the sample's, scaled to the new bound."""
    closed = bounds is None or int(values[-1]) == bounds[0]
    steps = values.diff() if closed or bounds is None else values.diff(append=values.new_tensor([bounds[0]]))
    sums = torch.cat([values[:1], window(steps, [count - closed], [start]).cumsum(0)])
    return sums[:count] * (int(values[-1]) if bounds is None else bounds[1]) // max(int(sums[-1]), 1)
