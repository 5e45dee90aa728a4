"""Judges an opaque kernel: finds the length at which a segment is sharpest, and tries several of that length."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gradproof._gradients import bisection, quadrature
from gradproof._gradients.bisection import WrongElement
from gradproof._gradients.quadrature import InputMoves, OpaqueKernel, Segment
from gradproof._numerics import measures
from gradproof._numerics.tolerances import gradients as tolerances
from gradproof._numerics.tolerances import is_half

_RANDOM_SEGMENTS = 4

_LONGEST_STEP = 0.125
_STEP_RATIO = 6
_MOST_STEPS = 5

_FEWEST_FOR_SPREAD = 9
"""The spread of fewer elements about their mean says little."""

_KINK_BEND = 0.1
"""Where a few kinks make the noise, every other output bends by less than this share of the root mean square."""

_LEAST_SMOOTH_SHARE = 0.7
_GAIN_WITHOUT_KINKS = 3
"""Outputs are left out only if most remain, and the resolution gets this many times finer."""


@dataclass(frozen=True)
class KernelFault:
    """A wrong gradient of one input. `factor` is set if all of it is that many times the right one."""

    input_number: int
    element: WrongElement
    factor: float | None


@dataclass(frozen=True)
class KernelResolution:
    """How finely a gradient with no fault was checked: for any error, and for one that scales all of it."""

    any_error: float
    wrong_scale: float


_UNRESOLVED = KernelResolution(math.inf, math.inf)


@dataclass(frozen=True)
class _StepChoice:
    """How far to move: `size` times each element's own value if `per_element`, or else times its tensor's spread."""

    size: float
    per_element: bool


def examine(kernel: OpaqueKernel, numbers: Sequence[int], generator: torch.Generator) -> KernelFault | KernelResolution:
    """Check the gradient of some inputs together."""
    moves = _RandomMoves(kernel, numbers, generator)
    tried = _try_steps(kernel, moves)
    if not tried:
        return _UNRESOLVED
    step = min(tried, key=lambda step: _bluntness(tried[step], step))

    sharpest = _without_kinks(kernel, tried[step])
    # Along the signs of the gradient a wrong scale adds up over all elements, while the noise does not.
    aligned = quadrature.measure(kernel, moves.draw(step, aligned=True), kernel.cotangents, aligned=True)
    others = [quadrature.measure(kernel, moves.draw(step), kernel.cotangents) for _ in range(_RANDOM_SEGMENTS - 1)]
    return _judge(kernel, sharpest, aligned, others)


class _RandomMoves:
    """Draws moves for some inputs of a kernel."""

    def __init__(self, kernel: OpaqueKernel, numbers: Sequence[int], generator: torch.Generator) -> None:
        self._generator = generator
        self._values = {n: measures.finite(measures.real(measures.wide(kernel.inputs[n]))) for n in numbers}
        gradients = kernel.run({}, kernel.cotangents).gradients
        self._gradients = {n: quadrature.real_gradient(gradients[n], self._values[n]) for n in numbers}

    def draw(self, step: _StepChoice, aligned: bool = False) -> InputMoves:
        """A move with random signs, or if `aligned` with those of the gradient."""
        moves = {}
        for number, value in self._values.items():
            pattern = measures.random_signed_sizes(value, self._generator)
            if aligned:
                pattern = pattern.abs() * self._gradients[number].sign()
            moves[number] = step.size * pattern * (value.abs() if step.per_element else _spread(value))
        return moves


def _spread(value: Tensor) -> float:
    """The scale on which a tensor varies. A large common offset is no reason for a large step."""
    spread = measures.rms(value - value.mean()) if value.numel() >= _FEWEST_FOR_SPREAD else 0.0
    return spread or measures.rms(value) or 1.0


# Rounding costs eps / h, and the fourth difference grows as h**4. So the best step is near eps**(1/5), and its
# resolution near eps**(4/5).


def _first_step(eps: float) -> float:
    return min(math.pow(eps, 1 / 5) / 4, _LONGEST_STEP)


def _is_near_best(resolution: float, eps: float) -> bool:
    """Whether no shorter step could do much better. Half precision has no digits to spare, so it tries them all."""
    return not is_half(eps) and resolution < 300 * math.pow(eps, 4 / 5)


def _is_usable(resolution: float, eps: float) -> bool:
    """Whether a resolution has about half the digits of the best one."""
    return resolution < 3 * math.pow(eps, 2 / 5)


def _try_steps(kernel: OpaqueKernel, moves: _RandomMoves) -> dict[_StepChoice, Segment]:
    """Segments of several lengths. Moves in proportion to each element are the fallback, as for a logarithm near 0."""
    tried = _try_ever_shorter(kernel, moves, per_element=False)
    if not any(_is_usable(segment.resolution, kernel.eps) for segment in tried.values()):
        tried |= _try_ever_shorter(kernel, moves, per_element=True)
    return tried


def _try_ever_shorter(kernel: OpaqueKernel, moves: _RandomMoves, per_element: bool) -> dict[_StepChoice, Segment]:
    tried = {}
    size = _first_step(kernel.eps)
    for _ in range(_MOST_STEPS):
        step = _StepChoice(size, per_element)
        segment = quadrature.measure(kernel, moves.draw(step), kernel.cotangents)
        if segment is not None:
            tried[step] = segment
            if _is_near_best(segment.resolution, kernel.eps):
                break
        size /= _STEP_RATIO
        if size < kernel.eps:
            break
    return tried


def _bluntness(segment: Segment, step: _StepChoice) -> float:
    """Like the resolution, but it also ranks the segments of a gradient that is wrongly zero."""
    return segment.threshold / (segment.typical_change or abs(segment.change) or step.size)


def _without_kinks(kernel: OpaqueKernel, segment: Segment) -> Segment:
    """The segment without the few outputs that cross a kink, if such outputs make most of its noise."""
    smooth = [bend.abs() <= _KINK_BEND * measures.rms(bend) for bend in segment.bends]
    kept = sum(int(mask.sum()) for mask in smooth)
    total = sum(mask.numel() for mask in smooth)
    if not _LEAST_SMOOTH_SHARE * total < kept < total:
        return segment
    cotangents = [weights * mask.to(weights.device) for weights, mask in zip(segment.cotangents, smooth, strict=True)]
    again = quadrature.measure(kernel, segment.moves, cotangents)
    if again is not None and again.resolution < segment.resolution / _GAIN_WITHOUT_KINKS:
        return again
    return segment


def _judge(
    kernel: OpaqueKernel, sharpest: Segment, aligned: Segment | None, others: list[Segment | None]
) -> KernelFault | KernelResolution:
    segments = [segment for segment in (sharpest, aligned, *others) if segment is not None]
    least_threshold = _pooled_threshold(kernel, segments)
    unconfirmed = 0
    for segment in segments:
        if abs(segment.gap) <= max(segment.threshold, least_threshold):
            continue
        if _half_shows_gap(kernel, segment):
            number, element = _wrong_element(kernel, segment)
            return KernelFault(number, element, _common_factor(sharpest, aligned))
        unconfirmed += 1
    if unconfirmed > 1:  # one may be bad luck, but more show that the noise is not understood
        return _UNRESOLVED

    sharpest = replace(sharpest, threshold=max(sharpest.threshold, least_threshold))
    any_error = tolerances.RANDOM_DIRECTION_MARGIN * sharpest.resolution
    return KernelResolution(any_error, any_error if aligned is None else min(any_error, aligned.resolution))


def _pooled_threshold(kernel: OpaqueKernel, segments: list[Segment]) -> float:
    """With few outputs one segment may hide its noise by chance, so then all of them measure it."""
    if not quadrature.has_few_outputs(kernel.cotangents):
        return 0.0
    return statistics.median_high(segment.threshold for segment in segments)


def _half_shows_gap(kernel: OpaqueKernel, segment: Segment) -> bool:
    moves = {number: move / 2 for number, move in segment.moves.items()}
    half = quadrature.measure(kernel, moves, segment.cotangents, segment.aligned)
    return half is not None and tolerances.gap_scales(segment.gap, half.gap, half.threshold)


def _common_factor(sharpest: Segment, aligned: Segment | None) -> float | None:
    """The factor by which the gradient is off along its own signs, if it explains a random segment too."""
    if aligned is None or not aligned.differs:
        return None
    measured = aligned if aligned.change else sharpest
    if not measured.change:
        return None
    factor = measured.integral / measured.change
    residual = abs(sharpest.integral - factor * sharpest.change)
    return factor if residual <= sharpest.threshold * max(1, abs(factor)) else None


def _wrong_element(kernel: OpaqueKernel, segment: Segment) -> tuple[int, WrongElement]:
    """The number of the input that makes most of a gap, and an element of it with a large part in that."""

    def gap_along(number: int, move: Tensor) -> float:
        part = quadrature.measure(kernel, {number: move}, segment.cotangents)
        return 0.0 if part is None else part.gap

    if len(segment.moves) > 1:
        gaps = {number: gap_along(number, move) for number, move in segment.moves.items()}
    else:
        gaps = dict.fromkeys(segment.moves, segment.gap)
    number = max(gaps, key=lambda each: abs(gaps[each]))
    move = segment.moves[number]
    position, gap = bisection.halve_to_element(move, gaps[number], lambda part: gap_along(number, part))

    tensor = kernel.inputs[number]
    length = float(quadrature.length(tensor, move).reshape(-1)[position])
    gradient = kernel.run({}, segment.cotangents).gradients[number]
    got = float(quadrature.real_gradient(gradient, move).reshape(-1)[position])
    index = measures.unravel(position, move.shape)[: tensor.ndim]  # a complex input's move has one more dim
    return number, WrongElement(index, got, got + gap / length if length else got)
