"""Differences in a kernel's own dtype, for code that the shadow cannot see through.

A small step would drown in rounding, so the step is large: the change of the result along a segment is held against
the integral of the gradient along it. Five evenly spaced points that the dtype holds exactly give both, the integral
by Boole's rule. Their fourth differences, which vanish for any cubic, measure the noise.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradproof._numerics import measures
from gradproof._numerics.tolerances import gradients as tolerances
from gradproof._run import user_code
from gradproof._run.subject import Results

InputMoves = dict[int, Tensor]
"""For each input that moves, by its number, the step between two points. Complex values are pairs of real ones."""

_STEPS_PER_SEGMENT = 4

_FEW_OUTPUTS = 16
"""The fourth differences of fewer outputs may all be near zero by chance."""

_GRID_HEADROOM = 8
"""Rounding to the grid may carry a value over a power of two, so its reach is taken this many spacings larger."""


class _Abscissa(NamedTuple):
    """One of the five points: its offset in steps, and its weights in the three sums over them."""

    offset: int
    in_change: int
    in_integral: float
    in_fourth_difference: int


_ABSCISSAE = (
    _Abscissa(-2, -1, 7 / 90, 1),
    _Abscissa(-1, 0, 32 / 90, -4),
    _Abscissa(0, 0, 12 / 90, 6),
    _Abscissa(1, 0, 32 / 90, -4),
    _Abscissa(2, 1, 7 / 90, 1),
)


@dataclass(frozen=True)
class OpaqueKernel:
    """Something that can be run, forward and backward, with some of its inputs replaced.

    Attributes:
        run: Takes new values by input number, and the cotangents.
        eps: The precision of the coarsest dtype among its inputs and outputs.
    """

    inputs: list[Tensor]
    cotangents: list[Tensor]
    run: Callable[[dict[int, Tensor], list[Tensor]], Results]
    eps: float


@dataclass(frozen=True)
class Segment:
    """One measured segment.

    Attributes:
        aligned: Each element moves the way its gradient points, so that their effects add up.
        change: How much the outputs, weighted by the cotangents, change from one end to the other.
        integral: What the gradient says they do.
        threshold: How far the two may differ.
        typical_change: The size that the integral typically has along such a segment.
        bends: The fourth difference of each weighted output.
    """

    moves: InputMoves
    cotangents: list[Tensor]
    aligned: bool
    change: float
    integral: float
    threshold: float
    typical_change: float
    bends: list[Tensor]

    @property
    def gap(self) -> float:
        """By how much the gradient misses."""
        return self.change - self.integral

    @property
    def differs(self) -> bool:
        """Whether the gap is beyond the segment's own noise."""
        return abs(self.gap) > self.threshold

    @property
    def resolution(self) -> float:
        """The threshold as a share of the typical change."""
        if self.typical_change:
            return self.threshold / self.typical_change
        return math.inf if self.threshold else 0.0


class _ExactGrid(NamedTuple):
    """A centre and a step for one input, such that its dtype holds all five points exactly."""

    centre: Tensor
    step: Tensor


def measure(kernel: OpaqueKernel, moves: InputMoves, cotangents: list[Tensor], aligned: bool = False) -> Segment | None:
    """Integrate along one segment. None if it leaves the kernel's domain."""
    grids = {number: _exact_grid(kernel.inputs[number], move) for number, move in moves.items()}
    outputs = _OutputSums(cotangents)
    slopes = _SlopeSums(grids)
    for abscissa in _ABSCISSAE:
        results = _run_at(kernel, grids, abscissa.offset, cotangents)
        if results is None:
            return None
        outputs.add(abscissa, results.outputs)
        slopes.add(abscissa, results.gradients)

    noise = tolerances.segment_noise(
        output_bends=measures.total(map(measures.norm, outputs.bends)),
        slope_bends=measures.total(map(measures.norm, slopes.bends.values())),
        level=outputs.level,
        grain=_grain(kernel, outputs.few_values) * measures.total(map(measures.norm, cotangents)),
        eps=kernel.eps,
    )
    typical = abs(slopes.integral) if aligned else measures.total(slopes.typical_changes)
    threshold = tolerances.segment_threshold(noise, slopes.shared_bend, max(typical, abs(outputs.change)), kernel.eps)
    if not math.isfinite(outputs.change + slopes.integral + threshold):
        return None
    return Segment(moves, cotangents, aligned, outputs.change, slopes.integral, threshold, typical, outputs.bends)


def length(like: Tensor, move: Tensor) -> Tensor:
    """How far each element of an input really goes from one end of a segment to the other."""
    return _STEPS_PER_SEGMENT * _exact_grid(like, move).step


def has_few_outputs(cotangents: list[Tensor]) -> bool:
    """Whether so few outputs have any weight that a segment's own measure of its noise cannot be trusted."""
    return sum(int(cotangent.count_nonzero()) for cotangent in cotangents) < _FEW_OUTPUTS


def real_gradient(gradient: Tensor | None, like: Tensor) -> Tensor:
    """A gradient in the form of a move: real, in float64, and zeros for none."""
    return torch.zeros_like(like) if gradient is None else measures.real(measures.wide(gradient))


class _OutputSums:
    """Sums over the five points of the outputs, weighted by the cotangents.

    Attributes:
        change: The last point minus the first, over all elements.
        bends: The fourth difference of each element.
        level: The norm at the centre.
        few_values: If the outputs are few, every value that they took.
    """

    def __init__(self, cotangents: list[Tensor]) -> None:
        self.change = 0.0
        self.bends: list[Any] = [0.0] * len(cotangents)  # tensors, from the first point on
        self.level = 0.0
        self.few_values: list[float] = []
        self._cotangents = cotangents
        self._few = has_few_outputs(cotangents)

    def add(self, abscissa: _Abscissa, outputs: list[Tensor]) -> None:
        for number, (output, cotangent) in enumerate(zip(outputs, self._cotangents, strict=True)):
            values = measures.wide(output)
            weights = measures.wide(cotangent)
            weighted = torch.where(weights != 0, (values * weights.conj()).real, 0)  # an infinite output has no weight
            self.bends[number] = self.bends[number] + abscissa.in_fourth_difference * weighted
            if abscissa.in_change:
                self.change += abscissa.in_change * float(weighted.sum())
            if abscissa.offset == 0:
                self.level = math.hypot(self.level, measures.norm(weighted))
            if self._few:
                self.few_values += measures.real(values[weights != 0]).reshape(-1).tolist()


class _SlopeSums:
    """Sums over the five points of each element's slope: its gradient times its step.

    Attributes:
        integral: Boole's rule, over all elements.
        bends: The fourth difference of each element.
        shared_bend: The fourth difference of their sum.
        typical_changes: For each input, the size that its part of the integral has for random signs.
    """

    def __init__(self, grids: dict[int, _ExactGrid]) -> None:
        self.integral = 0.0
        self.bends: dict[int, Any] = dict.fromkeys(grids, 0.0)  # tensors, from the first point on
        self.shared_bend = 0.0
        self.typical_changes: list[float] = []
        self._grids = grids

    def add(self, abscissa: _Abscissa, gradients: Sequence[Tensor | None]) -> None:
        for number, grid in self._grids.items():
            slopes = real_gradient(gradients[number], grid.step) * grid.step
            total = float(slopes.sum())
            self.integral += _STEPS_PER_SEGMENT * abscissa.in_integral * total
            self.bends[number] = self.bends[number] + abscissa.in_fourth_difference * slopes
            self.shared_bend += abscissa.in_fourth_difference * total
            if abscissa.offset == 0:
                self.typical_changes.append(_STEPS_PER_SEGMENT * measures.norm(slopes))


def _run_at(
    kernel: OpaqueKernel, grids: dict[int, _ExactGrid], offset: int, cotangents: list[Tensor]
) -> Results | None:
    """Run the kernel at one point. None if it raises there, or gives outputs of other shapes."""
    values = {
        number: _as_input(grid.centre + offset * grid.step, kernel.inputs[number]) for number, grid in grids.items()
    }
    try:
        results = kernel.run(values, cotangents)
    except user_code.SubjectError:
        return None
    same_shapes = [output.shape for output in results.outputs] == [cotangent.shape for cotangent in cotangents]
    return results if same_shapes else None


def _exact_grid(like: Tensor, move: Tensor) -> _ExactGrid:
    """Round each element's value and move to the dtype's spacing at the furthest point that it reaches."""
    value = measures.real(measures.wide(like))
    limits = torch.finfo(like.dtype)
    reach = (measures.finite(value).abs() + 2 * move.abs()) * (1 + _GRID_HEADROOM * limits.eps)
    spacing = torch.exp2(reach.clamp(min=limits.tiny).log2().floor()) * limits.eps
    step = torch.where(value.isfinite(), (move / spacing).round() * spacing, 0)
    centre = torch.where(step == 0, value, (value / spacing).round() * spacing)
    return _ExactGrid(centre, step)


def _as_input(values: Tensor, like: Tensor) -> Tensor:
    if like.is_complex():
        values = torch.view_as_complex(values.contiguous())
    return values.to(like.dtype).to(like.device)


def _grain(kernel: OpaqueKernel, values: list[float]) -> float:
    """The spacing on which some outputs lie. A difference of large terms keeps theirs, however small it is."""
    if not any(values) or not all(map(math.isfinite, values)):
        return 0.0
    largest = max((measures.peak(measures.finite(tensor)) for tensor in kernel.inputs), default=0.0)
    if not largest:
        return 0.0
    grain: float = 2.0 ** math.ceil(math.log2(largest)) * kernel.eps
    while any(value % grain for value in values):
        grain /= 2
    return grain
