"""Which site of the reference, and which nodes of the candidate, a wrong point is the fault of."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from torch import Tensor

from gradproof._compare.roles import Both
from gradproof._compare.steered import weights
from gradproof._compare.steered.limits import Judgement
from gradproof._compare.steered.search import Search
from gradproof._compare.steered.sides import Sides
from gradproof._compare.steered.state import State
from gradproof._numerics import measures
from gradproof._numerics.tolerances import shipped as rules
from gradproof._run.graph import Does, Node, Segment
from gradproof._run.model import Call

_MOST_FUSED = 12
"""A fused kernel stands for a few of the reference's points. After more than these, the trail was lost."""


@dataclass(frozen=True)
class Fault:
    """One wrong point, with its place.

    Attributes:
        values: The reference's value of the point, and the candidate's.
        node: The reference's node at fault.
        nodes: The candidate's nodes at fault.
        folded: The sites that the candidate computes as one, if it does.
        is_added: The candidate has the right value, and then changes it.
        is_lost: The site's own result was not found, and the point lies further on.
    """

    point: str
    judgement: Judgement
    values: Both[Tensor]
    site: str
    node: Node
    nodes: list[Node]
    folded: tuple[str, ...] = ()
    is_added: bool = False
    is_lost: bool = False

    @property
    def sites(self) -> tuple[str, ...]:
        """Its site, or both of a fold."""
        return self.folded or (self.site,)


def faults(sides: Sides, search: Search, state: State) -> Iterator[Fault]:
    """In the order of execution. What only hands on an earlier fault, or its NaN, is left out."""
    spoiled: set[str] = set()
    for point in state.wrong:
        judgement, got = state.judgements[point], sides.without_padding(sides.got(point, state.matches[point]))
        is_inherited = sides.only_moves(point) and any(map(state.is_wrong, sides.node(point).inputs))
        if point in spoiled or is_inherited:
            continue
        if not measures.all_finite(got):
            spoiled.update(sides.reference.following([point]))
        fault = Fault(
            point,
            judgement,
            Both(sides.without_padding(state.values[point]), got),
            sides.site(point),
            sides.node(point),
            judgement.segments.candidate.nodes,
        )
        placed = _after_the_right_value(sides, search, state, fault) or _among_unmatched(sides, state, fault)
        yield _with_own_nodes(sides, _at_a_draw(sides, placed))


def _after_the_right_value(sides: Sides, search: Search, state: State, fault: Fault) -> Fault | None:
    """If the candidate did compute the point's value, the fault lies in the nodes after that."""
    theirs, judgement = fault.judgement.segments.candidate, fault.judgement
    if sides.only_moves(fault.point):
        return _before_the_move(sides, state, fault)
    if not fault.values.reference.is_floating_point():
        return None
    inside = {name for node in theirs.nodes[:-1] for name in node.outputs}
    nearest = (each for each in search.finder.distances(fault.point, fault.values.reference) if each.value in inside)
    right = next(nearest, None)
    if right is None or sides.error(sides.got(fault.point, right), fault.values.reference) > judgement.limit:
        return None
    later = set(sides.candidate.following([right.value]))
    added = [node for node in theirs.nodes if node.outputs[0] in later]
    working = [node for node in added if node.does is not Does.MOVES] or added
    site = sides.site_of(working[0]) if working else None
    return replace(fault, site=_site_between(sides, fault) if site is None else site, nodes=added, is_added=True)


def _before_the_move(sides: Sides, state: State, fault: Fault) -> Fault | None:
    """A flatten can only be blamed for an order. What computes beside it was added to the value before."""
    working = [node for node in fault.nodes if node.does is not Does.MOVES and node.outputs[0] in sides.candidate.live]
    before = next((each for each in fault.node.inputs if state.is_right(each)), None)
    if not working or before is None or fault.judgement.is_quantised:
        return None
    site = sides.site_of(working[0])
    if site is None:
        site = _site_between(sides, replace(fault, point=before, site=sides.site(before), node=sides.node(before)))
    return replace(fault, site=site, is_added=True)


def _site_between(sides: Sides, fault: Fault) -> str:
    """With no names to go by: an activation, a module that does nothing in the reference, or the code around."""
    if sides.reference.run is None:
        return fault.site
    calls = list(sides.reference.run.micro_batches[0].walk())
    returning = [call for call in calls if fault.point in sides.reference.returned.get(call.site, ())]
    readers = sides.reference.consumers.get(fault.point, [])
    if likely := _neighbours(sides, fault, calls, returning):
        return likely[0]
    if not readers:
        return "" if returning else fault.site
    return _around(sides, [fault.site, *(node.site or "" for node in readers)])


def _neighbours(sides: Sides, fault: Fault, calls: list[Call], returning: list[Call]) -> list[str]:
    """The modules without weights that make a point, hand it on or alone read it, the likeliest culprit first."""
    leaves = {call.site for call in calls if not call.children}
    readers = sides.reference.consumers.get(fault.point, [])

    def site_if_weightless(node: Node) -> list[str]:
        is_weightless = node.site in leaves and sides.reference.stored.keys().isdisjoint(node.inputs)
        return [node.site or ""] if is_weightless else []

    producer = site_if_weightless(fault.node)
    idle = [call.site for call in returning if not call.children and call.site != fault.site]
    reader = site_if_weightless(readers[0]) if len(readers) == 1 else []
    if fault.judgement.segments.candidate.does(Does.DRAWS):  # a dropout does nothing in the reference
        return [*idle, *producer, *reader]
    return [*producer, *idle, *reader]


def _among_unmatched(sides: Sides, state: State, fault: Fault) -> Fault:
    """A point that follows unmatched ones may be the end of a fold or a fusion, or come after a lost trail."""
    nodes = _suspects_before(sides, state, fault.point)
    working = [node for node in nodes if node.does is not Does.MOVES]
    if not working or sides.reference.run is None:
        return fault
    layers = [node for node in [*working, fault.node] if _has_weights(sides, node)]
    return (
        _as_fold(sides, fault, working, layers)
        or _as_fusion(sides, fault, working, layers)
        or _as_lost(sides, fault, nodes)
    )


def _suspects_before(sides: Sides, state: State, point: str) -> list[Node]:
    """A mask is no point, and what also leads to a right point is not to blame."""
    cleared = {each for right in filter(state.is_right, state.judgements) for each in state.unmatched_before(right)}
    suspects = sides.reference.live.intersection(sides.points) - cleared
    return [sides.node(each) for each in state.unmatched_before(point) if each in suspects]


def _as_fold(sides: Sides, fault: Fault, working: list[Node], layers: list[Node]) -> Fault | None:
    """A layer and a norm in a row, with at most an activation beside them."""
    is_chain = all(node.child is None and len(_live_inputs(sides, node)) == 1 for node in [*working, fault.node])
    if not (is_chain and len(working) <= 2 and len(layers) == 2 and _is_fold(sides, layers)):
        return None
    sites = tuple(each.site or "" for each in layers)
    return replace(fault, site=sites[0], node=layers[0], folded=sites)


def _as_fusion(sides: Sides, fault: Fault, working: list[Node], layers: list[Node]) -> Fault | None:
    """A few sites that the candidate computes in one kernel."""
    if len(working) > _MOST_FUSED or not measures.all_finite(fault.values.candidate) or _is_far(fault, working):
        return None
    sites = [node.site or "" for node in [*working, fault.node]]
    site = _site_of_lone_layer(sides, fault, layers) or _around(sides, sites)
    return replace(fault, site=site, node=next((each for each in layers if each.site == site), fault.node))


def _as_lost(sides: Sides, fault: Fault, nodes: list[Node]) -> Fault:
    first = _first_unexplained(sides, fault, nodes)
    return replace(fault, site=first.site or "", node=first, is_lost=True)


def _is_far(fault: Fault, working: list[Node]) -> bool:
    """A fused kernel may be wrong by any amount, but it ends within the module that holds its parts."""
    is_within = all((node.site or "").startswith(fault.site) for node in working) and bool(fault.site)
    return fault.judgement.error > rules.ALIKE and not is_within and len(working) > 2


def _is_fold(sides: Sides, layers: list[Node]) -> bool:
    """One of the two has a matrix, and the other only vectors, as a norm has."""
    return sum(any(each.ndim > 1 for each in _weights_of(sides, node).values()) for node in layers) == 1


def _site_of_lone_layer(sides: Sides, fault: Fault, layers: list[Node]) -> str | None:
    """A layer that is fused with its activation, or the one among several whose weights the candidate lacks."""
    if len(layers) == 1 and fault.node.child is None and fault.judgement.segments.reference.nodes[:-1] == layers:
        return layers[0].site
    lacking = weights.without_counterpart(sides, fault.judgement.segments).reference
    changed = [node for node in layers if not lacking.keys().isdisjoint(node.inputs)]
    return changed[0].site if len(changed) == 1 < len(layers) else None


def _first_unexplained(sides: Sides, fault: Fault, nodes: list[Node]) -> Node:
    """The module in which the candidate's NaN is born, if it tells. Else the first one that was not found."""
    born = next((node for node in fault.nodes if not _is_finite(sides, node)), None)
    named = None if born is None else sides.site_of(born)
    return next((node for node in nodes if node.site == named), nodes[0])


def _is_finite(sides: Sides, node: Node) -> bool:
    values = [sides.candidate.values[name] for name in node.outputs if name in sides.candidate.values]
    return not any(each.is_floating_point() and bool(each.isnan().any()) for each in values)


def first_nan(sides: Sides, segment: Segment) -> Node | None:
    """The first of the candidate's nodes that returns NaN."""
    return next((node for node in segment.nodes if not _is_finite(sides, node)), None)


def _at_a_draw(sides: Sides, fault: Fault) -> Fault:
    """Nothing that draws random numbers can agree, so its module is at fault wherever that shows."""
    drawing = next((node for node in fault.nodes if Does.DRAWS in node.does), None)
    site = None if drawing is None else sides.site_of(drawing)
    return fault if site is None else replace(fault, site=site)


def _with_own_nodes(sides: Sides, fault: Fault) -> Fault:
    """Only the nodes of the site, where they say so, and without those that work out shapes."""
    graph = sides.candidate
    nodes = [node for node in fault.nodes if not graph.live.isdisjoint(node.outputs)] or fault.nodes
    own = [node for node in nodes if sides.site_of(node) in (fault.site, *fault.folded)]
    if fault.is_lost and not own:
        return replace(fault, nodes=nodes[:_MOST_FUSED])
    return replace(fault, nodes=own if fault.is_lost else nodes)


def _weights_of(sides: Sides, node: Node) -> dict[str, Tensor]:
    return weights.floats(
        sides.reference, Segment([node], [], [each for each in node.inputs if each in sides.reference.stored])
    )


def _has_weights(sides: Sides, node: Node) -> bool:
    return any(each.numel() > 1 for each in _weights_of(sides, node).values())


def _live_inputs(sides: Sides, node: Node) -> list[str]:
    return [each for each in node.inputs if each in sides.reference.live]


def _around(sides: Sides, sites: list[str]) -> str:
    """The innermost call that holds all of some sites."""
    assert sides.reference.run is not None
    call: Call = sides.reference.run.micro_batches[0].calls[0]
    while inner := [child for child in call.children if set(sites) <= {each.site for each in child.walk()}]:
        call = inner[0]
    return call.site
