"""Do two updates of a weight agree? By medians over elements, since Adam turns a gradient of noise into a full step."""

from typing import NamedTuple

import torch
from torch import Tensor

from gradproof._compare.alignment import WeightPair
from gradproof._compare.drift import items
from gradproof._compare.drift.items import Reason
from gradproof._compare.drift.step import StepComparison
from gradproof._compare.roles import Both
from gradproof._numerics.tolerances import drift as rules
from gradproof._run.distance import distance
from gradproof._run.rank_errors import samples_by_holder
from gradproof._traces.judge.update_causes import Likeness, UpdateEffect

_GOOD_FIT = 0.1
"""A factor describes a difference if it leaves less than this share of it."""


class UpdateFault(NamedTuple):
    """How an update differs, and by how much."""

    effect: UpdateEffect
    error: float
    limit: float


def judge(step: StepComparison, weight: WeightPair, on_matrices: bool) -> UpdateFault | None:
    """None if the errors of the gradient explain the difference. For `on_matrices`, see `MATRIX_OPTIMIZER`."""
    history, (reference, candidate) = step.history, weight.weights
    largest_update = history.peak(("update", weight.name), distance(reference.value, reference.after).error)
    # The optimizer's state remembers the errors of all earlier gradients.
    noise = history.gradient_error(weight.name, max(step.applied_gradients(weight).relative, _element_error(weight)))
    before, after = step.values(weight), step.final_values(weight)
    eps = max(value.eps for value in weight.values)
    if after.same_bits:
        _account_for(step, weight, 0.0, rules.update_limit(eps, noise, weight.reference.value.count))
        return None
    updates = weight.weights.map(lambda each: each.final.samples - each.value.samples)
    error = _median_error(step, weight, updates, eps)
    limit = rules.update_limit(eps, noise + before.relative, len(updates.reference))
    if noise and on_matrices:
        limit += rules.MATRIX_OPTIMIZER
    if error > limit:
        return UpdateFault(_effect(updates, reference.value.samples), error, limit)
    # From the very same bits there is no drift to allow for, so a fault in a few elements shows too.
    in_few = not noise and before.same_bits and rules.exceeds_exact_update(after.error, eps, after.size, largest_update)
    if in_few or reference.final.non_finite != candidate.final.non_finite:
        return UpdateFault(
            UpdateEffect(Likeness.IN_FEW_ELEMENTS), after.error / (largest_update or after.error or 1), limit
        )
    _account_for(step, weight, error, limit)
    return None


def _account_for(step: StepComparison, weight: WeightPair, error: float, limit: float) -> None:
    update = [items.of_weight(weight.candidate, "update")]
    gradient = step.coverage.entries.get(items.of_weight(weight.candidate, "backward"))
    if gradient is not None and gradient.reason is Reason.ALL_NOISE:
        step.coverage.skip(update, Reason.ALL_NOISE)
    elif any(each.changed for each in weight.weights):
        step.agreed(update, error, limit)


def _median_error(step: StepComparison, weight: WeightPair, updates: Both[Tensor], eps: float) -> float:
    """The error of the median element that moved, beyond the rounding of the weight, beside the usual update."""
    ours, theirs = updates
    moved = (ours != 0) | (theirs != 0)
    rounding = 2 * eps * (weight.reference.value.samples.abs() + ours.abs())
    excess = ((ours - theirs).abs() - rounding).clamp(min=0)
    usual = _median(torch.maximum(ours.abs(), theirs.abs())[moved])
    usual = max(usual, rules.REMEMBERED_UPDATE * step.history.peak(("element", weight.name), usual))
    # A median over all elements would hide a fault in one rank's shard.
    shards = [inside & moved for each in weight.weights for inside in samples_by_holder(each.final)]
    parts = [moved, *(shard for shard in shards if shard.sum() >= rules.SCALAR_LIKE)]
    return max(_median(excess[part]) for part in parts) / usual if usual else 0.0


def _element_error(weight: WeightPair) -> float:
    """The usual relative error of one element of the gradient."""
    reference, candidate = weight.weights
    if reference.applied is None or candidate.applied is None:
        return 0.0
    ours = reference.applied.samples / reference.applied_scale
    theirs = candidate.applied.samples / candidate.applied_scale
    sizes = torch.maximum(ours.abs(), theirs.abs())
    return _median(((ours - theirs).abs() / sizes)[sizes > 0])


def _effect(updates: Both[Tensor], weight: Tensor) -> UpdateEffect:
    ours, theirs = updates
    if not ours.any():
        return UpdateEffect(Likeness.ONLY_IN_CANDIDATE)
    if not theirs.any():
        return UpdateEffect(Likeness.ONLY_IN_REFERENCE)
    difference = theirs - ours
    if (ratio := _multiple_of(ours, difference)) is not None:
        return UpdateEffect(Likeness.ONLY_IN_REFERENCE) if ratio == -1 else UpdateEffect(Likeness.SCALED, 1 + ratio)
    if (ratio := _multiple_of(weight, difference)) is not None:
        return UpdateEffect(Likeness.DECAYED, ratio)
    return UpdateEffect(Likeness.OTHER, float(difference.norm() / ours.norm()))


def _multiple_of(basis: Tensor, difference: Tensor) -> float | None:
    ratio = _median((difference / basis)[basis != 0])
    fits = _median((difference - ratio * basis).abs()) < _GOOD_FIT * _median(difference.abs())
    return ratio if ratio and fits else None


def _median(values: Tensor) -> float:
    return float(values.median()) if len(values) else 0.0
