"""From the gradients to the next weights: clipping, the optimizer's settings, and what the optimizer did."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from gradproof._compare.alignment import WeightPair
from gradproof._compare.discrepancy import Describable, Discrepancy, FixedWords
from gradproof._compare.drift import culprits
from gradproof._compare.drift.step import StepComparison, leading
from gradproof._compare.roles import Both, for_both, only_side
from gradproof._numerics.tolerances import drift as rules
from gradproof._run.model import Description, Weight
from gradproof._run.sites import SettingChange
from gradproof._traces.judge import curve, update_size
from gradproof._traces.judge import update_causes as causes

_ELEMENTWISE = {"SGD", "Adam", "AdamW", "RMSprop", "Adagrad", "Adadelta", "Adamax", "NAdam", "RAdam", "ASGD"}

_PUT_RIGHT = 1000
"""An error that has shrunk this many times by the update was made up for."""

Test = Callable[[WeightPair], Discrepancy | None]


class _UpdateAdvice(FixedWords):
    PUT_RIGHT = "The gradients that the optimizer gets do agree."
    OPTIMIZER_STATE = "Look at the optimizer's code and state, which a resumed run must load."


def first_fault(step: StepComparison) -> Discrepancy | None:
    """Changes to the gradients come first, then the optimizer's settings, then what it did."""
    noise = curve.gradient_error(step) if all(run.has_gradients for run in step.runs) else 0.0
    return _first_fault(step, step.weights, [lambda weight: _clipping(step, weight, noise), *_optimizer_tests(step)])


def early_fault(step: StepComparison) -> Discrepancy | None:
    """A fault in an update that was made in the middle of the step, which the later calls only inherit."""
    done = step.runs.map(lambda run: max((batch.groups_updated for batch in run.micro_batches), default=0))
    updated = [each for each in step.weights if any(map(_is_in_first_groups, each.weights, done))]
    limit = rules.MOST_CARRIED + step.weight_drift
    misfed = [each for each in updated if step.applied_gradients(each).relative > limit]
    return culprits.stale(misfed) or _first_fault(step, updated, _optimizer_tests(step))


def with_outcome(step: StepComparison, found: Discrepancy) -> Discrepancy:
    """Say so when a gradient that differs is put right before the optimizer gets it."""
    applied = [each for each in step.weights if all(weight.applied for weight in each.weights)]
    errors = [step.applied_gradients(each).relative for each in applied]
    return found.with_hint(_UpdateAdvice.PUT_RIGHT) if errors and max(errors) < found.error / _PUT_RIGHT else found


def _is_in_first_groups(weight: Weight, count: int) -> bool:
    return weight.group is not None and weight.group < count


def _optimizer_tests(step: StepComparison) -> list[Test]:
    return [lambda weight: _settings(step, weight), lambda weight: _update(step, weight)]


def _first_fault(step: StepComparison, among: list[WeightPair], tests: Sequence[Test]) -> Discrepancy | None:
    weights = [each for each in among if all(map(_is_trained_parameter, each.weights))]
    if not any(map(_has_changed, weights)) or any(run.interrupted for run in step.runs):
        return None
    for test in tests:
        if faults := {each: found for each in weights if (found := test(each))}:
            return _as_one(faults)
    return None


def _is_trained_parameter(weight: Weight) -> bool:
    return weight.after is not None and weight.value.is_float and not weight.buffer


def _has_changed(weight: WeightPair) -> bool:
    return weight.reference.changed or weight.candidate.changed


def _as_one(faults: dict[WeightPair, Discrepancy]) -> Discrepancy:
    """The first or the worst, with all weights of the same cause. It has a site if they all belong to one module."""
    first = leading(list(faults.values()), lambda found: found.evidence.get("error", 0.0))
    weights = [each for each, found in faults.items() if found.cause.signature() == first.cause.signature()]
    modules = {each.home.candidate.path for each in weights if each.home is not None}
    found = replace(first, pair=weights[0].home if len(modules) == 1 else None, names=tuple(w.name for w in weights))
    return found.with_evidence(cause=first.cause.signature())


def _clipping(step: StepComparison, weight: WeightPair, usual_error: float) -> Discrepancy | None:
    """What happened to the gradient between the backward and the optimizer."""
    reference, candidate = weight.weights
    if reference.group is None or candidate.group is None or reference.gets_gradient != candidate.gets_gradient:
        return None
    applied, inherited = step.applied_gradients(weight), max(step.weight_gradients(weight).relative, usual_error)
    limit = 0.0 if step.exact else rules.clipping_limit(max(value.eps for value in weight.values), inherited)
    if applied.same_bits or applied.relative <= limit:
        return None
    factors = for_both(lambda role: _change_of_norm(weight.weights[role], step.scales[role]))
    cause = causes.OtherClipping if applied.relative > rules.SAME_REPLICAS else causes.OtherClippingBits
    evidence = {"error": applied.relative, "factors": list(factors)}
    return Discrepancy(cause(weight.name, applied, factors), "update", evidence=evidence)


def _change_of_norm(weight: Weight, scale: float) -> float:
    if weight.gradient is None or not weight.gradient.norm:
        return 1.0
    applied = 0.0 if weight.applied is None else weight.applied.norm / weight.applied_scale
    return applied / (weight.gradient.norm / scale)


def groups_of(step: StepComparison, weight: WeightPair) -> Both[Description] | None:
    """The optimizers' groups that hold a weight, if both runs have one."""
    reference, candidate = (each.group for each in weight.weights)
    if reference is None or candidate is None:
        return None
    return Both(step.runs.reference.groups[reference], step.runs.candidate.groups[candidate])


def _settings(step: StepComparison, weight: WeightPair) -> Discrepancy | None:
    """Within one class of optimizer a setting that differs is the cause, however small its effect."""
    if step.final_values(weight).same_bits or not _has_changed(weight):
        return None
    groups = groups_of(step, weight)
    if groups is None:
        return _no_optimizer(step, weight)
    changes = changed_settings(groups)
    if groups.reference.type != groups.candidate.type or not changes:
        return None
    return blame_settings(weight.name, changes)


def blame_settings(name: str, changes: list[SettingChange], gradients_agree: bool = True) -> Discrepancy:
    """A weight is updated with other settings."""
    evidence = {"got": {c.key: c.candidate for c in changes}, "expected": {c.key: c.reference for c in changes}}
    return Discrepancy(causes.OtherOptimizerSettings(name, changes, gradients_agree), "update", evidence=evidence)


def _no_optimizer(step: StepComparison, weight: WeightPair) -> Discrepancy | None:
    role = only_side(weight.weights.map(lambda each: each.group is None))
    if role is None or weight.weights[role].changed or not all(run.groups for run in step.runs):
        return None
    return Discrepancy(causes.NoOptimizer(weight.name, role), "update")


def changed_settings(groups: Both[Description]) -> list[SettingChange]:
    """Those in which two optimizers' groups differ."""
    ours, theirs = (group.settings for group in groups)
    return [
        SettingChange(key, ours[key], theirs[key])
        for key in theirs
        if key in ours and not _same(ours[key], theirs[key])
    ]


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(_same, a, b))
    if isinstance(a, float) and isinstance(b, float):
        return math.isclose(a, b, rel_tol=rules.SAME_SETTING)
    return bool(a == b)


def _update(step: StepComparison, weight: WeightPair) -> Discrepancy | None:
    groups = groups_of(step, weight)
    on_matrices = groups is not None and all(group.type not in _ELEMENTWISE for group in groups)
    fault = update_size.judge(step, weight, on_matrices)
    if fault is None:
        other_bits = step.exact and not step.final_values(weight).same_bits
        return Discrepancy(causes.OtherUpdateBits(weight.name), "update") if other_bits else None
    hint: Describable = _UpdateAdvice.OPTIMIZER_STATE
    if groups is not None and groups.reference.type != groups.candidate.type:
        hint = causes.OtherOptimizer(groups.map(lambda group: group.type), [c.key for c in changed_settings(groups)])
    evidence = {"error": fault.error, "limit": fault.limit}
    return Discrepancy(causes.OtherUpdate(weight.name, fault.effect), "update", hints=(hint,), evidence=evidence)
