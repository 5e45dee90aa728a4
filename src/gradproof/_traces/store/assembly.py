"""One tensor of a distributed run, from what each rank holds of it. No data are read unless they must be."""

import functools
import hashlib
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from gradproof._numerics import measures
from gradproof._run import shards, sketch
from gradproof._run.model import Rank, Run
from gradproof._run.shards import Frame
from gradproof._run.values import Holder, Kept, Statistics, Value

Axis = Literal["model", "data"]


class Part(NamedTuple):
    """One rank's record of a step."""

    number: int
    rank: Rank
    step: Run


class Held(NamedTuple):
    """One rank's value. `recorded` is the place that the rank took itself to have, which its sketches were made for."""

    number: int
    rank: Rank
    value: Value
    recorded: Rank | None


class SplitDims(NamedTuple):
    """The dims along which the model-parallel and the data-parallel ranks split a tensor: from 1, or 0 for none."""

    model: int = 0
    data: int = 0


class Reading(NamedTuple):
    """One way to put the values together: the split, the whole's shape, and where each rank's part starts."""

    cut: SplitDims
    shape: list[int]
    starts: list[list[int]]

    def is_like(self, other: "Reading") -> bool:
        """Whether both have the same split and the same whole."""
        return (self.cut, self.shape) == (other.cut, other.shape)


class Reduction(NamedTuple):
    """Along which axes the ranks that hold the same part hold terms of a sum, and what that is divided by."""

    over_data: bool = False
    divisor: float = 1
    over_model: bool = False


NO_REDUCTION = Reduction()


class _Version(NamedTuple):
    """The ranks that hold the same bits for one part."""

    holder: Holder
    recorded: Rank | None


def readings(held: Sequence[Held]) -> Iterator[Reading]:
    """Each way in which the values fit together, the likeliest first."""
    if len({(each.value.dtype, len(each.value.shape)) for each in held}) > 1:
        return iter(())
    if len(held) == 1:  # the other ranks were not recorded
        return _readings_of_one(held[0])
    return filter(None, (_reading(held, cut) for cut in _likely_cuts(held)))


def varies(held: Sequence[Held], axis: Axis) -> bool:
    """Whether two ranks that differ only along one axis hold other bits at the same place."""
    digests: dict[object, str] = {}
    for each in held:
        line = _across(each.rank, axis), repr(each.value.place)
        if digests.setdefault(line, each.value.digest) != each.value.digest:
            return True
    return False


def assembled(held: Sequence[Held], reading: Reading, reduction: Reduction) -> Value | None:
    """The whole tensor, or None if its sketches were made for another reading.

    If copies of a part differ, the result is the first version of the whole, and has all of them in `copies`.
    """
    if not all(_has_sketch_for(each, Frame(reading.shape, at)) for each, at in zip(held, reading.starts, strict=True)):
        return None
    parts, place = _versions_by_part(held, reading, reduction), held[0].value.place
    divisor = reduction.divisor * (place.divisor if place else 1)
    wholes = []
    for index in range(max(map(len, parts), default=0)):
        whole = _joined([versions[min(index, len(versions) - 1)] for versions in parts], reading.shape, divisor)
        whole.unreduced = reduction.over_model
        wholes.append(whole)
    if len(wholes) > 1:
        for whole in wholes:
            whole.copies = wholes
    return wholes[0] if wholes else None


def _along(rank: Rank, axis: Axis) -> int:
    return rank.model if axis == "model" else rank.data


def _across(rank: Rank, axis: Axis) -> int:
    return rank.data if axis == "model" else rank.model


def _guesses(value: Value) -> list[SplitDims]:
    return [SplitDims(*cut) for cut in value.cuts] or [SplitDims()]


def _own_start(value: Value) -> list[int]:
    return list(value.place.start) if value.place else [0] * len(value.shape)


def _readings_of_one(held: Held) -> Iterator[Reading]:
    value, guesses = held.value, _guesses(held.value)
    if (value.whole and value.place is None) or SplitDims() in guesses:
        yield Reading(SplitDims(), value.full_shape, [_own_start(value)])
    for cut, frame in zip(guesses, shards.frames_of(value, held.rank), strict=True):
        yield Reading(cut, frame.shape, [frame.start])


def _likely_cuts(held: Sequence[Held]) -> list[SplitDims]:
    """The ranks' own guesses come first, and then those that split just the axes along which the values differ."""
    value, rank = held[0].value, held[0].rank
    dims = range(len(value.shape) + 1)
    by_model = dims if rank.model_size > 1 and value.place is None else [0]
    by_data = dims if rank.data_size > 1 else [0]
    guesses, differs = _guesses(value), (varies(held, "model"), varies(held, "data"))

    def unlikeliness(cut: SplitDims) -> tuple[bool, int, int]:
        surprises = sum(bool(dim) != differ for dim, differ in zip(cut, differs, strict=True))
        return cut not in guesses, surprises, guesses.index(cut) if cut in guesses else 0

    return sorted(itertools.starmap(SplitDims, itertools.product(by_model, by_data)), key=unlikeliness)


def _reading(held: Sequence[Held], cut: SplitDims) -> Reading | None:
    """None if the ranks' parts do not add up to one shape."""
    frames = [Frame(list(each.value.full_shape), _own_start(each.value)) for each in held]
    if cut.model:
        _concatenate(held, frames, "model", cut.model - 1)
    if cut.data:
        _concatenate(held, frames, "data", cut.data - 1)
    if any(frame.shape != frames[0].shape for frame in frames):
        return None
    return Reading(cut, frames[0].shape, [frame.start for frame in frames])


def _concatenate(held: Sequence[Held], frames: list[Frame], axis: Axis, dim: int) -> None:
    """Lay the frames of each line of ranks along an axis end to end, in place."""
    lines: dict[int, list[Frame]] = {}
    for each, frame in sorted(zip(held, frames, strict=True), key=lambda pair: _along(pair[0].rank, axis)):
        lines.setdefault(_across(each.rank, axis), []).append(frame)
    for line in lines.values():
        length = 0
        for frame in line:
            frame.start[dim] += length
            length += frame.shape[dim]
        for frame in line:
            frame.shape[dim] = length


def _has_sketch_for(held: Held, frame: Frame) -> bool:
    return held.value.whole or frame in shards.frames_of(held.value, held.recorded)


def _versions_by_part(held: Sequence[Held], reading: Reading, reduction: Reduction) -> list[list[_Version]]:
    """For each part, or each term of a part, the distinct values that the ranks hold for it."""
    parts: dict[object, dict[str, _Version]] = {}
    for each, start in zip(held, reading.starts, strict=True):
        if each.value.count == 0 and 0 not in reading.shape:  # an uneven split may leave a rank nothing
            continue
        term = (
            each.value.place and each.value.place.term,
            each.rank.model if reduction.over_model else 0,
            each.rank.data if reduction.over_data else 0,
        )
        versions = parts.setdefault((tuple(start), term), {})
        version = versions.setdefault(each.value.digest, _Version(Holder([], start, each.value), each.recorded))
        version.holder.ranks.append(each.number)
    return [list(versions.values()) for versions in parts.values()]


def _joined(parts: list[_Version], shape: list[int], divisor: float) -> Value:
    holders = [part.holder for part in parts]
    first, values = holders[0].value, [holder.value for holder in holders]
    alone = len(parts) == 1 and first.shape == shape and divisor == 1
    if alone and (first.whole or len(shards.frames_of(first, parts[0].recorded)) == 1):
        return replace(first, place=None, cuts=[], holders=holders)
    kept = _kept(values, math.prod(shape))
    load = functools.partial(_elements if kept is Kept.WHOLE else _sketch, parts, shape, divisor)
    if not _has_terms(parts):
        norm = measures.total(value.norm for value in values) / divisor
    else:  # the norm of a sum needs its data
        norm = measures.norm(sketch.cleaned(load()) if kept is Kept.WHOLE else load()[: sketch.PROJECTED])
    non_finite = min(sum(value.non_finite for value in values), math.prod(shape))
    known = Statistics(first.digest if alone else _digest(holders, divisor), norm, non_finite)
    return Value(first.dtype, shape, load, known, kept, holders=holders)


def _kept(values: list[Value], count: int) -> Kept:
    """A part of a large tensor whose other parts are missing is kept as a sketch, rather than as mostly zeros."""
    complete = sum(value.count for value in values) >= count
    return Kept.WHOLE if all(value.whole for value in values) and (complete or count <= sketch.SMALL) else Kept.SKETCH


def _has_terms(parts: list[_Version]) -> bool:
    return len({tuple(part.holder.start) for part in parts}) < len(parts)


def _digest(holders: list[Holder], divisor: float) -> str:
    text = repr([(holder.start, holder.value.digest) for holder in holders] + [divisor])
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _elements(parts: list[_Version], shape: list[int], divisor: float) -> Tensor:
    first, summed = parts[0].holder.value, _has_terms(parts)
    dtype = first.dtype.to_real()
    rounds = first.is_float and (summed or divisor != 1)
    total = torch.zeros(
        [*shape, 2] if first.dtype.is_complex else shape,
        dtype=torch.promote_types(dtype, torch.float32) if rounds else dtype,
    )
    for holder, _ in parts:
        target = total[Frame(shape, holder.start).box(holder.value.shape)]
        if summed:
            target.add_(holder.value.read())
        else:
            target.copy_(holder.value.read())
    return total.div_(divisor).to(dtype) if rounds else total


def _sketch(parts: list[_Version], shape: list[int], divisor: float) -> Tensor:
    sketches = [shards.part(holder.value, recorded, Frame(shape, holder.start)) for holder, recorded in parts]
    return torch.stack(sketches).sum(0) / divisor
