"""How a layer's weights are wrong. Each guess is put to the reference, and counts if it reproduces the error."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum

import torch
from torch import Tensor

from gradproof._compare.discrepancy import FixedWords
from gradproof._compare.steered import weights
from gradproof._compare.steered.blame import Fault
from gradproof._compare.steered.sides import Sides
from gradproof._compare.steered.state import State
from gradproof._numerics import measures, patterns
from gradproof._numerics.patterns import Pattern
from gradproof._numerics.tolerances import shipped as rules

_MOST_LAYOUTS = 6
_FEWEST_ROWS = 6
"""A fit for each channel explains anything in fewer rows."""

_MOST_CHANNELS = 4096
_CLIPPED_AT = (0.75, 0.5, 0.25, 0.1)


class Slip(Enum):
    """A way to get quantised or copied weights wrong, with its word for `evidence["how"]` and its sentence."""

    TRANSPOSED = "reordered", "The weight is transposed. It is square, so its shape fits either way."
    NEIGHBOURS = (
        "reordered",
        "Neighbouring weights are swapped, as when the halves of a byte are read in the other order.",
    )
    HALVES = "reordered", "The weights are interleaved in another order than they were packed in."
    CHANNELS = "reordered", "The output channels are in another order."
    WRONG_AXIS = "wrong axis", "The weights are scaled on the wrong axis: columns have the scales of rows."
    SCALES = "scaled", "Its output channels are scaled by wrong factors. Check the scales, their order and their axis."
    CLIPPED = "clipped", "The largest weights are clipped. Take the scales from the weights' own range."
    ZERO_POINT = "offset", "The weights are offset, as when the zero point is lost or has the wrong sign."
    BIAS = "offset", "Its output channels are offset by constants. Check the bias and the zero point of the input."

    def describe(self) -> str:
        """The sentence."""
        return str(self.value[1])

    @property
    def how(self) -> str:
        """The word."""
        return str(self.value[0])


class Misplaced(FixedWords):
    """A weight has the right values in the wrong places, and still the right shape."""

    TRANSPOSED = "is transposed"
    FLIPPED = "is flipped in space"


@dataclass(frozen=True)
class ChangedWeight:
    """The candidate's `stored` tensor stands for the reference's weight `name`, and differs from it."""

    name: str
    stored: str
    pattern: "Pattern | Misplaced"


class Guesser:
    """Tries other weights in the reference, for one fault."""

    def __init__(self, sides: Sides, state: State, fault: Fault) -> None:
        self._sides = sides
        self._fault = fault
        self._fed = sides.fed(state.matches)
        self._expected = measures.finite(fault.values.reference).double()
        self._error = measures.finite(fault.values.candidate).double() - self._expected

    def changed_weights(self) -> list[ChangedWeight]:
        """The candidate's own tensors, if the reference computes the candidate's result with them."""
        spare = weights.without_counterpart(self._sides, self._fault.judgement.segments)
        options = {name: weights.nearest(weight, spare.candidate) for name, weight in spare.reference.items()}
        options = {name: each for name, each in options.items() if each}
        for attempt in range(min(_MOST_LAYOUTS, max(map(len, options.values()), default=0))):
            chosen = {name: each[min(attempt, len(each) - 1)] for name, each in options.items()}
            tensors = {name: each.layout.apply(spare.candidate[each.value]) for name, each in chosen.items()}
            if self._explains(measures.distance(self._effect(tensors), self._error)):
                return [
                    ChangedWeight(name, chosen[name].value, patterns.find(each.cpu(), spare.reference[name].cpu(), ()))
                    for name, each in tensors.items()
                ]
        return []

    def misplacement(self, name: str) -> Misplaced | None:
        """How the candidate uses a weight whose values it has."""
        weight = self._sides.reference.stored[name].detach()
        options = [(Misplaced.TRANSPOSED, weight.transpose(*dims)) for dims in ((0, 1), (-2, -1))[: weight.ndim - 1]]
        options += [(Misplaced.FLIPPED, weight.flip(list(range(2, weight.ndim))))] if weight.ndim > 2 else []
        effects = ((how, self._effect({name: each})) for how, each in options if each.shape == weight.shape)
        return next((how for how, effect in effects if self._explains(measures.distance(effect, self._error))), None)

    def is_saturated(self) -> bool:
        """Whether the candidate's result is the right one, cut off at its own extremes."""
        got = self._expected + self._error
        return self._explains(measures.distance(self._expected.clamp(got.min(), got.max()), got))

    def slip(self, name: str) -> Slip | None:
        """The simplest slip in one weight that explains the error about as well as any does."""
        weight = self._sides.reference.stored[name].detach().float()
        left = [(slip, self._left_by(self._effect({name: other}))) for slip, other in _variants(weight)]
        left = [*sorted(left, key=lambda each: each[1])[:1], *self._by_channel(name, weight)]
        fitting = [(slip, rest) for slip, rest in left if self._explains(rest)]
        least = min((rest for _, rest in fitting), default=0.0)
        return next((slip for slip, rest in fitting if rest * rules.IMPROVED <= least), None)

    def _by_channel(self, name: str, weight: Tensor) -> Iterator[tuple[Slip, float]]:
        """Slips with a number for each output channel, the simplest first."""
        sizes = self._error.shape
        dims = [dim for dim in (-1, 1)[: len(sizes) - 1] if sizes[dim] in weight.shape[:2]]
        if not dims or self._error.numel() < _FEWEST_ROWS * sizes[dims[0]]:
            return
        shifted = self._effect({name: weight + weight.abs().max()})
        for dim in dims if weight.ndim < 3 else dims[::-1]:
            error, expected, shift = (
                each.movedim(dim, -1).flatten(0, -2) for each in (self._error, self._expected, shifted)
            )
            yield Slip.BIAS, measures.norm(error - error.mean(0))
            yield Slip.ZERO_POINT, _left_by_channel(error, shift)
            yield Slip.SCALES, _left_by_channel(error, expected)
            if error.shape[1] <= _MOST_CHANNELS:
                got, ours = (each - each.mean(0) for each in (expected + error, expected))
                yield Slip.CHANNELS, measures.norm(torch.cdist(got.T, ours.T).amin(1))

    def _effect(self, other_weights: dict[str, Tensor]) -> Tensor:
        """What these weights change in the reference's result."""
        point = self._fault.point
        found = self._sides.steer(
            self._fed | {name: each.contiguous() for name, each in other_weights.items()}, [point]
        )
        result = measures.finite(found[point]).double() if point in found else self._expected
        if any(math.isinf(each.clip_error) for each in self._fault.judgement.roundings):  # its result saturates
            got = self._expected + self._error
            result = result.clamp(got.min(), got.max())
        return result - self._expected

    def _left_by(self, effect: Tensor) -> float:
        factor = max(patterns.best_factor(self._error, effect), 0.0)
        return measures.distance(self._error, factor * effect)

    def _explains(self, left: float) -> bool:
        size = measures.norm(self._error)
        noise = self._fault.judgement.honest * measures.norm(self._expected)
        return left <= math.hypot(rules.EXPLAINED * size, noise) and left < size


def _left_by_channel(error: Tensor, basis: Tensor) -> float:
    """What is left of each column after its best multiple of the basis's column, and a constant."""
    error, basis = error - error.mean(0), basis - basis.mean(0)
    factors = measures.finite((error * basis).sum(0) / basis.square().sum(0))
    return measures.norm(error - factors * basis)


def _variants(weight: Tensor) -> Iterator[tuple[Slip, Tensor]]:
    matrix = weight.flatten(1)
    for slip, other in _variants_of_rows(matrix):
        yield slip, other.reshape(weight.shape)
    for slip, other in _variants_of_rows(matrix.T):
        yield slip, other.T.reshape(weight.shape)
    peak = weight.abs().max()
    for share in _CLIPPED_AT:
        yield Slip.CLIPPED, weight.clamp(-share * peak, share * peak)


def _variants_of_rows(rows: Tensor) -> Iterator[tuple[Slip, Tensor]]:
    """For a matrix whose rows each have a scale, and are packed along their length."""
    count, length = rows.shape
    peaks = rows.abs().amax(1, keepdim=True).clamp(min=torch.finfo(rows.dtype).tiny)
    if length % 2 == 0:
        yield Slip.NEIGHBOURS, rows.reshape(count, -1, 2).flip(2).flatten(1)
        yield Slip.HALVES, rows.reshape(count, -1, 2).mT.flatten(1)
        yield Slip.HALVES, rows.reshape(count, 2, -1).mT.flatten(1)
    if count == length:
        yield Slip.TRANSPOSED, rows.T
        yield Slip.WRONG_AXIS, (rows / peaks.T).clamp(-1, 1) * peaks
        yield Slip.WRONG_AXIS, rows / peaks * peaks.T
    for share in _CLIPPED_AT[:2]:
        yield Slip.CLIPPED, rows.clamp(-share * peaks, share * peaks)
