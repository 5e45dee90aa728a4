"""What a steered search verified, and the table of its sites."""

from collections.abc import Collection, Container, Iterable, Sequence

from gradproof._compare import site_table
from gradproof._compare.site_table import Row
from gradproof._compare.steered import diagnosis
from gradproof._compare.steered.blame import Fault
from gradproof._compare.steered.outputs import OutputPair
from gradproof._compare.steered.sides import Sides
from gradproof._compare.steered.state import State
from gradproof._numerics import measures
from gradproof._report.coverage import Coverage, Item, Part

_ALLOWED = "allow= accepts its difference."


def enter_sites(
    sides: Sides, state: State, faults: Sequence[Fault], allowed: Container[str], coverage: Coverage
) -> None:
    """A site is verified by the points that its code leads to, unless those are zero."""
    for fault in faults:
        items = _site_items(fault.sites)
        if fault.site in allowed:
            coverage.exclude(items, _ALLOWED)
        else:
            coverage.expect(items)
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


def enter_left_out(sites: Collection[str], coverage: Coverage) -> None:
    """With `include=`, nothing is claimed of the other sites, nor of the outputs."""
    items = [item for item in coverage.entries if item.part is Part.OUTPUT or item.name in sites]
    for item in items:
        del coverage.entries[item]
    coverage.exclude(items, "include= leaves it out.")


def rows(sides: Sides, state: State) -> dict[str, Row]:
    """By site. Each has the largest error among its points."""
    run = sides.reference.run
    if run is None:
        named = [(sides.site(point), sides.node(point).op) for point in state.judgements]
        found = {site: {"site": site, "type": op, "depth": 0, "status": "same"} for site, op in named}
    else:
        found = {row["site"]: row | {"status": "same"} for row in site_table.rows(run, run.micro_batches[0].calls)}
        for site in unmatched(sides, state):
            found[site]["status"] = "unmatched"
    for point, each in sorted(state.judgements.items(), key=lambda item: item[1].error):
        row = found[sides.site(point)]
        row |= {"error": site_table.finite(each.error), "honest": each.honest}
        row |= {"format": diagnosis.format_of(sides, point, state)} if each.is_quantised else {}
    return found


def unmatched(sides: Sides, state: State) -> list[str]:
    """The sites that return values, none of which the candidate has."""
    points = set(sides.points)
    returned = {site: points.intersection(names) for site, names in sides.reference.returned.items()}
    return [site for site, names in returned.items() if names and names.isdisjoint(state.matches)]
