"""Finds a wrong element with finite differences alone.

A gap is linear in the direction. So the gap of one half of a direction gives that of the other half too, and following
the larger one leads to a single element.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from gradproof._gradients import directions
from gradproof._gradients.balance import Balance
from gradproof._gradients.point import Direction, Move, Variable
from gradproof._gradients.step_search import DirectionalProbe
from gradproof._numerics import measures

_PROBED_ONE_BY_ONE = 8


@dataclass(frozen=True)
class WrongElement:
    """One element of a gradient, as the backward has it and as finite differences do."""

    index: tuple[int, ...]
    got: complex
    expected: complex

    def evidence(self) -> dict[str, Any]:
        """The element as a finding lists it."""
        return {"index": list(self.index), "got": self.got, "expected": self.expected}


def masked(pattern: Tensor, start: int, stop: int) -> Tensor:
    """The pattern with zeros outside a range of row-major positions."""
    part = pattern.new_zeros(pattern.numel())
    part[start:stop] = pattern.reshape(-1)[start:stop]
    return part.view(pattern.shape)


def halve_to_element(pattern: Tensor, gap: float, gap_along: Callable[[Tensor], float]) -> tuple[int, float]:
    """The row-major position of an element with a large part in the `gap` along `pattern`, and that part."""
    start, stop = 0, pattern.numel()
    while stop - start > 1:
        middle = (start + stop) // 2
        left_gap = gap_along(masked(pattern, start, middle))
        right_gap = gap - left_gap
        if abs(left_gap) >= abs(right_gap):
            stop, gap = middle, left_gap
        else:
            start, gap = middle, right_gap
    return start, gap


def gaps_by_variable(balance: Balance, probe: DirectionalProbe, candidates: list[Variable]) -> dict[Variable, float]:
    """The gap that each candidate makes by itself. Many are first halved down to the few that make the most."""

    def gap_of(variables: list[Variable]) -> float:
        return _gap(balance, probe, {variable: probe.direction[variable] for variable in variables})

    moved = [variable for variable in candidates if variable in probe.direction] or list(probe.direction)
    while len(moved) > _PROBED_ONE_BY_ONE:
        middle = len(moved) // 2
        moved = max(moved[:middle], moved[middle:], key=lambda half: abs(gap_of(half)))
    return {variable: gap_of([variable]) for variable in moved}


def wrong_element(balance: Balance, probe: DirectionalProbe, variable: Variable, gap: float) -> WrongElement:
    """An element with a large part in the `gap` that a variable makes."""
    point = probe.point
    pattern, factor = probe.direction[variable].pattern, probe.direction[variable].factor
    position, _ = halve_to_element(pattern, gap, lambda part: _gap(balance, probe, {variable: Move(part, factor)}))
    index = measures.unravel(position, pattern.shape)

    expected: complex = 0.0
    for unit in directions.units(pattern):
        direction = directions.one_element(point, variable, index, unit)
        expected += unit * balance.measure(point, direction, probe.best.step).expected / direction[variable].factor
    gradient = point.gradient(variable)
    return WrongElement(index, 0.0 if gradient is None else gradient[index].item(), expected)


def _gap(balance: Balance, probe: DirectionalProbe, direction: Direction) -> float:
    """The gap along another direction, at the probe's point and step."""
    predicted = balance.predict(probe.point, direction)
    return balance.measure(probe.point, direction, probe.best.step, predicted).gap
