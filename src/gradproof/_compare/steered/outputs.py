"""Pairs the outputs of the two models, and measures how far apart they end up."""

import math
import re
from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor

from gradproof._compare.steered.sides import Match, Matches, Sides
from gradproof._numerics import layouts
from gradproof._numerics.layouts import Layout
from gradproof._numerics.tolerances.shipped import ALIKE


class OutputPair(NamedTuple):
    """An output by each model's name for it, with the point and the match that it is."""

    reference: str
    candidate: str
    point: str
    match: Match


def paired(sides: Sides) -> list[OutputPair]:
    """By name, and else by value, or in order among those of one shape. An exporter renames and drops outputs."""
    ours, theirs = sides.reference.outputs, sides.candidate.outputs
    options = [
        (_rank(sides, port, other, layout), OutputPair(port, other, ours[port], Match(theirs[other], layout)))
        for other in theirs
        for port in ours
        for layout in _layouts(sides, sides.candidate.tensor(theirs[other]), sides.reference.values[ours[port]])
    ]
    found: list[OutputPair] = []
    for _, pair in sorted(options, key=lambda each: each[0]):
        if not any(pair.reference == each.reference or pair.candidate == each.candidate for each in found):
            found.append(pair)
    return sorted(found, key=lambda pair: list(ours).index(pair.reference))


def _layouts(sides: Sides, theirs: Tensor, ours: Tensor) -> list[Layout]:
    """Only a port may return another layout than the reference. Dims of size 1 may come and go."""
    if theirs.is_floating_point() != ours.is_floating_point():
        return []
    shape, other = tuple(ours.shape), tuple(theirs.shape)
    if any(each.has_own_layouts for each in sides.sources) and ours.ndim > 2 and ours.ndim == theirs.ndim:
        moved = tuple(size for size in (shape[0], *shape[2:], shape[1]))
        options = layouts.of_values(other, shape, permute_equal=True) if moved == other else []
        if options := [each for each in options if each.permutation is not None or other == shape]:
            return options
    return [Layout(shape)] if theirs.squeeze().shape == ours.squeeze().shape else []


def _rank(sides: Sides, port: str, other: str, layout: Layout) -> tuple[bool, float]:
    """The lower the likelier. Sorting is stable, so unrelated outputs pair up in their order."""
    ours = layouts.samples(sides.reference.values[sides.reference.outputs[port]])
    theirs = layouts.samples(sides.candidate.tensor(sides.candidate.outputs[other]), layout)
    distance = float((theirs - ours).norm() / ours.norm().clamp(min=1e-300))
    places = list(sides.reference.outputs).index(port), list(sides.candidate.outputs).index(other)
    is_same_place = places[0] == places[1] and len(sides.reference.outputs) == len(sides.candidate.outputs)
    return not (_key(port) == _key(other) or is_same_place), min(distance, ALIKE)


def go_together(sides: Sides, port: str, other: str) -> bool:
    """Whether two outputs that found no pair were meant as one: by name, as the main ones, or as none was dropped."""
    ours, theirs = list(sides.reference.outputs), list(sides.candidate.outputs)
    return _key(port) == _key(other) or (port, other) == (ours[0], theirs[0]) or len(ours) == len(theirs)


def _key(port: str) -> str:
    """Such as "logits" for `output['logits']` or `output.logits`."""
    named = re.fullmatch(r"output(?:\['(\w+)'\]|\.(\w+))", port)
    return port if named is None else named[1] or named[2]


def label(port: str) -> str:
    """An output as a sentence names it. An exporter may call it "411"."""
    return port if port.startswith("output") else f"the output {port!r}"


def as_matches(pairs: list[OutputPair]) -> Matches:
    """By point."""
    return {pair.point: pair.match for pair in pairs}


def errors(
    sides: Sides, pairs: list[OutputPair], expected: Mapping[str, Tensor], got: Mapping[str, Tensor]
) -> dict[str, float]:
    """By the reference's names, the error of each output of a whole run. Each side has its outputs by its own names."""
    found = {}
    for pair in pairs:
        ours, theirs = expected.get(pair.reference), got.get(pair.candidate)
        fits = ours is not None and theirs is not None and ours.numel() == theirs.numel()
        found[pair.reference] = math.inf
        if ours is not None and theirs is not None and fits:
            options = [Layout(tuple(ours.shape))] if ours.squeeze().shape == theirs.squeeze().shape else []
            if pair.match.layout.permutation is not None:
                options = layouts.of_values(tuple(theirs.shape), tuple(ours.shape), permute_equal=True)
            found[pair.reference] = min((sides.error(each.apply(theirs), ours) for each in options), default=math.inf)
    return found


def of_graph(graph_outputs: Mapping[str, str], tensor: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A traced run's outputs, by the model's names for them."""
    return {port: tensor[name] for port, name in graph_outputs.items()}
