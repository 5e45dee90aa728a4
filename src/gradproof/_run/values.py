"""A tensor as a run knows it: whole, as a sketch, or only by its norm. Its data load when they are needed."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

import torch
from torch import Tensor

from gradproof._numerics import measures
from gradproof._run import sketch


class Kept(Enum):
    """How much of a tensor is known. Only the norm is left of sketches that could not be joined."""

    WHOLE = auto()
    SKETCH = auto()
    NORM = auto()


class Statistics(NamedTuple):
    """What is known of a tensor without its data.

    Attributes:
        digest: Changes with the tensor's bits.
        norm: Of its values after `sketch.cleaned`, which takes out masks, NaN and infinity.
        non_finite: How many elements are NaN or +inf. -inf is usually a mask, and does not count.
    """

    digest: str
    norm: float
    non_finite: int = 0


@dataclass
class ShardPlace:
    """Where a rank's tensor lies within a DTensor of `shape`.

    Attributes:
        term: If the ranks hold terms of a sum, the number of this one from 1.
        divisor: What that sum is divided by.
    """

    shape: list[int]
    start: list[int]
    term: int = 0
    divisor: int = 1


class Holder(NamedTuple):
    """The ranks that hold one part of a joined tensor, where that part starts, and its values."""

    ranks: list[int]
    start: list[int]
    value: "Value"


def _no_data() -> Tensor:
    raise LookupError("The data of this tensor were not kept.")


@dataclass(eq=False)
class Value:
    """One tensor of a run.

    Attributes:
        load: Gives the tensor, or else its sketch. A complex tensor may come as pairs of reals.
        known: Its statistics. Left out, they are computed on first use.
        place: For a shard of a DTensor, or a tensor that came out of one.
        cuts: The ways in which the ranks may have split it, the likeliest first: for the model-parallel ranks and the
            data-parallel ones, the dim counted from 1, or 0 for none. Its sketch has a part for each.
        holders: For a tensor that was joined from ranks, its parts.
        copies: If ranks that should hold the same values do not, each version of it, this one too.
        unreduced: It is the sum of plain tensors that the model-parallel ranks hold.
    """

    dtype: torch.dtype
    shape: list[int]
    load: Callable[[], Tensor] = _no_data
    known: Statistics | None = None
    kept: Kept = Kept.WHOLE
    place: ShardPlace | None = None
    cuts: list[list[int]] = field(default_factory=list)
    holders: list[Holder] = field(default_factory=list)
    copies: "list[Value]" = field(default_factory=list)
    unreduced: bool = False

    @classmethod
    def of(cls, tensor: Tensor) -> "Value":
        """A tensor that stays in memory."""
        return cls(tensor.dtype, list(tensor.shape), tensor.detach)

    @classmethod
    def loaded_by(cls, load: Callable[[], Tensor]) -> "Value":
        """A tensor that is described now, and loaded again when its elements are needed."""
        tensor = load()
        return cls(tensor.dtype, list(tensor.shape), load, _statistics(tensor))

    @classmethod
    def norm_only(cls, dtype: torch.dtype, shape: list[int], norm: float, non_finite: int) -> "Value":
        """A tensor of which nothing else is known."""
        return cls(dtype, shape, known=Statistics("", norm, non_finite), kept=Kept.NORM)

    @property
    def statistics(self) -> Statistics:
        """Its digest, its norm and its count of NaN."""
        if self.known is None:
            self.known = _statistics(self.load())
        return self.known

    @property
    def digest(self) -> str:
        """See `Statistics`."""
        return self.statistics.digest

    @property
    def norm(self) -> float:
        """See `Statistics`."""
        return self.statistics.norm

    @property
    def non_finite(self) -> int:
        """See `Statistics`."""
        return self.statistics.non_finite

    @property
    def whole(self) -> bool:
        """Whether all its elements were kept."""
        return self.kept is Kept.WHOLE

    @property
    def has_data(self) -> bool:
        """Whether more than its norm is known."""
        return self.kept is not Kept.NORM

    @property
    def count(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def full_shape(self) -> list[int]:
        """The shape of the DTensor that it is a part of, or else its own."""
        return self.place.shape if self.place else self.shape

    @property
    def rms(self) -> float:
        """The root mean square."""
        return self.norm / math.sqrt(max(self.count, 1))

    @property
    def is_float(self) -> bool:
        """Whether it can carry a gradient."""
        return measures.is_float(self.dtype)

    @property
    def eps(self) -> float:
        """The precision of its dtype; 0 for integers."""
        return measures.eps(self.dtype) if self.is_float else 0.0

    @property
    def form(self) -> tuple[tuple[int, ...], bool, bool]:
        """What two tensors must share to be compared: the shape, and being integer, real or complex."""
        return tuple(self.shape), self.is_float, self.dtype.is_complex

    @functools.cached_property
    def samples(self) -> Tensor:
        """The few elements that a sketch keeps too, in float64. They are a cheap way to tell tensors apart."""
        if self.whole:
            return sketch.sample(sketch.packed(self.load())).cpu().double()
        return self.load()[sketch.PROJECTED :].double()

    def read(self) -> Tensor:
        """The elements as real numbers in row-major order on the CPU, or else the sketch."""
        return sketch.packed(self.load()).cpu()

    def tensor(self) -> Tensor:
        """The elements of a whole value. They are not a copy, so do not change them."""
        data = self.load()
        return torch.view_as_complex(data) if self.dtype.is_complex and not data.is_complex() else data

    def rearranged(self, shape: list[int], change: Callable[[Tensor], Tensor]) -> "Value":
        """The same elements in another order, such as a transpose. A sketch cannot follow, so only its norm is left."""
        if not self.whole:
            return Value.norm_only(self.dtype, shape, self.norm, self.non_finite)
        return Value(self.dtype, shape, lambda: change(self.tensor()))


def _statistics(tensor: Tensor) -> Statistics:
    summary = sketch.summarise(sketch.packed(tensor), sketched=False)
    return Statistics(summary.digest, summary.norm, summary.bad)
