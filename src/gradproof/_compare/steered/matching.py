"""Finds the candidate's value for each point of the reference, by its elements and with no names."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from gradproof._compare.steered import names
from gradproof._compare.steered.sides import Match, Matches, Sides
from gradproof._numerics import layouts
from gradproof._numerics.layouts import Shape
from gradproof._numerics.tolerances.shipped import ALIKE, NAMED_TIE, NEAR_TIE

_EQUAL = 1e-15


class _Options(NamedTuple):
    """All that could answer to a point of some shape, the plainest and earliest first, with a row of samples each."""

    matches: list[Match]
    samples: Tensor


class Finder:
    """Measures how far a tensor is from each of the candidate's values.

    Args:
        outputs: The matches of the model's outputs, which are known.

    Attributes:
        named: The matches that names suggest.
    """

    def __init__(self, sides: Sides, outputs: Matches) -> None:
        self.named = names.suggested(sides)
        self._sides = sides
        self._outputs = outputs
        self._options: dict[tuple[Shape, bool], _Options] = {}
        self._by_count: dict[int, list[str]] = {}
        for name, each in (sides.candidate.values | sides.candidate.stored).items():
            if each.is_floating_point() and each.itemsize > 1:
                self._by_count.setdefault(each.numel(), []).append(name)

    def options(self, point: str) -> _Options:
        """A point that no input leads to may have been folded into a constant."""
        key = tuple(self._sides.reference.values[point].shape), point in self._sides.reference.live
        if key not in self._options:
            self._options[key] = self._collect(*key)
        return self._options[key]

    def _collect(self, shape: Shape, is_live: bool) -> _Options:
        graph, permute = self._sides.candidate, any(each.has_own_layouts for each in self._sides.sources)
        sized = [
            name for name in self._by_count.get(torch.Size(shape).numel(), ()) if not is_live or name in graph.live
        ]
        matches = [
            Match(name, layout)
            for name in sized
            for layout in layouts.of_values(tuple(graph.tensor(name).shape), shape, permute)
        ]
        matches.sort(key=lambda each: graph.order[each.value])
        rows = [layouts.samples(graph.tensor(each.value), each.layout) for each in matches]
        return _Options(matches, torch.stack(rows) if rows else torch.zeros(0, 1, dtype=torch.float64, device="cpu"))

    def distances(self, point: str, tensor: Tensor, below: float = math.inf) -> dict[Match, float]:
        """The relative distance of a point's `tensor` from each option, the nearest first. None for all zeros."""
        options, ours = self.options(point), layouts.samples(tensor)
        size = float(ours.norm())
        if not size or not options.matches:
            return {}
        found = torch.cdist(ours[None], options.samples, compute_mode="donot_use_mm_for_euclid_dist")[0].tolist()
        near = sorted((each / size, place) for place, each in enumerate(found) if each < below * size)
        return {options.matches[place]: each for each, place in near}

    def match(self, values: Mapping[str, Tensor], earlier: Matches) -> dict[str, Match]:
        """Pair each point with the nearest value that no other point is nearer to.

        So a convolution gets no value when a norm is folded into it: the one that looks like it belongs to the norm.
        On a tie the later point wins for the same reason. `earlier` matches stay unless another is clearly better.
        """
        sides = self._sides
        points = [point for point in sides.points if point in values and values[point].is_floating_point()]
        near = {point: self._near(point, values[point]) for point in points}
        best: dict[str, float] = {}
        for point in filter(lambda point: not sides.only_moves(point), points):
            for match, distance in near[point].items():
                best[match.value] = min(distance, best.get(match.value, distance))
        found: dict[str, Match] = {}
        owners: dict[str, str] = {}
        for point in reversed(points):
            free = {
                match: distance
                for match, distance in near[point].items()
                if match.value not in owners or _are_equal(values[point], values[owners[match.value]])
            }
            if (chosen := _chosen(free, best, self.named.get(point), earlier.get(point))) is not None:
                found[point] = chosen
                if not sides.only_moves(point):
                    owners.setdefault(chosen.value, point)
        return found

    def _near(self, point: str, tensor: Tensor) -> dict[Match, float]:
        """An output lays claim only to its own value."""
        distances = self.distances(point, tensor, ALIKE).items()
        own = self._outputs.get(point)
        return {match: distance for match, distance in distances if own in (None, match)}


def _is_tie(distance: float, best: float) -> bool:
    return distance <= NEAR_TIE * best + _EQUAL


def _chosen(
    free: dict[Match, float], best: Mapping[str, float], named: Match | None, earlier: Match | None
) -> Match | None:
    """Among the `free` values, the nearest first. `best` has the distance of each from its nearest point."""
    if named is not None and named in free:
        rivals = min(next(iter(free.values())), best.get(named.value, free[named]))
        if free[named] <= NAMED_TIE * rivals + _EQUAL:
            return named
    open_to_it = {match: each for match, each in free.items() if _is_tie(each, best.get(match.value, each))}
    if earlier is not None and earlier in open_to_it and _is_tie(open_to_it[earlier], min(open_to_it.values())):
        return earlier
    return next(iter(open_to_it), None)


def _are_equal(a: Tensor, b: Tensor) -> bool:
    """Two points may be one value to the candidate, as when an exporter computes a repeated expression once."""
    return a.numel() == b.numel() and torch.equal(layouts.samples(a), layouts.samples(b))
