"""One finding for each cause, however many layers share it, with its place on both sides."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from gradproof._compare.discrepancy import Discrepancy
from gradproof._compare.exact.grouping import AlsoAt
from gradproof._compare.steered import causes, diagnosis
from gradproof._compare.steered.blame import Fault
from gradproof._compare.steered.sides import Sides
from gradproof._compare.steered.state import State
from gradproof._numerics.tolerances.comparison import FAR_LARGER
from gradproof._report import Finding, Kind
from gradproof._run.graph import Does, Node

_MOST_THOROUGH = 4
"""A close look at a fault runs the reference twenty times. Later faults join an earlier one of their kind."""

_MOST_NODES = 40
_KINDS_IN_A_CHECKPOINT = 3


class _Diagnosed(NamedTuple):
    fault: Fault
    found: Discrepancy


def of_faults(sides: Sides, state: State, faults: Sequence[Fault], formulas_agree: bool) -> list[Finding]:
    """In the order of execution."""
    groups: dict[Hashable, list[_Diagnosed]] = {}
    keys: dict[Hashable, Hashable] = {}
    disturbed: set[str] = set()
    for rank, fault in enumerate(faults):
        code = fault.node.op, fault.judgement.is_quantised
        thorough = rank < _MOST_THOROUGH or code not in keys
        found = diagnosis.diagnose(sides, state, fault, thorough, formulas_agree)
        is_about_range = any(isinstance(hint, causes.BadRange) for hint in found.hints)
        if is_about_range and fault.point in disturbed:  # it was calibrated for the right values
            continue
        if not is_about_range and sides.is_quantised:
            disturbed.update(sides.reference.following([fault.point]))
        fault = _at_its_weight(fault, found)
        keys[code] = _key(fault, found) if thorough else keys[code]
        groups.setdefault(keys[code], []).append(_Diagnosed(fault, found))
    return [_finding(sides, group) for group in _with_checkpoint_joined(list(groups.values()))]


def _with_checkpoint_joined(groups: list[list[_Diagnosed]]) -> list[list[_Diagnosed]]:
    """Other weights in layers of several kinds have one cause."""
    of_weights = [group for group in groups if group[0].found.kind == Kind.DIFFERENT_WEIGHTS]
    if len(of_weights) < _KINDS_IN_A_CHECKPOINT:
        return groups
    (fault, found), *others = [each for group in of_weights for each in group]
    joined = [_Diagnosed(fault, found.with_hint(causes.OtherCheckpoint(1 + len(others)))), *others]
    rest = [group for group in groups if group is of_weights[0] or group[0].found.kind != Kind.DIFFERENT_WEIGHTS]
    return [joined if group is of_weights[0] else group for group in rest]


def _at_its_weight(fault: Fault, found: Discrepancy) -> Fault:
    """A layer that has no value of its own in the candidate is still known by its wrong weight."""
    owners = [node for node in fault.judgement.segments.reference.nodes if not set(found.names).isdisjoint(node.inputs)]
    if not isinstance(found.cause, causes.OtherWeights) or len(owners) != 1 or owners[0].site is None:
        return fault
    return replace(fault, site=owners[0].site, node=owners[0])


def _key(fault: Fault, found: Discrepancy) -> Hashable:
    """The same cause in the same class of module. Train mode is one mistake wherever it shows."""
    cause = found.cause
    if isinstance(cause, causes.TrainMode):
        return type(cause)
    attribute = found.evidence.get("attribute", {}).get("name")
    return (
        type(cause),
        cause.signature(),
        None if isinstance(cause, causes.BadQuantisation) else fault.node.op,
        attribute,
    )


def _finding(sides: Sides, group: list[_Diagnosed]) -> Finding:
    """The first of a group stands for it."""
    fault, found = group[0]
    worst = max(group, key=lambda each: each.found.error)
    if worst.found.error > FAR_LARGER * found.error:
        found = found.with_hint(AlsoAt(worst.fault.site, worst.found.error, is_worst=True))
    sites = list(dict.fromkeys(site for each in group for site in each.fault.sites))
    names = tuple(dict.fromkeys(name for each in group for name in each.found.names))
    finding = replace(found, names=names).finding()
    return placed(sides, finding, fault.site, fault.nodes, sites)


def placed(sides: Sides, finding: Finding, site: str | None, nodes: Sequence[Node], sites: list[str]) -> Finding:
    """A finding with the reference's site and line, and the candidate's nodes."""
    working = [node for node in nodes if node.does is not Does.MOVES] or nodes
    evidence: dict[str, Any] = {"sites": sites} if sites else {}
    if nodes:
        named = [node for node in working if sides.site_of(node) == site] or working
        evidence["candidate"] = _candidate_name(sides, named)
    if nodes and sides.candidate.run is None:
        evidence["nodes"] = [node.name for node in nodes[:_MOST_NODES]]
    if line := next((node.source for node in reversed(working) if node.source), None):
        evidence["candidate_source"] = line
    source = next((node.source for node in sides.reference.nodes if node.site == site and node.source), None)
    return replace(finding, site=site, source=source or _line_of(sides, site), evidence=evidence | finding.evidence)


def _candidate_name(sides: Sides, nodes: Sequence[Node]) -> str:
    """A module, if the candidate's nodes or their weights name one. Else the node that matters most."""
    graph = sides.candidate
    if graph.run is not None:
        return nodes[-1].site or ""
    with_weights = [
        (node, name) for node in nodes for name in node.inputs if name in graph.stored and graph.stored[name].ndim
    ]
    if sides.sources.candidate.names_modules_by_weights:
        starts = {name for node in nodes for name in node.inputs if name in graph.live}
        read = [name for node in nodes for name in graph.segment(node.outputs[0], starts).stored if "." in name]
        return read[0].rpartition(".")[0] if read else nodes[-1].name
    return with_weights[0][0].name if with_weights else nodes[-1].name


def _line_of(sides: Sides, site: str | None) -> str | None:
    """For a module that computes no value of its own, or is called from one of torch's containers: the nearest line."""
    run = sides.reference.run
    if run is None or site is None:
        return None
    around = [call for call in run.micro_batches[0].walk() if any(each.site == site for each in call.walk())]
    return next(filter(None, (run.module(call.path).source for call in reversed(around))), None)
