"""Whose backward differs? Every site gets the reference's incoming gradient, and must send on the reference's."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from gradproof._compare import slack
from gradproof._compare.flows import Departure, Flow, Graph
from gradproof._compare.forward import Search
from gradproof._compare.pairs import ROLES, Pair, Role
from gradproof._compare.shadows import gap, keeping
from gradproof._numerics import measures
from gradproof._shadow.replay import overwrite, store_copy
from gradproof._shadow.tape import Mark, Node, Op

_SAME = 1e-9


@dataclass(eq=False)
class Fault:
    """A pair whose own backward differs. `name` is the tensor whose gradient shows it."""

    pair: Pair
    name: str
    gap: float
    got: Tensor | None = None
    expected: Tensor | None = None
    weights: list[str] = field(default_factory=list)
    overwrite: Op | None = None


def marks(found: dict[Pair, Flow]) -> list[Mark]:
    """The reference's gradients that `locate` may need."""
    arrivals = [arrival.reference for flow in found.values() for arrival in flow.arrivals]
    return arrivals + [mark for flow in found.values() for departure in flow.departures for mark in departure.reference]


def added(parts: list[Mark], values: dict[Mark, Tensor]) -> Tensor | None:
    """The sum of some parts of a gradient."""
    return sum((values[mark] for mark in parts[1:]), values[parts[0]]) if parts else None


def sums(departure: Departure, got: Tensor | None, expected: Tensor | None) -> tuple[Tensor, Tensor] | None:
    """Both sides of a departure in one layout, with zeros for a missing one."""
    if got is not None and departure.couple is not None and departure.couple.align is not None:
        got = departure.couple.align(got)
    like = expected if expected is not None else got
    if like is None:
        return None
    return torch.zeros_like(like) if got is None else got.to(like.device), torch.zeros_like(
        like
    ) if expected is None else expected


def own_nodes(graphs: dict[Role, Graph], pair: Pair, role: Role) -> list[Node]:
    """The autograd nodes of a pair's own code."""
    return graphs[role].own_nodes(pair.call(role), [child.call(role) for child in pair.children])


def recomputed_after(pairs: set[Pair]) -> set[Pair]:
    """The pairs that checkpointing may run again on the results of these, which nothing puts right the second time."""
    found = set()
    for pair in pairs:
        region = next((outer.parent for outer in reversed(list(pair.lineage())) if outer.candidate.recomputed), pair)
        for inner in (region or pair).walk():
            if inner.candidate.recomputed and inner.candidate.span.stop > pair.candidate.span.start:
                found.add(inner)
    return found - pairs


class Located(NamedTuple):
    """What a pass shows in which each site got the reference's gradient.

    Attributes:
        faults: The innermost pairs with a wrong gradient, in the order of the backward.
        unjudged: Pairs whose gradient is wrong, but which may have inherited that from a later one.
        agreed: The parts of gradients, on both tapes, that are equal in the two models.
        totals: The candidate's whole gradient of each weight and input.
    """

    faults: list[Fault]
    unjudged: list[Pair]
    agreed: set[Mark]
    totals: dict[Mark, Tensor]


def locate(search: Search, graphs: dict[Role, Graph], found: dict[Pair, Flow], explained: set[Pair]) -> Located:
    """Judge each pair's backward by itself.

    A pair whose forward is `explained` as different has another gradient too, and so have those around it.
    """
    setting, expected = search.setting, search.expected
    floor = 1e-6 * max((measures.rms(expected[mark]) for mark in marks(found)), default=0.0)
    troubles: dict[Pair, list[Fault]] = defaultdict(list)
    watch, seen = search.listeners(measure=False), set()

    def arrive(pair: Pair, name: str, right: Tensor, value: Tensor) -> None:
        size = gap(measures.dense(value), right, floor)
        if size > _SAME and value.layout == torch.strided:
            _arrival_differs(troubles, found, Fault(pair, name, size, value.clone(), right))
            overwrite(value, right)

    for pair, flow in found.items():  # outermost first, so that a shared edge is blamed on the code around it
        for link, ours, theirs in flow.arrivals:
            if (ours, theirs) in seen:
                continue
            seen.add((ours, theirs))
            if theirs is not None:
                watch[theirs].append(partial(arrive, pair, link.name, expected[ours]))
            elif measures.norm(expected[ours]) and link.candidate.edge is not None:
                _arrival_differs(
                    troubles, found, Fault(pair, link.name, 1.0, torch.zeros_like(expected[ours]), expected[ours])
                )
    got: dict[Mark, Tensor] = {}

    for mark in {m for flow in found.values() for departure in flow.departures for m in departure.candidate}:
        watch[mark].append(partial(store_copy, got, mark))
    totals: dict[Mark, Tensor] = {}
    ends = [leaf.gradient for leaf in graphs["candidate"].leaves.values() if leaf.gradient is not None]
    setting.run("candidate", keeping(ends, totals, watch), backward=True)

    agreed: set[Mark] = set()
    for pair, flow in found.items():
        for departure in flow.departures if flow.reached or flow.cut else ():
            both = sums(departure, added(departure.candidate, got), added(departure.reference, expected))
            if both is not None and (size := gap(*both, floor)) > _SAME:
                troubles[pair].append(
                    Fault(pair, departure.name, size, *both, [departure.name] * bool(departure.couple))
                )
            else:
                agreed.update(departure.reference + departure.candidate)
    for pair in setting.root.walk():
        if (write := _overwrites(search, graphs, pair)) is not None:
            troubles[pair].insert(0, Fault(pair, "", math.inf, overwrite=write))
    faults = _innermost(search, graphs, troubles, explained)
    # The gradient of a view that is changed in place goes past it, so nothing puts it right there.
    last = max((pair.candidate.span.start for pair in [*explained, *(fault.pair for fault in faults)]), default=-1)
    unjudged = [
        fault.pair
        for fault in faults
        if _bypassed(fault.pair, found) and fault.pair.candidate.span.stop <= last and not fault.overwrite
    ]
    return Located([fault for fault in faults if fault.pair not in unjudged], unjudged, agreed, totals)


def _bypassed(pair: Pair, found: dict[Pair, Flow]) -> bool:
    """Whether a gradient reached a pair, but not through its outputs."""
    flow = found.get(pair)
    written = any(link.reference.mark.ref.buffer.written for link in pair.outputs)
    return flow is not None and written and not (flow.arrivals or flow.cut)


def _arrival_differs(troubles: dict[Pair, list[Fault]], found: dict[Pair, Flow], fault: Fault) -> None:
    """The fault lies with whatever uses the output, which is within the parent."""
    parent = next((outer for outer in list(fault.pair.lineage())[1:] if outer in found), None)
    if parent is not None and found[parent].reached:
        fault.name, fault.pair = f"the {fault.name} of {fault.pair.site}", parent
        troubles[parent].append(fault)


def _overwrites(search: Search, graphs: dict[Role, Graph], pair: Pair) -> Op | None:
    """An operator with which a custom backward writes into the gradient that it was given."""
    found: dict[Role, Op | None] = {}
    for role in ROLES:
        tape = search.setting.sides[role].tape
        writes = (
            op
            for node in own_nodes(graphs, pair, role)
            if node.custom
            for op in tape.ops(node.backward)
            if any(ref.buffer is mark.ref.buffer for ref in op.writes for mark in node.grad_outputs.values())
        )
        found[role] = next(writes, None)
    return None if found["reference"] else found["candidate"]


def _innermost(
    search: Search, graphs: dict[Role, Graph], troubles: dict[Pair, list[Fault]], explained: set[Pair]
) -> list[Fault]:
    def tolerance(pair: Pair) -> float:
        spans = {role: [p for node in own_nodes(graphs, pair, role) for p in node.backward] for role in ROLES}
        forward = slack.tolerance(search.setting, pair, search.strayed)
        return max(_SAME, 10 * forward, slack.tolerance(search.setting, pair, search.strayed, spans))

    # A site that hands its input straight on has no gradient of its own to compare, so its parent shows its fault.
    for pair in list(troubles):
        odd = [
            child
            for child in pair.children
            if child not in troubles
            and any(link.reference.edge in {i.reference.edge for i in child.inputs} - {None} for link in child.outputs)
            and any(_unusual(graphs, inner) for inner in child.walk())
        ]
        if odd and troubles[pair] and not any(inner in troubles for inner in list(pair.walk())[1:]):
            troubles[odd[-1]] = [Fault(odd[-1], f.name, f.gap, f.got, f.expected) for f in troubles[pair][:1]]

    faults = []
    covered: dict[Pair, float] = {outer: math.inf for pair in explained for outer in pair.lineage()}
    for pair in reversed(list(search.setting.root.walk())):
        if not troubles.get(pair):
            continue
        allowed = max(tolerance(pair), covered.get(pair, 0.0))
        beyond = [fault for fault in troubles[pair] if fault.gap > allowed or fault.overwrite]
        if beyond:
            beyond[0].weights = [name for fault in beyond for name in fault.weights]
            faults.append(beyond[0])
        for outer in pair.lineage():
            covered[outer] = max(covered.get(outer, 0.0), math.inf if beyond else 10 * allowed)
    return sorted(faults, key=lambda fault: -fault.pair.candidate.span.stop)


def _unusual(graphs: dict[Role, Graph], pair: Pair) -> bool:
    """Whether the candidate runs a custom backward there, or loses `requires_grad`."""
    lost = any(link.candidate.edge is None and link.reference.edge for link in pair.outputs)
    fed = any(link.candidate.edge for link in pair.inputs)
    return (lost and fed) or any(node.custom for node in own_nodes(graphs, pair, "candidate"))
