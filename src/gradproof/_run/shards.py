"""A shard's part of a tensor's sketch. Sketches are linear, so the parts of all ranks add up to the whole's."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gradproof._run import projection, sketch
from gradproof._run.model import Rank
from gradproof._run.projection import Projection
from gradproof._run.staging import Queue, Staged, Staging
from gradproof._run.values import ShardPlace, Value

_SLAB = 2**20
_MOST_CUTS = 16


class Frame(NamedTuple):
    """The shape of a whole tensor, and where a shard starts in it."""

    shape: list[int]
    start: list[int]

    def box(self, size: Sequence[int]) -> tuple[slice, ...]:
        """The shard's elements within the whole."""
        return tuple(slice(start, start + n) for start, n in zip(self.start, size, strict=False))


class Split(NamedTuple):
    """What a rank knows, or guesses, of where its tensor lies: the fields of `Value`."""

    place: ShardPlace | None
    cuts: list[list[int]]
    rank: Rank | None

    def frames(self, shape: list[int]) -> list[Frame]:
        """The frame for each cut, if all ranks have equal parts."""
        found, rank = [], self.rank or Rank()
        for cut in self.cuts or [[0, 0]]:
            whole, start = (self.place.shape[:], self.place.start[:]) if self.place else (shape[:], [0] * len(shape))
            for dim, index, size in zip(cut, (rank.model, rank.data), (rank.model_size, rank.data_size), strict=True):
                if dim:
                    start[dim - 1] += index * whole[dim - 1]
                    whole[dim - 1] *= size
            found.append(Frame(whole, start))
        return found


def frames_of(value: Value, rank: Rank | None) -> list[Frame]:
    """The frames that a stored value has a sketch for."""
    return Split(value.place, value.cuts, rank).frames(value.shape)


class ShardSketch:
    """For each frame in turn, a packed shard's part of the projection, and then the samples that lie in it."""

    def __init__(self, values: Tensor, frames: Sequence[Frame], results: Staging) -> None:
        self._parts: list[tuple[Staged, Staged]] = []
        for frame in (_real(frame, values.ndim) for frame in frames):
            projected = Projection(math.prod(frame.shape), values)
            for flat, start in _slabs(values, frame):
                projected.add(flat, start)
            inside, index = _sampled(frame, values.shape)
            picked = values.view(-1)[Queue.of(values).upload(index[inside])]
            self._parts.append((results.keep(projected.sums()), results.keep(sketch.cleaned_copy(picked))))

    def tensor(self) -> Tensor:
        """Call it only after the staging's wait."""
        arrays = []
        for sums, picked in self._parts:
            arrays += [projection.scaled(sums.array), picked.array]
        with np.errstate(all="ignore"):
            return torch.from_numpy(np.nan_to_num(np.concatenate(arrays, dtype=arrays[-1].dtype)))


def sketch_of(values: Tensor, frames: Sequence[Frame]) -> Tensor:
    """Sketch a packed shard, and wait for the result."""
    results = Staging()
    found = ShardSketch(values, frames, results)
    results.wait()
    return found.tensor()


def sketch_length(value: Value, rank: Rank | None) -> int:
    """How many numbers a stored sketch has."""
    frames = frames_of(value, rank)
    if all(frame.shape == value.shape for frame in frames):
        return sketch.LENGTH
    return sum(sketch.PROJECTED + int(owned(value, frame).sum()) for frame in frames)


def part(value: Value, rank: Rank | None, frame: Frame) -> Tensor:
    """What a value adds to the sketch of a whole. Unless it is whole itself, the frame must be one of its own."""
    frames, data = (
        ([frame], sketch_of(value.read(), [frame])) if value.whole else (frames_of(value, rank), value.read())
    )
    begin = sum(sketch.PROJECTED + int(owned(value, other).sum()) for other in frames[: frames.index(frame)])
    inside, result = torch.from_numpy(owned(value, frame)), data.new_zeros(sketch.LENGTH)
    result[: sketch.PROJECTED] = data[begin : begin + sketch.PROJECTED]
    result[sketch.PROJECTED :][inside] = data[begin + sketch.PROJECTED :][: int(inside.sum())]
    return result


def owned(value: Value, frame: Frame) -> np.ndarray:
    """For each sample of the whole, whether it lies in the value."""
    size = [*value.shape, 2] if value.dtype.is_complex else value.shape
    return _sampled(_real(frame, len(size)), size)[0]


def is_possible(value: Value, rank: Rank | None) -> bool:
    """Whether a stored value's place and cuts make sense."""
    if rank is None or (value.place is None and not value.cuts):
        return value.place is None and not value.cuts
    if len(value.cuts) > _MOST_CUTS or any(len(cut) != 2 or max(cut) > len(value.shape) for cut in value.cuts):
        return False
    if value.place is not None and not _lies_within(value, value.place):
        return False
    return all(math.prod(frame.shape) < 2**62 for frame in frames_of(value, rank))


def _lies_within(value: Value, place: ShardPlace) -> bool:
    if not (len(place.shape) == len(place.start) == len(value.shape) and place.divisor):
        return False
    dims = zip(place.start, value.shape, place.shape, strict=True)
    return not value.count or all(start + size <= whole for start, size, whole in dims)


def _real(frame: Frame, ndim: int) -> Frame:
    """The frame of a complex tensor's pairs of reals."""
    return frame if len(frame.shape) == ndim else Frame([*frame.shape, 2], [*frame.start, 0])


def _sampled(frame: Frame, size: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """Which samples of the whole lie in a shard, and where in it."""
    rest, inside = sketch.places(math.prod(frame.shape)), np.ones(sketch.SAMPLES, bool)
    index, step = np.zeros(sketch.SAMPLES, np.int64), 1
    for whole, start, length in reversed(list(zip(frame.shape, frame.start, size, strict=True))):
        rest, at = np.divmod(rest, whole)
        inside &= (start <= at) & (at < start + length)
        index += (at - start) * step
        step *= length
    return inside, index


def _slabs(values: Tensor, frame: Frame) -> Iterator[tuple[Tensor, int]]:
    """A shard as runs of the whole's elements, with zeros for those of other ranks, and where each run starts."""
    if not values.numel():
        return
    if list(values.shape[1:]) == frame.shape[1:]:
        flat, first = values.view(-1), frame.start[0] * math.prod(frame.shape[1:]) if frame.shape else 0
        yield from ((sketch.cleaned(flat[at : at + 4 * _SLAB]), first + at) for at in range(0, len(flat), 4 * _SLAB))
        return
    row, inner = math.prod(frame.shape[1:]), Frame(frame.shape[1:], frame.start[1:])
    for at in range(0, len(values), step := max(1, _SLAB // row)):
        if row > 16 * _SLAB:
            yield from ((flat, (frame.start[0] + at) * row + start) for flat, start in _slabs(values[at], inner))
            continue
        rows = sketch.cleaned(values[at : at + step])
        slab = rows.new_zeros(len(rows), *inner.shape)
        slab[:, *inner.box(rows.shape[1:])] = rows
        yield slab.view(-1), (frame.start[0] + at) * row
