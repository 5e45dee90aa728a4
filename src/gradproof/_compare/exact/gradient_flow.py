"""Where on the two tapes the gradients enter and leave each pair."""

import functools
import math
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from gradproof._compare.alignment import CallPair, TensorPair
from gradproof._compare.exact.models import RecordedModel, TapedWeight
from gradproof._compare.exact.weights import CheckedWeights
from gradproof._compare.roles import Both, Role, for_both
from gradproof._numerics import folding
from gradproof._run.model import Call, Port
from gradproof._shadow.calls import edge_of, gradient_edges, mark_of
from gradproof._shadow.recording import Leaf
from gradproof._shadow.tape import Buffer, Edge, Mark, Node


class GradOutput(NamedTuple):
    """The whole gradient of one of a pair's outputs. The candidate's is None where none arrives."""

    tensor: TensorPair
    reference: Mark
    candidate: Mark | None


class GradInput(NamedTuple):
    """A pair's own share of the gradient of an input or a weight, as parts to add up.

    Attributes:
        key: Names it by the reference alone, so that it can be found again beside another candidate.
        weights: If it is a weight's.
        is_folded: It is that of a large weight, which a search compares by its fold.
    """

    name: str
    key: Hashable
    reference: list[Mark]
    candidate: list[Mark]
    weights: CheckedWeights | None = None
    is_folded: bool = False

    def sums(self, reference: Mapping[Mark, Tensor], candidate: Mapping[Mark, Tensor]) -> Both[Tensor] | None:
        """Both sides added up, from the values of their parts."""
        return comparable(Both(_sum(self.reference, reference), _sum(self.candidate, candidate)), self.weights)

    def folded_sums(self, folds: Mapping[Mark, Tensor], candidate: Mapping[Mark, Tensor]) -> Both[Tensor] | None:
        """The folds of those, from the `folds` of the reference's parts."""
        assert self.weights is not None
        got = {mark: folding.fold(self.weights.as_reference(candidate[mark])) for mark in self.candidate}
        return comparable(Both(_sum(self.reference, folds), _sum(self.candidate, got)), None)


@dataclass(frozen=True)
class SiteGradients:
    """The gradients at one pair's boundary."""

    outputs: list[GradOutput]
    inputs: list[GradInput]

    @property
    def reached(self) -> bool:
        """Whether the candidate gets a gradient wherever the reference does."""
        return all(each.candidate is not None for each in self.outputs)

    @property
    def left_graph(self) -> bool:
        """Whether an output has lost `requires_grad` in the candidate."""
        return any(edge_of(each.tensor.candidate) is None for each in self.outputs)


class GraphIndex:
    """One model's autograd graph, by call site and by edge."""

    def __init__(self, model: RecordedModel) -> None:
        self.leaves = {id(leaf.tensor): leaf for leaf in model.recording.leaves}
        self._nodes: dict[str, list[Node]] = {}
        self._senders: dict[Edge, list[tuple[Node, Mark]]] = {}
        for node in model.tape.nodes:
            self._nodes.setdefault(node.place.site, []).append(node)
            for index, mark in node.grad_inputs.items():
                if (edge := node.inputs[index]) is not None:
                    self._senders.setdefault(edge, []).append((node, mark))
        self._tape = model.tape

    @functools.cached_property
    def _first_fork(self) -> dict[Buffer, int]:
        """For each gradient's memory, the first position at which one node sent it along several edges."""
        found: dict[Buffer, int] = {}
        for node in self._tape.nodes:
            counts = Counter(mark.ref.buffer for mark in node.grad_inputs.values())
            for buffer in (buffer for buffer, count in counts.items() if count > 1):
                found[buffer] = min(found.get(buffer, node.backward.start), node.backward.start)
        return found

    def leaf(self, weight: TapedWeight) -> Leaf | None:
        """A weight in the graph, if it is trained."""
        return self.leaves.get(id(weight.tensor))

    def nodes_of(self, calls: Iterable[Call]) -> list[Node]:
        """The nodes that some calls made outside their children."""
        return [node for call in calls for node in self._nodes.get(call.site, ())]

    def share(self, call: Call, edge: Edge) -> list[Mark]:
        """What the nodes within a call send along an edge."""
        return [mark for node, mark in self._senders.get(edge, ()) if call.site in node.place.stack]

    def is_private(self, mark: Mark) -> bool:
        """Whether a gradient that a node sent can be changed by itself. An addition sends one tensor both ways."""
        buffer = mark.ref.buffer
        is_forked = self._first_fork.get(buffer, math.inf) <= mark.position
        return not (is_forked or buffer.whole or buffer.key is not None or mark.ref.overlaps())

    def sent(self) -> Iterator[tuple[Node, Edge, Mark]]:
        """Every gradient that a node sent."""
        return ((node, edge, mark) for edge, senders in self._senders.items() for node, mark in senders)

    def parts(self, leaf: Leaf) -> list[Mark]:
        """What all nodes send to a weight or an input."""
        return [mark for _, mark in self._senders.get(Edge(leaf.node, 0), ())]


Flow = dict[CallPair, SiteGradients]
"""The gradients of each pair whose boundary means the same in both models, the outermost first."""


def flow(
    root: CallPair,
    graphs: Both[GraphIndex],
    usable: set[TensorPair],
    weights: Mapping[CallPair, Sequence[CheckedWeights]],
    may_fold: bool = False,
) -> Flow:
    """Find the gradients of the `usable` tensors, and of the `weights` of each pair."""
    return {
        pair: SiteGradients(
            list(_grad_outputs(pair, usable)),
            [*_grad_inputs(pair, graphs, usable), *_weight_gradients(pair, graphs, weights.get(pair, ()), may_fold)],
        )
        for pair in root.walk()
        if not usable.isdisjoint(pair.outputs)
    }


def unfolded(found: Flow, gradients: list[GradInput]) -> Flow:
    """The same flow, in which some gradients are compared in full."""
    keys = {each.key for each in gradients}
    return {
        pair: SiteGradients(
            site.outputs, [each._replace(is_folded=False) if each.key in keys else each for each in site.inputs]
        )
        for pair, site in found.items()
    }


def only_in_candidate(pair: CallPair) -> Iterator[tuple[TensorPair, Mark]]:
    """The outputs that the backward reaches in the candidate and not in the reference, with their gradients."""
    given = _edges(pair.candidate.inputs)
    for tensor in pair.outputs:
        ours, theirs = tensor.ports.map(edge_of)
        if ours is None or theirs is None or _is_handed_on(theirs, given) or _is_handed_on(ours, set()):
            continue
        # The gradient of a view that is changed in place goes past it.
        missing = not tensor.reference.gets_gradient and not mark_of(tensor.reference).ref.buffer.written
        if missing and tensor.candidate.gets_gradient:
            yield tensor, theirs.node.grad_outputs[theirs.number]


def is_contained(pair: CallPair, graphs: Both[GraphIndex], found: Flow) -> bool:
    """Whether gradients enter and leave a pair only where they are compared, and so can be corrected."""
    if pair not in found:
        return False
    site = found[pair]
    around = [each for outer in pair.ancestors() if outer in found for each in found[outer].inputs if each.weights]
    return all(_is_contained(pair.calls[role], graphs[role], site, around, role) for role in Role)


def _is_contained(call: Call, graph: GraphIndex, site: SiteGradients, around: list[GradInput], role: Role) -> bool:
    """`around` are the gradients of weights that the code around the call reads too."""
    entries = {(each.reference, each.candidate)[role] for each in site.outputs}
    exits = {mark for each in site.inputs for mark in (each.reference, each.candidate)[role]}
    shared = {mark for each in around for mark in (each.reference, each.candidate)[role]}
    for sender, edge, mark in graph.sent():
        from_inside, to_inside = (call.site in node.place.stack for node in (sender, edge.node))
        if to_inside and from_inside == (edge.node.grad_outputs.get(edge.number) in entries):
            return False  # it comes by a side door, or the call uses its own output
        if from_inside and not to_inside and (mark in shared or not (edge.node.leaf or mark in exits)):
            return False
    return True


def reference_marks(found: Flow, *, folded: bool) -> list[Mark]:
    """Where those gradients are on the reference's tape: the ones that are `folded`, or else all the others."""
    outputs = [] if folded else [each.reference for site in found.values() for each in site.outputs]
    inputs = [each for site in found.values() for each in site.inputs if each.is_folded == folded]
    return outputs + [mark for each in inputs for mark in each.reference]


def all_reference_marks(found: Flow) -> list[Mark]:
    """Where those gradients are on the reference's tape, folded or not."""
    return reference_marks(found, folded=False) + reference_marks(found, folded=True)


def comparable(gradients: Both[Tensor | None], weights: CheckedWeights | None) -> Both[Tensor] | None:
    """Two gradients in one layout and on one device, with zeros for a missing one. None if both are missing."""
    expected, got = gradients
    if got is not None and weights is not None:
        got = weights.as_reference(got)
    if got is None:
        return None if expected is None else Both(expected, torch.zeros_like(expected))
    if expected is None:
        return Both(torch.zeros_like(got), got)
    return Both(expected, got.to(expected.device).reshape(expected.shape))  # one side's may be that of a view's base


def _sum(parts: list[Mark], values: Mapping[Mark, Tensor]) -> Tensor | None:
    return sum((values[mark] for mark in parts[1:]), values[parts[0]]) if parts else None


def _edges(ports: Mapping[str, Port]) -> set[Edge | None]:
    return {edge_of(port) for port in ports.values()} - {None}


def _grad_outputs(pair: CallPair, usable: set[TensorPair]) -> Iterator[GradOutput]:
    """An output that is an input or a weight handed straight on has no gradient of its own."""
    given = pair.calls.map(lambda call: _edges(call.inputs))
    for tensor in pair.outputs:
        ours, theirs = gradient_edges(tensor.ports, pair.calls)
        if tensor not in usable or ours is None or ours.number not in ours.node.grad_outputs:
            continue
        if not _is_handed_on(ours, given.reference) and not _is_handed_on(theirs, given.candidate):
            arrived = None if theirs is None else theirs.node.grad_outputs.get(theirs.number)
            yield GradOutput(tensor, ours.node.grad_outputs[ours.number], arrived)


def _is_handed_on(edge: Edge | None, given: set[Edge | None]) -> bool:
    return edge is not None and (edge in given or edge.node.leaf)


def _grad_inputs(pair: CallPair, graphs: Both[GraphIndex], usable: set[TensorPair]) -> Iterator[GradInput]:
    returned = pair.calls.map(lambda call: _edges(call.outputs))
    for tensor in pair.inputs:
        ours, theirs = gradient_edges(tensor.ports, [None, None])
        if tensor not in usable or ours is None or theirs is None:
            continue
        if ours not in returned.reference and theirs not in returned.candidate:
            yield GradInput(tensor.name, mark_of(tensor.reference), *_shares(pair, graphs, Both(ours, theirs)))


def _weight_gradients(
    pair: CallPair, graphs: Both[GraphIndex], weights: Iterable[CheckedWeights], may_fold: bool
) -> Iterator[GradInput]:
    for each in weights:
        ours, theirs = graphs.reference.leaf(each.reference), graphs.candidate.leaf(each.candidate)
        if ours is not None and theirs is not None and each.layout is not None:
            shares = _shares(pair, graphs, Both(Edge(ours.node, 0), Edge(theirs.node, 0)))
            is_folded = may_fold and folding.can_fold(ours.tensor.shape, ours.tensor.dtype)
            yield GradInput(theirs.name, (pair.reference, ours.node), *shares, each, is_folded)


def _shares(pair: CallPair, graphs: Both[GraphIndex], edges: Both[Edge]) -> Both[list[Mark]]:
    return for_both(lambda role: graphs[role].share(pair.calls[role], edges[role]))
