"""What the earlier steps of two runs have shown."""

import copy
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from gradproof._compare.alignment import CallPair
from gradproof._compare.discrepancy import Discrepancy
from gradproof._compare.roles import Both
from gradproof._numerics.tolerances.drift import UNBELIEVABLE
from gradproof._run.model import Call


class WeightState(NamedTuple):
    """A pair of weights at some moment: their digests, and the norm of their difference."""

    digests: Both[str]
    error: float


class _Crossings(NamedTuple):
    chance: float
    first: Discrepancy


@dataclass
class History:
    """What carries over from step to step. Its size does not grow with their number.

    Attributes:
        last_step: The number of the last step that was compared.
        same_bits: Every tensor so far had the same bits in both runs.
        weights: By name, how that step left each weight.
        gradient_errors: By weight, the largest relative error of its gradient so far.
        inherited: By site, the error that reached it in the last step.
        output_error: That of the model's output in the last step.
    """

    last_step: int | None = None
    same_bits: bool = True
    weights: dict[str, WeightState] = field(default_factory=dict)
    gradient_errors: dict[str, float] = field(default_factory=dict)
    inherited: dict[str | None, float] = field(default_factory=dict)
    output_error: float = 0.0
    _peaks: dict[Hashable, float] = field(default_factory=dict)
    _crossings: dict[Hashable, _Crossings] = field(default_factory=dict)

    def copy(self) -> "History":
        """One that an attempt at a step may change."""
        return History(**{name: copy.copy(value) for name, value in vars(self).items()})

    def peak(self, key: Hashable, size: float = 0.0) -> float:
        """The largest size that something has had so far, this one included."""
        self._peaks[key] = max(self._peaks.get(key, 0.0), size)
        return self._peaks[key]

    def gradient_error(self, name: str, error: float = 0.0) -> float:
        """The largest error that a weight's gradient has had so far, this one included."""
        self.gradient_errors[name] = max(self.gradient_errors.get(name, 0.0), error)
        return self.gradient_errors[name]

    def count_crossing(self, key: Hashable, chance: float, found: Discrepancy) -> Discrepancy | None:
        """Rounding may explain a difference, with some `chance`, by an element that crossed a kink or a jump.

        Once is always believed. If it happens too often in one place, this returns the first time as a fault.
        """
        if key not in self._crossings:
            self._crossings[key] = _Crossings(chance, _without_tensors(found))
            return None
        before, first = self._crossings[key]
        self._crossings[key] = _Crossings(before * chance, first)
        return first if before < 1 and before * chance < UNBELIEVABLE else None


def _without_tensors(found: Discrepancy) -> Discrepancy:
    """Its pair would keep a whole step in memory, and only the names of the sites are needed."""
    if found.pair is None:
        return found
    bare = CallPair.of(found.pair.calls.map(lambda call: Call(call.site)))
    return replace(found, pair=replace(bare, outside=found.pair.outside))
