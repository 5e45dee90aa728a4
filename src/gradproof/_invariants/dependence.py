"""Which outputs of a varied job depend on which of its inputs, found by changing each row or position in turn."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from gradproof._invariants import outcomes
from gradproof._invariants.inputs import Inputs, select
from gradproof._invariants.outcomes import Comparer, Outcome
from gradproof._invariants.output_axes import OutputAxes, unflattened
from gradproof._run.user_code import SubjectError

_MOST_PLACES = 32
_STRONG_SHARE = 0.2


@dataclass(frozen=True)
class Dependence:
    """For some `places` along an `axis`: `cells[i][j]` is how far output i moves when input j is changed.

    Attributes:
        leaks: The cells in which an output moves that should not, as (output, input).
    """

    axis: str
    places: list[int]
    cells: list[list[float]]
    leaks: list[tuple[int, int]]

    @property
    def main_leak(self) -> tuple[int, int]:
        """The first of the strong ones. Weaker ones are only passed on by later layers."""
        sizes = [self.cells[self.places.index(output)][self.places.index(source)] for output, source in self.leaks]
        return next(leak for leak, size in zip(self.leaks, sizes, strict=True) if size >= _STRONG_SHARE * max(sizes))

    def as_evidence(self) -> dict[str, Any]:
        """As plain data."""
        cells = [[float(f"{cell:.2g}") for cell in row] for row in self.cells]
        return {"axis": self.axis, "places": self.places, "cells": cells, "leaks": list(map(list, self.leaks))}


def measure(
    comparer: Comparer, outcome: Outcome, axis: str, may_depend: Callable[[int, int], bool]
) -> Dependence | None:
    """None where the output has no such axis."""
    job, name = outcome.trial.varied, outcome.worst.varied_name
    axes, inputs = comparer.layout.axes[outcome.worst.name], job.inputs
    row = (outcome.trial.varied_part.rows or [0])[0]
    if axes.batch is None or (axis == "position" and not axes.sequence):
        return None
    before = _by_place(outcome.varied.outputs[name], axes, inputs, axis, row)
    if len(before) != (inputs.rows if axis == "row" else inputs.length):  # as for `generate`
        return None
    places, typical = _shown(len(before), outcome, axis), outcomes.typical_size(before)
    columns = []
    for place in places:
        changed = inputs.with_other_data([place]) if axis == "row" else inputs.with_other_data([row], [place])
        try:
            after = _by_place(comparer.runner.run(replace(job, inputs=changed)).outputs[name], axes, inputs, axis, row)
        except SubjectError:
            return None
        errors = outcomes.element_errors(before, after, typical).reshape(len(before), -1).amax(1)
        columns.append(errors.where(errors > outcome.tolerance, 0)[places].tolist())
    cells = [list(line) for line in zip(*columns, strict=True)]
    judged = places if axis == "row" else [place for place in places if place in inputs.real_positions(row)]
    moved = [
        (output, source) for output in judged for source in places if cells[places.index(output)][places.index(source)]
    ]
    return Dependence(axis, places, cells, [cell for cell in moved if not may_depend(*cell)])


def _by_place(tensor: Tensor, axes: OutputAxes, inputs: Inputs, axis: str, row: int) -> Tensor:
    tensor = unflattened(tensor, axes, inputs)
    if axis == "row":
        return tensor.movedim(axes.batch or 0, 0)
    return select(tensor, axes.batch, [row]).movedim(axes.sequence[0], 0)


def _shown(count: int, outcome: Outcome, axis: str) -> list[int]:
    """All places, or those around the border of what was compared."""
    part = outcome.trial.varied_part
    compared = (part.rows if axis == "row" else part.positions) or [0]
    border = compared[0] or compared[-1]
    start = max(min(border - _MOST_PLACES // 2, count - _MOST_PLACES), 0)
    return list(range(start, min(start + _MOST_PLACES, count)))
