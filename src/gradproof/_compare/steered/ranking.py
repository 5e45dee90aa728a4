"""Ranks the layers of a quantised or half-precision model by how far each alone moves the outputs."""

import math
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from gradproof._compare.steered.outputs import OutputPair
from gradproof._compare.steered.sides import Sides
from gradproof._compare.steered.state import State
from gradproof._numerics import measures
from gradproof._numerics.tolerances import is_half
from gradproof._report.words import amount, listing, percent
from gradproof._run.user_code import SubjectError

_MOST_RANKED = 5
_MOST_RUNS = 100
"""A reference with no backward runs once for each point, so only those with the largest errors are ranked."""

_WORTH_LEAVING = 0.5
"""The layers that are best left in float are the fewest that cause this share of the squared error."""


def costs(sides: Sides, state: State, pairs: list[OutputPair]) -> dict[str, float]:
    """By site, the relative error that it alone gives the outputs, the costliest first.

    Where weights are quantised, only layers with such weights are listed: nothing else can be left in float.
    """
    judged = state.judgements.items()
    lossy = [point for point, each in judged if each.quantised]
    lossy = lossy or [point for point, each in judged if each.roundings or is_half(measures.eps(each.dtype))]
    outputs = {pair.point: sides.reference.values[pair.point] for pair in pairs}
    sizes = {point: measures.norm(measures.finite(each)) for point, each in outputs.items() if each.is_floating_point()}
    sizes = {point: size * math.sqrt(len(sizes)) for point, size in sizes.items() if size}
    if not lossy or not sizes:
        return {}
    effects = _by_one_backward(sides, state, lossy, sizes) or _by_one_run_each(sides, state, lossy, sizes)
    found: dict[str, float] = {}
    for point, effect in effects.items():
        site = _layer_of(sides, state, point)
        found[site] = math.hypot(found.get(site, 0.0), effect if math.isfinite(effect) else 0.0)
    return dict(sorted(found.items(), key=lambda item: -item[1]))


def _own_error(sides: Sides, state: State, point: str) -> Tensor:
    return measures.finite(sides.got(point, state.matches[point]) - state.values[point])


def _by_one_backward(sides: Sides, state: State, points: list[str], sizes: Mapping[str, float]) -> dict[str, float]:
    """To first order, from a gradient of random signs. The rows of a point's error count as independent.

    Empty if the reference has no backward, which a model that is only ever shipped need not have.
    """
    generator = torch.Generator().manual_seed(0)
    signs = {
        point: measures.random_signed_sizes(sides.reference.values[point], generator).sign() / size
        for point, size in sizes.items()
    }
    try:
        gradients = sides.sources.reference.gradients(sides.inputs, signs, points)
    except SubjectError:
        return {}
    return {point: measures.norm((_own_error(sides, state, point) * each).sum(-1)) for point, each in gradients.items()}


def _by_one_run_each(sides: Sides, state: State, points: list[str], sizes: Mapping[str, float]) -> dict[str, float]:
    found = {}
    for point in sorted(points, key=lambda point: -state.judgements[point].error)[:_MOST_RUNS]:
        fed = {point: sides.reference.values[point] + _own_error(sides, state, point)}
        moved = sides.steer(fed, sizes) | fed
        errors = (measures.distance(moved[each], sides.reference.values[each]) / size for each, size in sizes.items())
        found[point] = measures.total(errors)
    return found


def _layer_of(sides: Sides, state: State, point: str) -> str:
    """The layer with the weights, where a norm or an activation is fused with it."""
    judgement = state.judgements[point]
    names = {each.name for each in judgement.quantised}
    readers = (node.outputs[0] for node in judgement.segments.reference.nodes if names.intersection(node.inputs))
    return sides.site(next(readers, point))


def best_left_in_float(ranked: dict[str, float]) -> list[str]:
    """The costliest few."""
    wanted, chosen = _WORTH_LEAVING * measures.total(ranked.values()) ** 2, []
    for site, cost in ranked.items():
        if wanted <= 0:
            break
        chosen.append(site)
        wanted -= cost**2
    return chosen


def notes(ranked: dict[str, float], wider: str) -> Iterator[str]:
    """Those that rank the layers, and list the ones best left in a `wider` format."""
    total = measures.total(ranked.values())
    if not total:
        return
    first = [f"{site or '(root)'} {amount(cost)}" for site, cost in ranked.items() if cost][:_MOST_RANKED]
    yield f"The layers that cost most, each by how far it alone moves the output: {', '.join(first)}."
    chosen = best_left_in_float(ranked)
    left = measures.total(cost for site, cost in ranked.items() if site not in chosen) / total
    gain = f" That would leave about {percent(left)} of their error." if left else ""
    yield f"Best left in {wider}: {listing([site or '(root)' for site in chosen], _MOST_RANKED)}.{gain}"
