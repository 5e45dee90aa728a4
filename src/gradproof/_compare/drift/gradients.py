"""Judges one gradient, of an activation or of a weight, against the errors that lead to it."""

import math
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

from gradproof._compare.alignment import CallPair
from gradproof._compare.diagnosis import WrongBackward, diagnose
from gradproof._compare.discrepancy import Cause, Discrepancy, FixedWords, TensorName
from gradproof._compare.drift import causes, culprits, items
from gradproof._compare.drift.causes import Advice
from gradproof._compare.drift.forward import RECENT, count_crossing
from gradproof._compare.drift.inherited import Inherited
from gradproof._compare.drift.items import Reason
from gradproof._compare.drift.step import StepComparison, median
from gradproof._compare.mismatch import Mismatch, Symptom
from gradproof._compare.roles import Both, only_side
from gradproof._numerics.tolerances import drift as rules
from gradproof._report import ReportBuilder
from gradproof._report.coverage import Item, Part
from gradproof._run import evidence
from gradproof._run.distance import Distance, share_beyond
from gradproof._run.rank_errors import ranks_at_fault
from gradproof._run.values import Value


@dataclass
class Incoming:
    """The gradients that have come back to a pair's own code so far.

    Attributes:
        error: The largest relative error among them, and in the code's forward.
        norm: The largest norm among them.
        influence: The largest product of such a norm and the size of the tensor that it belongs to.
    """

    error: float
    norm: float = 0.0
    influence: float = 0.0

    def uncancelled_norm(self, rms: float, most_gain: float) -> float:
        """About the norm that the gradient of a tensor of this size would have, if no terms cancelled in it."""
        return min(self.influence / rms, most_gain * self.norm) if rms else self.norm


class Gradient(NamedTuple):
    """A gradient to judge.

    Attributes:
        owners: The sites whose own code made it. Only that of a tied weight has several.
        inherited: The error of what it was made from.
        uncancelled: The norm that it would have if no terms cancelled in it.
        gain: How much more than in their forward the owners may enlarge errors.
        weights: The names of the weights whose gradient it is.
    """

    name: TensorName
    values: Both[Value | None]
    owners: list[CallPair]
    inherited: float
    uncancelled: float
    gain: float = 1.0
    weights: tuple[str, ...] = ()


class _Effect(FixedWords):
    ZERO_IN_REFERENCE = "is zero only in the reference"


class GradientJudge:
    """Holds what the judging of one step's gradients has in common.

    Attributes:
        incoming: For each site whose backward has been reached, what came back to it.
    """

    def __init__(self, step: StepComparison, forward: dict[CallPair, Inherited], builder: ReportBuilder) -> None:
        self.step, self.forward = step, forward
        self.incoming: dict[CallPair, Incoming] = {}
        self._builder = builder
        self._recent: deque[float] = deque(maxlen=RECENT)

    def judge(self, gradient: Gradient) -> Discrepancy | None:
        """None if rounding explains the difference."""
        distance = self.step.meter.distance(*gradient.values, self.step.scales)
        limit, is_noise = self._limit(gradient, distance)
        self._recent.append(min(distance.relative, limit))
        found = self._fault(gradient, distance, limit)
        if found is None:
            self._account_for(gradient, distance, limit, is_noise)
        return found

    def _fault(self, gradient: Gradient, distance: Distance, limit: float) -> Discrepancy | None:
        non_finite = gradient.values.map(lambda value: 0 if value is None else value.non_finite)
        if any(non_finite):
            return _non_finite(gradient, non_finite)
        if distance.same_bits or (distance.relative <= limit and not self.step.exact):
            return None
        found = self._blame(self._mismatch(gradient, distance, limit), distance, limit)
        return found if self.step.exact else self._unless_kinks(gradient, distance, limit, found)

    def _account_for(self, gradient: Gradient, distance: Distance, limit: float, is_noise: bool) -> None:
        coverage, values = self.step.coverage, [value for value in gradient.values if value is not None]
        judged = [Item(Part.WEIGHT, name, "backward") for name in gradient.weights]
        judged += [items.of_site(pair, "backward") for pair in gradient.owners if not pair.outside]
        if any(value.non_finite for value in values):
            coverage.expect(judged, Reason.NOTHING_FINITE)
        elif not distance.size:
            coverage.skip(judged, Reason.ZERO_GRADIENT if values else Reason.NO_GRADIENT)
        elif is_noise and not distance.same_bits:
            coverage.skip(judged, Reason.ALL_NOISE)
        else:
            self.step.agreed(judged, distance.relative, limit)

    def _limit(self, gradient: Gradient, distance: Distance) -> tuple[float, bool]:
        """The error that a gradient may have, and whether it is nothing but rounding."""
        forward = [self.forward[pair] for pair in gradient.owners]
        gain = min(max(each.gain for each in forward), rules.MOST_INNER_GAIN) * gradient.gain
        # A gradient that has shrunk in training is still made of terms as large as it once was.
        largest = self.step.history.peak((gradient.owners[0].label, gradient.name), distance.size)
        cancellation = max(gradient.uncancelled, largest) / distance.size if distance.size else 0.0
        eps, inherited = max(each.eps for each in forward), max(gradient.inherited, median(self._recent))
        is_noise = rules.is_all_noise(distance.relative, eps, inherited, cancellation)
        return rules.backward_limit(eps, inherited, gain, cancellation), is_noise

    def _mismatch(self, gradient: Gradient, distance: Distance, limit: float) -> Mismatch:
        step, (reference, candidate) = self.step, gradient.values
        facts = {"error": distance.relative, "limit": limit, "inherited": gradient.inherited}
        return Mismatch(
            alignment=step.alignment,
            pair=gradient.owners[0],
            tensor=gradient.name,
            effect=distance if reference is not None and reference.norm else _Effect.ZERO_IN_REFERENCE,
            error=distance.relative,
            rounding=limit,
            values=None if reference is None or candidate is None else Both(reference, candidate),
            precision=step.precision(gradient.owners[0]),
            ranks=ranks_at_fault(reference, candidate, step.scales),
            evidence=facts | evidence.worst_element(reference, candidate, step.scales),
        )

    def _blame(self, mismatch: Mismatch, distance: Distance, limit: float) -> Discrepancy:
        if distance.relative <= limit:  # only a demand for equal bits gets here
            return mismatch.blame(causes.OtherBits(mismatch.symptom))
        reached = self.incoming.keys()
        if found := culprits.overwritten(mismatch, reached):
            return found
        # A cut takes out a part of a gradient, so one that is merely scaled has another cause.
        if not distance.is_factor() and (found := culprits.left_graph(self.step, mismatch.pair, reached)):
            return found
        general = _general_cause(mismatch.pair, mismatch.symptom)
        return diagnose(mismatch, general, _advice(mismatch.pair, distance))

    def _unless_kinks(
        self, gradient: Gradient, distance: Distance, limit: float, found: Discrepancy
    ) -> Discrepancy | None:
        """Where the forward differs at all, about that share of the elements may lie across a kink."""
        step, owners, (reference, candidate) = self.step, gradient.owners, gradient.values
        if reference is None or candidate is None or distance.is_scaling(rules.MOSTLY_SCALING):
            return found
        forward_error = max(max(self.forward[pair].error, step.largest_error(pair.outputs)) for pair in owners)
        count = max([reference.count, *(tensor.reference.value.count for pair in owners for tensor in pair.tensors)])
        if not rules.may_be_kinks(distance.relative - limit, forward_error, count):
            return found
        if self._is_from_loss(gradient):
            share, rows = share_beyond(reference, candidate, limit, step.scales), math.prod(reference.shape[:-1])
            if not rules.may_be_kinks_of_loss(share, forward_error, max(rows, 1)):
                return found
        if not any(map(self._may_have_kinks, owners)):
            share = share_beyond(reference, candidate, limit, step.scales)
            if not (any(map(_has_custom_backward, owners)) and rules.may_be_hidden_kinks(share, forward_error)):
                return found
        chance = rules.chance_of_crossing(count, forward_error, rules.KINK_DENSITY)
        return count_crossing(step, (owners[0].label, gradient.name), chance, found, self._builder)

    def _is_from_loss(self, gradient: Gradient) -> bool:
        """Whether it comes straight from the code after the model, with no unrecorded layers in between."""
        is_whole = not any(run.excluded_sites for run in self.step.runs)
        return is_whole and gradient.owners[0].outside and not gradient.weights

    def _may_have_kinks(self, pair: CallPair) -> bool:
        """Its graph shows a kink, or a part of its code was not seen."""
        unseen = pair.outside or pair.hides_children or self.forward[pair].rerouted
        return unseen or any(pair.own_code(lambda call: call.has_kinks or call.compiled))


def _has_custom_backward(pair: CallPair) -> bool:
    return any(pair.own_code(lambda call: call.custom_backward))


def _non_finite(gradient: Gradient, counts: Both[int]) -> Discrepancy | None:
    role = only_side(counts.map(bool))
    if role is None:
        return None
    cause = causes.NonFiniteGradient(gradient.name, role, counts[role])
    return Discrepancy(cause, "backward", gradient.owners[0], ranks=ranks_at_fault(*gradient.values))


def _general_cause(pair: CallPair, symptom: Symptom) -> Cause:
    if not pair.outside:
        return WrongBackward(symptom)
    return causes.WrongLoss(symptom) if pair.children else causes.WrongSomewhere(symptom)


def _advice(pair: CallPair, distance: Distance) -> list[Advice]:
    found = []
    if pair.label == "" and distance.is_scaling():
        found.append(Advice.SCALED_LOSS)
    if pair.own_code(lambda call: call.custom_backward).candidate:
        found.append(Advice.CUSTOM_BACKWARD)
    return found
