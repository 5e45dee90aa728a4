"""The error of each matched point, beside what the candidate's formats must cost there.

That cost is measured on the reference: it runs again, with the values that it is fed and its weights rounded as the
candidate has to round them. This finds out how much a site amplifies rounding, on these weights and inputs.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from gradproof._compare.roles import Both
from gradproof._compare.steered import weights
from gradproof._compare.steered.sides import Matches, Sides
from gradproof._compare.steered.weights import QuantisedWeight
from gradproof._numerics import measures, quantisation
from gradproof._numerics.quantisation import Rounding
from gradproof._numerics.tolerances import FEW_ELEMENTS, SEVEN_DIGIT_CONSTANT, is_half
from gradproof._numerics.tolerances import shipped as rules
from gradproof._numerics.tolerances.comparison import MARGIN, constant_rounding, is_shortened
from gradproof._run.graph import Does, Segment

_SINGLE_SPACINGS = 4
"""Noise below one spacing of float32 would round away again, in a reference that runs in float32."""


@dataclass(frozen=True)
class Judgement:
    """One matched point.

    Attributes:
        dtype: The coarsest floating-point dtype that its code is declared to have.
        quantised: The weights that the candidate has as codes there, and `roundings` the values that it quantises.
        rounding: The honest error of the floating-point steps, and `quantisation` that of the quantised ones.
    """

    segments: Both[Segment]
    error: float
    count: int
    dtype: torch.dtype
    quantised: list[QuantisedWeight] = field(default_factory=list)
    roundings: list[Rounding] = field(default_factory=list)
    rounding: float = 0.0
    quantisation: float = 0.0

    @property
    def is_quantised(self) -> bool:
        """Whether the candidate's code for it is."""
        return bool(self.quantised or self.roundings)

    @property
    def honest(self) -> float:
        """The error that the formats explain."""
        return math.hypot(self.rounding, self.quantisation)

    @property
    def limit(self) -> float:
        """The largest error that is no fault."""
        return rules.limit(self.rounding, self.quantisation, self.count)

    @property
    def is_wrong(self) -> bool:
        """Whether the error is beyond that."""
        return not self.error <= self.limit

    @property
    def may_be_chance(self) -> bool:
        """Whether another draw of the rounding might explain the error."""
        return rules.deserves_another_draw(self.error, self.limit)


def judge(sides: Sides, matches: Matches, values: Mapping[str, Tensor]) -> dict[str, Judgement]:
    """For each matched point but the inputs, in order. `values` are the reference's, steered by the `matches`."""
    given = {match.value for match in matches.values()}
    points = [point for point in sides.points if point in matches and point in values]
    found = {
        point: _first_look(sides, point, matches, sides.segments(point, matches, given), values[point])
        for point in points
        if point in sides.reference.producers
    }
    found |= _with_quantisation(sides, matches, values, {key: each for key, each in found.items() if each.is_quantised})
    found |= {point: _with_constants(sides, each) for point, each in found.items() if each.is_wrong}
    if not sides.exact:
        found |= _with_rounding(sides, matches, values, {key: each for key, each in found.items() if each.is_wrong})
    return found


def _first_look(sides: Sides, point: str, matches: Matches, segments: Both[Segment], expected: Tensor) -> Judgement:
    """With only the least honest error, which settles most points."""
    stored = weights.floats(sides.candidate, segments.candidate).values()
    dtype = measures.coarsest([sides.precision, *(each.dtype for each in stored if each.ndim > 1 and not sides.exact)])
    quantised = list(weights.quantised(sides, segments))
    roundings = list(_quantisers(segments, bool(quantised)))
    is_coarse = is_half(measures.eps(dtype)) or bool(quantised or roundings)
    may_flip = is_coarse and any(each.does(Does.CHOOSES) for each in segments)
    error = sides.error(sides.got(point, matches[point]), expected, may_flip)
    floor = rules.honest_floor(measures.eps(dtype), expected.numel()) * math.sqrt(len(segments.reference.nodes))
    return Judgement(segments, error, expected.numel(), dtype, quantised, roundings, floor)


def _quantisers(segments: Both[Segment], has_codes: bool) -> Iterable[Rounding]:
    """A `round` with no range is a quantiser only beside codes, and is then held to a byte. Else it is a formula."""
    for each in segments.candidate.roundings:
        if each.headroom is not None:
            yield each
        elif has_codes:
            yield replace(each, headroom=quantisation.headroom_in_a_byte(each))


def _with_constants(sides: Sides, judgement: Judgement) -> Judgement:
    """A table or a number that only one side has was rounded before either ran."""
    spare = weights.without_counterpart(sides, judgement.segments)
    allowed = [constant_rounding(each) for side in spare for each in side.values()]
    numbers = [number for segment in judgement.segments for node in segment.nodes for number in node.numbers]
    allowed += [SEVEN_DIGIT_CONSTANT] if any(map(is_shortened, numbers)) else []
    return replace(judgement, rounding=max([judgement.rounding, *(each / MARGIN for each in allowed)]))


def _with_rounding(
    sides: Sides, matches: Matches, values: Mapping[str, Tensor], doubtful: dict[str, Judgement]
) -> dict[str, Judgement]:
    generator = torch.Generator().manual_seed(0)
    for draw in range(rules.DRAWS):
        again = {
            key: each
            for key, each in doubtful.items()
            if not draw or (each.may_be_chance and each.count < FEW_ELEMENTS)
        }
        if not again:
            break
        moved = _moved(sides, _rounded(sides, sides.fed(matches), again.values(), generator), values, again)
        for point, each in again.items():
            honest = max(each.rounding, moved.get(point, 0.0), _absolute_rounding(sides, each, values, point))
            doubtful = doubtful | {point: replace(each, rounding=honest)}
    return doubtful


def _rounded(
    sides: Sides, fed: dict[str, Tensor], judgements: Iterable[Judgement], generator: torch.Generator
) -> dict[str, Tensor]:
    """What is fed, with one rounding's worth of noise where some points start from, and their weights cast."""
    changed = {}
    for each in sorted(judgements, key=lambda each: measures.eps(each.dtype)):
        eps = measures.eps(each.dtype)
        for start in filter(fed.__contains__, each.segments.reference.starts):
            noise = _noise(fed[start], generator) * (eps if is_half(eps) else _SINGLE_SPACINGS * eps)
            changed[start] = fed[start] * (1 + noise)
        if is_half(eps):
            stored = weights.floats(sides.reference, each.segments.reference)
            changed |= {name: measures.cast(weight, each.dtype) for name, weight in stored.items()}
    return fed | changed


def _absolute_rounding(sides: Sides, judgement: Judgement, values: Mapping[str, Tensor], point: str) -> float:
    """A fast sigmoid or tanh is accurate beside its input, however small its result is."""
    ours = judgement.segments.reference
    starts = [values[each] for each in ours.starts if each in values]
    if ours.stored or len(starts) != 1 or not starts[0].is_floating_point():
        return 0.0
    return rules.absolute_rounding(measures.rms(starts[0]), measures.rms(values[point]))


def _with_quantisation(
    sides: Sides, matches: Matches, values: Mapping[str, Tensor], quantised: dict[str, Judgement]
) -> dict[str, Judgement]:
    generator = torch.Generator().manual_seed(0)
    for draw in range(rules.DRAWS):
        again = {key: each for key, each in quantised.items() if not draw or each.may_be_chance}
        if not again:
            break
        moved = _moved(
            sides, _quantised(sides, sides.fed(matches), again.values(), generator, draw / rules.DRAWS), values, again
        )
        for point, each in again.items():
            honest = math.hypot(moved.get(point, 0.0), *_inner_errors(sides, each, measures.rms(values[point])))
            quantised = quantised | {point: replace(each, quantisation=max(each.quantisation, honest))}
    return quantised


def _quantised(
    sides: Sides, fed: dict[str, Tensor], judgements: Iterable[Judgement], generator: torch.Generator, shift: float
) -> dict[str, Tensor]:
    """What is fed, with the noise of each quantiser in the tensor of its size, and with the weights quantised.

    The weights' grid is moved by `shift` steps.
    """
    changed: dict[str, Tensor] = {}
    errors: dict[str, float] = {}
    for each in judgements:
        is_folded = len(each.segments.reference.nodes) > 1
        changed |= {one.name: weights.as_its_format_holds_it(sides, one, is_folded, shift) for one in each.quantised}
        for name in _operands(sides, each):
            count = sides.reference.tensor(name).numel()
            found = [rules.format_error(one) for one in each.roundings if one.count == count]
            errors[name] = max([errors.get(name, 0.0), *found])
    for name, error in errors.items():
        if error and (name in fed or name in sides.reference.stored):
            tensor = fed[name] if name in fed else changed.get(name, sides.reference.stored[name].detach())
            changed[name] = tensor + _noise(tensor, generator) * (math.sqrt(12) * error * measures.rms(tensor))
    return fed | changed


def _operands(sides: Sides, judgement: Judgement) -> list[str]:
    """The reference's values and matrices that a point is computed from."""
    ours = judgement.segments.reference
    return [*ours.starts, *(name for name, each in weights.floats(sides.reference, ours).items() if each.ndim > 1)]


def _inner_errors(sides: Sides, judgement: Judgement, size: float) -> Iterable[float]:
    """A quantiser of a value that is no point is taken to cost the result what it costs that value.

    That of the result itself is held to the `size` of the right result, since a wrong one may be tiny beside its steps.
    """
    fed_sizes = {sides.reference.tensor(name).numel() for name in _operands(sides, judgement)}
    is_steep = judgement.segments.candidate.does(Does.EXPONENTIATES)
    last = judgement.segments.candidate.nodes[-2:]
    for each in judgement.roundings:
        error = rules.format_error(each)
        if each.count == judgement.count and any(each in node.roundings for node in last):
            yield error * min(1.0, each.noise / size / each.error) if each.noise and size else error
        elif each.count not in fed_sizes or len(judgement.roundings) > 1:
            yield max(error, each.noise if is_steep else 0.0)


def _noise(like: Tensor, generator: torch.Generator) -> Tensor:
    """Even between -0.5 and 0.5, as the error of rounding to whole numbers is."""
    return torch.rand(like.shape, generator=generator, dtype=torch.float32, device="cpu").sub_(0.5).to(like.device)


def _moved(
    sides: Sides, fed: dict[str, Tensor], values: Mapping[str, Tensor], points: Iterable[str]
) -> dict[str, float]:
    """How far some points move when the reference is fed these tensors."""
    errors = {point: sides.error(each, values[point]) for point, each in sides.steer(fed, list(points)).items()}
    return {point: error for point, error in errors.items() if math.isfinite(error)}
