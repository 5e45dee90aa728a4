"""Cuts the sites that were set aside out of both tapes, and gives both the same inputs: those of the real run."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from gradproof._compare.exact.shortcut.lockstep import Contents, Lockstep, NotProvenError, Walk, layout
from gradproof._compare.roles import Both
from gradproof._numerics import measures
from gradproof._shadow.buffers import whole_vector
from gradproof._shadow.excerpt import Excerpt
from gradproof._shadow.tape import Buffer, Mark, Ref

_Input = tuple[Ref, Callable[[], Tensor]]


def cut(lockstep: Lockstep, wanted: set[Mark], any_gradient: bool) -> Both[Excerpt]:
    """Both excerpts, with the `wanted` marks and those of the claims.

    With `any_gradient`, a random gradient stands in where the real one was not kept. That is as good for a backward
    that is linear, as torch's own are.
    """
    inputs = _Inputs(lockstep, any_gradient)
    wanted = wanted | {mark for claim in lockstep.claims for mark in claim}
    return lockstep.walks.map(lambda walk: _excerpt(walk, wanted, inputs))


class _Inputs:
    """The real values of each numbered contents, from whichever model has kept them."""

    def __init__(self, lockstep: Lockstep, any_gradient: bool) -> None:
        self._random = lockstep.gradients if any_gradient else set()
        self._real: defaultdict[Contents, dict[object, Mark]] = defaultdict(dict)
        for walk in lockstep.walks:
            for mark, contents in walk.at_marks.items():
                if mark.kept is not None:
                    self._real[contents].setdefault(layout(mark.ref), mark)

    def of(self, number: int, buffer: Buffer) -> list[_Input]:
        """What to load into a buffer."""
        if number in self._random:
            return [(whole_vector(buffer), partial(_random_gradient, number, buffer))]
        marks = sorted(self._real[number].values(), key=lambda mark: -math.prod(mark.ref.shape))
        needed = marks[:1] if marks and _is_whole(marks[0].ref) else marks
        return [(replace(mark.ref, buffer=buffer), mark.kept.tensor) for mark in needed if mark.kept is not None]

    def cover(self, number: int, read: Ref) -> bool:
        """Whether that gives all the elements of a tensor."""
        if number in self._random:
            return read.buffer.dtype.is_floating_point
        real = self._real[number]
        return layout(read) in real or any(_is_whole(mark.ref) or _has_all_of(mark.ref, read) for mark in real.values())


def _excerpt(walk: Walk, wanted: set[Mark], inputs: _Inputs) -> Excerpt:
    excerpt, loaded = Excerpt(), set[int]()
    for entry, reads, in_backward in walk.events:
        if isinstance(entry, Mark) and entry not in wanted:
            continue
        for ref, number in ((ref, contents) for ref, contents in reads if isinstance(contents, int)):
            if not inputs.cover(number, ref):
                raise NotProvenError
            for target, source in () if number in loaded else inputs.of(number, ref.buffer):
                excerpt.add_input(target, source)
            loaded.add(number)
        excerpt.entries.append(entry)
        if not in_backward:
            excerpt.forward_end = len(excerpt.entries)
    return excerpt


def _is_whole(ref: Ref) -> bool:
    return (
        not ref.overlaps() and math.prod(ref.shape) * ref.dtype.itemsize == ref.buffer.size * ref.buffer.dtype.itemsize
    )


def _has_all_of(kept: Ref, read: Ref) -> bool:
    """Whether one tensor is the other, transposed or expanded."""

    def steps(ref: Ref) -> list[tuple[int, int]]:
        return sorted((stride, size) for stride, size in zip(ref.stride, ref.shape, strict=True) if stride and size > 1)

    return (kept.dtype, kept.offset, steps(kept)) == (read.dtype, read.offset, steps(read))


def _random_gradient(number: int, buffer: Buffer) -> Tensor:
    like = torch.empty((), device=buffer.device).expand(buffer.size)
    return measures.random_signed_sizes(like, torch.Generator().manual_seed(number), torch.float32)
