"""What can still be said of weights that have no counterpart element by element, such as fused ones."""

import math

from gradproof._compare.alignment import CallPair, WeightPair
from gradproof._compare.drift import weights
from gradproof._compare.drift.step import StepComparison, median
from gradproof._compare.roles import Role
from gradproof._numerics import measures
from gradproof._numerics.tolerances import CANCELLED_SHARE
from gradproof._numerics.tolerances import drift as rules
from gradproof._run.model import Run, Weight
from gradproof._run.values import Value


def regrouped(step: StepComparison) -> list[WeightPair]:
    """For each site whose untracked parameters hold the same numbers on both sides, all of them as one weight.

    The order of their elements is unknown, so only the norms of that weight and of its gradient are kept.
    """
    homes: dict[tuple[Weight, ...], list[CallPair]] = {}
    for pair in step.alignment.walk():
        if all(both := step.untracked_of(pair)) and not pair.outside:
            homes.setdefault(tuple(both.candidate), []).append(pair)
    joined = [
        WeightPair(*step.untracked_of(sites[0]).map(_as_one), homes=tuple(sites), regrouped=True)
        for sites in homes.values()
    ]
    return [each for each in joined if _hold_same_numbers(step, each)]


def _as_one(parts: list[Weight]) -> Weight:
    """Its `names` are those of the parts."""
    gradients = [part.gradient for part in parts if part.gradient is not None]
    value = _joined([part.value for part in parts], sum(part.value.count for part in parts))
    gradient = _joined(gradients, value.count) if gradients else None
    return Weight([part.name for part in parts], value, gradient=gradient, stale=any(part.stale for part in parts))


def _joined(values: list[Value], count: int) -> Value:
    dtype, norm = measures.coarsest(value.dtype for value in values), measures.total(value.norm for value in values)
    return Value.norm_only(dtype, [count, 1], norm, sum(value.non_finite for value in values))


def _hold_same_numbers(step: StepComparison, joined: WeightPair) -> bool:
    """Weights into which a factor has been folded have another norm, and rightly another gradient."""
    reference, candidate = joined.values
    limit = weights.cast_limit(joined) + rules.GROWTH * step.weight_drift
    return reference.count == candidate.count and math.isclose(reference.norm, candidate.norm, rel_tol=limit)


def bias_drift(step: StepComparison, pair: CallPair) -> float:
    """How far a site's untracked biases may have come apart, as a share of its output.

    A bias before a norm has a gradient of pure noise, which Adam turns into full steps in any direction.
    """
    per_step = 0.0
    for role, untracked in zip(Role, step.untracked_of(pair), strict=True):
        for bias in untracked:
            if len(bias.value.shape) < 2:
                per_step += step.history.peak(("noise", role, bias.name), _step_on_noise(step.runs[role], bias))
    output_rms = max((tensor.reference.value.rms for tensor in pair.outputs), default=0.0)
    return step.number * per_step / output_rms if output_rms else 0.0


def _step_on_noise(run: Run, bias: Weight) -> float:
    """The root mean square of an update, counting only the elements whose gradient has all but cancelled."""
    if bias.gradient is None or not bias.value.count:
        return 0.0
    usual = median(weight.gradient.rms for weight in run.weights if weight.gradient is not None)
    is_noise = bias.gradient.samples.abs() < CANCELLED_SHARE * usual
    return measures.rms((bias.final.samples - bias.value.samples) * is_noise)
