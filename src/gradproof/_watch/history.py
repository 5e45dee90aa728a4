"""The curves of a run, for the report's plots. However long the run, they keep a bounded number of points."""

import math
from typing import Any

from gradproof._watch import samples
from gradproof._watch.events import Update
from gradproof._watch.findings import Findings

_MOST_POINTS = 256
_MOST_DETAILED_POINTS = 64


class _Curve:
    """Once it is full it drops every other point, and from then on takes half as many."""

    def __init__(self, most: int) -> None:
        self.points: dict[int, dict[str, Any]] = {}
        self._most = most
        self._spacing = 1

    def at(self, step: int) -> dict[str, Any]:
        """The point of a step, to be filled in. One that is not kept gets a dict that nobody reads."""
        if step not in self.points:
            if self.points and step - next(reversed(self.points)) < self._spacing:
                return {}
            if len(self.points) >= self._most:
                self._thin(step)
            self.points[step] = {}
        return self.points[step]

    def _thin(self, last: int) -> None:
        self._spacing = max(self._spacing * 2, 2 * last // self._most)
        kept: dict[int, dict[str, Any]] = {}
        for step, point in self.points.items():
            if not kept or step - next(reversed(kept)) >= self._spacing:
                kept[step] = point
        self.points = kept


class History:
    """The loss and the rate of any step, and the gradient norm and update ratios of looks."""

    def __init__(self, findings: Findings) -> None:
        self._findings = findings
        self._losses = _Curve(_MOST_POINTS)
        self._rates = _Curve(_MOST_POINTS)
        self._detailed = _Curve(_MOST_DETAILED_POINTS)

    def add_loss(self, step: int, loss: float) -> None:
        """The losses of a step's backwards add up, as those of micro-batches are meant to."""
        point = self._losses.at(step)
        point["loss"] = point.get("loss", 0.0) + loss

    def add_update(self, step: int, update: Update) -> None:
        """With several optimizers, the rate is the first one's and the norm is of all gradients."""
        if rates := [rate for rate in update.rates if rate is not None]:
            self._rates.at(step).setdefault("rate", max(rates))
        if update.moves and not update.skipped:
            point = self._detailed.at(step)
            norms = [point.get("gradient_norm", 0.0), *(move.gradient_norm for move in update.moves)]
            point["gradient_norm"] = math.hypot(*norms)
            point.setdefault("updates", {}).update(self._ratios(update))

    def _ratios(self, update: Update) -> dict[str, float]:
        """For each layer, the norm of its change over its own norm, as its samples estimate them."""
        squares: dict[str, list[float]] = {}
        for move in update.moves:
            if move.before is not None and move.after is not None and move.has_gradient:
                layer = self._findings.words(move.weight.model, move.weight.name.rpartition(".")[0] or move.weight.name)
                sums, size = squares.setdefault(layer, [0.0, 0.0]), move.weight.tensor.numel()
                sums[0] += size * samples.rms(move.after - move.before) ** 2
                sums[1] += size * samples.rms(move.before) ** 2
        return {layer: math.sqrt(change / size) for layer, (change, size) in squares.items() if size}

    def points(self) -> list[dict[str, Any]]:
        """As `Report.history` has them."""
        merged: dict[int, dict[str, Any]] = {}
        for curve in (self._losses, self._rates, self._detailed):
            for step, point in curve.points.items():
                merged.setdefault(step, {"step": step}).update(point)
        return [merged[step] for step in sorted(merged)]
