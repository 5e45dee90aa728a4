"""Weights that several sites or calls read, against a live reference.

A trace holds only the sum of their gradients, which no single site can be held to. So the sum is compared with that of
the reference's own backward, and the gradients around it tell how far the two runs have drifted.
"""

import itertools
import math
from dataclasses import dataclass

from gradproof._compare.alignment import WeightPair
from gradproof._compare.discrepancy import Cause, Discrepancy
from gradproof._compare.drift import items
from gradproof._compare.drift.causes import Advice
from gradproof._compare.drift.step import StepComparison, median
from gradproof._compare.exact.models import taped
from gradproof._numerics import measures
from gradproof._numerics.tolerances import drift as rules
from gradproof._report import Kind
from gradproof._run.distance import Distance, distance
from gradproof._run.model import MicroBatch
from gradproof._run.values import Value
from gradproof._traces.judge import live_inputs


@dataclass(frozen=True)
class LostTie(Cause):
    """One weight of the reference is two in the trace."""

    kind = Kind.DIFFERENT_GRADIENT
    names: tuple[str, str]

    def describe(self) -> str:
        return (
            f"The reference ties {self.names[0]} and {self.names[1]}. In the candidate they are two tensors, so each "
            "gets only its own part of the gradient and they come apart. Tie them before making the optimizer."
        )


@dataclass(frozen=True)
class OtherSum(Cause):
    """The gradient of a shared weight differs."""

    kind = Kind.DIFFERENT_GRADIENT
    name: str
    effect: Distance

    def describe(self) -> str:
        return f"Each site's backward agrees, but the summed gradient of {self.name} {self.effect.describe()}."


def lost_tie(step: StepComparison) -> Discrepancy | None:
    """Two copies in the place of a tied weight are harmless for as long as they stay equal."""
    tied = [each for each in step.parameters if len(each.reference.names) > 1]
    for first, second in itertools.combinations(tied, 2):
        if first.reference is second.reference and _state(first) != _state(second):
            names = (first.name, second.name)
            return Discrepancy(LostTie(names), "backward", second.home, names, evidence={"cause": "tie"})
    return None


def _state(weight: WeightPair) -> tuple[str, str | None]:
    traced = weight.candidate
    return traced.value.digest, None if traced.applied is None else traced.applied.digest


def first_fault(step: StepComparison, batch: MicroBatch) -> Discrepancy | None:
    """Judge the gradients that no site has accounted for. Those that drift leaves open stay unaccounted."""
    weights = [each for each in live_inputs.made_by(step, batch) if _has_gradients(each)]
    shared = [each for each in weights if items.of_weight(each.candidate, "backward") not in step.coverage.entries]
    if not shared:
        return None
    apart = {each: _distance(step, each) for each in weights}
    # The terms of a gradient may cancel, and their rounding does not. So none counts as smaller than a usual one.
    usual_rms = median(each.size / math.sqrt(weight.reference.value.count) for weight, each in apart.items())
    sizes = {each: max(apart[each].size, usual_rms * math.sqrt(each.reference.value.count)) for each in weights}
    limit = _limit(step, max((apart[each].error / sizes[each] for each in weights if each not in shared), default=0.0))
    if limit > rules.COARSEST_RESOLUTION:
        return None
    return next(filter(None, (_judge(step, each, apart[each], limit * sizes[each]) for each in shared)), None)


def _has_gradients(weight: WeightPair) -> bool:
    traced = weight.candidate.gradient
    return weight.reference.gets_gradient and traced is not None and not traced.non_finite


def _distance(step: StepComparison, weight: WeightPair) -> Distance:
    own = taped(weight.reference).real_gradient
    assert own is not None
    return distance(Value.of(measures.dense(own).cpu()), weight.candidate.gradient, step.scales)


def _limit(step: StepComparison, error_of_others: float) -> float:
    pairs = list(step.tops[0].descendants())
    drift = step.largest_error(tensor for pair in pairs for tensor in pair.outputs)
    if any(call.has_kinks for call in step.tops[0].candidate.walk()):
        drift = math.sqrt(drift)  # so large a share of the elements crosses a kink, and each is then wholly off
    eps = max(measures.eps(step.precision(pair)) for pair in pairs)
    return rules.forward_limit(eps, max(drift, error_of_others), 1.0)


def _judge(step: StepComparison, weight: WeightPair, apart: Distance, allowed: float) -> Discrepancy | None:
    item = [items.of_weight(weight.candidate, "backward")]
    if apart.error > allowed:
        is_tied_alike = len(weight.reference.names) == len(weight.candidate.names)
        hint = Advice.HOOK_OR_PENALTY if is_tied_alike else Advice.TIED_IN_ONE
        found = Discrepancy(OtherSum(weight.name, apart), "backward", weight.home, (weight.name,), hints=(hint,))
        return found.with_evidence(error=apart.relative, limit=allowed / apart.size)
    if allowed <= rules.COARSEST_RESOLUTION * apart.size:
        step.agreed(item, apart.relative, allowed / apart.size)
    return None
