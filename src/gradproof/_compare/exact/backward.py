"""Whose backward differs? Every site gets the reference's incoming gradient, and must send on the reference's."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from gradproof._compare.alignment import CallPair, TensorPair
from gradproof._compare.discrepancy import TensorName
from gradproof._compare.exact import allowance, forward, gradient_flow, own_code
from gradproof._compare.exact.expected import Expected
from gradproof._compare.exact.forward import ForwardResult
from gradproof._compare.exact.gradient_flow import Flow, GradInput, GradOutput, all_reference_marks, only_in_candidate
from gradproof._compare.exact.leaf_gradients import LeafGradients
from gradproof._compare.exact.outgoing import Outgoing
from gradproof._compare.exact.shadows import Shadows
from gradproof._compare.roles import CANDIDATE, REFERENCE, Both, Role
from gradproof._numerics import folding, measures
from gradproof._numerics.masks import relative_error
from gradproof._numerics.tolerances.comparison import (
    BACKWARD_GROWTH,
    EXACT_CANCELLED_SHARE,
    EXACT_GRADIENT,
    OTHER_FORMULA,
    kinked_gradient_limit,
)
from gradproof._run.scratch import Kept, Shelf
from gradproof._shadow.calls import TapedCall, edge_of, mark_of
from gradproof._shadow.replay import Watch, overwrite
from gradproof._shadow.tape import Mark, Op


@dataclass(frozen=True)
class WrongGradient:
    """A gradient that a pair's own backward gets wrong. `weights` are those of the pair that show it.

    If it is `folded`, then only the folds of its two sides are `kept`.
    """

    pair: CallPair
    tensor: TensorName
    error: float
    kept: Both[Kept]
    weights: tuple[str, ...] = ()
    folded: GradInput | None = None

    @property
    def values(self) -> Both[Tensor]:
        """Its two sides."""
        return self.kept.map(Kept.tensor)


class Overwrite(NamedTuple):
    """An operator with which a pair's custom backward writes into the gradient that it was given."""

    pair: CallPair
    op: Op


BackwardFault = WrongGradient | Overwrite


class BackwardResult(NamedTuple):
    """What one pass shows in which each site got the reference's gradient.

    Attributes:
        faults: At the innermost pairs, in the order of the backward.
        unjudged: Pairs whose gradient is wrong, but which may have inherited that from a later one.
        agreed: The parts of gradients, on both tapes, that are equal in the two models.
        totals: The candidate's whole gradient of each weight and input.
        errors: How far off the worst gradient is that each pair's own code made, if any is.
        limits: How far those may be off. It is infinite where another difference hides the pair's own.
    """

    faults: list[BackwardFault]
    unjudged: list[CallPair]
    agreed: set[Mark]
    totals: LeafGradients
    errors: dict[CallPair, float]
    limits: dict[CallPair, float]


def search(
    shadows: Shadows, expected: Expected, result: ForwardResult, flow: Flow, explained: set[CallPair]
) -> BackwardResult:
    """Judge each pair's backward by itself.

    A pair whose forward is `explained` as different has another gradient too. That is corrected as it leaves the
    pair, or else those around it have another one as well.
    """
    found = _search_once(shadows, expected, result, flow, explained)
    folded = [fault.folded for fault in found.faults if isinstance(fault, WrongGradient) and fault.folded]
    if not folded:
        return found
    expected.fetch(shadows, folded)  # a diagnosis needs every element
    return _search_once(shadows, expected, result, gradient_flow.unfolded(flow, folded), explained)


def _search_once(
    shadows: Shadows, expected: Expected, result: ForwardResult, flow: Flow, explained: set[CallPair]
) -> BackwardResult:
    one_pass = _CorrectedPass(shadows, expected, flow)
    totals = one_pass.run(forward.correcting(result, expected.values))
    suspects = _with_pass_through_sites(shadows, one_pass.wrong)

    def spreads(pair: CallPair) -> bool:
        if pair in one_pass.uncorrected or _is_recomputed(pair) or _passes_through(pair):
            return True
        return not gradient_flow.is_contained(pair, shadows.graphs, flow)

    faults, limits = _innermost(shadows, result, suspects, explained, spreads)
    # The gradient of a view that is changed in place goes past it, so nothing may correct it there.
    last = max(map(own_code.start, filter(spreads, [*explained, *(fault.pair for fault in faults)])), default=-1)
    unjudged = [
        fault.pair
        for fault in faults
        if isinstance(fault, WrongGradient) and _is_bypassed(fault.pair, flow) and own_code.end(fault.pair) <= last
    ]
    errors = {pair: max(each.error for each in wrong) for pair, wrong in suspects.items()}
    judged = [fault for fault in faults if fault.pair not in unjudged]
    return BackwardResult(judged, unjudged, one_pass.agreed, totals, errors, limits)


def recomputed_after(pairs: set[CallPair]) -> set[CallPair]:
    """The pairs that checkpointing may run again on the results of these, which nothing corrects the second time."""
    found = set()
    for pair in pairs:
        recomputed = [outer for outer in pair.lineage() if _is_recomputed(outer)]
        region = (recomputed[-1].parent if recomputed else None) or pair
        found |= {each for each in region.walk() if _is_recomputed(each) and own_code.end(each) > own_code.start(pair)}
    return found - pairs


def _is_recomputed(pair: CallPair) -> bool:
    return isinstance(pair.candidate, TapedCall) and pair.candidate.recomputed


class _CorrectedPass:
    """One backward of the candidate, in which each gradient at a site's boundary is compared and then corrected."""

    def __init__(self, shadows: Shadows, expected: Expected, flow: Flow) -> None:
        self.wrong: dict[CallPair, list[WrongGradient]] = defaultdict(list)
        self.agreed: set[Mark] = set()
        self.uncorrected: set[CallPair] = set()
        self._sent_wrongly: dict[tuple[CallPair, str], WrongGradient] = {}
        self._shadows, self._expected, self._flow = shadows, expected, flow
        self._shelf = Shelf()
        marks = all_reference_marks(flow)
        largest = max((expected.sizes[mark] for mark in marks), default=0.0)
        self._least_rms = EXACT_CANCELLED_SHARE * largest

    def run(self, watch: Watch) -> LeafGradients:
        """Fill in the attributes, and return the whole gradients of the leaves."""
        for pair, incoming in self._each_incoming():
            self._watch_incoming(pair, incoming, watch)
        for pair in self._flow:
            for tensor, mark in only_in_candidate(pair):
                watch[mark].append(partial(self._arrive_unexpectedly, pair, tensor, mark))
        outgoing = Outgoing(self._expected, self._leave)
        for pair in reversed(self._flow):  # an inner site's share is corrected before it counts in an outer one's
            if self._flow[pair].reached or self._flow[pair].left_graph:
                outgoing.add(pair, self._flow[pair].inputs, watch)
        totals = LeafGradients.listening(self._shadows, CANDIDATE, watch)
        self._shadows.replay(CANDIDATE, watch, backward=True)
        outgoing.finish()
        for pair, site in self._flow.items():
            keys = [(pair, each.name) for each in site.inputs]
            for key in filter(self._sent_wrongly.__contains__, keys):
                self.wrong[pair].append(self._sent_wrongly[key])
        return totals

    def _each_incoming(self) -> Iterator[tuple[CallPair, GradOutput]]:
        """Nested sites may return one tensor. It counts at the outermost, and so against the code around that."""
        seen = set()
        for pair, site in self._flow.items():
            for incoming in site.outputs:
                if (incoming.reference, incoming.candidate) not in seen:
                    seen.add((incoming.reference, incoming.candidate))
                    yield pair, incoming

    def _watch_incoming(self, pair: CallPair, incoming: GradOutput, watch: Watch) -> None:
        def arrive(value: Tensor) -> None:
            right = self._expected.values[incoming.reference].reshape(value.shape)
            error = relative_error(measures.dense(value), right, self._least_rms)
            if error > EXACT_GRADIENT and value.layout == torch.strided:
                self._blame_user_of(pair, incoming.tensor, error, Both(right, value))
                self._correct(pair, incoming.candidate, value, right)

        if incoming.candidate is not None:
            watch[incoming.candidate].append(arrive)
        elif self._expected.sizes[incoming.reference] and edge_of(incoming.tensor.candidate) is not None:
            right = self._expected.values[incoming.reference]
            self._blame_user_of(pair, incoming.tensor, 1.0, Both(right, torch.zeros_like(right)))

    def _arrive_unexpectedly(self, pair: CallPair, tensor: TensorPair, mark: Mark, value: Tensor) -> None:
        """The reference stops this gradient further on. Held back here too, it spreads no blame."""
        if value.layout == torch.strided and measures.rms(value) > EXACT_GRADIENT * self._least_rms:
            self._blame_user_of(pair, tensor, 1.0, Both(torch.zeros_like(value), value))
            self._correct(pair, mark, value, torch.zeros_like(value))

    def _correct(self, pair: CallPair, mark: Mark | None, value: Tensor, right: Tensor) -> None:
        """A residual connection sends one tensor both ways, so that correcting one may spoil the other."""
        overwrite(value, right)
        if mark is not None and not self._shadows.graphs.candidate.is_private(mark):
            self.uncorrected.update(pair.ancestors())

    def _blame_user_of(self, pair: CallPair, tensor: TensorPair, error: float, values: Both[Tensor]) -> None:
        """A wrong gradient comes from whatever uses the output, which is the code of the site around it."""
        parent = next((outer for outer in pair.ancestors() if outer in self._flow), None)
        if parent is not None and self._flow[parent].reached:
            name = TensorName(tensor.name, child=pair.site, gradient=True)
            self.wrong[parent].append(WrongGradient(parent, name, error, self._copies(values)))

    def _copies(self, values: Both[Tensor]) -> Both[Kept]:
        return values.map(partial(self._shelf.put, copy=True))

    def _leave(self, pair: CallPair, each: GradInput, sums: Both[Tensor] | None, last_part: Tensor | None) -> None:
        least_rms = self._least_rms
        if each.is_folded and each.weights is not None:
            least_rms = folding.rms_of_fold(tuple(each.weights.reference.value.shape), least_rms)
        error = 0.0 if sums is None else relative_error(sums.candidate, sums.reference, least_rms)
        if sums is None or error <= EXACT_GRADIENT:
            self.agreed.update(each.reference + each.candidate)
            return
        weights = () if each.weights is None else (each.name,)
        name = TensorName(each.name, gradient=True)
        self._sent_wrongly[pair, each.name] = WrongGradient(
            pair, name, error, self._copies(sums), weights, each if each.is_folded else None
        )
        if weights:
            return
        if last_part is None or not _can_be_corrected(pair, each, self._shadows):
            self.uncorrected.add(pair)
        else:
            last_part += (sums.reference - sums.candidate).to(last_part.device).reshape(last_part.shape)


def _can_be_corrected(pair: CallPair, gradient: GradInput, shadows: Shadows) -> bool:
    """Its last part must have memory of its own, and both models must pass the same inputs twice."""
    last = max(gradient.candidate, key=lambda mark: mark.position)
    twice = pair.calls.map(lambda call: len(call.inputs) - len({mark_of(port).ref for port in call.inputs.values()}))
    return twice.reference == twice.candidate and shadows.graphs.candidate.is_private(last)


def _with_pass_through_sites(
    shadows: Shadows, wrong: dict[CallPair, list[WrongGradient]]
) -> dict[CallPair, list[WrongGradient]]:
    """A site that hands its input straight on has no gradient of its own to compare, so its parent shows its fault."""
    found = dict(wrong)
    for pair, gradients in wrong.items():
        if any(inner in found for inner in pair.descendants()):
            continue
        suspects = [child for child in pair.children if _passes_through(child) and _meddles(shadows, child)]
        if suspects:
            found[suspects[-1]] = [replace(gradients[0], pair=suspects[-1], weights=())]
    return found


def _passes_through(pair: CallPair) -> bool:
    """Whether the reference returns one of its inputs."""
    given = {edge_of(tensor.reference) for tensor in pair.inputs} - {None}
    return any(edge_of(tensor.reference) in given for tensor in pair.outputs)


def _meddles(shadows: Shadows, pair: CallPair) -> bool:
    """Whether the candidate runs a custom backward within a pair, or loses `requires_grad` there."""
    for inner in pair.walk():
        lost = any(each.reference.requires_grad and not each.candidate.requires_grad for each in inner.outputs)
        if lost and any(each.candidate.requires_grad for each in inner.inputs):
            return True
    return any(node.custom for inner in pair.walk() for node in shadows.own_nodes(inner, CANDIDATE))


def _innermost(
    shadows: Shadows,
    result: ForwardResult,
    wrong: dict[CallPair, list[WrongGradient]],
    explained: set[CallPair],
    spreads: Callable[[CallPair], bool],
) -> tuple[list[BackwardFault], dict[CallPair, float]]:
    """Go from the leaves outwards. Returns the faults, and the limit that each wrong pair was held to.

    What a pair gets wrong, or is allowed to, is also allowed of those around it if its gradient `spreads` to them.
    """
    covered: dict[CallPair, float] = {}

    def cover(pairs: Iterable[CallPair], limit: float) -> None:
        covered.update({pair: max(covered.get(pair, 0.0), limit) for pair in pairs})

    for pair, limit in result.conventions.items():
        cover(pair.lineage(), limit)
    for pair in explained:
        cover(pair.lineage() if spreads(pair) else [pair], math.inf)
    faults: list[BackwardFault] = []
    limits: dict[CallPair, float] = {}
    for pair in reversed(list(shadows.root.walk())):
        write = _overwrite(shadows, pair)
        if write is None and pair not in wrong:
            continue
        own = _own_limit(shadows, pair, result)
        is_plain_cut = pair not in explained and _has_own_cut(pair, wrong.get(pair, []))
        limits[pair] = own if is_plain_cut else max(own, covered.get(pair, 0.0))
        fault = write or _first_beyond(wrong[pair], limits[pair])
        if fault is not None:
            faults.append(fault)
        if write or spreads(pair):
            cover(pair.ancestors(), math.inf if fault else max(BACKWARD_GROWTH * own, limits[pair]))
    return sorted(faults, key=lambda fault: -own_code.end(fault.pair)), limits


def _has_own_cut(pair: CallPair, wrong: list[WrongGradient]) -> bool:
    """Whether a pair's own code detaches what it passes on, and a whole gradient is lost. No child explains that."""
    stops = pair.own.map(lambda calls: sum(len(call.stop_gradients or ()) for call in calls))
    passed = [tensor for child in pair.children for tensor in child.inputs]
    detaches = any(tensor.reference.requires_grad and not tensor.candidate.requires_grad for tensor in passed)
    return stops.candidate > stops.reference and detaches and any(not each.values.candidate.any() for each in wrong)


def _own_limit(shadows: Shadows, pair: CallPair, result: ForwardResult) -> float:
    excused = result.excused.get(pair, 0.0)
    limit = max(allowance.of_backward(shadows, pair, result.rerouted), BACKWARD_GROWTH * excused)
    if excused <= OTHER_FORMULA:
        return limit
    return max(limit, kinked_gradient_limit(max((result.errors[tensor] for tensor in pair.outputs), default=0.0)))


def _first_beyond(gradients: list[WrongGradient], allowed: float) -> WrongGradient | None:
    beyond = [each for each in gradients if each.error > allowed]
    return replace(beyond[0], weights=tuple(name for each in beyond for name in each.weights)) if beyond else None


def _overwrite(shadows: Shadows, pair: CallPair) -> Overwrite | None:
    """It is no difference if the reference does it too."""
    op = next(_writes_to_incoming(shadows, pair, CANDIDATE), None)
    if op is None or any(_writes_to_incoming(shadows, pair, REFERENCE)):
        return None
    return Overwrite(pair, op)


def _writes_to_incoming(shadows: Shadows, pair: CallPair, role: Role) -> Iterator[Op]:
    for node in shadows.own_nodes(pair, role):
        if node.custom:
            incoming = {mark.ref.buffer for mark in node.grad_outputs.values()}
            ops = shadows.models[role].tape.ops(node.backward)
            yield from (op for op in ops if any(ref.buffer in incoming for ref in op.writes))


def _is_bypassed(pair: CallPair, flow: Flow) -> bool:
    """Whether a gradient reached a pair, but not through its outputs."""
    written = any(mark_of(tensor.reference).ref.buffer.written for tensor in pair.outputs)
    return written and pair in flow and not flow[pair].outputs
