"""What a steered search verified, the table of its sites, and the layers of a quantised model ranked by their cost."""

import math
from collections.abc import Container, Iterable, Iterator, Sequence

import torch

from gradproof._compare import site_table
from gradproof._compare.site_table import Row
from gradproof._compare.steered import diagnosis
from gradproof._compare.steered.blame import Fault
from gradproof._compare.steered.outputs import OutputPair
from gradproof._compare.steered.sides import Sides
from gradproof._compare.steered.state import State
from gradproof._numerics import measures
from gradproof._numerics.tolerances import is_half
from gradproof._report.coverage import Coverage, Item, Part
from gradproof._report.words import amount, listing, percent

_ALLOWED = "allow= accepts its difference."
_MOST_RANKED = 5
_WORTH_LEAVING = 0.5
"""The layers that are best left in float are the fewest that cause this share of the squared error."""


def enter_sites(
    sides: Sides, state: State, faults: Sequence[Fault], allowed: Container[str], coverage: Coverage
) -> None:
    """A site is verified by the points that its code leads to, unless those are zero."""
    for fault in faults:
        items = _site_items(fault.folded or (fault.site,))
        if fault.site in allowed:
            coverage.exclude(items, _ALLOWED)
        else:
            coverage.fail(items)
        if fault.is_lost:
            hidden = [sides.site(each) for each in state.unmatched_before(fault.point)]
            reason = f"The trail of values is lost at {fault.site or 'the root'}."
            coverage.miss(_site_items(site for site in hidden if site != fault.site), reason)
    for point, judgement in state.judgements.items():
        if not judgement.is_wrong and measures.any_nonzero(state.values[point]):
            sites = [sides.site(node.outputs[0]) for node in judgement.segments.reference.nodes]
            coverage.verify(_site_items(sites), judgement.limit)


def _site_items(sites: Iterable[str]) -> list[Item]:
    return [Item(Part.SITE, site, "forward") for site in sites]


def enter_outputs(state: State, pairs: list[OutputPair], has_findings: bool, coverage: Coverage) -> None:
    """A fault before an output leaves it unchecked, since the reference was fed the wrong values."""
    for pair in pairs:
        item = Item(Part.OUTPUT, pair.reference, "forward")
        coverage.expect([item])
        if has_findings or pair.point not in state.judgements:
            continue
        value = state.values[pair.point]
        if state.is_wrong(pair.point):
            coverage.exclude([item], _ALLOWED)
        elif measures.any_nonzero(value) or not value.is_floating_point():
            coverage.verify([item], state.judgements[pair.point].limit)
        else:
            coverage.skip([item], "It is zero.")


def rows(sides: Sides, state: State, statuses: dict[str, str]) -> dict[str, Row]:
    """By site. Each has the largest error among its points."""
    run = sides.reference.run
    if run is None:
        named = (
            (node.name if node.site is None else node.site, node.op)
            for node in sides.reference.nodes
            if node.outputs[0] in state.judgements
        )
        found = {site: {"site": site, "type": op, "depth": 0, "status": "same"} for site, op in named}
    else:
        found = {row["site"]: row | {"status": "same"} for row in site_table.rows(run, run.micro_batches[0].calls)}
        for site in unmatched(sides, state):
            found[site]["status"] = "unmatched"
    for point, each in sorted(state.judgements.items(), key=lambda item: item[1].error):
        row = found[sides.site(point)]
        row |= {"error": site_table.finite(each.error), "honest": each.honest}
        row |= {"format": diagnosis.format_of(sides, point, state)} if each.is_quantised else {}
    for site, status in statuses.items():
        found.get(site, {})["status"] = status
    return found


def unmatched(sides: Sides, state: State) -> list[str]:
    """The sites that return values, none of which the candidate has."""
    points = set(sides.points)
    returned = {site: points.intersection(names) for site, names in sides.reference.returned.items()}
    return [site for site, names in returned.items() if names and names.isdisjoint(state.matches)]


def costs(sides: Sides, state: State, pairs: list[OutputPair]) -> dict[str, float]:
    """By site, how far its own error moves the outputs, relative to their size, the costliest first.

    One backward from a random gradient tells that for all sites at once, to first order. Each row of a site's error
    counts as independent of the others. Without a backward, a site's own error stands in.
    """
    lossy = {
        point: each
        for point, each in state.judgements.items()
        if each.is_quantised or is_half(measures.eps(each.dtype))
    }
    outputs = {pair.point: state.values[pair.point] for pair in pairs if pair.point in state.values}
    outputs = {
        point: each for point, each in outputs.items() if each.is_floating_point() and measures.any_nonzero(each)
    }
    if not lossy or not outputs:
        return {}
    effects = {point: each.error for point, each in lossy.items()}
    if sides.sources.reference.has_backward:
        point, output = next(iter(outputs.items()))
        signs = measures.random_signed_sizes(output, torch.Generator().manual_seed(0)).sign()
        gradients = sides.sources.reference.gradients(sides.inputs, {point: signs}, lossy)
        size = measures.norm(measures.finite(output))
        effects = (
            {key: _effect(sides, state, key, gradients.get(key)) / size for key in lossy} if gradients else effects
        )
    found: dict[str, float] = {}
    for point, effect in effects.items():
        site = _layer_of(sides, state, point)
        found[site] = math.hypot(found.get(site, 0.0), effect if math.isfinite(effect) else 0.0)
    return dict(sorted(found.items(), key=lambda item: -item[1]))


def _effect(sides: Sides, state: State, point: str, gradient: torch.Tensor | None) -> float:
    if gradient is None:
        return 0.0
    change = (sides.got(point, state.matches[point]) - state.values[point]) * gradient
    return measures.norm(measures.finite(change).sum(-1) if change.ndim else change)


def _layer_of(sides: Sides, state: State, point: str) -> str:
    """The layer with the weights, where a norm or an activation is fused with it."""
    judgement = state.judgements[point]
    names = {each.name for each in judgement.quantised}
    node = next(
        (node for node in judgement.segments.reference.nodes if names.intersection(node.inputs)), sides.node(point)
    )
    return node.name if node.site is None else node.site


def of_costs(ranked: dict[str, float], wider: str) -> Iterator[str]:
    """The notes that rank the layers, and list those best left in a `wider` format."""
    total = measures.total(ranked.values())
    if not total:
        return
    shown = ", ".join(f"{site or '(root)'} {amount(cost)}" for site, cost in list(ranked.items())[:_MOST_RANKED])
    yield f"The layers that cost most, each by how far it alone moves the output: {shown}."
    chosen = best_left_in_float(ranked)
    left = measures.total(cost for site, cost in ranked.items() if site not in chosen) / total
    gain = f" That would leave about {percent(left)} of the error." if left else ""
    yield f"Best left in {wider}: {listing([site or '(root)' for site in chosen], _MOST_RANKED)}.{gain}"


def best_left_in_float(ranked: dict[str, float]) -> list[str]:
    """The costliest few."""
    wanted, chosen = _WORTH_LEAVING * measures.total(ranked.values()) ** 2, []
    for site, cost in ranked.items():
        if wanted <= 0:
            break
        chosen.append(site)
        wanted -= cost**2
    return chosen
