"""Adaptive Simpson's rule for one row.

Each point gives the value as well as the gradient, so every panel knows its own error of completeness exactly.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

_FIRST_PANELS = 8
_NARROWEST = 2.0**-22
_MOST_POINTS = 4097
_FEW = 2048
"""With so few elements a point costs next to nothing, and one kink moves a larger share of them."""

INSIDE = 2.0**-24
"""The start is evaluated this far inside, since a baseline of zeros often lies on a kink."""


class Point(NamedTuple):
    """The target's value, its slope along the path, and each element's part of that slope."""

    value: float
    slope: float
    density: Tensor


@dataclass(eq=False)
class _Panel:
    """`blur` estimates the error of the attributions themselves, which may cancel in their sum."""

    start: float
    width: float
    error: float = 0.0
    blur: float = 0.0

    def positions(self, parts: int = 2) -> list[float]:
        return [self.start + self.width * index / parts for index in range(parts + 1)]


class Integral:
    """Asks for points until the attributions add up to the change of the target.

    Attributes:
        stuck: Why more points will not help, once that is so.
        evaluations: The points so far.
    """

    def __init__(self, real: float, base: float, eps: float, tolerance: float) -> None:
        self.real, self.base, self._eps, self._tolerance = real, base, eps, tolerance
        self.stuck: str | None = None
        self.evaluations = 0
        self._points: dict[float, Point] = {}
        self._panels = [_Panel(index / _FIRST_PANELS, 1 / _FIRST_PANELS) for index in range(_FIRST_PANELS)]
        self._splitting: list[tuple[_Panel, int]] = []
        self._progress: list[tuple[int, float]] = []
        self._size = 0.0
        self.wanted = sorted({position for panel in self._panels for position in panel.positions()})

    def take(self, points: list[Point]) -> None:
        """Take the `wanted` points, and choose the next."""
        self._points |= zip(self.wanted, points, strict=True)
        self.evaluations += len(points)
        care = 4 if points[0].density.numel() <= _FEW else 1
        fresh = [] if self._splitting else list(self._panels)
        for parent, parts in self._splitting:
            children = [_Panel(start, parent.width / parts) for start in parent.positions(parts)[:-1]]
            change = float((self._integral(children) - self._integral([parent])).abs().sum())
            for child in children:
                child.blur = care * change / parts**2 / 4
            self._panels.remove(parent)
            self._panels += children
            fresh += children
        for panel in fresh:
            a, m, b = (self._points[position] for position in panel.positions())
            panel.error = panel.width / 6 * (a.slope + 4 * m.slope + b.slope) - (b.value - a.value)
            if not self._splitting:
                panel.blur = care * panel.width / 48 * float((a.density - 2 * m.density + b.density).abs().sum())
        self._size = float(self.attributions().abs().sum())
        self._splitting = self._choose()
        self.wanted = [
            p for panel, parts in self._splitting for p in panel.positions(2 * parts) if p not in self._points
        ]

    def attributions(self) -> Tensor:
        """The integral of each element's density."""
        return self._integral(self._panels)

    @property
    def ends(self) -> tuple[float, float]:
        """The values with which the path begins and ends."""
        return self._points[0.0].value, self._points[1.0].value

    @property
    def scale(self) -> float:
        """The change of the target, or where that is mostly rounding, a floor."""
        return max(abs(self.real - self.base), self._floor)

    @property
    def _floor(self) -> float:
        return min(1600 * self._eps, 0.01) * max(abs(self.real), abs(self.base), self._size)

    def _integral(self, panels: list[_Panel]) -> Tensor:
        first = self._points[0.0].density
        total = torch.zeros_like(first)
        for panel in panels:
            for position, weight in zip(panel.positions(), (1, 4, 1), strict=True):
                total.add_(self._points[position].density, alpha=weight * panel.width / 6)
        return total

    def _choose(self) -> list[tuple[_Panel, int]]:
        errors = [panel.error for panel in self._panels]
        if not all(map(math.isfinite, [*errors, self.real, self.base])):
            return self._give_up("non-finite")
        offset = (self.ends[1] - self.ends[0]) - (self.real - self.base)
        budget = 0.95 * self._tolerance * self.scale
        if abs(offset) > budget:  # completeness is out of reach, but the integral is still worth having
            offset, budget = 0.0, self._tolerance * max(abs(self.ends[1] - self.ends[0]), self.scale)
        noise = 2 * self._eps * max(abs(self.real), abs(self.base))
        total, gross = abs(sum(errors) + offset), sum(max(abs(error) - noise, 0.0) for error in errors)
        blur, blur_budget = sum(panel.blur for panel in self._panels), max(self._tolerance, 16 * self._eps) * self._size
        # Errors that happen to cancel make the sum right, and not its parts.
        if total <= budget and gross <= max(budget, 2 * blur_budget) and blur <= blur_budget:
            return []
        self._progress.append((self.evaluations, gross))
        earlier = next(
            (before for count, before in reversed(self._progress) if 4 * count <= self.evaluations), math.inf
        )
        if self.evaluations > 128 and total > budget and gross > 0.7 * earlier and max(map(abs, errors)) < gross / 8:
            return self._give_up("gradient")
        if not gross and total > budget and self.evaluations > 64:
            return self._give_up("rounding")

        def badness(panel: _Panel) -> float:
            allowed = budget if total > budget else max(budget, 2 * blur_budget)
            return max(abs(panel.error) / (allowed or math.inf), panel.blur / (blur_budget or math.inf))

        # The worst panels, until what is left should fit. Splitting one takes about nine tenths of its error away.
        left, chosen = sum(map(badness, self._panels)), list[tuple[_Panel, int]]()
        for panel in sorted(self._panels, key=badness, reverse=True)[: (_MOST_POINTS - self.evaluations) // 6]:
            if panel.width <= _NARROWEST:
                if abs(panel.error) > budget / 2:
                    return self._give_up("jump")
            elif not chosen or (left > 1 and badness(panel) > badness(chosen[0][0]) / 30):
                chosen.append((panel, 4 if badness(panel) > 4 else 2))  # a round costs as much as six points
                left -= 0.9 * badness(panel)
        return chosen or self._give_up("budget")

    def _give_up(self, why: str) -> list[tuple[_Panel, int]]:
        self.stuck = why
        return []
