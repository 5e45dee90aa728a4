"""Where on the two tapes the gradients enter and leave each pair."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gradproof._compare.pairs import Link, Pair
from gradproof._compare.sides import Side
from gradproof._compare.weights import Couple
from gradproof._shadow.calls import Call
from gradproof._shadow.recording import Leaf
from gradproof._shadow.tape import Edge, Mark, Node


class Arrival(NamedTuple):
    """The whole gradient of an output. The candidate's is None where none arrives."""

    link: Link
    reference: Mark
    candidate: Mark | None


class Departure(NamedTuple):
    """A pair's own share of the gradient of an input or a weight, as parts to add up.

    `key` names it by the reference alone.
    """

    name: str
    key: Any
    reference: list[Mark]
    candidate: list[Mark]
    couple: Couple | None = None


@dataclass
class Flow:
    """The gradients at one pair. It is `cut` when an output has lost `requires_grad` in the candidate."""

    arrivals: list[Arrival] = field(default_factory=list)
    departures: list[Departure] = field(default_factory=list)
    cut: bool = False

    @property
    def reached(self) -> bool:
        """Whether the candidate gets a gradient wherever the reference does."""
        return all(arrival.candidate is not None for arrival in self.arrivals)


class Graph:
    """One side's autograd graph, by call site."""

    def __init__(self, side: Side) -> None:
        self._uses: dict[Edge, list[tuple[Node, Mark]]] = {}
        self.nodes: dict[str, list[Node]] = {}
        self.leaves = {id(leaf.tensor): leaf for leaf in side.recording.leaves}
        for node in side.tape.nodes:
            self.nodes.setdefault(node.place.site, []).append(node)
            for index, mark in node.grad_inputs.items():
                if (edge := node.inputs[index]) is not None:
                    self._uses.setdefault(edge, []).append((node, mark))

    def share(self, call: Call, edge: Edge) -> list[Mark]:
        """What the nodes within a call send along an edge."""
        return [mark for node, mark in self._uses.get(edge, ()) if call.site in node.place.stack]

    def parts(self, leaf: Leaf) -> list[Mark]:
        """What all nodes send to a weight or an input."""
        return [mark for _, mark in self._uses.get(Edge(leaf.node, 0), ())]

    def own_nodes(self, call: Call, children: list[Call]) -> list[Node]:
        """The nodes within a call, outside the given calls."""
        found, todo = [], [call]
        while todo:
            inner = todo.pop()
            found += self.nodes.get(inner.site, [])
            todo += [child for child in inner.children if child not in children]
        return found


def flows(
    root: Pair, reference: Graph, candidate: Graph, usable: set[Link], couples: dict[Pair, list[Couple]]
) -> dict[Pair, Flow]:
    """The gradients of each pair whose boundary means the same in both models."""
    found = {}
    for pair in root.walk():
        if not any(link in usable for link in pair.outputs):
            continue
        flow = found[pair] = Flow()
        given = [{port.edge for port in call.inputs.values()} - {None} for call in (pair.reference, pair.candidate)]
        returned = [{port.edge for port in call.outputs.values()} for call in (pair.reference, pair.candidate)]
        for link in pair.outputs:
            ours, theirs = link.reference.edge, link.candidate.edge
            if link not in usable or ours is None or ours in given[0] or theirs in given[1] or ours.node.leaf:
                continue
            if ours.number in ours.node.grad_outputs and not (theirs is not None and theirs.node.leaf):
                mark = None if theirs is None else theirs.node.grad_outputs.get(theirs.number)
                flow.arrivals.append(Arrival(link, ours.node.grad_outputs[ours.number], mark))
                flow.cut |= theirs is None
        for link in pair.inputs:
            ours, theirs = link.reference.edge, link.candidate.edge
            if link in usable and ours and theirs and ours not in returned[0] and theirs not in returned[1]:
                parts = reference.share(pair.reference, ours), candidate.share(pair.candidate, theirs)
                flow.departures.append(Departure(link.name, link.reference.mark, *parts))
        for couple in couples.get(pair, ()):
            a = reference.leaves.get(id(couple.reference.tensor))
            b = candidate.leaves.get(id(couple.candidate.tensor))
            if a is not None and b is not None and couple.align is not None:
                parts = (
                    reference.share(pair.reference, Edge(a.node, 0)),
                    candidate.share(pair.candidate, Edge(b.node, 0)),
                )
                flow.departures.append(Departure(b.name, (pair.reference, a.node), *parts, couple))
    return found
