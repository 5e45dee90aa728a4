"""The whole Jacobian: each row from a real backward, each column from a finite difference.

That alone cannot tell a kink from a fault, nor say where a fault is. So the rows that differ then get the full check.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from gradproof._gradients import directions, kernels, stages
from gradproof._gradients.balance import SHADOW_EPS, Balance
from gradproof._gradients.waivers import Waivers
from gradproof._numerics import measures
from gradproof._numerics.tolerances import gradients as tolerances
from gradproof._overrides import announce
from gradproof._report import GradproofError, ReportBuilder
from gradproof._run.subject import Subject
from gradproof._shadow.recording import Recording

MAX_ENTRIES = 2**25
MAX_OPERATORS = 5_000_000

_SHADOW_STEP = 2.0**-22
"""Larger than for a random direction, since one element that moves alone crosses few kinks."""

_MOST_ROWS_JUDGED = 64


class TooLargeError(GradproofError):
    """The whole Jacobian would take too long, or too much memory. `reason` says so without the way out."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason

    def __str__(self) -> str:
        return f"{self.reason} Use smaller inputs, or leave out exhaustive=True."


class _JacobianColumn(NamedTuple):
    """The central difference of every output element for one input element, and the noise of each."""

    slope: Tensor
    noise: Tensor


def check(subject: Subject, recording: Recording, allow: tuple[str, ...], builder: ReportBuilder) -> None:
    """Compare every entry. A complex element counts as two."""
    columns = sum(measures.real(leaf.tensor).numel() for leaf in recording.leaves)
    rows = sum(measures.real(output).numel() for output in recording.native.outputs)
    _require_affordable(rows, columns, len(recording.tape.ops()))
    if not rows or not columns:
        return
    announce(f"building the whole Jacobian, {rows:,} x {columns:,}")
    waivers = Waivers(allow, subject.sites, recording.tape)
    differing = _differing_rows(subject, recording, waivers, rows)

    cleared = 0
    for row in differing[:_MOST_ROWS_JUDGED]:
        result = _check_row(subject, row, allow)
        if result.findings:
            builder.findings += [
                replace(finding, evidence=finding.evidence | {"jacobian_row": row}) for finding in result.findings
            ]
            return
        if not result.doubts:
            cleared += 1

    summary = f"All {rows:,} x {columns:,} entries of the Jacobian were compared."
    if cleared:
        summary += f" {cleared:,} rows differ by kinks, surrogates or rounding."
    builder.note(summary)
    if cleared < len(differing):
        _report_unjudged(len(differing) - cleared, waivers, builder)


def _require_affordable(rows: int, columns: int, operators: int) -> None:
    passes = rows + 2 * columns
    if rows * columns <= MAX_ENTRIES and passes * operators <= MAX_OPERATORS:
        return
    gibibytes = torch.float64.itemsize * rows * columns / 2**30
    raise TooLargeError(
        f"The whole Jacobian has {rows:,} x {columns:,} entries ({gibibytes:,.1f} GiB), and takes {rows:,} backward "
        f"and {2 * columns:,} forward passes of {operators:,} operators. The limits are {MAX_ENTRIES:,} entries and "
        f"{MAX_OPERATORS:,} operators."
    )


def _differing_rows(subject: Subject, recording: Recording, waivers: Waivers, rows: int) -> list[int]:
    """The rows with an entry that is not its finite difference, the worst first."""
    jacobian = torch.stack([_backward_row(subject, row) for row in range(rows)])
    typical = torch.linalg.vector_norm(jacobian, dim=1) / math.sqrt(jacobian.shape[1])
    eps = measures.eps(recording.lowest_dtype)
    if any(node.opaque for node in recording.tape.nodes):
        columns = _real_columns(subject, recording)
    else:
        columns = _shadow_columns(recording, waivers)

    excess = torch.zeros(rows, dtype=torch.float64, device=jacobian.device)
    for number, column in enumerate(columns):
        error = (jacobian[:, number] - column.slope).abs()
        limit = tolerances.jacobian_limit(column.slope, column.noise, typical, eps)
        excess = torch.maximum(excess, (error / limit).nan_to_num(nan=0.0))  # an infinite output has no slope
    worst_first: list[int] = excess.argsort(descending=True).tolist()
    return worst_first[: int((excess > 1).sum())]


def _check_row(subject: Subject, row: int, allow: tuple[str, ...]) -> ReportBuilder:
    """The full check, with a backward that starts from one output element."""
    focused = subject.seeded(_one_hot(subject, row))
    focused.one_row = True
    builder = ReportBuilder()
    stages.run(focused, allow, builder)
    return builder


def _report_unjudged(count: int, waivers: Waivers, builder: ReportBuilder) -> None:
    text = f"{count:,} rows of the Jacobian differ from finite differences, and could not be judged one by one."
    if waivers.nodes:
        builder.note(f"{text} An accepted surrogate makes rows differ.")
    else:
        builder.doubt(f"{text} Use smaller inputs, or a finer dtype.")


def _one_hot(subject: Subject, row: int) -> list[Tensor]:
    """The cotangents that pick one row, counting through all the outputs."""
    cotangents = [torch.zeros_like(each, memory_format=torch.contiguous_format) for each in subject.cotangents or ()]
    start = 0
    for cotangent in cotangents:
        elements = measures.real(cotangent).view(-1)
        if start <= row < start + len(elements):
            elements[row - start] = 1
        start += len(elements)
    return cotangents


def _backward_row(subject: Subject, row: int) -> Tensor:
    gradients = subject.seeded(_one_hot(subject, row)).run().gradients
    pairs = zip(subject.leaves, gradients, strict=True)
    return _concatenated([torch.zeros_like(leaf) if gradient is None else gradient for leaf, gradient in pairs])


def _shadow_columns(recording: Recording, waivers: Waivers) -> Iterator[_JacobianColumn]:
    balance = Balance(recording, (), waivers.held_cuts)
    point = balance.base_point()
    marks = [output.value for output in recording.outputs]
    centre = _concatenated([point.tensors[mark] for mark in marks])
    for variable, leaf in zip(balance.variables, recording.leaves, strict=True):
        for index, unit in _element_moves(leaf.tensor):
            direction = directions.one_element(point, variable, index, unit)
            passes = (balance.values(point, direction, step, marks) for step in (_SHADOW_STEP, -_SHADOW_STEP))
            ahead, behind = (_concatenated([values[mark] for mark in marks]) for values in passes)
            yield _column(ahead, centre, behind, _SHADOW_STEP * direction[variable].factor, SHADOW_EPS)


def _real_columns(subject: Subject, recording: Recording) -> Iterator[_JacobianColumn]:
    """The columns from real runs, where the shadow cannot follow a kernel."""
    kernel = kernels.of_subject(subject, recording)
    centre = _concatenated(recording.native.outputs)
    for number, value in enumerate(kernel.inputs):
        step = _real_step(value, kernel.eps)
        for index, unit in _element_moves(value):
            above = value.clone()
            above[index] += unit * step
            below = value.clone()
            below[index] -= unit * step
            ahead = _concatenated(kernel.run({number: above}, kernel.cotangents).outputs)
            behind = _concatenated(kernel.run({number: below}, kernel.cotangents).outputs)
            step_after_rounding = abs(complex(above[index]) - complex(below[index])) / 2
            yield _column(ahead, centre, behind, step_after_rounding, kernel.eps)


def _real_step(value: Tensor, eps: float) -> float:
    """The power of two nearest to the best step for a central difference, which goes with the cube root of eps."""
    best = math.cbrt(eps) * (measures.rms(value) or 1.0)
    return math.exp2(round(math.log2(best)))


def _column(ahead: Tensor, centre: Tensor, behind: Tensor, step: float, eps: float) -> _JacobianColumn:
    noise = (ahead + behind - 2 * centre).abs() + eps * centre.abs()
    return _JacobianColumn((ahead - behind) / (2 * step), noise / (2 * step))


def _element_moves(tensor: Tensor) -> Iterator[tuple[tuple[int, ...], complex]]:
    """Each index of a tensor with each way in which its element can move, in the order of the columns."""
    indices = itertools.product(*map(range, tensor.shape))
    return itertools.product(indices, directions.units(tensor))


def _concatenated(tensors: list[Tensor]) -> Tensor:
    return torch.cat([measures.real(measures.wide(tensor)).reshape(-1) for tensor in tensors])
