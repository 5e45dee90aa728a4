"""Adaptive Simpson's rule for one row.

The path from 0 to 1 is cut into *panels*, and each is integrated from its two ends and its middle. Each sample has the
target's value as well as its gradient. So the error of a panel is known exactly: it is the integral of the slope, minus
the change of the value. The worst panels are split until the errors fit the tolerance.
"""

import math
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

import torch
from torch import Tensor

from gradproof._numerics.tolerances import attributions as tolerances
from gradproof._numerics.tolerances import rounding_of_difference

_FIRST_PANELS = 8
_NARROWEST_PANEL = 2.0**-22
"""float32 could hardly tell the positions within a narrower one apart."""

_MOST_POINTS = 4097
_POINTS_PER_SPLIT = 6
"""Splitting a panel in four takes six new points."""

_AIM = 0.95
"""The share of the tolerance to aim for, since the final sum is rounded in another order than the panels' errors."""

_POINTS_TO_BLAME_GRADIENT = 128
_POINTS_TO_BLAME_ROUNDING = 64

_FEW_ELEMENTS = 2048
_CAUTION_WITH_FEW_ELEMENTS = 4
"""With few elements a point costs next to nothing, and one kink moves a larger share of them. So the estimated error of
the attributions counts this many times."""

_REMOVED_BY_SPLIT = 0.9
"""About this share of a panel's error goes away when it is split."""

_WORTH_SPLITTING = 30
"""A panel that is this many times better than the worst waits for a later round."""

_SPLIT_IN_FOUR = 4
"""A panel this many times over the budget is split in four at once, since a round costs as much as six points."""


class PathSample(NamedTuple):
    """The target's value at one position, its slope along the path, and each element's part of that slope."""

    value: float
    slope: float
    integrand: Tensor


class Obstacle(Enum):
    """Why more points will not help."""

    NOT_FINITE = auto()
    WRONG_GRADIENT = auto()
    JUMP = auto()
    ROUNDING = auto()
    OUT_OF_POINTS = auto()


@dataclass(eq=False)
class _Panel:
    """A stretch of the path.

    Attributes:
        error: The exact error of the sum of its attributions.
        attribution_error: An estimate of the errors of the single attributions, which may cancel in that sum.
    """

    start: float
    width: float
    error: float = 0.0
    attribution_error: float = 0.0

    def positions(self, parts: int = 2) -> list[float]:
        """The ends of so many equal parts. Those of two are what Simpson's rule needs."""
        return [self.start + self.width * index / parts for index in range(parts + 1)]


class _PanelSplit(NamedTuple):
    panel: _Panel
    parts: int


@dataclass(frozen=True)
class _PanelErrors:
    """The errors of all panels together, and what is allowed.

    Attributes:
        net: By how much the attributions miss the change of the target. It is held to `budget`.
        gross: The same if no panel's error cancelled another's, and without what rounding explains.
        attribution_error: The estimate for the single attributions. It is held to `attribution_budget`.
    """

    net: float
    gross: float
    budget: float
    attribution_error: float
    attribution_budget: float

    @property
    def gross_budget(self) -> float:
        """Errors that happen to cancel make the sum right and not its parts, so the parts' budget applies."""
        return max(self.budget, 2 * self.attribution_budget)

    @property
    def sum_fits(self) -> bool:
        return self.net <= self.budget

    @property
    def all_fit(self) -> bool:
        return self.sum_fits and self.gross <= self.gross_budget and self.attribution_error <= self.attribution_budget

    def share_of_budget(self, panel: _Panel) -> float:
        """How much of a budget one panel takes by itself, by whichever of its two errors takes more."""
        allowed = self.gross_budget if self.sum_fits else self.budget
        return max(
            abs(panel.error) / (allowed or math.inf), panel.attribution_error / (self.attribution_budget or math.inf)
        )


class AdaptiveIntegral:
    """Asks for samples until the attributions add up to `value - baseline_value`.

    Evaluate the `wanted` positions and pass them to `take`, until none is wanted. The caller does the evaluating, so
    that it can put the positions of many rows into one forward.

    Attributes:
        obstacle: Why more points will not help, once that is so.
        evaluations: The points so far.
    """

    def __init__(self, value: float, baseline_value: float, eps: float, tolerance: float) -> None:
        self.value = value
        self.baseline_value = baseline_value
        self.eps = eps
        self.tolerance = tolerance
        self.obstacle: Obstacle | None = None
        self.evaluations = 0
        self._samples: dict[float, PathSample] = {}
        self._panels = [_Panel(index / _FIRST_PANELS, 1 / _FIRST_PANELS) for index in range(_FIRST_PANELS)]
        self._splits: list[_PanelSplit] = []
        self._gross_error_after: dict[int, float] = {}  # by the number of evaluations
        self._attribution_size = 0.0
        self.wanted = sorted({position for panel in self._panels for position in panel.positions()})

    def take(self, samples: list[PathSample]) -> None:
        """Take the samples at the `wanted` positions, and choose the next."""
        self._samples |= zip(self.wanted, samples, strict=True)
        self.evaluations += len(samples)
        caution = _CAUTION_WITH_FEW_ELEMENTS if samples[0].integrand.numel() <= _FEW_ELEMENTS else 1
        if self._splits:
            for split in self._splits:
                self._apply(split, caution)
        else:
            self._measure_first_panels(caution)
        self._attribution_size = float(self.attributions().abs().sum())
        self._splits = self._next_splits()
        needed = (position for split in self._splits for position in split.panel.positions(2 * split.parts))
        self.wanted = [position for position in needed if position not in self._samples]

    def attributions(self) -> Tensor:
        """The integral of each element."""
        return self._integral(self._panels)

    @property
    def start_value(self) -> float:
        """The target at the start of the path. It is `baseline_value` if all that matters to the target moves."""
        return self._samples[0.0].value

    @property
    def stop_value(self) -> float:
        """The target at the end of the path. It is `value` if the model gives the same result again."""
        return self._samples[1.0].value

    @property
    def value_size(self) -> float:
        """The magnitude of the target, on which its rounding depends."""
        return max(abs(self.value), abs(self.baseline_value))

    @property
    def scale(self) -> float:
        """What the tolerance is a share of: the change of the target, or where that is mostly rounding, a floor."""
        floor = tolerances.smallest_change(self.eps, max(self.value_size, self._attribution_size))
        return max(abs(self.value - self.baseline_value), floor)

    def _integral(self, panels: list[_Panel]) -> Tensor:
        total = torch.zeros_like(self._samples[0.0].integrand)
        for panel in panels:
            for position, weight in zip(panel.positions(), (1, 4, 1), strict=True):
                total.add_(self._samples[position].integrand, alpha=weight * panel.width / 6)
        return total

    def _error(self, panel: _Panel) -> float:
        start, middle, stop = (self._samples[position] for position in panel.positions())
        return panel.width / 6 * (start.slope + 4 * middle.slope + stop.slope) - (stop.value - start.value)

    def _measure_first_panels(self, caution: int) -> None:
        """No coarser result exists yet to compare with, so the curvature tells the error of the attributions."""
        for panel in self._panels:
            start, middle, stop = (self._samples[position].integrand for position in panel.positions())
            second_difference = float((start - 2 * middle + stop).abs().sum())
            panel.error = self._error(panel)
            # A quarter of the distance between Simpson's rule and the trapezoid rule on the same three points.
            panel.attribution_error = caution * panel.width / 48 * second_difference

    def _apply(self, split: _PanelSplit, caution: int) -> None:
        """Replace a panel with its parts. How much that changes the attributions tells what error is left."""
        parent, parts = split
        children = [_Panel(start, parent.width / parts) for start in parent.positions(parts)[:-1]]
        change = float((self._integral(children) - self._integral([parent])).abs().sum())
        for child in children:
            child.error = self._error(child)
            # At a kink the error shrinks only with the width, and the children share what is left. As for the first
            # panels, a quarter of that is counted.
            child.attribution_error = caution * change / parts**2 / 4
        self._panels.remove(parent)
        self._panels += children

    def _next_splits(self) -> list[_PanelSplit]:
        """None once the integral is good enough, or has met an obstacle."""
        if not all(map(math.isfinite, [self.value, self.baseline_value, *(panel.error for panel in self._panels)])):
            return self._give_up(Obstacle.NOT_FINITE)
        errors = self._total_errors()
        if errors.all_fit:
            return []
        self._gross_error_after[self.evaluations] = errors.gross
        if not errors.sum_fits:
            if self.evaluations > _POINTS_TO_BLAME_GRADIENT and self._has_stalled(errors.gross):
                return self._give_up(Obstacle.WRONG_GRADIENT)
            if self.evaluations > _POINTS_TO_BLAME_ROUNDING and not errors.gross:
                return self._give_up(Obstacle.ROUNDING)
        return self._split_worst(errors)

    def _total_errors(self) -> _PanelErrors:
        change_on_path = self.stop_value - self.start_value
        missed_by_path = change_on_path - (self.value - self.baseline_value)
        budget = _AIM * self.tolerance * self.scale
        if abs(missed_by_path) > budget:  # completeness is out of reach, but the integral is still worth having
            missed_by_path = 0.0
            budget = self.tolerance * max(abs(change_on_path), self.scale)
        noise = rounding_of_difference(self.eps, self.value_size)  # no splitting can remove that
        return _PanelErrors(
            net=abs(sum(panel.error for panel in self._panels) + missed_by_path),
            gross=sum(max(abs(panel.error) - noise, 0.0) for panel in self._panels),
            budget=budget,
            attribution_error=sum(panel.attribution_error for panel in self._panels),
            attribution_budget=tolerances.attribution_budget(self.tolerance, self.eps, self._attribution_size),
        )

    def _has_stalled(self, gross_error: float) -> bool:
        """Compares with the last round that had at most a quarter of the points."""
        earlier = [error for count, error in self._gross_error_after.items() if 4 * count <= self.evaluations]
        worst_panel = max(abs(panel.error) for panel in self._panels)
        return bool(earlier) and tolerances.has_stalled(gross_error, earlier[-1], worst_panel)

    def _split_worst(self, errors: _PanelErrors) -> list[_PanelSplit]:
        """The worst panels, until what is left should fit the budget."""
        shares = {panel: errors.share_of_budget(panel) for panel in self._panels}
        affordable = (_MOST_POINTS - self.evaluations) // _POINTS_PER_SPLIT
        left = sum(shares.values())
        splits: list[_PanelSplit] = []
        for panel in sorted(shares, key=shares.__getitem__, reverse=True)[:affordable]:
            share = shares[panel]
            if panel.width <= _NARROWEST_PANEL:
                if abs(panel.error) > errors.budget / 2:
                    return self._give_up(Obstacle.JUMP)
            elif not splits or (left > 1 and share > shares[splits[0].panel] / _WORTH_SPLITTING):
                splits.append(_PanelSplit(panel, parts=4 if share > _SPLIT_IN_FOUR else 2))
                left -= _REMOVED_BY_SPLIT * share
        return splits or self._give_up(Obstacle.OUT_OF_POINTS)

    def _give_up(self, obstacle: Obstacle) -> list[_PanelSplit]:
        self.obstacle = obstacle
        return []
