"""How a wrong tensor relates to the right one: scaled, transposed, wrong only in its last rows.

The pattern is often the best clue to the bug. `find` gives it as data, and `Pattern.describe` as words.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

import torch
from torch import Tensor

from gradproof._numerics import measures
from gradproof._numerics.tolerances import SEVEN_DIGIT_CONSTANT
from gradproof._report.words import percent

Shapes = Sequence[tuple[str, tuple[int, ...]]]
"""Named shapes, in which a stray factor may turn up as a size."""

_GOOD_FIT = 1e-3
"""A pattern fits if it leaves only this share of the error unexplained. That changes the words, never a verdict."""

_NEARLY_ALL = 0.9
"""When this share of the nonzero elements is wrong, their place says nothing."""

_ROUND_FACTORS = (1.5, 2, 3, 10)
"""Code has these for many reasons, so it is chance if one is also the square root of a size, or n/(n-1)."""

# Nearer to 1 than these, a factor needs more decimals to show how far off it is.
_TWO_DECIMALS_FROM = 1.0095
_FOUR_DECIMALS_FROM = 1.0005


class Relation(Enum):
    """What the wrong values are, in terms of the right ones."""

    ZERO = auto()
    NOT_ZERO = auto()
    SCALED = auto()
    SCALED_BY_SLICE = auto()
    CONJUGATED = auto()
    TRANSPOSED = auto()
    TRANSPOSED_IN_MEMORY = auto()
    UNRELATED = auto()


class RegionKind(Enum):
    """Which part of a tensor is wrong."""

    SCATTERED = auto()
    REPEATED_ROWS = auto()
    FIRST_INDICES = auto()
    LAST_INDICES = auto()
    LAST_ELEMENTS = auto()


@dataclass(frozen=True)
class Region:
    """The wrong part of a tensor: `count` of `total` elements, or of the indices of `dim`."""

    kind: RegionKind
    count: int = 0
    total: int = 0
    dim: int = 0

    def describe(self) -> str:
        """Such as "in 3 elements of 512"."""
        match self.kind:
            case RegionKind.REPEATED_ROWS:
                return "only in rows whose index is repeated, where the parts must be added and not stored"
            case RegionKind.FIRST_INDICES | RegionKind.LAST_INDICES:
                end = "first" if self.kind is RegionKind.FIRST_INDICES else "last"
                return f"only in the {end} {self.count} of the {self.total:,} indices of dim {self.dim}"
            case RegionKind.LAST_ELEMENTS:
                return f"only in the last {self.count:,} elements"
        elements = "element" if self.count == 1 else "elements"
        return f"in {self.count:,} {elements} of {self.total:,}"


@dataclass(frozen=True)
class Pattern:
    """How a tensor is wrong.

    Attributes:
        error: The relative error of the wrong part.
        factor: For `SCALED`, what the right values were multiplied by.
        dim: For `SCALED_BY_SLICE`, the dim whose indices each have their own factor.
        region: Where it is wrong, if not everywhere.
        shapes: Where to look for a size that explains the factor.
    """

    relation: Relation
    error: float = math.nan
    factor: float = 1.0
    dim: int = 0
    region: Region | None = None
    shapes: tuple[tuple[str, tuple[int, ...]], ...] = ()

    @property
    def has_explaining_size(self) -> bool:
        """Whether one of the `shapes` holds a size that accounts for the factor."""
        factor = abs(self.factor)
        return round(self.factor, 4) != -1 and any(_sizes_that_explain(max(factor, 1 / factor), self.shapes))

    def describe(self) -> str:
        """Finish the sentence "The gradient ..."."""
        if self.region is not None:
            return f"{self._relation_words()} {self.region.describe()}"
        if self.relation is Relation.NOT_ZERO:
            return "is not zero, though the result does not change with the input; for a surrogate, use allow="
        return self._relation_words()

    def _relation_words(self) -> str:
        match self.relation:
            case Relation.SCALED:
                return _factor_words(self.factor, self.shapes)
            case Relation.SCALED_BY_SLICE:
                return f"is off by a different factor for each index of dim {self.dim}, by {percent(self.error)} in all"
            case Relation.UNRELATED:
                return f"is off by {percent(self.error)}"
        return _FIXED_WORDS[self.relation]


_FIXED_WORDS = {
    Relation.ZERO: "is zero",
    Relation.NOT_ZERO: "is not zero",
    Relation.CONJUGATED: "is the conjugate of the right one",
    Relation.TRANSPOSED: "is transposed",
    Relation.TRANSPOSED_IN_MEMORY: "is transposed in memory",
}


def scaled(factor: float, shapes: Shapes = ()) -> Pattern:
    """The pattern of a tensor that is `factor` times the right one."""
    return Pattern(Relation.SCALED, abs(factor - 1), factor, shapes=tuple(shapes))


def find(got: Tensor, expected: Tensor, shapes: Shapes, indices: Sequence[Tensor] = ()) -> Pattern:
    """The simplest pattern that fits. `indices` are integer tensors that may address the rows.

    Example:
        >>> expected = torch.arange(1.0, 5.0)
        >>> find(4 * expected, expected, [("x", (4,))]).describe()
        'is 4.00 times too large; 4 is the size of dim 0 of x'
    """
    got, expected = measures.wide(got), measures.wide(expected)
    if not measures.norm(got):
        return Pattern(Relation.ZERO)
    if not measures.norm(expected):
        return Pattern(Relation.NOT_ZERO)

    wrong = (got - expected).abs() > SEVEN_DIGIT_CONSTANT * (expected.abs() + measures.rms(expected))
    # One wrong element is always "scaled" by something.
    if int(wrong.sum()) > 1 and (whole := _simple_relation(got, expected, shapes)):
        return whole
    if region := _region(wrong, expected, indices):
        return replace(_of_part(got[wrong], expected[wrong], shapes), region=region)

    error = measures.distance(got, expected) / measures.norm(expected)
    for dim, size in enumerate(got.shape):
        if 1 < size < got.numel() and _is_scaled_by_slice(got, expected, dim):
            return Pattern(Relation.SCALED_BY_SLICE, error, dim=dim)
    return Pattern(Relation.UNRELATED, error)


def best_factor(got: Tensor, expected: Tensor) -> float:
    """The multiple of `expected` that comes closest to `got`, by least squares. 0 if `expected` is zero."""
    power = measures.norm(expected) ** 2
    return measures.dot(got, expected) / power if power else 0.0


def _of_part(got: Tensor, expected: Tensor, shapes: Shapes) -> Pattern:
    """The pattern of the wrong elements alone."""
    if not measures.norm(got):
        return Pattern(Relation.ZERO)
    if not measures.norm(expected):
        return Pattern(Relation.NOT_ZERO)
    error = measures.distance(got, expected) / measures.norm(expected)
    return _simple_relation(got, expected, shapes) or Pattern(Relation.UNRELATED, error)


def _fits(got: Tensor, guess: Tensor, error: float) -> bool:
    return measures.distance(got, guess) <= _GOOD_FIT * error


def _simple_relation(got: Tensor, expected: Tensor, shapes: Shapes) -> Pattern | None:
    error, factor = measures.distance(got, expected), best_factor(got, expected)
    if factor and _fits(got, factor * expected, min(error, measures.norm(got))):
        return scaled(factor, shapes)
    if got.is_complex() and _fits(got, expected.conj(), error):
        return Pattern(Relation.CONJUGATED)
    if got.ndim < 2:
        return None
    if got.shape[-1] == got.shape[-2] and _fits(got, expected.mT, error):
        return Pattern(Relation.TRANSPOSED)
    if _fits(got, expected.mT.reshape(got.shape), error):
        return Pattern(Relation.TRANSPOSED_IN_MEMORY)
    return None


def _is_scaled_by_slice(got: Tensor, expected: Tensor, dim: int) -> bool:
    got = measures.real(got).movedim(dim, 0).flatten(1)
    expected = measures.real(expected).movedim(dim, 0).flatten(1)
    factors = (got * expected).sum(1, keepdim=True) / expected.square().sum(1, keepdim=True)
    return _fits(got, factors.nan_to_num() * expected, measures.distance(got, expected))


def _region(wrong: Tensor, expected: Tensor, indices: Sequence[Tensor]) -> Region | None:
    """The part of a tensor that is wrong, if it is only a part."""
    count = int(wrong.sum())
    if count == 0 or count > _NEARLY_ALL * int((wrong | (expected != 0)).sum()):
        return None
    scattered = Region(RegionKind.SCATTERED, count, wrong.numel())
    if count == 1:
        return scattered
    if any(_are_repeated_rows(wrong, index) for index in indices):
        return Region(RegionKind.REPEATED_ROWS)
    for dim in range(wrong.ndim):
        if at_end := _at_an_end(wrong, dim):
            return at_end
    if wrong.reshape(-1)[-count:].all():
        return Region(RegionKind.LAST_ELEMENTS, count)
    return scattered


def _are_repeated_rows(wrong: Tensor, index: Tensor) -> bool:
    """Whether the wrong rows are just those that `index` names more than once."""
    rows = wrong.reshape(len(wrong), -1).any(1)
    if not index.numel() or int(index.min()) < 0 or int(index.max()) >= len(rows):
        return False
    return torch.equal(rows, index.to(rows.device).reshape(-1).bincount(minlength=len(rows)) > 1)


def _at_an_end(wrong: Tensor, dim: int) -> Region | None:
    """The first or last few indices of a dim, as when a kernel forgets the remainder of a loop."""
    hit = wrong.movedim(dim, 0).reshape(wrong.shape[dim], -1).any(1)
    count = int(hit.sum())
    if 2 * count > len(hit):
        return None
    if hit[-count:].all():
        return Region(RegionKind.LAST_INDICES, count, len(hit), dim)
    if hit[:count].all():
        return Region(RegionKind.FIRST_INDICES, count, len(hit), dim)
    return None


def _factor_words(factor: float, shapes: Shapes) -> str:
    if round(factor, 4) == -1:
        return "has the wrong sign"
    if factor < 0:
        return f"has the wrong sign, and {_factor_words(-factor, shapes)}"
    size = max(factor, 1 / factor)
    direction = "large" if factor > 1 else "small"
    words = f"is {size:.{_decimals(size)}f} times too {direction}"
    reason = next(_sizes_that_explain(size, shapes), None)
    return f"{words}; {reason}" if reason else words


def _decimals(factor: float) -> int:
    """Enough that a factor above 1 never reads "1.00 times"."""
    if factor >= _TWO_DECIMALS_FROM:
        return 2
    return 4 if factor >= _FOUR_DECIMALS_FROM else 6


def _sizes_that_explain(factor: float, shapes: Shapes) -> Iterator[str]:
    """A forgotten mean, square root or Bessel's correction leaves a size in the factor. The likeliest comes first."""

    def is_factor(guess: float) -> bool:
        return abs(guess - factor) < _GOOD_FIT * (factor - 1)

    sizes = _named_sizes(shapes)
    for size, where in sizes:
        if is_factor(size):
            yield f"{size} is the size of {where}"
    if any(map(is_factor, _ROUND_FACTORS)):
        return
    for size, where in sizes:
        if is_factor(math.sqrt(size)):
            yield f"that is the square root of {size}, the size of {where}"
    for size, where in sizes:
        if is_factor(size / (size - 1)):
            yield f"that is n/(n-1) for n={size}, the size of {where}"


def _named_sizes(shapes: Shapes) -> list[tuple[int, str]]:
    """The size of each dim and then of each whole tensor, if above 1, with what it is the size of."""
    of_dims = [(size, f"dim {dim} of {name}") for name, shape in shapes for dim, size in enumerate(shape)]
    of_tensors = [(math.prod(shape), name) for name, shape in shapes if len(shape) > 1]
    return [(size, where) for size, where in of_dims + of_tensors if size > 1]
