"""Whose forward differs? Opens each site whose output is wrong, and gives its children the reference's values.

A site whose output agrees stays closed, so whatever it does differently inside is no finding. Within an open site each
child's output is put right as it returns, so one fault cannot hide or mimic another. Each pass goes one level deeper,
which keeps the cost linear in the number of layers.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from gradproof._compare import slack
from gradproof._compare.pairs import Link, Pair
from gradproof._compare.shadows import Setting, gap
from gradproof._numerics import measures
from gradproof._shadow.replay import Watch, overwrite
from gradproof._shadow.tape import Buffer, Mark, Op

_VISIBLE = 1e-12
"""A fault of 1e-10 may have faded to this by the time it leaves a site further out."""


@dataclass(eq=False)
class Fault:
    """A pair whose own code or weights make a tensor differ. `at` owns the link, and may be a child."""

    pair: Pair
    at: Pair
    link: Link
    gap: float
    evidence: dict[str, Any]
    got: Tensor | None = None


@dataclass(eq=False)
class Search:
    """The state of the search, and in the end its result.

    Attributes:
        expected: The reference's shadow values.
        gaps: How far each link was off in the last pass, before it was put right.
        opened: For each open pair, how far its output was off when it was opened.
        fed: The pairs whose inputs are put right too, with how far their output was off before that.
        sealed: Pairs that agree as a whole, though their children follow other conventions.
        bridged: Pairs whose weights hold those of a later site too, so that their outputs mean something else.
        excused: The pairs whose own difference is within their slack.
    """

    setting: Setting
    expected: dict[Mark, Tensor]
    strayed: set[Mark]
    gaps: dict[Link, float] = field(default_factory=dict)
    opened: dict[Pair, float] = field(default_factory=dict)
    fed: dict[Pair, float] = field(default_factory=dict)
    sealed: set[Pair] = field(default_factory=set)
    bridged: set[Pair] = field(default_factory=set)
    excused: dict[Pair, float] = field(default_factory=dict)
    faults: list[Fault] = field(default_factory=list)
    _got: dict[Link, Tensor] = field(default_factory=dict)

    def corrected(self) -> set[Link]:
        """The links that are given the reference's values."""
        links = {
            link
            for pair in self.opened
            for child in pair.children
            if child not in self.bridged
            for link in child.outputs
        }
        return links | {link for pair in self.fed for link in pair.inputs}

    def usable(self) -> set[Link]:
        """The links at which the two models mean the same tensor."""
        inside = {link for p in self.sealed for q in p.walk() if q is not p for link in q.inputs + q.outputs}
        near = {link for link, size in self.gaps.items() if size <= slack.EXACT}
        return (near | self.corrected() | set(self.setting.root.outputs)) - inside

    def rerouted(self) -> set[Pair]:
        """The pairs that could not be judged because rounding changed their routing."""
        tapes = {role: side.tape for role, side in self.setting.sides.items()}
        return {p for p in self.excused if any(slack.strays(t, set(p.own(r)), self.strayed) for r, t in tapes.items())}

    def listeners(self, measure: bool = True) -> Watch:
        """What a pass of the candidate does at each link."""
        watch: Watch = defaultdict(list)
        corrected = self.corrected()
        seen: dict[Any, float] = {}
        self._got.clear()

        def visit(link: Link, value: Tensor) -> None:
            expected, refs = self.expected[link.reference.mark], (link.reference.mark.ref, link.candidate.mark.ref)
            if measure and (refs not in seen or refs[0].buffer.written or refs[1].buffer.written):
                seen[refs] = gap(value, expected)
            if measure:
                self.gaps[link] = seen[refs]
            if self.gaps[link] > _VISIBLE and (link in corrected or link in self.setting.root.outputs):
                if measure and len(self._got) < 64:
                    self._got[link] = value.clone()
                if link in corrected:
                    overwrite(value, expected)
                    seen.clear()

        for pair in self.setting.root.walk():
            for link in pair.inputs + pair.outputs:
                if measure or link in corrected:
                    watch[link.candidate.mark].append(partial(visit, link))
        return straying(self.setting.sides["candidate"].tape.steering, self.strayed, watch)

    def run(self) -> None:
        """Go on from a first pass, which the caller has made with `listeners`."""
        self._descend()
        folds = self._folds()
        while folds:  # suppose that they are folds, and keep those that then vanish
            self.bridged = set(folds)
            self.fed.clear()
            self._repeat()
            self._descend()
            wrong = {fault.pair for fault in self.faults}
            if not wrong.intersection(folds.values()):
                break
            folds = {pair: later for pair, later in folds.items() if later not in wrong}
            if not folds:
                self.bridged = set()
                self.fed.clear()
                self._repeat()
                self._descend()
        self._got.clear()

    def _repeat(self) -> None:
        self.setting.run("candidate", self.listeners(), backward=False)

    def _descend(self) -> None:
        while self._advance() or self._conclude():
            self._repeat()

    def _folds(self) -> dict[Pair, Pair]:
        """Sites with other weights, each with the faulty site after it, whose weights one model lacks."""
        held = self.setting.weights.of
        return {
            first.pair: later.pair
            for first, later in pairwise(self.faults)
            if any(couple.differs for couple in held[first.pair].couples)
            and first.pair.parent in (later.pair, later.pair.parent)
            and any(held[later.pair].spare.values())
        }

    def _worst(self, links: list[Link], inherited: set[Link]) -> float:
        return max((self.gaps[link] for link in links if link not in inherited), default=0.0)

    def _visible(self) -> list[Pair]:
        return [self.setting.root, *(c for pair in self.opened for c in pair.children if c not in self.bridged)]

    def _advance(self) -> bool:
        inherited, changed = self.inherited(), False
        folded = {link.candidate.mark.ref.buffer for pair in self.bridged for link in pair.outputs}
        for pair in self._visible():
            size = self._worst(pair.outputs, set())
            if size <= _VISIBLE or pair in self.opened or pair in self.sealed:
                continue
            inputs = [link for link in pair.inputs if link.candidate.mark.ref.buffer not in folded]
            if pair.parent is not None and pair not in self.fed and self._worst(inputs, inherited) > _VISIBLE:
                self.fed[pair], changed = size, True
            elif pair.children:
                self.opened[pair], changed = size, True
        return changed

    def inherited(self) -> set[Link]:
        """Links whose values come from a faulty site by a way that is not put right, such as a cache."""
        tape, corrected = self.setting.sides["candidate"].tape, self.corrected()
        owner: dict[int, Pair] = {}
        for pair in self._visible():
            made = pair.outputs + [link for child in pair.children if child in self.fed for link in child.inputs]
            if pair.parent is not None and self._worst(made, set()) > _VISIBLE:
                owner.update(dict.fromkeys(pair.own("candidate") if pair in self.opened else pair.candidate.span, pair))
        at = defaultdict(list)
        for pair in self.setting.root.walk():
            for link in pair.inputs + pair.outputs:
                at[link.candidate.mark].append(link)
        taint: dict[Buffer, set[Pair]] = {}
        found = set()
        for entry in tape.entries[: tape.forward_end] if owner else ():
            if isinstance(entry, Op):
                sources = {p for ref in entry.reads for p in taint.get(ref.buffer, ())}
                sources |= {owner[entry.position]} if entry.position in owner else set()
                taint.update({ref.buffer: sources for ref in entry.results})
            elif isinstance(entry, Mark):
                for link in at.get(entry, ()):
                    if any(entry.position not in pair.candidate.span for pair in taint.get(entry.ref.buffer, ())):
                        found.add(link)
                    if link in corrected or self.gaps[link] <= _VISIBLE:
                        taint.pop(entry.ref.buffer, None)
        return found

    def _conclude(self) -> bool:
        """Name the faults. True if a site had to be sealed, so that the pass must be repeated."""
        inherited = self.inherited()
        suspects: dict[Pair, list[tuple[Pair, Link]]] = {}
        for pair in self._visible():
            if pair not in self.sealed:
                suspects.setdefault(pair, []).extend((pair, link) for link in pair.outputs)
            mattered = pair in self.fed and not math.isclose(
                self.fed[pair], self.opened.get(pair, self._worst(pair.outputs, set()))
            )
            if mattered and pair.parent is not None:
                suspects.setdefault(pair.parent, []).extend((pair, link) for link in pair.inputs)
        self.faults, self.excused = [], {}
        for pair, places in suspects.items():
            places = [(at, link) for at, link in places if self.gaps[link] > slack.EXACT and link not in inherited]
            if not places:
                continue
            allowed = slack.tolerance(self.setting, pair, self.strayed)
            beyond = [(at, link) for at, link in places if self.gaps[link] > allowed]
            if not beyond:
                self.excused[pair] = allowed
                continue
            at, link = min(beyond, key=lambda place: place[1].candidate.mark.position)
            if self._seal(pair, self.gaps[link]):
                return True
            got, expected = self._got.get(link), self.expected[link.reference.mark]
            evidence = {} if got is None else measures.worst_element(*_unmasked(got.to(expected.device), expected))
            self.faults.append(Fault(pair, at, link, self.gaps[link], evidence, got))
        self.faults.sort(key=lambda fault: fault.link.candidate.mark.position)
        return False

    def _seal(self, pair: Pair, size: float) -> bool:
        """A large difference inside a site that agrees as a whole is a convention, as when a norm is folded away."""
        for outer in pair.lineage():
            whole = self.opened.get(outer, math.inf)
            faded = whole <= 1e-5 and size > max(1e-3, 1e4 * whole)
            undone = outer is pair.parent and size > 20 * whole and self._mismatching_children(outer, size) > 1
            if (faded or undone) and whole <= max(1e-9, slack.of_weights(self.setting, outer, only_spare=not faded)):
                self.sealed.add(outer)
                for inner in outer.walk():
                    self.opened.pop(inner, None)
                    if inner is not outer:
                        self.fed.pop(inner, None)
                return True
        return False

    def _mismatching_children(self, pair: Pair, size: float) -> int:
        """How many of a pair's children, and it itself, are about this far off."""
        return sum(self._worst(each.outputs, set()) > size / 20 for each in (pair, *pair.children))


def straying(marks: list[Mark], strayed: set[Mark], watch: Watch) -> Watch:
    """Add listeners that notice where a shadow would route or branch otherwise than the real run did."""

    def look(mark: Mark, value: Tensor) -> None:
        if mark.native is not None and not torch.equal(value, mark.native):
            strayed.add(mark)
        else:
            strayed.discard(mark)

    for mark in marks:
        watch[mark].append(partial(look, mark))
    return watch


def _unmasked(got: Tensor, expected: Tensor) -> tuple[Tensor, Tensor]:
    if not measures.is_float(got.dtype):
        return got.long(), expected.long()
    return (torch.where((got < -1e8) & (expected < -1e8), expected, got) if got.is_floating_point() else got), expected
