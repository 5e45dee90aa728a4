"""Integrates a few rows together."""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from gradproof._explain import quadrature, reasons
from gradproof._explain.path import Ends, Path
from gradproof._numerics import measures


@dataclass
class Row:
    """One class of one row."""

    attributions: Tensor
    target: int
    value: float
    baseline_value: float
    delta: float
    evaluations: int
    reason: str | None


def integrate(path: Path, ends: Ends, classes: Tensor, tolerance: float) -> list[Row]:
    """Refine some rows together, so that each forward has many points."""
    real, base = (
        scores.cpu().gather(1, classes[:, None])[:, 0].tolist() for scores in (ends.real_scores, ends.base_scores)
    )
    eps = max(measures.eps(tensor.dtype) for tensor in [ends.real_scores, *ends.real.values()])
    integrals = [quadrature.Integral(*values, eps, tolerance) for values in zip(real, base, strict=True)]
    while requests := [(row, position) for row, each in enumerate(integrals) for position in each.wanted]:
        inside = [(row, max(position, quadrature.INSIDE)) for row, position in requests]
        points = iter(path.evaluate(ends, classes, inside))
        for integral in [each for each in integrals if each.wanted]:
            integral.take([next(points) for _ in integral.wanted])
    found = []
    for row, integral in enumerate(integrals):
        attributions = integral.attributions()
        error = abs(float(attributions.sum(dtype=torch.float64)) - (integral.real - integral.base))
        delta = error / (integral.scale or error) if error else 0.0
        reason = None
        if not delta <= tolerance:
            reason = reasons.why(integral, tolerance, eps, functools.partial(_start, path, ends, classes, row), path)
        found.append(
            Row(attributions, int(classes[row]), integral.real, integral.base, delta, integral.evaluations, reason)
        )
    return found


def _start(path: Path, ends: Ends, classes: Tensor, row: int) -> float:
    return path.evaluate(ends, classes, [(row, 0.0)])[0].value
