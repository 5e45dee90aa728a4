"""One tensor of a distributed run, from what each rank holds of it. No data are read unless they must be."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from gradproof._numerics import measures
from gradproof._run import shards, sketch
from gradproof._run.model import DTYPES, Holder, Rank, Value
from gradproof._run.shards import Frame


class Held(NamedTuple):
    """One rank's value. `recorded` is the place that the rank took itself to have, which its sketches were made for."""

    number: int
    rank: Rank
    value: Value
    recorded: Rank | None


class Reading(NamedTuple):
    """One way to put the values together: `cut` as in `Value.cuts`, the whole's shape, and each rank's start."""

    cut: tuple[int, int]
    shape: list[int]
    starts: list[list[int]]


def readings(held: Sequence[Held]) -> Iterator[Reading]:
    """Each way in which the values fit together, the likeliest first."""
    first = held[0]
    ndim, guesses = len(first.value.shape), [(a, b) for a, b in first.value.cuts] or [(0, 0)]
    if any((each.value.dtype, len(each.value.shape)) != (first.value.dtype, ndim) for each in held):
        return
    if len(held) == 1:  # the other ranks were not recorded
        frames = dict(zip(guesses, shards.frames_of(first.value, first.rank), strict=True))
        own = (first.value.whole and first.value.place is None) or (0, 0) in guesses
        yield from [Reading((0, 0), first.value.full_shape, [(first.value.place or Frame([], [0] * ndim)).start])] * own
        yield from (Reading(cut, frame.shape, [frame.start]) for cut, frame in frames.items())
        return
    differ = varies(held, "model"), varies(held, "data")
    by_model = range(ndim + 1) if first.rank.model_size > 1 and first.value.place is None else [0]
    by_data = range(ndim + 1) if first.rank.data_size > 1 else [0]
    cuts = [(a, b) for a in by_model for b in by_data]
    for cut in sorted(
        cuts,
        key=lambda cut: (
            cut not in guesses,
            sum(bool(c) != d for c, d in zip(cut, differ, strict=True)),
            guesses.index(cut) if cut in guesses else 0,
        ),
    ):
        if (found := _reading(held, cut)) is not None:
            yield found


def varies(held: Sequence[Held], axis: str) -> bool:
    """Whether two ranks that differ only along the "model" or the "data" axis hold other bits at the same place."""
    seen: dict[object, str] = {}
    return any(
        seen.setdefault((rank.data if axis == "model" else rank.model, repr(value.place)), value.digest) != value.digest
        for _, rank, value, _ in held
    )


def assembled(
    held: Sequence[Held], reading: Reading, over_model: bool = False, over_data: bool = False, divisor: float = 1.0
) -> Value | None:
    """The whole tensor, or None if its sketches were made for another reading.

    Ranks with the same part hold copies of it, or terms of a sum along the axes named. If copies differ, the result
    is the first version and has all of them in `copies`.
    """
    cells: dict[object, dict[str, list[tuple[Held, list[int]]]]] = {}
    for each, start in zip(held, reading.starts, strict=True):
        if not (each.value.whole or Frame(reading.shape, start) in shards.frames_of(each.value, each.recorded)):
            return None
        term = each.value.place and each.value.place.term, each.rank.model * over_model, each.rank.data * over_data
        if each.value.count or not math.prod(reading.shape):
            cells.setdefault((tuple(start), term), {}).setdefault(each.value.digest, []).append((each, start))
    place = held[0].value.place
    divisor *= place.divisor if place else 1
    versions = []
    for version in range(max(map(len, cells.values()), default=0)):
        chosen = [list(cell.values())[min(version, len(cell) - 1)] for cell in cells.values()]
        holders = [Holder([each.number for each, _ in same], same[0][1], same[0][0].value) for same in chosen]
        versions.append(_joined(holders, [same[0][0].recorded for same in chosen], reading.shape, divisor))
        versions[-1].unreduced = over_model
    for value in versions if len(versions) > 1 else ():
        value.copies = versions
    return versions[0] if versions else None


def _reading(held: Sequence[Held], cut: tuple[int, int]) -> Reading | None:
    shapes = [each.value.full_shape[:] for each in held]
    starts = [each.value.place.start[:] if each.value.place else [0] * len(each.value.shape) for each in held]
    for dim, along, across in zip(cut, ("model", "data"), ("data", "model"), strict=True):
        lines: dict[int, list[int]] = {}
        for i in sorted(range(len(held)), key=lambda i: getattr(held[i].rank, along)) if dim else ():
            lines.setdefault(getattr(held[i].rank, across), []).append(i)
        for line in lines.values():
            total = 0
            for i in line:
                starts[i][dim - 1] += total
                total += shapes[i][dim - 1]
            for i in line:
                shapes[i][dim - 1] = total
    return Reading(cut, shapes[0], starts) if all(shape == shapes[0] for shape in shapes) else None


def _joined(holders: list[Holder], ranks: list[Rank | None], shape: list[int], divisor: float) -> Value:
    first = holders[0].value
    alone = len(holders) == 1 and first.shape == shape and divisor == 1
    if alone and (first.whole or len(shards.frames_of(first, ranks[0])) == 1):
        return replace(first, place=None, cuts=[], holders=holders)
    dtype, values = DTYPES[first.dtype], [holder.value for holder in holders]
    summed = len({tuple(holder.start) for holder in holders}) < len(holders)
    # A part of a tensor whose other parts are missing is kept as a sketch, rather than as mostly zeros.
    complete = sum(value.count for value in values) >= math.prod(shape)
    whole = all(value.whole for value in values) and (complete or math.prod(shape) <= sketch.SMALL)

    def elements() -> Tensor:
        exact = not first.is_float or not (summed or divisor != 1)
        wide = dtype.to_real() if exact else torch.promote_types(dtype.to_real(), torch.float32)
        total = torch.zeros([*shape, 2] if dtype.is_complex else shape, dtype=wide)
        for holder in holders:
            target = total[Frame(shape, holder.start).box(holder.value.shape)]
            target.add_(holder.value.read()) if summed else target.copy_(holder.value.read())
        return total if exact else total.div_(divisor).to(dtype.to_real())

    def projection() -> Tensor:
        parts = [shards.part(h.value, rank, Frame(shape, h.start)) for h, rank in zip(holders, ranks, strict=True)]
        return torch.stack(parts).sum(0) / divisor

    text = repr([(holder.start, holder.value.digest) for holder in holders] + [divisor])
    digest = first.digest if alone else hashlib.sha256(text.encode()).hexdigest()[:16]
    norm = measures.total(value.norm for value in values) / divisor
    if summed:
        norm = measures.norm(sketch.cleaned(elements()) if whole else projection()[: sketch.PROJECTED])
    bad = min(sum(value.bad for value in values), math.prod(shape))
    return Value(
        first.dtype,
        shape,
        digest,
        norm,
        bad,
        check=None if whole else digest,
        read=elements if whole else projection,
        holders=holders,
    )
