"""How far apart two stored tensors are, from their elements or else from their sketches."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gradproof._numerics import measures, patterns
from gradproof._report.words import amount, percent
from gradproof._run import shards, sketch
from gradproof._run.model import DTYPES, NO_DATA, Value


@dataclass(frozen=True)
class Gap:
    """The difference between the reference's tensor and the candidate's.

    Attributes:
        error: The norm of the difference.
        size: The larger of the two norms.
        along: The part of the difference that is a change of scale, as a signed length.
        ratio: The multiple of the reference's tensor that comes closest to the candidate's.
        changed: For integers, the share of the elements that differ.
    """

    error: float = 0.0
    size: float = 0.0
    along: float = 0.0
    ratio: float = 1.0
    same_bits: bool = False
    changed: float = 0.0

    @property
    def relative(self) -> float:
        """The error as a share of the size. Each index that differs picks other values altogether."""
        if self.changed:
            return min(1.0, 2 * math.sqrt(self.changed))
        return self.error / self.size if self.size else 0.0

    def is_scaling(self, within: float = 0.999) -> bool:
        """Whether the candidate's tensor is mostly a multiple of the reference's."""
        return bool(self.error) and abs(self.along) >= within * self.error

    def is_factor(self, shape: list[int]) -> bool:
        """Whether one factor, other than 0 and 1, describes the difference. A lone element always has one."""
        return self.is_scaling() and bool(self.ratio) and abs(self.ratio - 1) > 5e-6 and math.prod(shape) > 1

    def words(self, shape: list[int]) -> str:
        """Finish the sentence "The tensor ..."."""
        if self.changed:
            return f"differs in {percent(self.changed)} of its elements"
        if not self.error:
            return "differs in its last bits or its dtype"
        if self.is_scaling() and not self.ratio:
            return "is zero"
        if self.is_factor(shape):
            by_chance = 1 / 6 < abs(self.ratio) < 6  # some size is nearly always 2, 4 or 16
            return patterns.scaled(self.ratio, [] if by_chance else [("it", tuple(shape))]).describe()
        return f"differs by {amount(self.relative)}"


class Meter:
    """Measures each pair of one step once. Gradients are divided by each side's scale."""

    def __init__(self) -> None:
        self._known: dict[Any, Gap] = {}

    def gap(self, a: Value | None, b: Value | None, scales: tuple[float, float] = (1.0, 1.0)) -> Gap:
        """A missing gradient is zero."""
        if (a, b, scales) not in self._known:
            self._known[a, b, scales] = _measure(a, b, scales)
        return self._known[a, b, scales]

    def aligned(self, value: Value) -> bool:
        """Whether all copies of a value point the same way. Clipping may scale each by another factor."""
        found = (self.gap(value, copy) for copy in value.copies)
        return all(gap.error**2 - gap.along**2 <= (max(1e-3, 2 * value.eps) * gap.size) ** 2 for gap in found)


def samples(value: Value, scale: float = 1.0) -> Tensor:
    """The elements at the places that a sketch keeps, in float64."""
    data = value.read()
    return (sketch.sample(data) if value.whole else data[sketch.PROJECTED :]).double() / scale


def parts_of(value: Value) -> list[Tensor]:
    """For each rank's part of a joined tensor, which of its `samples` lie there."""
    frames = [(shards.Frame(value.shape, holder.start), holder.value) for holder in value.holders]
    if value.count * (1 + DTYPES[value.dtype].is_complex) > sketch.SMALL:
        return [torch.from_numpy(shards.owned(part, frame)) for frame, part in frames]
    masks = [torch.zeros(value.read().shape, dtype=torch.bool) for _ in frames]
    for mask, (frame, part) in zip(masks, frames, strict=True):
        mask[frame.box(part.shape)] = True
    return [mask.view(-1) for mask in masks]


def share_beyond(a: Value, b: Value, limit: float, scales: tuple[float, float] = (1.0, 1.0)) -> float:
    """The share of the sampled elements that differ by more than `limit` times their usual size."""
    x, y = samples(a, scales[0]), samples(b, scales[1])
    return float(((x - y).abs() > limit * (x.abs() + a.rms / scales[0])).double().mean())


def element(a: Value | None, b: Value | None, scales: tuple[float, float] = (1.0, 1.0)) -> dict[str, Any]:
    """Where two tensors differ: on which ranks, and if both are whole the worst element and a heat map."""
    return _worst(a, b, scales) | ranks(a, b, scales)


def ranks(a: Value | None, b: Value | None, scales: tuple[float, float] = (1.0, 1.0)) -> dict[str, Any]:
    """The "ranks" that hold the difference, and the "run" that they belong to: the one whose copies differ."""
    side = 0 if a is not None and a.holders and (b is None or not b.holders or (a.copies and not b.copies)) else 1
    value, other = (a, b)[side], (a, b)[1 - side]
    if value is None or not value.holders:
        return {}
    errors: dict[int, float] = {}
    for version in value.copies or [value]:
        for holder, error in zip(
            version.holders, _by_holder(version, other, scales[side] / scales[1 - side]), strict=True
        ):
            errors |= {rank: max(error, errors.get(rank, 0.0)) for rank in holder.ranks}
    worst = max(errors.values())
    guilty = sorted(rank for rank, error in errors.items() if error >= 0.1 * worst)
    flags = {"replicas_differ": bool(value.copies), "unreduced": value.unreduced}
    return {"ranks": guilty, "run": ("reference", "candidate")[side]} | {
        key: True for key, flag in flags.items() if flag
    }


def _by_holder(value: Value, other: Value | None, scale: float) -> list[float]:
    """The typical error within each rank's part."""
    if value.bad > (other.bad if other else 0):
        return [math.inf if holder.value.bad else 0.0 for holder in value.holders]
    frames = [shards.Frame(value.shape, holder.start) for holder in value.holders]
    if other is None or other.shape != value.shape or not value.count:
        return [0.0] * len(frames)
    if value.whole and other.whole:
        error = sketch.cleaned(value.read()).double() - scale * sketch.cleaned(other.read()).double()
        return [measures.rms(error[frame.box(h.value.shape)]) for frame, h in zip(frames, value.holders, strict=True)]
    if len(frames) == 1:
        return [_measure(other, value, (1.0, scale)).error]
    error = samples(value) - scale * samples(other)
    return [measures.rms(error[part]) for part in parts_of(value)]


def _worst(a: Value | None, b: Value | None, scales: tuple[float, float]) -> dict[str, Any]:
    if a is None or b is None or not (a.whole and b.whole) or a.shape != b.shape or not 0 < a.count < 2**27:
        return {}
    if not (a.is_float and b.is_float):
        found = measures.worst_element(b.tensor().double(), a.tensor().double())
        return found | {key: int(found[key]) for key in ("got", "expected") if math.isfinite(found[key])}
    got, expected = measures.wide(b.tensor()) / scales[1], measures.wide(a.tensor()) / scales[0]
    return measures.worst_element(torch.where(got == expected, 0, got), torch.where(got == expected, 0, expected))


def _measure(a: Value | None, b: Value | None, scales: tuple[float, float]) -> Gap:
    sizes = [0.0 if value is None else value.norm / scale for value, scale in zip((a, b), scales, strict=True)]
    size = max(sizes)
    if a is None or b is None:
        return Gap(size, size, -sizes[0], 0.0, same_bits=not size)
    if NO_DATA in (a.digest, b.digest):  # the norms give the least that they can differ by
        return Gap(abs(sizes[0] - sizes[1]), size)
    alike = a.digest == b.digest and a.dtype == b.dtype and scales[0] == scales[1]
    whole = a.whole and b.whole
    x, y = (value.read().view(-1) if whole else _projection(value) for value in (a, b))
    if whole and alike and torch.equal(x.view(torch.uint8), y.view(torch.uint8)):
        return Gap(size=size, same_bits=True)
    if not (a.is_float or b.is_float) and whole:
        changed = float((x != y).double().mean()) if len(x) else 0.0
        return Gap(size if changed else 0.0, size, same_bits=not changed, changed=changed)
    error, dot, power = _sums(x, y, scales, clean=whole)
    if not whole and alike and error <= 1e-6 * size:  # a projection rounds differently from one machine to the next
        return Gap(size=size, same_bits=True)
    if not (a.is_float or b.is_float):
        changed = max(float((samples(a) != samples(b)).double().mean()), 1 / a.count)
        return Gap(same_bits=True) if a.dtype != b.dtype and not error else Gap(size, size, changed=changed)
    return Gap(error, size, dot / math.sqrt(power) if power else 0.0, 1 + dot / power if power else math.inf)


def _projection(value: Value) -> Tensor:
    data = sketch.summarise(value.read(), sketched=True).sketch if value.whole else value.read()
    assert data is not None
    return data[: sketch.PROJECTED]


def _sums(x: Tensor, y: Tensor, scales: tuple[float, float], clean: bool) -> tuple[float, float, float]:
    """The norm of `y - x`, its product with `x`, and the square of `x`."""
    errors, dot, power = [], 0.0, 0.0
    for parts in measures.pieces(x, y):
        ours, theirs = (
            (sketch.cleaned(part) if clean else part).double() / scale
            for part, scale in zip(parts, scales, strict=True)
        )
        difference = theirs - ours
        errors.append(measures.norm(difference))
        dot, power = dot + float(difference @ ours), power + float(ours @ ours)
    return measures.total(errors), dot if math.isfinite(power) else 0.0, power
