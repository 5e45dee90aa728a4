"""The weights after steps that went unrecorded. Only the size of their difference can tell drift from a fault."""

import math
from dataclasses import dataclass

from gradproof._compare.alignment import WeightPair
from gradproof._compare.discrepancy import Discrepancy
from gradproof._compare.drift import weights
from gradproof._compare.drift.step import StepComparison, median, overall_error
from gradproof._numerics import measures
from gradproof._numerics.tolerances import drift as rules
from gradproof._numerics.tolerances import is_half
from gradproof._report import ReportBuilder
from gradproof._report.words import amount
from gradproof._run.distance import distance


@dataclass(frozen=True)
class _Gap:
    """The steps from `first` to `last`, which were not recorded."""

    first: int
    last: int

    @property
    def length(self) -> int:
        return self.last - self.first + 1

    def __str__(self) -> str:
        return f"step {self.first}" if self.length == 1 else f"steps {self.first} to {self.last}"

    def describe(self) -> str:
        return f"The cause lies in {self} or before, which only recording them can show."


def judge(step: StepComparison, builder: ReportBuilder) -> Discrepancy | None:
    """One weight that stands out is a fault. If all are far apart, it depends on how fast rounding could do that."""
    last = step.history.last_step
    gap = _Gap(0 if last is None else last + 1, step.number - 1)
    shares = {each: _share_of_travel(step, each, gap) for each in step.parameters}
    for each, share in shares.items():
        step.history.gradient_error(each.name, share)  # the optimizer's state has drifted as much
    usual = median(shares.values())
    odd = [each for each, share in shares.items() if rules.stands_out(share, usual) and _drifts_steadily(step, each)]
    far = [each for each, share in shares.items() if min(share, usual) > rules.FAR_SHARE]
    if odd or (far and _is_too_fast_for_rounding(step, far, gap)):
        found = weights.blame(step, odd or far, [gap])
        return found and found.with_evidence(unrecorded=[gap.first, gap.last])
    if far:
        apart = amount(overall_error(map(step.values, step.parameters)))
        builder.doubt(
            f"At step {step.number} the weights are {apart} apart. That may be drift, or a fault in {gap}, which went "
            'unrecorded. Record them, with detail="sketch" if they are many.'
        )
    return None


def _share_of_travel(step: StepComparison, weight: WeightPair, gap: _Gap) -> float:
    """How far a weight's sides have come apart in the gap, as a share of the way that it has travelled meanwhile."""
    apart, before = step.values(weight), step.history.weights.get(weight.name)
    rounding = weights.cast_limit(weight) * math.sqrt(1 + gap.length) * apart.size
    excess = apart.error - rounding - (0.0 if before is None else rules.DRIFT_BETWEEN_STEPS * before.error)
    if excess <= 0:
        return 0.0
    updates = [distance(each.value, each.after).error for each in weight.weights if each.after]
    travel = math.sqrt(gap.length) * max([step.history.peak(("update", weight.name)), *updates])  # a random walk
    return min(1.0, excess / travel) if travel else 1.0


def _drifts_steadily(step: StepComparison, weight: WeightPair) -> bool:
    """A bias may follow a gradient that is all noise. So it counts only if it was scaled, as weight decay does."""
    return len(weight.candidate.value.shape) > 1 or step.values(weight).is_scaling(rules.MOSTLY_SCALING)


def _is_too_fast_for_rounding(step: StepComparison, far: list[WeightPair], gap: _Gap) -> bool:
    if gap.length > rules.SHORT_GAP:
        return False
    unrelated = median(step.values(each).relative for each in far) > rules.UNRELATED
    half_precision = any(is_half(measures.eps(step.precision(pair))) for pair in step.alignment.walk())
    before = step.history.weights.values()
    were_equal = bool(before) and not any(state.error for state in before)
    return unrelated or were_equal or not half_precision
