"""Which ranks of a distributed run hold the difference between two joined values."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from gradproof._numerics import measures
from gradproof._numerics.tolerances.drift import PARALLEL_REPLICAS
from gradproof._run import shards, sketch
from gradproof._run.distance import UNSCALED, Scales, distance
from gradproof._run.values import Value

_GUILTY_SHARE = 0.1
"""A rank is named if its error is at least this share of the worst rank's."""


@dataclass(frozen=True)
class RanksAtFault:
    """The ranks that hold a difference.

    Attributes:
        in_candidate: They are the candidate's ranks, and not the reference's.
        replicas_differ: Ranks that should hold the same values do not.
        unreduced: The ranks hold terms of a sum.
    """

    ranks: list[int]
    in_candidate: bool
    replicas_differ: bool = False
    unreduced: bool = False


def ranks_at_fault(a: Value | None, b: Value | None, scales: Scales = UNSCALED) -> RanksAtFault | None:
    """The candidate's ranks, unless only the reference has ranks, or only its replicas differ. None without ranks."""
    if a is not None and a.holders and (b is None or not b.holders or (a.copies and not b.copies)):
        return RanksAtFault(_guilty(a, b, scales[0] / scales[1]), False, bool(a.copies), a.unreduced)
    if b is not None and b.holders:
        return RanksAtFault(_guilty(b, a, scales[1] / scales[0]), True, bool(b.copies), b.unreduced)
    return None


def copies_are_parallel(value: Value) -> bool:
    """Whether all replicas of a value point the same way. Clipping may scale each by another factor."""
    limit = max(PARALLEL_REPLICAS, 2 * value.eps)
    found = (distance(value, copy) for copy in value.copies)
    return all(each.error**2 - each.along**2 <= (limit * each.size) ** 2 for each in found)


def samples_by_holder(value: Value) -> list[Tensor]:
    """For each rank's part of a joined tensor, which of the tensor's samples lie in it."""
    frames = [(shards.Frame(value.shape, holder.start), holder.value) for holder in value.holders]
    shape = [*value.shape, 2] if value.dtype.is_complex else value.shape
    if math.prod(shape) > sketch.SMALL:
        return [torch.from_numpy(shards.owned(part, frame)) for frame, part in frames]
    found = []
    for frame, part in frames:  # every element of a small tensor is a sample
        inside = torch.zeros(shape, dtype=torch.bool)
        inside[frame.box(part.shape)] = True
        found.append(inside.view(-1))
    return found


def _guilty(value: Value, other: Value | None, scale: float) -> list[int]:
    errors: dict[int, float] = {}
    for version in value.copies or [value]:
        for holder, error in zip(version.holders, _error_by_holder(version, other, scale), strict=True):
            errors |= {rank: max(error, errors.get(rank, 0.0)) for rank in holder.ranks}
    worst = max(errors.values())
    return sorted(rank for rank, error in errors.items() if error >= _GUILTY_SHARE * worst)


def _error_by_holder(value: Value, other: Value | None, scale: float) -> list[float]:
    """The typical error within each rank's part. `scale` brings `other` to the scale of `value`."""
    if value.non_finite > (0 if other is None else other.non_finite):
        return [math.inf if holder.value.non_finite else 0.0 for holder in value.holders]
    if other is None or other.shape != value.shape or not other.has_data or not value.count:
        return [0.0] * len(value.holders)
    return _finite_error_by_holder(value, other, scale)


def _finite_error_by_holder(value: Value, other: Value, scale: float) -> list[float]:
    if value.whole and other.whole:
        error = sketch.cleaned(value.read()).double() - scale * sketch.cleaned(other.read()).double()
        boxes = [shards.Frame(value.shape, holder.start).box(holder.value.shape) for holder in value.holders]
        return [measures.rms(error[box]) for box in boxes]
    if len(value.holders) == 1:
        return [distance(other, value, (1.0, scale)).error]
    error = value.samples - scale * other.samples
    return [measures.rms(error[inside]) for inside in samples_by_holder(value)]
