"""Which node is at fault: the one at which the balance of `shadow.py` breaks.

Along a direction, the change of a node's outputs weighted by the gradient that it got must equal the change of its
inputs weighted by the gradients that it returned. A node that merely passes on a wrong gradient keeps that balance,
and the imbalances of all nodes and edges add up to the gap of the whole.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from gradproof._gradients.shadow import EPS, Shadow, Term
from gradproof._gradients.step_search import Probe
from gradproof._numerics import measures
from gradproof._shadow.operators import MASK_LEVEL
from gradproof._shadow.replay import Watch
from gradproof._shadow.tape import Edge, Mark, Node


@dataclass(eq=False)
class Suspect:
    """A node, or with `edge` the way into one, where hooks run and gradients are summed."""

    node: Node
    edge: Edge | None = None
    terms: list[Term] = field(default_factory=list)
    imbalance: float = 0.0
    share: float = 0.0

    @property
    def inputs(self) -> list[Edge | None]:
        """The edges through which its error spreads."""
        return self.node.inputs if self.edge is None else [self.edge]


def blame(shadow: Shadow, probe: Probe) -> tuple[list[Suspect], float]:
    """The places that break the balance, in the order of the backward.

    Also the largest product of a value and its gradient on the way: rounding that value may have swallowed the step.
    """
    waived = {term[:2] for term in shadow.waived}
    suspects = [s for s in _ledger(shadow) if s.terms and not all(term[:2] in waived for term in s.terms)]
    fluxes = _fluxes(shadow, probe, {term[:2] for suspect in suspects for term in suspect.terms})
    guilty = []
    for suspect in suspects:
        first, second = (math.fsum(t.sign * fluxes[t[:2]][rung] for t in suspect.terms) for rung in (0, 1))
        size = max(fluxes[term[:2]][2] for term in suspect.terms)
        rounding = 4 * EPS * max(fluxes[term[:2]][3] for term in suspect.terms) / probe.best.step
        suspect.imbalance, suspect.share = first, abs(first) / size if size else 1.0
        if abs(first) > max(probe.threshold() / 2, 3e-7 * size, rounding) and abs(first - second) <= 0.25 * abs(first):
            guilty.append(suspect)
    # Two steps that undo each other, such as scaling a gradient up and down again, are right together.
    guilty = [a for a in guilty if not any(abs(a.imbalance + b.imbalance) < 1e-4 * abs(a.imbalance) for b in guilty)]
    guilty.sort(key=lambda suspect: math.inf if suspect.node.leaf else suspect.node.backward.start)
    return guilty, max((flux[3] for flux in fluxes.values() if math.isfinite(flux[3])), default=0.0)


def _ledger(shadow: Shadow) -> list[Suspect]:
    """The terms of each node and edge. Nodes on both sides of a value that the tape lacks answer together."""
    edges: dict[Edge, Suspect] = {}
    owner: dict[Node, Suspect] = {}

    def arrive(edge: Edge, gradient: Mark, sign: int) -> None:
        if edge.value is not None:
            edges.setdefault(edge, Suspect(edge.node, edge)).terms.append(Term(edge.value, gradient, sign))

    for output in shadow.recording.outputs:
        if output.edge is not None:
            arrive(output.edge, output.seed, 1)
    for node in [*reversed(shadow.tape.nodes), *(leaf.node for leaf in shadow.recording.leaves)]:
        suspect = owner.setdefault(node, Suspect(node))
        for number, gradient in node.grad_outputs.items():
            arrive(Edge(node, number), gradient, -1)
            if number in node.outputs and not node.leaf:
                suspect.terms.append(Term(node.outputs[number], gradient, 1))
        for index, gradient in node.grad_inputs.items():
            edge = node.inputs[index]
            if edge is not None and edge.value is not None:
                arrive(edge, gradient, 1)
                suspect.terms.append(Term(edge.value, gradient, -1))
            elif edge is not None:
                other = owner.setdefault(edge.node, suspect)
                if other is not suspect:
                    suspect.terms += other.terms
                    owner.update({key: suspect for key, value in owner.items() if value is other})
        if node.custom and not suspect.node.custom:
            suspect.node = node
    checked = {leaf.node for leaf in shadow.recording.leaves}
    excised = {owner[node] for node in shadow.excised if node in owner}
    nodes = [suspect for suspect in dict.fromkeys(owner.values()) if suspect not in excised]
    return nodes + [suspect for suspect in edges.values() if not suspect.node.leaf or suspect.node in checked]


def _fluxes(shadow: Shadow, probe: Probe, pairs: set[tuple[Mark, Mark]]) -> dict[tuple[Mark, Mark], list[float]]:
    """For each value and gradient: the flux at the two sharpest steps, its typical size, and their own product."""
    point, marks = probe.point, {value for value, _ in pairs}
    slopes: dict[Mark, list[Tensor]] = {mark: [] for mark in marks}
    sizes: dict[Mark, Tensor] = {}
    for reading in probe.readings[:2]:
        ahead = shadow.values(point, probe.direction, reading.step, marks)

        def difference(mark: Mark, step: float, ahead: dict[Mark, Tensor], behind: Tensor) -> None:
            slope = measures.finite((ahead.pop(mark) - measures.dense(behind)).div_(2 * step))
            if mark not in sizes:  # a mask is a constant, and is not rounded
                size = measures.dense(behind).abs().bfloat16()
                sizes[mark] = torch.where(size < -MASK_LEVEL, size, 0)
            slopes[mark].append(slope.to(torch.complex64 if slope.is_complex() else torch.float32))

        watch: Watch = defaultdict(list, {mark: [partial(difference, mark, reading.step, ahead)] for mark in marks})
        shadow.replay(point, probe.direction, -reading.step, watch).run(shadow.tape.forward_end)

    found: dict[tuple[Mark, Mark], list[float]] = {}

    def weigh(value: Mark, mark: Mark, gradient: Tensor) -> None:
        gradient = measures.dense(gradient)
        if gradient.shape != slopes[value][0].shape:
            found[value, mark] = [math.nan] * 4
            return
        size = measures.norm(gradient) * measures.rms(slopes[value][0])
        found[value, mark] = [*(measures.dot(gradient, slope) for slope in slopes[value]), size]
        found[value, mark].append(measures.norm(gradient * sizes[value]))

    watch = defaultdict(list)
    for value, gradient in pairs:
        watch[gradient].append(partial(weigh, value, gradient))
    shadow.replay(point, {}, 0.0, watch).run()
    return found
