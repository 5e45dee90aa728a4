"""A large gradient, folded into a few thousand numbers, so that a check need not hold it.

The elements are laid out in rows of `BINS`, each row gets a fixed random factor, and the rows are added up. This is
linear, and exact to float64's rounding. Every element lands in one bin at about its full size, so the fold of a
difference has about the norm of that difference, be it in all elements or in one.

The transpose of folding is *tiling*: `fold(g) · t == g · tiled(t)`. So a fold also gives the exact slope along any
direction that is a tiled random vector.
"""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from gradproof._numerics import measures, placement

BINS = 4093
"""A prime, so that the columns of a weight do not keep to their bins. A norm is then right to about 1%."""
_LEAST_ROWS = 4
_ROWS_AT_ONCE = 64
"""So many rows are widened at a time, which fits the cache."""


def can_fold(shape: tuple[int, ...], dtype: torch.dtype) -> bool:
    """Whether such a tensor is real, and several times larger than its fold."""
    return dtype.is_floating_point and math.prod(shape) >= _LEAST_ROWS * BINS


def fold(tensor: Tensor) -> Tensor:
    """The fold, in float64 on the shadow's device."""
    flat = placement.moved(measures.dense(tensor.detach())).reshape(-1)
    total = flat.new_zeros(BINS, dtype=torch.float64)
    for rows, factors in _rows(flat):
        total[: rows.shape[1]].addmv_(rows.double().T, factors)
    return total


def _rows(flat: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Views of a vector as blocks of rows, each with its factors. The last row may be short."""
    count, rest = divmod(len(flat), BINS)
    factors = _factors(count + 1, flat.device)
    rows = flat[: count * BINS].view(count, BINS)
    at_once = _ROWS_AT_ONCE if flat.is_cpu and flat.dtype != torch.float64 else max(count, 1)
    yield from zip(rows.split(at_once), factors[:count].split(at_once), strict=True)
    if rest:
        yield flat[None, count * BINS :], factors[count:]


@functools.lru_cache(64)
def _factors(count: int, device: torch.device) -> Tensor:
    """Of either sign, with a mean square of 1. Mere signs would let an error that repeats from row to row cancel."""
    factors = measures.random_signed_sizes(torch.empty(count, device="cpu"), torch.Generator().manual_seed(0))
    return (factors.double() / factors.double().square().mean().sqrt()).to(device)


class Tiled(NamedTuple):
    """A tensor of some shape that repeats `tile`, with the factors of a fold."""

    tile: Tensor
    shape: tuple[int, ...]

    def __call__(self) -> Tensor:
        """The whole tensor, in float64."""
        count = math.prod(self.shape)
        factors = _factors(count // BINS + 1, self.tile.device)
        return torch.outer(factors, self.tile.double()).view(-1)[:count].view(self.shape)

    def add_to(self, packed: Tensor, amount: float) -> None:
        """Add `amount` times the tensor to a contiguous one in float64, without ever making it."""
        tile = self.tile.to(packed.device, torch.float64)
        for rows, factors in _rows(packed.view(-1)):
            rows.addcmul_(factors[:, None], tile[: rows.shape[1]], value=amount)


class Summary(NamedTuple):
    """A tensor as a check keeps it: its `values` are the tensor itself, or else its fold."""

    values: Tensor
    shape: tuple[int, ...]
    norm: float
    is_folded: bool

    @classmethod
    def of(cls, tensor: Tensor, *, may_fold: bool) -> "Summary":
        """A small tensor is kept as it is, and not copied."""
        folded = may_fold and can_fold(tensor.shape, tensor.dtype)
        return cls(fold(tensor) if folded else tensor, tuple(tensor.shape), measures.norm(tensor), folded)

    @property
    def numel(self) -> int:
        """The number of the tensor's elements."""
        return math.prod(self.shape)

    @property
    def rms(self) -> float:
        """The tensor's root mean square."""
        return self.norm / math.sqrt(max(self.numel, 1)) if self.is_folded else measures.rms(self.values)

    def distance(self, other: "Tensor | Summary") -> float:
        """The norm of its difference to another tensor of the same shape."""
        if isinstance(other, Summary) and other.is_folded:
            return measures.distance(self.values if self.is_folded else fold(self.values), other.values)
        whole = other.values if isinstance(other, Summary) else other
        return measures.distance(self.values, fold(whole) if self.is_folded else whole)


def rms_of_fold(shape: tuple[int, ...], rms: float) -> float:
    """The root mean square of the fold of a tensor that has `rms`."""
    return rms * math.sqrt(math.prod(shape) / BINS)
