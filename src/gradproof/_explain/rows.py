"""Integrates all rows, a few at a time, so that each forward has many points."""

from dataclasses import dataclass

import torch
from torch import Tensor

from gradproof._explain import reasons
from gradproof._explain.path import IntegrationPath, PathEnds, PathPosition
from gradproof._explain.quadrature import AdaptiveIntegral
from gradproof._numerics import measures
from gradproof._overrides import announce
from gradproof._report import GradproofError

_JUST_INSIDE = 2.0**-24
"""The start is evaluated this far along the path, since a baseline of zeros often lies on a kink."""


@dataclass(frozen=True)
class RowIntegral:
    """The result for one class of one row. `attributions` is flat, with all moving tensors one after another."""

    row: int
    target: int
    attributions: Tensor
    value: float
    baseline_value: float
    delta: float
    evaluations: int
    reason: str | None


@dataclass(frozen=True)
class IntegratedRows:
    """The results for all rows.

    Attributes:
        results: By row, and within a row by class.
        leading_shape: `(rows,)`, or `(rows, classes)` where each class is explained.
        shapes: Of one row of each moving tensor.
        devices: Where each of those lives.
    """

    results: list[RowIntegral]
    leading_shape: tuple[int, ...]
    shapes: dict[str, torch.Size]
    devices: dict[str, torch.device]

    def attributions(self) -> dict[str, Tensor]:
        """For each moving tensor, those of all rows, with its own shape behind the leading one."""
        stacked = torch.stack([result.attributions for result in self.results])
        parts = stacked.split([shape.numel() for shape in self.shapes.values()], 1)
        return {
            name: part.reshape(*self.leading_shape, *shape).to(self.devices[name])
            for (name, shape), part in zip(self.shapes.items(), parts, strict=True)
        }


def integrate_rows(path: IntegrationPath, tolerance: float) -> IntegratedRows:
    """Integrate each wanted class of each row."""
    target = path.runner.target
    total = path.runner.inputs.rows
    results: list[RowIntegral] = []
    shapes: dict[str, torch.Size] = {}
    done = 0
    while done < total:
        announce(f"explaining row {done + 1} of {total}")
        ends = path.ends(done)
        if shapes and shapes != _row_shapes(ends):
            raise GradproofError("The layers' outputs have another shape for later rows. Explain one row at a time.")
        shapes = _row_shapes(ends)
        for classes in target.classes(ends.input_scores, ends.rows).T:
            results += _integrate_together(path, ends, classes, tolerance)
        done += len(ends.rows)
    results.sort(key=lambda result: result.row)
    leading_shape = (total, len(results) // total) if target.all_classes else (total,)
    devices = {name: tensor.device for name, tensor in ends.at_input.items()}
    return IntegratedRows(results, leading_shape, shapes, devices)


def _row_shapes(ends: PathEnds) -> dict[str, torch.Size]:
    return {name: tensor.shape[1:] for name, tensor in ends.at_input.items()}


def _integrate_together(path: IntegrationPath, ends: PathEnds, classes: Tensor, tolerance: float) -> list[RowIntegral]:
    """One class for each row of `ends`."""
    eps = max(measures.eps(tensor.dtype) for tensor in [ends.input_scores, *ends.at_input.values()])
    values = _scores_of(classes, ends.input_scores)
    baseline_values = _scores_of(classes, ends.baseline_scores)
    integrals = [
        AdaptiveIntegral(value, baseline_value, eps, tolerance)
        for value, baseline_value in zip(values, baseline_values, strict=True)
    ]
    while wanted := _wanted_positions(integrals):
        samples = iter(path.evaluate(ends, classes, wanted))
        for integral in integrals:
            if integral.wanted:
                integral.take([next(samples) for _ in integral.wanted])
    return [_result(integral, row, path, ends, classes) for row, integral in enumerate(integrals)]


def _scores_of(classes: Tensor, scores: Tensor) -> list[float]:
    return scores.cpu().gather(1, classes[:, None])[:, 0].tolist()


def _wanted_positions(integrals: list[AdaptiveIntegral]) -> list[PathPosition]:
    return [
        PathPosition(row, max(position, _JUST_INSIDE))
        for row, integral in enumerate(integrals)
        for position in integral.wanted
    ]


def _result(
    integral: AdaptiveIntegral, row: int, path: IntegrationPath, ends: PathEnds, classes: Tensor
) -> RowIntegral:
    """`row` counts within `ends`."""

    def value_at_exact_start() -> float:
        (sample,) = path.evaluate(ends, classes, [PathPosition(row, 0.0)])
        return sample.value

    attributions = integral.attributions()
    miss = abs(float(attributions.sum(dtype=torch.float64)) - (integral.value - integral.baseline_value))
    delta = miss / (integral.scale or miss) if miss else 0.0
    reason = None
    if not delta <= integral.tolerance:  # true of NaN too
        batching = path.batching
        incompleteness = reasons.diagnose(integral, value_at_exact_start, batching.whole_batch_only)
        has_tokens = any(not baseline.is_floating_point() for baseline in batching.baselines.values())
        reason = reasons.describe(incompleteness, has_tokens, batching.whole_batch_only)
    return RowIntegral(
        row=int(ends.rows[row]),
        target=int(classes[row]),
        attributions=attributions,
        value=integral.value,
        baseline_value=integral.baseline_value,
        delta=delta,
        evaluations=integral.evaluations,
        reason=reason,
    )
