"""Whose forward differs? A search down the tree of sites, with one pass of the candidate's shadow for each level.

A site whose output is wrong is *opened*: each child's output is compared, and then *corrected*, which means replaced
by the reference's. So one fault cannot hide or mimic another, and what is still wrong in an open site is its own code.
A site whose output agrees stays closed, so whatever it does differently inside is no finding.

Three kinds of difference are no fault even in an open site, and are tried in this order. One is *idle* if it lies only
in elements that reach no output, such as padded positions. A *fold* has moved one site's weights into the next. And a
site is *sealed* again if a large difference inside it is gone at its output.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from torch import Tensor

from gradproof._compare.alignment import CallPair, TensorPair
from gradproof._compare.exact import allowance, folds, idle, inherited, own_code
from gradproof._compare.exact.shadows import Shadows, ShadowValues, new_watch, watch_routing
from gradproof._compare.roles import CANDIDATE, Both
from gradproof._numerics.masks import agrees_in_part, relative_error
from gradproof._numerics.tolerances import EXACT
from gradproof._numerics.tolerances.comparison import (
    BACKWARD_GROWTH,
    EXACT_GRADIENT,
    FAR_LARGER,
    OTHER_FORMULA,
    VISIBLE,
    has_vanished,
    kinked_gradient_limit,
)
from gradproof._run.scratch import ShelvedDict
from gradproof._shadow.calls import mark_of, span_of
from gradproof._shadow.replay import Watch, overwrite
from gradproof._shadow.tape import Buffer, Mark, Ref

_MOST_KEPT = 128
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
        conventions: Pairs that are right, but some of whose tensors mean something else in each model. With each,
            how far the gradients around it may differ.
        corrections: The tensors that must get the reference's values for the rest to agree.
        usable: The tensors that mean the same in both models.
        inherited: The tensors that a faulty site spoils by a side door.
        rerouted: Where rounding made a real run route or branch otherwise than its shadow would.
        idle: The pairs whose own difference reaches no result.
        wrong_values: The candidate's values of some tensors that differ.
        partly_right: The tensors that differ in only some of their elements.
    """

    faults: list[ForwardFault]
    errors: dict[TensorPair, float]
    excused: dict[CallPair, float]
    conventions: dict[CallPair, float]
    corrections: set[TensorPair]
    usable: set[TensorPair]
    inherited: set[TensorPair]
    rerouted: set[Mark]
    idle: set[CallPair]
    wrong_values: Mapping[TensorPair, Tensor]
    partly_right: set[TensorPair]

    @classmethod
    def of_agreement(cls, tensors: Iterable[TensorPair], usable: set[TensorPair]) -> "ForwardResult":
        """For tensors that are known to agree without a search."""
        return cls([], dict.fromkeys(tensors, 0.0), {}, {}, set(), usable, set(), set(), set(), {}, set())


class ForwardSearch:
    """Make a first pass of the candidate with `listeners`, and then call `finish`.

    `written` are the arguments and buffers that both models change. They are measured, but count against a site only
    where they are passed on to another. `writers` tells which sites write one.
    """

    def __init__(
        self,
        shadows: Shadows,
        expected: ShadowValues,
        rerouted: set[Mark],
        written: list[TensorPair],
        writers: Callable[[TensorPair], list[CallPair]],
    ) -> None:
        self._writers = writers
        self._written = {_buffers(each): each for each in written if _buffers(each).candidate.written}
        self._shadows, self._root, self._expected, self._rerouted = shadows, shadows.root, expected, rerouted
        self._results = shadows.root.outputs + written
        self._tensors = [tensor for pair in shadows.root.walk() for tensor in pair.tensors] + written
        self._suspects: Mapping[CallPair, float] = {}
        self._partly_right: set[TensorPair] = set()
        self._errors: dict[TensorPair, float] = {}
        self._wrong_values = ShelvedDict[TensorPair]()
        # Each of the next two has how far the pair's output was off before that was done.
        self._opened: dict[CallPair, float] = {}
        self._inputs_corrected: dict[CallPair, float] = {}
        # Pairs that agree as a whole, though their children follow other conventions.
        self._sealed: dict[CallPair, float] = {}
        # Pairs whose outputs mean something else, each with the pair that makes up for it.
        self._folded: dict[CallPair, CallPair] = {}
        self._idle: set[CallPair] = set()
        self._faults: list[ForwardFault] = []
        self._excused: dict[CallPair, float] = {}

    def listeners(self) -> Watch:
        """What a pass of the candidate does: it measures each tensor, and corrects those that need it."""
        watch, corrected = new_watch(), self._corrected()
        measured: dict[tuple[Ref, Ref], float] = {}  # one site's output is often the next one's input
        self._wrong_values.kept.clear()
        self._partly_right.clear()
        for tensor in self._tensors:
            watch[mark_of(tensor.candidate)].append(partial(self._visit, tensor, tensor in corrected, measured))
        watch_routing(self._shadows.models.candidate.tape, self._rerouted, watch)
        return watch

    def error(self, tensor: TensorPair) -> float:
        """How far a tensor was off in the last pass."""
        return self._errors[tensor]

    def around_partly_right(self) -> dict[CallPair, float]:
        """The pairs to open so that outputs which differ only in some elements are corrected."""
        inner = [pair for pair in self._root.descendants() if not self._partly_right.isdisjoint(pair.outputs)]
        return {outer: 0.0 for pair in inner for outer in pair.ancestors()}

    def finish(self, suspects: Mapping[CallPair, float]) -> ForwardResult:
        """Go on from the first pass until every difference has its site.

        `suspects` are opened even if their outputs agree. With each is the error of what else it may have spoiled.
        """
        self._suspects = suspects
        self._descend()
        self._drop_idle()
        self._try_folds()
        if self._seal() and not self._folded:
            self._try_folds()
        corrected = self._corrected()
        agreeing = {tensor for tensor, error in self._errors.items() if error <= EXACT}
        sealed_in = {tensor for pair in self._sealed for inner in pair.descendants() for tensor in inner.tensors}
        return ForwardResult(
            faults=self._faults,
            errors=self._errors,
            excused=self._excused,
            conventions={first: BACKWARD_GROWTH * self._fold_allowance(first) for first in self._folded}
            | {pair: kinked_gradient_limit(whole) for pair, whole in self._sealed.items()},
            corrections={tensor for tensor in corrected if self._errors[tensor] > VISIBLE},
            usable=(agreeing | corrected | set(self._root.outputs)) - sealed_in,
            inherited=self._inherited(),
            rerouted=self._rerouted,
            idle=self._idle,
            wrong_values=self._wrong_values,
            partly_right=self._partly_right,
        )

    def _visit(self, tensor: TensorPair, correct: bool, measured: dict[tuple[Ref, Ref], float], value: Tensor) -> None:
        ours, theirs = tensor.ports.map(mark_of)
        key = ours.ref, theirs.ref
        is_known = key in measured and not (ours.ref.buffer.written or theirs.ref.buffer.written)
        if is_known and measured[key] <= VISIBLE:
            self._errors[tensor] = measured[key]
            return
        expected = self._expected[ours]
        self._errors[tensor] = measured[key] = measured[key] if is_known else relative_error(value, expected)
        if measured[key] <= VISIBLE:
            return
        if measured[key] > OTHER_FORMULA and agrees_in_part(value, expected, VISIBLE):
            self._partly_right.add(tensor)
        if (correct or tensor in self._results) and len(self._wrong_values) < _MOST_KEPT:
            self._wrong_values.kept[tensor] = self._wrong_values.shelf.put(value, copy=True)
        if correct:
            overwrite(value, expected)
            measured.clear()

    def _replay(self) -> None:
        self._shadows.replay(CANDIDATE, self.listeners(), backward=False)

    def _descend(self) -> None:
        while self._open_more():
            self._replay()
        self._name_faults()

    def _drop_idle(self) -> None:
        if not self._results or any(self._suspects.values()):  # else the difference may show in more than these
            return
        wrong = {pair: [seen.tensor for seen in each] for pair, each in self._wrong_tensors().items()}
        known = self._partly_right.intersection(self._wrong_values).difference(self._results)
        options = {fault.pair: wrong[fault.pair] for fault in self._faults if known.issuperset(wrong[fault.pair])}
        self._idle = idle.find(self._shadows, options, self._wrong_values, self._results, self._expected)
        self._faults = [fault for fault in self._faults if fault.pair not in self._idle]

    def _seal(self) -> bool:
        """Close each site that makes up for a difference inside it, the outermost first. Tells whether one did."""
        while any(self._seal_around(fault) for fault in sorted(self._faults, key=lambda fault: _depth(fault.pair))):
            self._replay()
            self._descend()
        return bool(self._sealed)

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
            error = max(self._worst(pair.outputs), self._suspects.get(pair, 0.0))
            if (error <= VISIBLE and pair not in self._suspects) or pair in self._opened or pair in self._sealed:
                continue
            wrong_inputs = self._worst(set(pair.inputs) - excluded) > VISIBLE
            if wrong_inputs and pair is not self._root and pair not in self._inputs_corrected:
                self._inputs_corrected[pair] = error
            elif pair.children:
                self._opened[pair] = error
        return len(self._opened) + len(self._inputs_corrected) > before

    def _outputs_of_folds(self) -> set[TensorPair]:
        """These differ on purpose, also where they are another site's input."""
        buffers = {_buffers(tensor) for pair in self._folded for tensor in pair.outputs}
        return {tensor for tensor in self._tensors if _buffers(tensor) in buffers} if buffers else set()

    def _inherited(self) -> set[TensorPair]:
        faulty_at: dict[int, CallPair] = {}
        for pair in self._children_in_view():
            passed = [tensor for child in pair.children if child in self._inputs_corrected for tensor in child.inputs]
            if self._worst(pair.outputs + passed) > VISIBLE and pair not in self._idle:
                code = own_code.positions(pair, CANDIDATE) if pair in self._opened else span_of(pair.candidate)
                faulty_at.update(dict.fromkeys(code, pair))
        corrected, tape = self._corrected(), self._shadows.models.candidate.tape
        return inherited.find(tape, faulty_at, self._tensors, lambda t: t in corrected or self._errors[t] <= VISIBLE)

    def _name_faults(self) -> None:
        """Judge each site in view."""
        self._faults, self._excused = [], {}
        for pair, wrong in self._wrong_tensors().items():
            allowed = self._allowance(pair)
            beyond = [seen for seen in wrong if self._errors[seen.tensor] > allowed]
            if not beyond:
                self._excused[pair] = allowed
                continue
            first = min(beyond, key=lambda seen: seen.position)
            self._faults.append(
                ForwardFault(pair, first, self.error(first.tensor), self._wrong_values.get(first.tensor))
            )
        self._faults.sort(key=lambda fault: fault.seen.position)

    def _allowance(self, pair: CallPair) -> float:
        """What takes the output of a fold also gets the rounding of the folded weights."""
        taken = set(map(_buffers, pair.inputs))
        before = [
            first
            for first, second in self._folded.items()
            if pair is second or not taken.isdisjoint(map(_buffers, first.outputs))
        ]
        of_folds = allowance.of_fold(self._shadows, [pair, *before]) if before else 0.0
        return max(allowance.of_forward(self._shadows, pair, self._rerouted), of_folds)

    def _fold_allowance(self, first: CallPair) -> float:
        return allowance.of_fold(self._shadows, [first, self._folded[first]])

    def _wrong_tensors(self) -> dict[CallPair, list[Seen]]:
        """By the pair whose own code made them, the outermost first."""
        excluded, in_view = self._inherited(), [self._root, *self._children_in_view()]
        found: dict[CallPair, list[Seen]] = {pair: [] for pair in in_view}
        for pair in in_view:
            for maker, seen in self._judged_at(pair):
                if self._errors[seen.tensor] > EXACT and seen.tensor not in excluded:
                    found.setdefault(maker, []).append(seen)
        return {pair: wrong for pair, wrong in found.items() if wrong and pair not in self._idle}

    def _judged_at(self, pair: CallPair) -> Iterator[tuple[CallPair, Seen]]:
        """A pair's outputs count against itself. Its inputs count against its parent, if correcting them mattered."""
        if pair not in self._sealed:
            yield from ((pair, Seen(pair, tensor)) for tensor in pair.outputs)
        if pair in self._inputs_corrected and pair.parent is not None:
            after = self._opened.get(pair, self._worst(pair.outputs))
            mattered = not math.isclose(self._inputs_corrected[pair], after)
            for tensor in pair.inputs:
                writer = self._last_writer(tensor, pair)
                if writer is not None or mattered:
                    yield writer or pair.parent, Seen(pair, tensor)

    def _last_writer(self, tensor: TensorPair, reader: CallPair) -> CallPair | None:
        """For a cache that is handed from site to site, the one that wrote it last."""
        written = self._written.get(_buffers(tensor))
        if written is None or self._errors[tensor] <= EXACT:
            return None
        writers = self._writers(written)
        before = [pair for pair in writers if own_code.end(pair) <= own_code.start(reader)]
        return reader.parent if reader.parent in writers else max(before, key=own_code.end, default=reader.parent)

    def _seal_around(self, fault: ForwardFault) -> bool:
        """A large difference inside a site that agrees as a whole is a convention, as when a norm is folded away."""
        outer = next(
            (outer for outer in fault.pair.lineage() if self._makes_up_for(outer, fault.pair, fault.error)), None
        )
        if outer is None:
            return False
        self._sealed[outer] = self._opened.pop(outer)
        for inner in outer.descendants():
            self._opened.pop(inner, None)
            self._inputs_corrected.pop(inner, None)
            self._folded.pop(inner, None)
        return True

    def _makes_up_for(self, outer: CallPair, pair: CallPair, error: float) -> bool:
        """Whether `outer` is right up to the rounding of weights that were computed from the reference's."""
        whole = self._opened.get(outer, math.inf)
        # A root that returns only numbers, arrays or sparse tensors has no output in which to see it vanish.
        vanished = has_vanished(error, whole) and any(tensor.candidate.value.is_float for tensor in outer.outputs)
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
        supposed = likely = folds.likely(self._shadows, [fault.pair for fault in self._faults])
        while supposed:
            self._search_again(supposed)
            broken = {folds.broken_by(likely, fault.pair, fault.seen.position) for fault in self._faults}
            holding = {first: second for first, second in supposed.items() if first not in broken}
            if holding == supposed:
                return
            supposed = holding
        if self._folded:
            self._search_again({})

    def _search_again(self, folded: dict[CallPair, CallPair]) -> None:
        self._folded = folded
        self._opened.clear()
        self._inputs_corrected.clear()
        self._replay()
        self._descend()


def _depth(pair: CallPair) -> int:
    return len(list(pair.ancestors()))


def _buffers(tensor: TensorPair) -> Both[Buffer]:
    return tensor.ports.map(lambda port: mark_of(port).ref.buffer)


def correcting(result: ForwardResult, expected: ShadowValues) -> Watch:
    """Listeners for a further pass of the candidate, in which the forward is corrected as the search left it."""

    def correct(tensor: TensorPair, value: Tensor) -> None:
        overwrite(value, expected[mark_of(tensor.reference)])

    watch = new_watch()
    for tensor in result.corrections:
        watch[mark_of(tensor.candidate)].append(partial(correct, tensor))
    return watch
