"""Whose backward differs? Every site gets the reference's incoming gradient, and must send on the reference's."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from gradproof._compare.alignment import CallPair, TensorPair
from gradproof._compare.discrepancy import TensorName
from gradproof._compare.exact import allowance, forward, own_code
from gradproof._compare.exact.forward import ForwardResult
from gradproof._compare.exact.gradient_flow import Flow, GradOutput, only_in_candidate, reference_marks
from gradproof._compare.exact.shadows import Shadows, ShadowValues, keep
from gradproof._compare.roles import CANDIDATE, REFERENCE, Both, Role
from gradproof._numerics import measures
from gradproof._numerics.masks import relative_error
from gradproof._numerics.tolerances.comparison import BACKWARD_GROWTH, EXACT_CANCELLED_SHARE, EXACT_GRADIENT
from gradproof._shadow.calls import TapedCall, edge_of, mark_of
from gradproof._shadow.replay import Watch, overwrite, store_copy
from gradproof._shadow.tape import Mark, Op


@dataclass(frozen=True)
class WrongGradient:
    """A gradient that a pair's own backward gets wrong. `weights` are those of the pair that show it."""

    pair: CallPair
    tensor: TensorName
    error: float
    values: Both[Tensor]
    weights: tuple[str, ...] = ()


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
    """

    faults: list[BackwardFault]
    unjudged: list[CallPair]
    agreed: set[Mark]
    totals: ShadowValues


def search(
    shadows: Shadows, expected: ShadowValues, result: ForwardResult, flow: Flow, explained: set[CallPair]
) -> BackwardResult:
    """Judge each pair's backward by itself.

    A pair whose forward is `explained` as different has another gradient too, and so have those around it.
    """
    one_pass = _CorrectedPass(shadows, expected, flow)
    totals = one_pass.run(forward.correcting(result, expected))
    suspects = _with_pass_through_sites(shadows, one_pass.wrong)
    faults = _innermost(shadows, result, suspects, explained)
    # The gradient of a view that is changed in place goes past it, so nothing corrects it there.
    last = max(map(own_code.start, [*explained, *(fault.pair for fault in faults)]), default=-1)
    unjudged = [
        fault.pair
        for fault in faults
        if isinstance(fault, WrongGradient) and _is_bypassed(fault.pair, flow) and own_code.end(fault.pair) <= last
    ]
    return BackwardResult([fault for fault in faults if fault.pair not in unjudged], unjudged, one_pass.agreed, totals)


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
    """One backward of the candidate, in which each gradient that reaches a site is compared and then corrected."""

    def __init__(self, shadows: Shadows, expected: ShadowValues, flow: Flow) -> None:
        self.wrong: dict[CallPair, list[WrongGradient]] = defaultdict(list)
        self.agreed: set[Mark] = set()
        self._shadows, self._expected, self._flow = shadows, expected, flow
        largest = max((measures.rms(expected[mark]) for mark in reference_marks(flow)), default=0.0)
        self._least_rms = EXACT_CANCELLED_SHARE * largest

    def run(self, watch: Watch) -> ShadowValues:
        """Fill in `wrong` and `agreed`, and return the whole gradients of the leaves."""
        for pair, incoming in self._each_incoming():
            self._watch_incoming(pair, incoming, watch)
        for pair in self._flow:
            for tensor, mark in only_in_candidate(pair):
                watch[mark].append(partial(self._arrive_unexpectedly, pair, tensor))
        sent: ShadowValues = {}
        for mark in {mark for site in self._flow.values() for each in site.inputs for mark in each.candidate}:
            watch[mark].append(partial(store_copy, sent, mark))
        leaves = self._shadows.graphs.candidate.leaves.values()
        totals = keep((leaf.gradient for leaf in leaves if leaf.gradient is not None), watch)
        self._shadows.replay(CANDIDATE, watch, backward=True)
        for pair in self._flow:
            self._compare_outgoing(pair, sent)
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
        right = self._expected[incoming.reference]

        def arrive(value: Tensor) -> None:
            error = relative_error(measures.dense(value), right, self._least_rms)
            if error > EXACT_GRADIENT and value.layout == torch.strided:
                self._blame_user_of(pair, incoming.tensor, error, Both(right, value.clone()))
                overwrite(value, right)

        if incoming.candidate is not None:
            watch[incoming.candidate].append(arrive)
        elif measures.norm(right) and edge_of(incoming.tensor.candidate) is not None:
            self._blame_user_of(pair, incoming.tensor, 1.0, Both(right, torch.zeros_like(right)))

    def _arrive_unexpectedly(self, pair: CallPair, tensor: TensorPair, value: Tensor) -> None:
        """The reference stops this gradient further on. Held back here too, it spreads no blame."""
        if value.layout == torch.strided and measures.rms(value) > EXACT_GRADIENT * self._least_rms:
            self._blame_user_of(pair, tensor, 1.0, Both(torch.zeros_like(value), value.clone()))
            overwrite(value, torch.zeros_like(value))

    def _blame_user_of(self, pair: CallPair, tensor: TensorPair, error: float, values: Both[Tensor]) -> None:
        """A wrong gradient comes from whatever uses the output, which is the code of the site around it."""
        parent = next((outer for outer in pair.ancestors() if outer in self._flow), None)
        if parent is not None and self._flow[parent].reached:
            name = TensorName(tensor.name, child=pair.site, gradient=True)
            self.wrong[parent].append(WrongGradient(parent, name, error, values))

    def _compare_outgoing(self, pair: CallPair, sent: ShadowValues) -> None:
        site = self._flow[pair]
        if not (site.reached or site.left_graph):
            return
        for each in site.inputs:
            sums = each.sums(self._expected, sent)
            error = 0.0 if sums is None else relative_error(sums.candidate, sums.reference, self._least_rms)
            if sums is None or error <= EXACT_GRADIENT:
                self.agreed.update(each.reference + each.candidate)
                continue
            weights = () if each.weights is None else (each.name,)
            self.wrong[pair].append(WrongGradient(pair, TensorName(each.name, gradient=True), error, sums, weights))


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
    shadows: Shadows, result: ForwardResult, wrong: dict[CallPair, list[WrongGradient]], explained: set[CallPair]
) -> list[BackwardFault]:
    """Go from the leaves outwards. What a pair gets wrong, or is allowed to, is also allowed of those around it."""
    covered = {outer: math.inf for pair in explained for outer in pair.lineage()}
    faults: list[BackwardFault] = []
    for pair in reversed(list(shadows.root.walk())):
        write = _overwrite(shadows, pair)
        if write is None and pair not in wrong:
            continue
        allowed = max(allowance.of_backward(shadows, pair, result.rerouted), covered.get(pair, 0.0))
        fault = write or _first_beyond(wrong[pair], allowed)
        if fault is not None:
            faults.append(fault)
        for outer in pair.lineage():
            covered[outer] = max(covered.get(outer, 0.0), math.inf if fault else BACKWARD_GROWTH * allowed)
    return sorted(faults, key=lambda fault: -own_code.end(fault.pair))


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
