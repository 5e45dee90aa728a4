"""Finds a weight of the reference among the candidate's constants, and the format of one that is quantised."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from gradproof._compare.roles import Both
from gradproof._compare.steered.sides import Match, Sides
from gradproof._numerics import layouts, measures, quantisation
from gradproof._numerics.quantisation import FEWEST_BITS, Format, bits_for_each
from gradproof._numerics.tolerances.comparison import equal_up_to_cast
from gradproof._run.graph import Graph, Segment

_USUAL_PACKED_BITS = 4
_SMALLEST_ROW = 1e-3


class QuantisedWeight(NamedTuple):
    """A weight of the reference, the candidate's codes for it, and their format."""

    name: str
    codes: str
    form: Format


def floats(graph: Graph, segment: Segment) -> dict[str, Tensor]:
    """The floating-point weights and constants that a segment reads."""
    stored = {name: graph.stored[name].detach() for name in segment.stored}
    return {
        name: each for name, each in stored.items() if each.is_floating_point() and each.itemsize > 1 and each.numel()
    }


def nearest(weight: Tensor, stored: dict[str, Tensor]) -> list[Match]:
    """The tensors of its size in each of their layouts, the most alike first."""
    shape, ours = tuple(weight.shape), layouts.samples(weight)
    options = [Match(name, each) for name in stored for each in layouts.of_weights(tuple(stored[name].shape), shape)]
    return sorted(options, key=lambda each: float((layouts.samples(stored[each.value], each.layout) - ours).norm()))


def equal(weight: Tensor, stored: dict[str, Tensor]) -> Match | None:
    """The tensor with the same values, through any transpose, split into heads or cast."""
    for match in nearest(weight, stored)[:1]:
        if equal_up_to_cast(weight, match.layout.apply(stored[match.value]).to(weight.device)):
            return match
    return None


def without_counterpart(sides: Sides, segments: Both[Segment]) -> Both[dict[str, Tensor]]:
    """The weights and constants that only one side's segment has."""
    ours, theirs = floats(sides.reference, segments.reference), floats(sides.candidate, segments.candidate)
    found = {name: equal(weight, theirs) for name, weight in ours.items()}
    used = {match.value for match in found.values() if match is not None}
    return Both(
        {name: each for name, each in ours.items() if found[name] is None},
        {name: each for name, each in theirs.items() if name not in used},
    )


def quantised(sides: Sides, segments: Both[Segment]) -> Iterator[QuantisedWeight]:
    """The reference's matrices for which the candidate has codes and a scale, and no floats."""
    stored = {name: sides.candidate.stored[name] for name in segments.candidate.stored}
    codes = {name: each for name, each in stored.items() if quantisation.is_code(each) and each.numel() > 1}
    if not codes:
        return
    spare = without_counterpart(sides, segments)
    for name, weight in spare.reference.items():
        enough = [key for key in codes if bits_for_each(codes[key], weight.numel()) >= FEWEST_BITS]
        has_floats = any(each.numel() == weight.numel() for each in spare.candidate.values())
        if weight.ndim < 2 or not enough or has_floats:
            continue
        key = max(enough, key=lambda key: (codes[key].numel() == weight.numel(), codes[key].numel()))
        yield QuantisedWeight(name, key, _format(codes[key], weight, _count_of_scales(spare.candidate, weight)))


def _format(codes: Tensor, weight: Tensor, scales: int) -> Format:
    if codes.is_floating_point():
        return Format(8, scales, codes.dtype)
    bits = bits_for_each(codes, weight.numel())
    if codes.numel() == weight.numel() or (codes.itemsize == 1 and bits >= 8):
        return Format(quantisation.bits_in_use(codes), scales)
    # A kernel may pad its packed codes to a whole number of blocks.
    return Format(int(bits) if bits % 1 == 0 and bits <= 8 else _USUAL_PACKED_BITS, scales)


def _count_of_scales(spare: dict[str, Tensor], weight: Tensor) -> int:
    """Scales are positive, unlike a folded bias. A few formats give them signs."""
    fitting = [each for each in spare.values() if each.numel() < weight.numel()]
    positive = [each for each in fitting if bool((each >= 0).all()) and bool(each.any())]
    return max((each.numel() for each in positive or fitting), default=1)


def as_its_format_holds_it(sides: Sides, each: QuantisedWeight, is_folded: bool, shift: float) -> Tensor:
    """The reference's weight after plain rounding.

    A fold gives each output channel a factor of its own, so that with one scale the small channels lose more. The
    spread of their codes tells those factors.
    """
    weight, codes = sides.reference.stored[each.name].detach(), sides.candidate.stored[each.codes]
    if not (is_folded and each.form.scales == 1 and codes.shape == weight.shape and math.prod(weight.shape[1:]) > 1):
        return quantisation.rounded(weight, each.form, shift)
    factors = codes.flatten(1).float().std(1).to(weight.device) / weight.flatten(1).float().std(1)
    factors = measures.finite(factors)
    factors = factors.clamp(min=_SMALLEST_ROW * float(factors.max()) or 1.0).reshape(-1, *[1] * (weight.ndim - 1))
    return torch.div(quantisation.rounded(weight * factors, each.form, shift), factors)
