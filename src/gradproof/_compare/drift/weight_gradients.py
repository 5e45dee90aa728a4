"""The gradients of the parameters, once all that leads to them agrees."""

import math
from collections.abc import Iterable
from dataclasses import replace

from gradproof._compare.alignment import CallPair, WeightPair
from gradproof._compare.discrepancy import Discrepancy, TensorName
from gradproof._compare.drift import culprits, untracked
from gradproof._compare.drift.causes import Advice
from gradproof._compare.drift.gradients import Gradient, GradientJudge, Incoming
from gradproof._compare.drift.step import StepComparison, leading, median
from gradproof._numerics import measures
from gradproof._numerics.tolerances import drift as rules
from gradproof._report import Kind


def first_fault(judge: GradientJudge) -> Discrepancy | None:
    """One discrepancy for all the weights of the first faulty site in the order of the backward, or of the worst."""
    step = judge.step
    if not all(run.has_gradients for run in step.runs):
        return None
    weights = [each for each in reversed(step.weights) if not each.candidate.buffer]
    usual_error = median(incoming.error for incoming in judge.incoming.values())
    faults = {
        each: found for each in weights + untracked.regrouped(step) if (found := _judge(judge, each, usual_error))
    }
    if not faults:
        return None
    if found := culprits.stale(list(faults)):
        return found
    first = _first_cause(step, faults)
    if len({found.site for found in faults.values()}) > 2 and len(faults) > len(weights) / 2:
        first = first.without_site().with_hint(Advice.MOST_GRADIENTS)
        return replace(first, names=_names(faults))
    return replace(first, names=_names(each for each, found in faults.items() if found.site == first.site))


def _first_cause(step: StepComparison, faults: dict[WeightPair, Discrepancy]) -> Discrepancy:
    if any(each.reference.gets_gradient != each.candidate.gets_gradient for each in faults):
        cuts = (culprits.left_graph(step, top) for top in step.tops)
        if found := next(filter(None, cuts), None):
            return found
    first = leading(list(faults.values()), lambda found: found.error)
    if first.kind == Kind.DIFFERENT_GRADIENT and first.site is not None:
        return first.with_hint(Advice.HOOK_OR_PENALTY)
    return first


def _judge(judge: GradientJudge, weight: WeightPair, usual_error: float) -> Discrepancy | None:
    owners = _owners(judge, weight)
    if not owners or any(judge.forward[pair].rerouted for pair in owners):
        return None
    incoming = [judge.incoming[pair] for pair in owners]
    inherited = max(usual_error, *(each.error for each in incoming))
    if weight.candidate.stale:  # it still holds the gradients of earlier steps
        inherited = max(inherited, judge.step.history.gradient_error(weight.name))
    uncancelled, gain = _uncancelled_norm(weight, incoming), 1.0
    if not all(home in judge.incoming and judge.incoming[home].norm for home in weight.homes):
        # Nothing was seen of the gradients around it, so the other weights' must tell what to expect.
        uncancelled, gain = max(uncancelled, rules.GROWTH * _usual_norm(judge.step, weight)), rules.GROWTH
    gradients = weight.weights.map(lambda each: each.gradient)
    name = TensorName(" and ".join(_names([weight])), gradient=True)
    found = judge.judge(Gradient(name, gradients, owners, inherited, uncancelled, gain, _names([weight])))
    if found is not None and not weight.regrouped and len(weight.reference.names) != len(weight.candidate.names):
        return found.with_hint(Advice.TIED_IN_ONE)
    return found


def _owners(judge: GradientJudge, weight: WeightPair) -> list[CallPair]:
    """For each site that reads a weight, the nearest one around it whose backward was seen."""
    nearest = (next((pair for pair in home.lineage() if pair in judge.incoming), None) for home in weight.homes)
    return [pair for pair in dict.fromkeys(nearest) if pair is not None]


def _uncancelled_norm(weight: WeightPair, incoming: list[Incoming]) -> float:
    norm, influence = measures.total(each.norm for each in incoming), measures.total(e.influence for e in incoming)
    rms = weight.reference.value.rms
    if norm and len(weight.reference.value.shape) < 2:  # a bias may be zero, and acts on the scale of the output
        rms = max(rms, influence / norm)
    return Incoming(0.0, norm, influence).uncancelled_norm(rms, rules.MOST_GAIN)


def _usual_norm(step: StepComparison, weight: WeightPair) -> float:
    """The norm that a gradient of this weight's size would have, with the usual size of elements."""
    gradients = [each.reference.gradient for each in step.weights]
    rms = median(gradient.rms for gradient in gradients if gradient is not None) / step.runs.reference.scale
    return rms * math.sqrt(weight.reference.value.count)


def _names(weights: Iterable[WeightPair]) -> tuple[str, ...]:
    return tuple(name for each in weights for name in (each.candidate.names if each.regrouped else [each.name]))
