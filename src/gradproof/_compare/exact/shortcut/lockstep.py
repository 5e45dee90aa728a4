"""Walks two tapes side by side, and numbers the contents of their buffers.

Equal operators on equal contents give equal contents, in any arithmetic, and those get the same number. Some sites are
*set aside*. What they compute is unknown, so wherever the other code reads it there is a *claim* to be checked: that
both models have the same tensor there.
"""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

import torch

from gradproof._compare.exact.shortcut import regions
from gradproof._compare.roles import Both
from gradproof._shadow.tape import Buffer, Entry, Load, Mark, Op, Ref, Tape, refs, results_of


class NotProvenError(Exception):
    """The shortcut does not apply."""


class Unnumbered(Enum):
    """Contents that no operator of both tapes has made."""

    INITIAL = auto()
    SET_ASIDE = auto()


Contents = int | Unnumbered


class Event(NamedTuple):
    """A mark, or an entry of a site that is set aside, with the contents of the buffers that it reads."""

    entry: Entry
    reads: list[tuple[Ref, Contents]]
    in_backward: bool


@dataclass
class Walk:
    """One tape's part.

    Attributes:
        sites: The call sites that are set aside.
        events: All that a replay of those may need, in order.
        at_marks: What each mark's buffer held.
    """

    tape: Tape
    sites: set[str]
    events: list[Event] = field(default_factory=list)
    at_marks: dict[Mark, Contents] = field(default_factory=dict)
    now: dict[Buffer, Contents] = field(default_factory=dict)
    in_backward: bool = False

    def contents(self, ref: Ref) -> Contents:
        """What a tensor's buffer holds at this point."""
        if ref.buffer.whole:
            raise NotProvenError
        return self.now.get(ref.buffer, Unnumbered.INITIAL)

    def add_mark(self, mark: Mark) -> Mark:
        """Take in a mark at this point."""
        self.at_marks[mark] = self.contents(mark.ref)
        self.events.append(Event(mark, [(mark.ref, self.at_marks[mark])], self.in_backward))
        return mark

    def shared_entries(self) -> Iterator[Op | Load]:
        """Those outside the sites. The others become events on the way."""
        for entry in self.tape.entries:
            self.in_backward = entry.position >= self.tape.forward_end
            if isinstance(entry, Mark):
                self.add_mark(entry)
            elif self.sites.isdisjoint(entry.place.stack):
                yield entry
            else:
                reads = [(ref, self.contents(ref)) for ref in _needed_by(entry)]
                self.events.append(Event(entry, reads, self.in_backward))
                self.now.update((ref.buffer, Unnumbered.SET_ASIDE) for ref in results_of(entry))


class Lockstep:
    """Both walks, which are complete once it is made.

    Attributes:
        claims: Marks at which the two models must have the same tensor.
        gradients: The numbers that the backward gave out.

    Raises:
        NotProvenError: The tapes differ outside the sites that are set aside.
    """

    def __init__(self, walks: Both[Walk]) -> None:
        self.walks = walks
        self.claims: list[Both[Mark]] = []
        self.gradients: set[int] = set()
        self._numbers = itertools.count()
        self._start_alike = functools.cache(_start_alike)
        for ours, theirs in itertools.zip_longest(*walks.map(Walk.shared_entries)):
            if ours is None or theirs is None or not _is_same_step(ours, theirs):
                raise NotProvenError
            self._take(Both(ours, theirs))

    def require_equal(self, marks: Both[Mark]) -> None:
        """Two marks of the tapes must have the same tensor, which is a claim unless it is known."""
        contents = Both(*(walk.at_marks[mark] for walk, mark in zip(self.walks, marks, strict=True)))
        if not self._is_known_equal(marks.map(lambda mark: mark.ref), contents):
            self.claims.append(marks)

    def _take(self, entries: Both[Op | Load]) -> None:
        changed = {ref.buffer for ref in results_of(entries.reference)}
        for pair in zip(*entries.map(_needed_by), strict=True):
            tensors = Both(*pair)
            contents = Both(*(walk.contents(ref) for walk, ref in zip(self.walks, tensors, strict=True)))
            if self._is_known_equal(tensors, contents):
                continue
            if tensors.reference.buffer in changed:  # a claim covers one view, and a number the whole buffer
                raise NotProvenError
            self.claims.append(Both(*(walk.add_mark(Mark(ref)) for walk, ref in zip(self.walks, tensors, strict=True))))
        for pair in zip(*entries.map(results_of), strict=True):
            self._number(Both(*pair))

    def _number(self, results: Both[Ref]) -> None:
        if layout(results.reference) != layout(results.candidate):
            raise NotProvenError
        number = next(self._numbers)
        for walk, ref in zip(self.walks, results, strict=True):
            walk.now[ref.buffer] = number
        if self.walks.reference.in_backward:
            self.gradients.add(number)

    def _is_known_equal(self, tensors: Both[Ref], contents: Both[Contents]) -> bool:
        """False if only a replay of the sites can tell."""
        if Unnumbered.SET_ASIDE in contents and tensors.reference.shape == tensors.candidate.shape:
            return False
        if contents.reference != contents.candidate or layout(tensors.reference) != layout(tensors.candidate):
            raise NotProvenError
        if contents.reference is Unnumbered.INITIAL and not self._start_alike(*(ref.buffer for ref in tensors)):
            raise NotProvenError
        return True


def layout(ref: Ref) -> tuple[object, ...]:
    """How a tensor reads its buffer, whichever that is."""
    return ref.dtype, ref.shape, ref.stride, ref.offset, ref.conj, ref.neg, ref.buffer.size, ref.buffer.device


def _needed_by(entry: Op | Load) -> list[Ref]:
    """A load needs what its buffer held only if it replaces a part of that."""
    return entry.reads if isinstance(entry, Op) else [ref for ref in refs(entry) if ref.buffer.written]


def _is_same_step(ours: Op | Load, theirs: Op | Load) -> bool:
    if len(_needed_by(ours)) != len(_needed_by(theirs)) or len(results_of(ours)) != len(results_of(theirs)):
        return False
    if isinstance(ours, Op) and isinstance(theirs, Op):
        return regions.spelling(ours) == regions.spelling(theirs)
    return isinstance(ours, Load) and isinstance(theirs, Load) and torch.equal(ours.data, theirs.data)


def _start_alike(ours: Buffer, theirs: Buffer) -> bool:
    if ours.initial is None or theirs.initial is None:
        return ours.initial is theirs.initial
    return torch.equal(ours.initial, theirs.initial)
