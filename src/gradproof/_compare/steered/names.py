"""The candidate's names: the matches that they suggest, and what a report calls each site."""

from collections.abc import Mapping
from dataclasses import replace

from gradproof._compare.site_table import Row
from gradproof._compare.steered.sides import Match, Matches, Sides
from gradproof._numerics.layouts import Layout, Shape
from gradproof._report import Finding, ReportBuilder
from gradproof._report.coverage import Coverage, Part
from gradproof._run.graph import Does

_PLACE = {"type", "depth"}
"""Of sites that the candidate has fused into one, the first gives these."""


def suggested(sides: Sides) -> dict[str, Match]:
    """For each result of a module, the value that leaves the candidate's module of that name.

    These settle ties, and stand in where no value is near.
    """
    leaving, found = _last_values(sides), {}
    for point in filter(sides.reference.producers.__contains__, sides.points):
        shape = tuple(sides.reference.values[point].shape)
        is_namesake = point in sides.candidate.values and tuple(sides.candidate.values[point].shape) == shape
        if is_namesake and (sides.reference.run is None) == (sides.candidate.run is None):
            value: str | None = point
        else:
            value = leaving.get((sides.site(point), shape)) if _is_only_result(sides, point) else None
        if value is not None and not may_be_folded(sides, point):
            found[point] = Match(value, Layout(shape))
    return found


def _is_only_result(sides: Sides, point: str) -> bool:
    return sides.reference.returned.get(sides.site(point), [])[:1] == [point]


def may_be_folded(sides: Sides, point: str) -> bool:
    """A layer keeps its name when the norm after it is folded into it."""
    readers = sides.reference.consumers.get(point, ())
    return any(name.endswith("running_var") for node in readers for name in node.inputs)


def _last_values(sides: Sides) -> dict[tuple[str, Shape], str]:
    """By site and shape, the first value that the candidate computes in that module and reads in another.

    The first, because some exporters give every call of a module the same name.
    """
    graph, found = sides.candidate, {}
    for node in reversed(graph.nodes):
        site = sides.site_of(node)
        if site is None or node.child is not None or Does.DRAWS in node.does:
            continue
        for name in node.outputs:
            readers = graph.consumers.get(name, ())
            leaves = not readers or any(not _is_within(sides.site_of(each), site) for each in readers)
            if leaves and name in graph.values and graph.values[name].is_floating_point():
                found[site, tuple(graph.values[name].shape)] = name
    return found


def _is_within(inner: str | None, site: str) -> bool:
    return inner is not None and (inner == site or inner.startswith(f"{site}.") or not site)


def shown(sides: Sides, matches: Matches) -> dict[str, str]:
    """A report names a torch candidate's own sites. These are the reference's sites that it calls otherwise."""
    if sides.candidate.run is None:
        return {}
    found = {}
    for point, match in matches.items():
        if point in sides.reference.producers and match.value in sides.candidate.producers:
            found[sides.site(point)] = sides.candidate.producers[match.value].site or ""
    # A namesake is surer than the module that happens to hold a value, which may be fused with others.
    for call in sides.candidate.run.micro_batches[0].walk():
        if (site := sides.resolved(call.site)) is not None:
            found[site] = call.site
    return {ours: theirs for ours, theirs in found.items() if ours and ours != theirs}


def renamed(builder: ReportBuilder, names: Mapping[str, str]) -> ReportBuilder:
    """The same report with the candidate's names. Each finding keeps the reference's in its evidence."""

    def finding(each: Finding) -> Finding:
        if each.site is None:
            return each
        sites = list(dict.fromkeys(names.get(site, site) for site in each.evidence.get("sites", [each.site])))
        evidence = each.evidence | {"reference_site": each.site, "sites": sites}
        return replace(each, site=names.get(each.site, each.site), evidence=evidence)

    coverage = Coverage()
    for item, entry in builder.coverage.entries.items():
        name = names.get(item.name, item.name) if item.part is Part.SITE else item.name
        coverage.absorb(Coverage({item._replace(name=name): entry}))
    rows: dict[str, Row] = {}
    for row in builder.sites:
        site = names.get(row["site"], row["site"])
        rows[site] = row | rows.get(site, {}) | {key: row[key] for key in row.keys() - _PLACE} | {"site": site}
    return replace(builder, findings=list(map(finding, builder.findings)), coverage=coverage, sites=list(rows.values()))
