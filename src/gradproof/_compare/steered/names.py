"""The matches that the candidate's names suggest. They settle ties, and stand in where no value is near."""

from gradproof._compare.steered.sides import Match, Sides
from gradproof._numerics.layouts import Layout, Shape
from gradproof._run.graph import Does


def suggested(sides: Sides) -> dict[str, Match]:
    """For each result of a module, the value that leaves the candidate's module of that name."""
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
