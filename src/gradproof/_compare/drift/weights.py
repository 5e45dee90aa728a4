"""Do both runs start a step from the same weights, up to a cast and the drift so far?"""

from collections.abc import Sequence
from dataclasses import replace

from gradproof._compare import settings
from gradproof._compare.alignment import WeightPair
from gradproof._compare.changed_weights import OtherWeights, blame_weights
from gradproof._compare.discrepancy import Describable, Discrepancy, FixedWords
from gradproof._compare.drift.history import WeightState
from gradproof._compare.drift.step import StepComparison, leading
from gradproof._compare.hints import OtherSetting
from gradproof._numerics import measures
from gradproof._numerics.tolerances import drift as rules
from gradproof._report import Kind


class OtherWeightBits(OtherWeights):
    """A weight differs within rounding, where the user demands equal bits."""

    kind = Kind.DIFFERENT_BITS


class _Why(FixedWords):
    BETWEEN_STEPS = "It changed after the previous step had ended, outside the optimizer."
    IN_THE_FORWARD = "This step's forward updates it differently."
    MANY_UNRELATED = "So do many others: look at the seed, or at the checkpoint that was loaded."
    SEVERAL_AT_START = "Both runs must start from the same weights: look at the seed and the checkpoint."


def with_other_bits(step: StepComparison) -> Discrepancy | None:
    """The parameters and buffers that are not the very same."""
    return blame(step, [each for each in step.weights if not step.values(each).same_bits])


def at_first_step(step: StepComparison) -> Discrepancy | None:
    """The parameters that differ by more than a cast. A buffer may be unused, so it waits until a site is wrong."""
    return blame(step, [each for each in step.parameters if not is_cast(step, each)])


def since_last_step(step: StepComparison) -> Discrepancy | None:
    """The weights that are further apart than the step before left them."""
    moved = [each for each in step.weights if _came_apart(step, each, step.history.weights.get(each.name))]
    return blame(step, moved, [_Why.BETWEEN_STEPS])


def buffers_after_forward(step: StepComparison) -> Discrepancy | None:
    """The buffers that the forward has changed differently, such as running statistics."""
    moved = []
    for each in step.weights:
        if each.candidate.buffer and all(weight.after for weight in each.weights):
            final = _at_end(each)
            other_bits = step.exact and not step.values(final).same_bits
            if other_bits or _came_apart(step, final, state(step, each)):
                moved.append(final)
    home = moved[0].home if moved else None
    changes = [] if home is None else settings.changed_settings(step.alignment, home)
    return blame(step, moved, [_Why.IN_THE_FORWARD, *map(OtherSetting, changes)])


def state(step: StepComparison, weight: WeightPair) -> WeightState:
    """How a pair of weights stands at the start of the step."""
    return WeightState(weight.values.map(lambda value: value.digest), step.values(weight).error)


def final_states(step: StepComparison) -> dict[str, WeightState]:
    """How the step leaves each weight."""
    return {each.name: state(step, _at_end(each)) for each in step.weights}


def is_cast(step: StepComparison, weight: WeightPair) -> bool:
    """Whether two weights are equal up to a cast."""
    reference, candidate = weight.values
    return reference.non_finite == candidate.non_finite and step.values(weight).relative <= cast_limit(weight)


def cast_limit(weight: WeightPair) -> float:
    """The relative error that a cast explains between two weights."""
    reference, candidate = weight.values
    return rules.weight_cast_limit(max(reference.eps, candidate.eps), reference.dtype == candidate.dtype)


def blame(step: StepComparison, weights: list[WeightPair], why: Sequence[Describable] = ()) -> Discrepancy | None:
    """One discrepancy for some weights, at the site of the first or the worst. `why` is what is known of the cause."""
    if not weights:
        return None
    first = leading(weights, lambda each: step.values(each).relative)
    weights = [first, *(each for each in weights if each is not first)]
    within_rounding = is_cast(step, first)
    found = blame_weights(step.alignment, weights, first.home, classify=not (why or within_rounding))
    if within_rounding:
        found = replace(found, cause=OtherWeightBits(first.name, step.values(first)))
    if why:
        return replace(found, hints=tuple(why))
    if len(weights) > max(2, len(step.weights) / 4) and step.values(first).relative > rules.UNRELATED:
        return replace(found, cause=OtherWeights(first.name, step.values(first))).with_hint(_Why.MANY_UNRELATED)
    return found.with_hint(_Why.SEVERAL_AT_START) if len(weights) > 1 and step.number == 0 else found


def _at_end(weight: WeightPair) -> WeightPair:
    reference, candidate = (replace(each, value=each.final) for each in weight.weights)
    return replace(weight, reference=reference, candidate=candidate)


def _came_apart(step: StepComparison, weight: WeightPair, before: WeightState | None) -> bool:
    """Whether a weight differs by more than it did `before`."""
    if before is None or before.digests == weight.values.map(lambda value: value.digest):
        return False
    distance = step.values(weight)
    limit = rules.DRIFT_BETWEEN_STEPS * before.error + cast_limit(weight) * distance.size
    if not weight.candidate.buffer:
        return distance.error > limit
    if not weight.reference.value.is_float:  # a count may depend on the weights, so it must agree only if they do
        return not before.error and not distance.same_bits and not step.weight_drift
    return distance.error > limit + _statistics_allowance(step, weight)


def _statistics_allowance(step: StepComparison, buffer: WeightPair) -> float:
    """Running statistics follow their site's inputs. A mean may be all rounding, so the variance sets its scale."""
    size = step.values(buffer).size
    inherited = max((step.history.inherited.get(home.label, 0.0) for home in buffer.homes), default=0.0)
    beside = [w for w in step.runs.candidate.weights if w.buffer and w.owners == buffer.candidate.owners]
    scale = measures.total(weight.value.norm for weight in beside if weight.value.is_float)
    eps = max(value.eps for value in buffer.values)
    return rules.site_rounding(eps) * size + rules.GROWTH * inherited * max(scale, size)
