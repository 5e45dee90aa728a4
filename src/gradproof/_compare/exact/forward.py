"""Whose forward differs? A search down the tree of sites, with one pass of the candidate's shadow for each level.

A site whose output is wrong is *opened*: each child's output is compared, and then *corrected*, which means replaced
by the reference's. So one fault cannot hide or mimic another, and what is still wrong in an open site is its own code.
A site whose output agrees stays closed, so whatever it does differently inside is no finding.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import NamedTuple

from torch import Tensor

from gradproof._compare.alignment import CallPair, TensorPair
from gradproof._compare.exact import allowance, inherited, own_code
from gradproof._compare.exact.shadows import Shadows, ShadowValues, new_watch, watch_routing
from gradproof._compare.roles import CANDIDATE
from gradproof._numerics.masks import relative_error
from gradproof._numerics.tolerances import EXACT
from gradproof._numerics.tolerances.comparison import EXACT_GRADIENT, FAR_LARGER, VISIBLE, has_vanished
from gradproof._shadow.calls import mark_of, span_of
from gradproof._shadow.replay import Watch, overwrite
from gradproof._shadow.tape import Mark, Ref

_MOST_KEPT = 64
"""How many wrong tensors of a pass are kept to describe them."""


class Seen(NamedTuple):
    """A tensor, and the pair at whose boundary it is."""

    at: CallPair
    tensor: TensorPair

    @property
    def position(self) -> int:
        """On the candidate's tape."""
        return mark_of(self.tensor.candidate).position


class ForwardFault(NamedTuple):
    """A pair whose own code or weights make a tensor differ: its output, or what it passes to a child."""

    pair: CallPair
    seen: Seen
    error: float
    got: Tensor | None


@dataclass(frozen=True)
class ForwardResult:
    """What the search found.

    Attributes:
        errors: How far each tensor was off in the last pass, before it was corrected.
        excused: The pairs whose own difference is within their allowance, with that allowance.
        conventions: Pairs that are right, but some of whose tensors mean something else in each model.
        corrections: The tensors that must get the reference's values for the rest to agree.
        usable: The tensors that mean the same in both models.
        inherited: The tensors that a faulty site spoils by a side door.
        rerouted: Where rounding made a real run route or branch otherwise than its shadow would.
    """

    faults: list[ForwardFault]
    errors: dict[TensorPair, float]
    excused: dict[CallPair, float]
    conventions: set[CallPair]
    corrections: set[TensorPair]
    usable: set[TensorPair]
    inherited: set[TensorPair]
    rerouted: set[Mark]


class ForwardSearch:
    """Make a first pass of the candidate with `listeners`, and then call `finish`."""

    def __init__(self, shadows: Shadows, expected: ShadowValues, rerouted: set[Mark]) -> None:
        self._shadows, self._root, self._expected, self._rerouted = shadows, shadows.root, expected, rerouted
        self._tensors = [tensor for pair in shadows.root.walk() for tensor in pair.tensors]
        self._errors: dict[TensorPair, float] = {}
        self._wrong_values: dict[TensorPair, Tensor] = {}
        # Each of the next two has how far the pair's output was off before that was done.
        self._opened: dict[CallPair, float] = {}
        self._inputs_corrected: dict[CallPair, float] = {}
        # Pairs that agree as a whole, though their children follow other conventions.
        self._sealed: set[CallPair] = set()
        # Pairs whose weights hold those of a later site too, so that their outputs mean something else.
        self._folded: set[CallPair] = set()
        self._faults: list[ForwardFault] = []
        self._excused: dict[CallPair, float] = {}

    def listeners(self) -> Watch:
        """What a pass of the candidate does: it measures each tensor, and corrects those that need it."""
        watch, corrected = new_watch(), self._corrected()
        measured: dict[tuple[Ref, Ref], float] = {}  # one site's output is often the next one's input
        self._wrong_values.clear()
        for tensor in self._tensors:
            watch[mark_of(tensor.candidate)].append(partial(self._visit, tensor, tensor in corrected, measured))
        watch_routing(self._shadows.models.candidate.tape, self._rerouted, watch)
        return watch

    def finish(self) -> ForwardResult:
        """Go on from the first pass until every difference has its site."""
        self._descend()
        self._try_folds()
        corrected = self._corrected()
        agreeing = {tensor for tensor, error in self._errors.items() if error <= EXACT}
        sealed_in = {tensor for pair in self._sealed for inner in pair.descendants() for tensor in inner.tensors}
        return ForwardResult(
            faults=self._faults,
            errors=self._errors,
            excused=self._excused,
            conventions=self._sealed | self._folded,
            corrections={tensor for tensor in corrected if self._errors[tensor] > VISIBLE},
            usable=(agreeing | corrected | set(self._root.outputs)) - sealed_in,
            inherited=self._inherited(),
            rerouted=self._rerouted,
        )

    def _visit(self, tensor: TensorPair, correct: bool, measured: dict[tuple[Ref, Ref], float], value: Tensor) -> None:
        ours, theirs = tensor.ports.map(mark_of)
        key = ours.ref, theirs.ref
        if key not in measured or ours.ref.buffer.written or theirs.ref.buffer.written:
            measured[key] = relative_error(value, self._expected[ours])
        self._errors[tensor] = measured[key]
        if measured[key] <= VISIBLE:
            return
        if (correct or tensor in self._root.outputs) and len(self._wrong_values) < _MOST_KEPT:
            self._wrong_values[tensor] = value.clone()
        if correct:
            overwrite(value, self._expected[ours])
            measured.clear()

    def _replay(self) -> None:
        self._shadows.replay(CANDIDATE, self.listeners(), backward=False)

    def _descend(self) -> None:
        while self._open_more() or self._name_faults():
            self._replay()

    def _children_in_view(self) -> list[CallPair]:
        return [child for pair in self._opened for child in pair.children if child not in self._folded]

    def _corrected(self) -> set[TensorPair]:
        outputs = {tensor for child in self._children_in_view() for tensor in child.outputs}
        return outputs | {tensor for pair in self._inputs_corrected for tensor in pair.inputs}

    def _worst(self, tensors: Iterable[TensorPair]) -> float:
        return max((self._errors[tensor] for tensor in tensors), default=0.0)

    def _open_more(self) -> bool:
        """Take the next step at each site whose output is wrong: first correct its inputs, and then open it."""
        before = len(self._opened) + len(self._inputs_corrected)
        excluded = self._inherited() | self._outputs_of_folds()
        for pair in [self._root, *self._children_in_view()]:
            error = self._worst(pair.outputs)
            if error <= VISIBLE or pair in self._opened or pair in self._sealed:
                continue
            wrong_inputs = self._worst(set(pair.inputs) - excluded) > VISIBLE
            if wrong_inputs and pair is not self._root and pair not in self._inputs_corrected:
                self._inputs_corrected[pair] = error
            elif pair.children:
                self._opened[pair] = error
        return len(self._opened) + len(self._inputs_corrected) > before

    def _outputs_of_folds(self) -> set[TensorPair]:
        """These differ on purpose, also where they are another site's input."""
        buffers = {mark_of(tensor.candidate).ref.buffer for pair in self._folded for tensor in pair.outputs}
        return {tensor for tensor in self._tensors if mark_of(tensor.candidate).ref.buffer in buffers}

    def _inherited(self) -> set[TensorPair]:
        faulty_at: dict[int, CallPair] = {}
        for pair in self._children_in_view():
            passed = [tensor for child in pair.children if child in self._inputs_corrected for tensor in child.inputs]
            if self._worst(pair.outputs + passed) > VISIBLE:
                code = own_code.positions(pair, CANDIDATE) if pair in self._opened else span_of(pair.candidate)
                faulty_at.update(dict.fromkeys(code, pair))
        corrected, tape = self._corrected(), self._shadows.models.candidate.tape
        return inherited.find(tape, faulty_at, self._tensors, lambda t: t in corrected or self._errors[t] <= VISIBLE)

    def _name_faults(self) -> bool:
        """Judge each site in view. True if one had to be sealed, so that the pass must be repeated."""
        self._faults, self._excused = [], {}
        for pair, wrong in self._wrong_tensors().items():
            allowed = allowance.of_forward(self._shadows, pair, self._rerouted)
            beyond = [seen for seen in wrong if self._errors[seen.tensor] > allowed]
            if not beyond:
                self._excused[pair] = allowed
                continue
            first = min(beyond, key=lambda seen: seen.position)
            error = self._errors[first.tensor]
            if self._seal_around(pair, error):
                return True
            self._faults.append(ForwardFault(pair, first, error, self._wrong_values.get(first.tensor)))
        self._faults.sort(key=lambda fault: fault.seen.position)
        return False

    def _wrong_tensors(self) -> dict[CallPair, list[Seen]]:
        """By the pair whose own code made them, the outermost first."""
        excluded, in_view = self._inherited(), [self._root, *self._children_in_view()]
        found: dict[CallPair, list[Seen]] = {pair: [] for pair in in_view}
        for pair in in_view:
            for maker, seen in self._judged_at(pair):
                if self._errors[seen.tensor] > EXACT and seen.tensor not in excluded:
                    found.setdefault(maker, []).append(seen)
        return {pair: wrong for pair, wrong in found.items() if wrong}

    def _judged_at(self, pair: CallPair) -> Iterator[tuple[CallPair, Seen]]:
        """A pair's outputs count against itself. Its inputs count against its parent, if correcting them mattered."""
        if pair not in self._sealed:
            yield from ((pair, Seen(pair, tensor)) for tensor in pair.outputs)
        if pair in self._inputs_corrected and pair.parent is not None:
            after = self._opened.get(pair, self._worst(pair.outputs))
            if not math.isclose(self._inputs_corrected[pair], after):
                yield from ((pair.parent, Seen(pair, tensor)) for tensor in pair.inputs)

    def _seal_around(self, pair: CallPair, error: float) -> bool:
        """A large difference inside a site that agrees as a whole is a convention, as when a norm is folded away."""
        outer = next((outer for outer in pair.lineage() if self._makes_up_for(outer, pair, error)), None)
        if outer is None:
            return False
        self._sealed.add(outer)
        self._opened.pop(outer, None)
        for inner in outer.descendants():
            self._opened.pop(inner, None)
            self._inputs_corrected.pop(inner, None)
        return True

    def _makes_up_for(self, outer: CallPair, pair: CallPair, error: float) -> bool:
        """Whether `outer` is right up to the rounding of weights that were computed from the reference's."""
        whole = self._opened.get(outer, math.inf)
        vanished = has_vanished(error, whole)
        if not vanished and not (outer is pair.parent and self._is_undone(outer, error, whole)):
            return False
        return whole <= max(
            EXACT_GRADIENT, allowance.of_derived_weights(self._shadows, outer, needs_spare=not vanished)
        )

    def _is_undone(self, outer: CallPair, error: float, whole: float) -> bool:
        """Whether a second large difference within `outer` cancels the first."""
        far_off = [each for each in (outer, *outer.children) if self._worst(each.outputs) > error / FAR_LARGER]
        return error > FAR_LARGER * whole and len(far_off) > 1

    def _try_folds(self) -> None:
        """Suppose that the likely folds are folds, and keep those whose second half is then right."""
        folds = self._likely_folds()
        while folds:
            self._search_again(folded=set(folds))
            faulty = {fault.pair for fault in self._faults}
            holding = {first: second for first, second in folds.items() if second not in faulty}
            if holding == folds:
                return
            folds = holding
        if self._folded:
            self._search_again(folded=set())

    def _search_again(self, folded: set[CallPair]) -> None:
        self._folded = folded
        self._inputs_corrected.clear()
        self._replay()
        self._descend()

    def _likely_folds(self) -> dict[CallPair, CallPair]:
        """A site with other weights, and the faulty site right after it, whose weights one model lacks."""
        sites = self._shadows.weights.sites
        return {
            first: second
            for first, second in pairwise(fault.pair for fault in self._faults)
            if sites[first].changed and first.parent in (second, second.parent) and any(sites[second].spare)
        }


def correcting(result: ForwardResult, expected: ShadowValues) -> Watch:
    """Listeners for a further pass of the candidate, in which the forward is corrected as the search left it."""
    watch = new_watch()
    for tensor in result.corrections:
        watch[mark_of(tensor.candidate)].append(partial(overwrite, value=expected[mark_of(tensor.reference)]))
    return watch
