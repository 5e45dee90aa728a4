"""Steps that only one run's gradient scaler skipped."""

from dataclasses import dataclass

from gradproof._compare.discrepancy import Cause, Discrepancy
from gradproof._compare.drift.step import StepComparison
from gradproof._compare.roles import CANDIDATE, REFERENCE, Role
from gradproof._report import Kind
from gradproof._run.model import MOST_SKIPS


@dataclass(frozen=True)
class SkippedStep(Cause):
    """A gradient overflowed in one run only."""

    kind = Kind.SKIPPED_STEP
    role: Role
    step: int

    def describe(self) -> str:
        return (
            f"The {self.role}'s gradient scaler skipped step {self.step}, since a gradient overflowed, and the other "
            "run made that update. Start from a lower init_scale, or look for what overflows."
        )


def first_skip(step: StepComparison) -> Discrepancy | None:
    """The first step up to this one that only one run skipped, whether it was recorded or not."""
    skips = step.runs.map(lambda run: set(run.skips))
    known_from = max((min(side) for side in skips if len(side) >= MOST_SKIPS), default=0)
    known_from = max(known_from, *(run.first_step for run in step.runs))
    first = min((number for number in skips.reference ^ skips.candidate if number >= known_from), default=None)
    if first is None or not step.complete:
        return None
    return Discrepancy(SkippedStep(CANDIDATE if first in skips.candidate else REFERENCE, first), "update", step=first)


def skipped_earlier(step: StepComparison) -> Discrepancy | None:
    """A skip in this very step waits until its forward has been compared, since that may be the cause."""
    found = first_skip(step)
    return None if found is None or found.step == step.number else found
