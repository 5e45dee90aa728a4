"""Real results that are far off although the formulas agree. An error of 100% is never rounding.

A site's real error is held to that of the reference in the same precision. But the reference may break down there too,
and then the cast is no copy of the model, however faithful its code.
"""

from dataclasses import dataclass

import torch

from gradproof._compare.alignment import CallPair
from gradproof._compare.discrepancy import Cause, Discrepancy, TensorName
from gradproof._compare.exact import faults, gradient_flow, plain_outputs, precision
from gradproof._compare.exact.plain_outputs import PlainOutput
from gradproof._compare.exact.precision import LocalError
from gradproof._compare.exact.shadows import Shadows, ShadowValues
from gradproof._compare.roles import Both
from gradproof._numerics import measures
from gradproof._numerics.masks import error_without_worst_rows, relative_error
from gradproof._numerics.tolerances import FEW_ELEMENTS, is_half
from gradproof._numerics.tolerances.comparison import (
    FAR_OFF,
    LOST_GRADIENT,
    MARGIN,
    ZERO_GRADIENT_SHARE,
    is_beyond_rounding,
    is_flattened,
    rows_that_may_flip,
)
from gradproof._report import Kind, ReportBuilder
from gradproof._report.coverage import Item, Part
from gradproof._report.words import amount
from gradproof._shadow.calls import mark_of


@dataclass(frozen=True)
class TooCoarse(Cause):
    """A dtype is too coarse for what a site computes, or for the `weight` that it reads."""

    kind = Kind.LOST_PRECISION
    tensor: TensorName
    error: float
    dtype: torch.dtype
    weight: str | None = None

    def describe(self) -> str:
        dtype = measures.dtype_name(self.dtype)
        problem = f"The formula is the same, but in {dtype} {self.tensor} is off by {amount(self.error)}."
        if self.weight is None:
            return f"{problem} The reference would lose as much in {dtype}, so compute this site in a wider dtype."
        return f"{problem} The values of {self.weight} lie too close together for {dtype}. Keep it in float32."


def outputs(
    shadows: Shadows, exact_outputs: ShadowValues, plain: list[PlainOutput], formulas_agree: bool
) -> dict[str, float]:
    """The candidate's real outputs that are far off, by how much. `exact_outputs` are those of its shadow."""
    errors = {}
    for tensor in shadows.root.outputs:
        exact, got = exact_outputs[mark_of(tensor.candidate)], tensor.candidate.value.tensor()
        # The shadows start from rounded weights, so only the reference's real run shows what rounding them costs.
        expected = tensor.reference.value.tensor() if formulas_agree else exact
        if formulas_agree or tensor.candidate.value.is_float:
            errors[tensor.name] = _error(shadows, got, expected, exact)
    if formulas_agree and not shadows.models.candidate.redrawn:  # else the real runs drew other random numbers
        for each in plain:
            if each.real is not None and not each.differs:
                errors[each.name] = _error(shadows, each.real.candidate, each.real.reference, each.values.candidate)
    return {name: error for name, error in errors.items() if error > FAR_OFF}


def _error(shadows: Shadows, got: torch.Tensor, expected: torch.Tensor, exact: torch.Tensor) -> float:
    """Without what may be chance. An error below `FAR_OFF` is not looked at more closely."""
    error = relative_error(got, expected)
    if error <= FAR_OFF:
        return error
    if not measures.is_float(expected.dtype):
        # Near ties tip a few indices, and counts that are off by one are near enough.
        as_numbers = relative_error(measures.wide(got).double(), measures.wide(expected).double())
        return min(as_numbers, error_without_worst_rows(got, expected, rows_that_may_flip))
    error = relative_error(got, expected, _least_rms(shadows, exact))
    if error > FAR_OFF and any(precision.makes_choices(shadows, pair) for pair in shadows.root.walk()):
        return min(error, error_without_worst_rows(got, expected, rows_that_may_flip))
    return error


def _least_rms(shadows: Shadows, exact: torch.Tensor) -> float:
    """A lone logit may be near zero by chance, and a result that is truly zero is all rounding."""
    root = shadows.root.reference
    before = (root.children[-1] if root.children else root).inputs.values()
    ports = [*before, *(root.children[-1].outputs.values() if root.children else ())]
    scale = max((port.value.rms for port in ports if port.value.is_float), default=0.0)
    if measures.rms(exact) <= ZERO_GRADIENT_SHARE * scale:
        return scale
    is_few = exact.numel() < FEW_ELEMENTS
    return MARGIN * measures.eps(shadows.precision) * scale / FAR_OFF if is_few else 0.0


def blame(
    shadows: Shadows, errors: list[LocalError], far: dict[str, float], builder: ReportBuilder
) -> list[Discrepancy]:
    """The sites that cannot work in the candidate's precision. Where none stands out, the outputs are not verified."""
    eps = measures.eps(shadows.precision)
    large = [each for each in errors if not each.tensor.gradient and is_beyond_rounding(each.steady, eps)]
    found = {each.pair: _too_coarse(shadows, each, name) for each in large if (name := _flattened(shadows, each.pair))}
    if far and large and not found:
        worst = max(large, key=lambda each: each.steady)
        found[worst.pair] = _too_coarse(shadows, worst, None)
    if not found:
        for output, error in far.items():
            builder.coverage.miss(
                [plain_outputs.item(shadows, output)],
                f"The formulas agree, but rounding grows until the real values are {amount(error)} apart. Use a wider "
                "dtype.",
            )
    return list(found.values())


def _flattened(shadows: Shadows, pair: CallPair) -> str | None:
    """A weight of a site that the candidate's cast has robbed of its meaning."""
    for each in shadows.weights.sites[pair].pairs:
        ours, theirs = each.pair.values
        if each.is_float and theirs.eps > ours.eps and is_flattened(ours.tensor(), theirs.dtype):
            return each.pair.name
    return None


def _too_coarse(shadows: Shadows, each: LocalError, weight: str | None) -> Discrepancy:
    return Discrepancy(
        cause=TooCoarse(each.tensor, each.error, shadows.precision, weight),
        phase="forward",
        pair=each.pair,
        names=() if weight is None else (weight,),
        source=faults.parting_line(shadows, each.pair),
        error=each.error,
        evidence={"tensor": each.tensor.label, "error": each.error, "honest": each.honest},
    )


def miss_lost_gradients(shadows: Shadows, builder: ReportBuilder) -> None:
    """In half precision the real gradients may underflow, or drown in rounding, though their formula is right."""
    if not is_half(measures.eps(shadows.precision)):
        return
    verified = {item.name for item in builder.coverage.verified(phase="backward")}
    errors, sizes = [], []
    for each in filter(lambda each: each.pair.name in verified, shadows.weights.pairs):
        real = Both(each.reference.real_gradient, each.candidate.real_gradient)
        both = gradient_flow.comparable(real.map(lambda one: None if one is None else measures.dense(one)), each)
        if both is not None:
            errors.append(measures.distance(*both))
            sizes.append(measures.norm(both.reference))
    error, size = measures.total(errors), measures.total(sizes)
    if error > LOST_GRADIENT * size > 0:
        builder.coverage.miss(
            [Item(Part.RUN, "", "backward")],
            f"The formulas agree, but rounding moves the real gradients by {amount(error / size)}. Scale the loss, or "
            "use a wider dtype.",
        )
