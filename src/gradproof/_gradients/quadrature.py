"""Differences in a kernel's own dtype, for code that the shadow cannot see through.

A small step would drown in rounding, so the step is large: the change of the result along a segment is held against
the integral of the gradient along it. Five evenly spaced points that the dtype holds exactly give both, and their
fourth differences measure the noise.
"""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradproof._numerics import measures
from gradproof._run import user_code
from gradproof._run.subject import Results

_BOOLE = (7 / 90, 32 / 90, 12 / 90, 32 / 90, 7 / 90)
_FOURTH = (1, -4, 6, -4, 1)
_SIGMAS = 5
_DIRECTIONS = 4
_FEW = 16


@dataclass
class Kernel:
    """Something that can be run, forward and backward, with some of its inputs replaced.

    Attributes:
        run: Takes new values by input number, and the gradients to start from.
        eps: The precision of the coarsest dtype among its inputs and outputs.
    """

    inputs: list[Tensor]
    cotangents: list[Tensor]
    run: Callable[[dict[int, Tensor], list[Tensor]], Results]
    eps: float


class Segment(NamedTuple):
    """The change of the result along a segment, the gradient's account of it, and how far they may differ."""

    change: float
    integral: float
    threshold: float
    scale: float
    bends: list[Tensor]

    @property
    def gap(self) -> float:
        """By how much the gradient misses."""
        return self.change - self.integral

    @property
    def differs(self) -> bool:
        """Whether the gap is beyond doubt."""
        return abs(self.gap) > self.threshold

    @property
    def resolution(self) -> float:
        """The threshold as a share of the change."""
        return self.threshold / self.scale if self.scale else math.inf if self.threshold else 0.0


class Outcome(NamedTuple):
    """`resolution` holds for any error, `uniform` for one that scales the whole gradient."""

    resolution: float
    uniform: float
    element: dict[str, Any] | None = None
    ratio: float | None = None


def examine(kernel: Kernel, numbers: Sequence[int], generator: torch.Generator) -> Outcome:
    """Check the gradient of some inputs together. On a failure, `element` is set, with the input's "number"."""
    values = {n: measures.finite(measures.real(measures.wide(kernel.inputs[n]))) for n in numbers}
    gradients = kernel.run({}, kernel.cotangents).gradients
    slopes = {n: _real(gradients[n], values[n]) for n in numbers}

    def moves(step: float, relative: bool, aligned: bool = False) -> dict[int, Tensor]:
        result = {}
        for n, value in values.items():
            pattern = measures.random_signs(value, generator)
            pattern = pattern.abs() * slopes[n].sign() if aligned else pattern
            result[n] = step * pattern * (value.abs() if relative else _spread(value))
        return result

    trials: list[tuple[Segment, float, bool, dict[int, Tensor]]] = []
    for relative in (False, True):
        step = min(kernel.eps**0.2 / 4, 0.125)
        for _ in range(5):
            move = moves(step, relative)
            segment = measure(kernel, move, kernel.cotangents)
            if segment is not None:
                trials.append((segment, step, relative, move))
                if segment.resolution < 300 * kernel.eps**0.8 and kernel.eps < 1e-6:
                    break
            if (step := step / 6) < kernel.eps:
                break
        if trials and min(trial[0].resolution for trial in trials) < 3 * kernel.eps**0.4:
            break
    if not trials:
        return Outcome(math.inf, math.inf)
    best, step, relative, move = min(trials, key=lambda trial: trial[0].threshold / trial[1] / _unit(trial))

    cotangents = kernel.cotangents
    smooth = _without_kinks(kernel.cotangents, best.bends)
    if smooth is not None and (again := measure(kernel, move, smooth)) and again.resolution < best.resolution / 3:
        best, cotangents = again, smooth
    aligned = moves(step, relative, aligned=True)
    along = measure(kernel, aligned, kernel.cotangents, aligned=True)

    # A gap counts only if a shorter segment shows it too: a jump or a sharp bend would not scale with the length.
    unsure = 0
    others = [moves(step, relative) for _ in range(_DIRECTIONS - 1)]
    segments = [(best, move, cotangents, False), (along, aligned, kernel.cotangents, True)]
    segments += [(measure(kernel, other, kernel.cotangents), other, kernel.cotangents, False) for other in others]
    # One fourth difference of a few outputs may be near zero by chance, so then all segments measure the noise.
    few = _are_few(kernel.cotangents)
    noise = statistics.median_high([s.threshold for s, *_ in segments if s is not None]) if few else 0.0
    for segment, direction, weights, lined_up in segments:
        if segment is not None and segment.differs and abs(segment.gap) > noise:
            half = measure(kernel, {n: d / 2 for n, d in direction.items()}, weights, aligned=lined_up)
            slack = 0 if half is None else min(half.threshold, 0.3 * abs(segment.gap))
            if half is not None and abs(half.gap - segment.gap / 2) <= 0.15 * abs(segment.gap) + slack:
                ratios = [s.integral / s.change for s in (along, best) if s is not None and s.change]
                ratio = ratios[0] if ratios and along is not None and along.differs else None
                if ratio and abs(best.integral - ratio * best.change) > best.threshold * max(1, abs(ratio)):
                    ratio = None
                return Outcome(0, 0, _worst_element(kernel, direction, weights, segment.gap), ratio)
            unsure += 1
    if unsure > 1:
        return Outcome(math.inf, math.inf)
    # The gap along a random direction is the error times a standard normal number, hence the margin.
    best = best._replace(threshold=max(best.threshold, noise))
    return Outcome(3 * best.resolution, min(3 * best.resolution, along.resolution if along else math.inf))


def measure(
    kernel: Kernel, moves: dict[int, Tensor], cotangents: list[Tensor], aligned: bool = False
) -> Segment | None:
    """Integrate along one segment. None if it leaves the kernel's domain."""
    grids = {n: _grid(kernel.inputs[n], move) for n, move in moves.items()}
    change, integral, bend_of_sum = 0.0, 0.0, 0.0
    bends: list[Any] = [0.0] * len(cotangents)
    slope_bends: dict[int, Any] = dict.fromkeys(moves, 0.0)
    sizes, level = [], 0.0
    few, seen = _are_few(cotangents), []
    for k, weight, fourth in zip(range(-2, 3), _BOOLE, _FOURTH, strict=True):
        try:
            run = kernel.run(
                {n: _like(centre + k * d, kernel.inputs[n]) for n, (centre, d) in grids.items()}, cotangents
            )
        except user_code.SubjectError:
            return None
        if [output.shape for output in run.outputs] != [seed.shape for seed in cotangents]:
            return None
        for i, (output, seed) in enumerate(zip(run.outputs, map(measures.wide, cotangents), strict=True)):
            weighted = torch.where(seed != 0, (measures.wide(output) * seed.conj()).real, 0)
            bends[i] = bends[i] + fourth * weighted
            seen += measures.real(measures.wide(output)[seed != 0]).reshape(-1).tolist() if few else []
            change += k / 2 * float(weighted.sum()) if abs(k) == 2 else 0.0
            level = math.hypot(level, measures.norm(weighted)) if k == 0 else level
        for n, (_, d) in grids.items():
            slope = _real(run.gradients[n], d) * d
            slope_bends[n] = slope_bends[n] + fourth * slope
            integral += 4 * weight * float(slope.sum())
            bend_of_sum += fourth * float(slope.sum())
            sizes += [4 * measures.norm(slope)] * (k == 0)
    noise = measures.total([0.2 * measures.total(map(measures.norm, bends)), 0.25 * kernel.eps * level])
    noise = measures.total([noise, 0.25 * measures.total(map(measures.norm, slope_bends.values()))])
    noise = max(noise, 0.3 * _grain(kernel, seen) * measures.total(map(measures.norm, cotangents)))
    scale = abs(integral) if aligned else measures.total(sizes)
    threshold = _SIGMAS * noise + 0.3 * abs(bend_of_sum) + max(kernel.eps / 2, 1e-6) * max(scale, abs(change))
    if not math.isfinite(change + integral + threshold):
        return None
    return Segment(change, integral, threshold, scale, bends)


def _are_few(cotangents: list[Tensor]) -> bool:
    return sum(int(seed.count_nonzero()) for seed in cotangents) < _FEW


def _grain(kernel: Kernel, values: list[float]) -> float:
    """The spacing on which some outputs lie. A difference of large terms keeps theirs, however small it is."""
    largest = max((measures.peak(measures.finite(tensor)) for tensor in kernel.inputs), default=0.0)
    if not (largest and values and all(map(math.isfinite, values)) and any(values)):
        return 0.0
    grain = 2.0 ** math.ceil(math.log2(largest)) * kernel.eps
    while any(value % grain for value in values):
        grain /= 2
    return grain


def _unit(trial: tuple[Segment, float, bool, dict[int, Tensor]]) -> float:
    """The typical change for a step of 1, which also exists when the gradient is wrongly zero."""
    segment, step = trial[:2]
    return (segment.scale or abs(segment.change) or step) / step


def _spread(value: Tensor) -> float:
    """The scale on which a tensor varies; a large common offset is no reason for a large step."""
    spread = measures.rms(value - value.mean()) if value.numel() > 8 else 0.0
    return spread or measures.rms(value) or 1.0


def _grid(like: Tensor, move: Tensor) -> tuple[Tensor, Tensor]:
    """A centre and a step such that all five points are exact in the input's dtype."""
    value, info = measures.real(measures.wide(like)), torch.finfo(like.dtype)
    reach = (measures.finite(value).abs() + 2 * move.abs()) * (1 + 8 * info.eps)
    quantum = torch.exp2(reach.clamp(min=info.tiny).log2().floor()) * info.eps
    steps = torch.where(value.isfinite(), (move / quantum).round() * quantum, 0)
    return torch.where(steps == 0, value, (value / quantum).round() * quantum), steps


def _like(values: Tensor, like: Tensor) -> Tensor:
    return (torch.view_as_complex(values.contiguous()) if like.is_complex() else values).to(like.dtype).to(like.device)


def _real(gradient: Tensor | None, like: Tensor) -> Tensor:
    return torch.zeros_like(like) if gradient is None else measures.real(measures.wide(gradient))


def _without_kinks(cotangents: list[Tensor], bends: list[Tensor]) -> list[Tensor] | None:
    """The seeds without the few outputs that cross a kink, if such outputs make most of the noise."""
    masks = [bend.abs() <= 0.1 * measures.rms(bend) for bend in bends]
    kept, total = sum(int(mask.sum()) for mask in masks), sum(mask.numel() for mask in masks)
    return (
        [seed * mask.to(seed.device) for seed, mask in zip(cotangents, masks, strict=True)]
        if 0.7 * total < kept < total
        else None
    )


def _worst_element(kernel: Kernel, moves: dict[int, Tensor], cotangents: list[Tensor], gap: float) -> dict[str, Any]:
    """Halve the segment's support down to one element."""

    def gap_of(part: dict[int, Tensor]) -> float:
        segment = measure(kernel, part, cotangents)
        return 0.0 if segment is None else segment.gap

    gaps = {n: gap_of({n: move}) for n, move in moves.items()} if len(moves) > 1 else dict.fromkeys(moves, gap)
    number = max(gaps, key=lambda n: abs(gaps[n]))
    move, inside = moves[number], gaps[number]

    def only(low: int, high: int) -> dict[int, Tensor]:
        part = move.new_zeros(move.numel())
        part[low:high] = move.reshape(-1)[low:high]
        return {number: part.view(move.shape)}

    low, high = 0, move.numel()
    while high - low > 1:
        middle = (low + high) // 2
        left = gap_of(only(low, middle))
        low, high, inside = (low, middle, left) if abs(left) >= abs(inside - left) else (middle, high, inside - left)
    like = kernel.inputs[number]
    length = 4 * float(_grid(like, only(low, high)[number])[1].reshape(-1)[low])
    got = float(_real(kernel.run({}, cotangents).gradients[number], move).reshape(-1)[low])
    index = measures.unravel(low, move.shape)[: like.ndim]
    return {"number": number, "index": list(index), "got": got, "expected": got + (inside / length if length else 0.0)}
