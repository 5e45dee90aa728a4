"""The learning rate is more than zero for most of the run."""

from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from torch.optim import Optimizer
from torch.optim.lr_scheduler import CosineAnnealingLR, LRScheduler

from gradproof._numerics.tolerances import training as rules
from gradproof._report import Finding, Kind
from gradproof._run.frames import Line
from gradproof._watch.events import Update
from gradproof._watch.findings import Problem
from gradproof._watch.law import Law
from gradproof._watch.registry import Stepper

_SHORTEST_OVERRUN = 6

_HOW_OFTEN = (
    "Check how often the scheduler steps (in Lightning, its interval), and whether its length is in steps or in epochs."
)


@dataclass
class _Course:
    """The rates of one optimizer so far.

    Attributes:
        updates: Those whose rates could be read.
        built_with: The largest rate that a scheduler found in the optimizer, and `peak_at` the update of the `peak`.
        zero_for: For each group, how many of the latest had a rate of zero.
        spent_at: The update from which the largest rate has stayed far below its `peak`, and `spent_step` its step.
        is_scheduled: A scheduler has stepped since the first update.
        told: What was said of a zero rate while others trained. It is withdrawn if the rate rises.
    """

    updates: int = 0
    peak: float = 0.0
    peak_at: int = 0
    last: float = 0.0
    built_with: float = 0.0
    zero_for: dict[int, int] = field(default_factory=dict)
    spent_at: int | None = None
    spent_step: int = 0
    scheduler_line: Line | None = None
    is_scheduled: bool = False
    told: Finding | None = None


class RatesAreUseful(Law):
    """It reads the optimizers' groups, so it does not matter what sets the rate."""

    title = "the learning rate is not zero, and its schedule fits the run"
    only_in_looks = False
    untested = "No optimizer has a learning rate."

    def start(self) -> None:
        self._courses: WeakKeyDictionary[Stepper, _Course] = WeakKeyDictionary()

    def after_update(self, update: Update) -> None:
        rates = [rate for rate in update.rates if rate is not None]
        if update.skipped or not rates or len(rates) < len(update.rates):
            return
        course = self._courses.setdefault(update.stepper, _Course())
        course.updates, course.last = course.updates + 1, max(rates)
        if course.last > course.peak:
            course.peak, course.peak_at, course.built_with = course.last, course.updates, _built_with(update.optimizer)
        course.zero_for = {group: course.zero_for.get(group, 0) + 1 for group, rate in enumerate(rates) if rate == 0}
        self.tested = self.tested or course.peak > 0
        if course.told is not None and not course.zero_for:
            self.run.findings.withdraw(course.told, f"the rate rises in step {self.clock.step}.")
            course.told = None
        if rules.STUCK_STEPS in course.zero_for.values():
            self._tell_zero(update, course)
        if course.last > rules.SPENT_RATE * course.peak:
            course.spent_at = None
        elif course.spent_at is None and course.peak > 0:
            course.spent_at, course.spent_step = course.updates - 1, self.clock.step
        elif course.spent_at and course.updates == course.spent_at + max(course.spent_at, _SHORTEST_OVERRUN):
            self._tell_spent(update, course)

    def _tell_zero(self, update: Update, course: _Course) -> None:
        groups = [group for group, updates in course.zero_for.items() if updates >= rules.STUCK_STEPS]
        weights = [w for w, group in update.stepper.weights.items() if group in groups and w.tensor.requires_grad]
        others_train = any(each.last > 0 for each in self._courses.values())
        if not weights:
            return
        if course.peak > 0 and not others_train:
            advice = f"The schedule has ended while the training goes on. {_HOW_OFTEN}"
        elif any("initial_lr" in update.optimizer.param_groups[group] for group in groups):
            advice = (
                'Step the scheduler after each step of the optimizer (in Lightning, "interval": "step"), and check '
                "that it has this optimizer."
            )
        else:
            advice = "Check the rate that the optimizer was given."

        def message(names: str) -> str:
            subject = f"The learning rate of {names}" if others_train else "The learning rate"
            return f"{subject} has been 0 for {rules.STUCK_STEPS} steps, so nothing is learned. {advice}"

        problem = Problem(
            kind=Kind.ZERO_RATE,
            message=message,
            line=update.stepper.made_at or update.line,
            phase="update",
            # A rate of zero is also a way to freeze a part, or to have a schedule start it late.
            certain=not others_train or (course.last == 0 and not course.is_scheduled),
            weights=weights,
            step=max(self.clock.step - rules.STUCK_STEPS + 1, 0),
        )
        finding = self.tell(problem)
        course.told = finding if others_train else None

    def _tell_spent(self, update: Update, course: _Course) -> None:
        if any(finding.kind == Kind.ZERO_RATE for finding in self.told):
            return
        message = (
            f"The learning rate fell from {course.peak:.2g} to under {rules.SPENT_RATE:.0%} of that within "
            f"{course.spent_at} steps, and has stayed there for longer than that. {_HOW_OFTEN}"
        )
        self._tell_short(message, course.scheduler_line or update.line, course.spent_step)

    def after_scheduler(self, scheduler: LRScheduler, line: Line | None) -> None:
        for stepper, course in self._courses.items():
            if stepper.optimizer() is scheduler.optimizer:
                course.scheduler_line, course.is_scheduled = line, True
        if isinstance(scheduler, CosineAnnealingLR) and scheduler.last_epoch == 2 * scheduler.T_max > 0:
            message = (
                f"The cosine schedule ends after T_max={scheduler.T_max} of its steps. It has now had twice as many, "
                f"and the rate has risen again. {_HOW_OFTEN}"
            )
            self._tell_short(message, line, self.clock.step)

    def _tell_short(self, message: str, line: Line | None, step: int) -> None:
        self.tell(
            Problem(kind=Kind.SHORT_SCHEDULE, message=message, line=line, phase="update", certain=False, step=step)
        )

    def end_run(self, finished: bool) -> None:
        """These are often meant, so they get only a note."""
        for course in self._courses.values():
            self._note_low_peak(course)
            if not finished and not self.told:
                self._note_early_fall(course)

    def _note_low_peak(self, course: _Course) -> None:
        has_stopped_rising = course.updates - course.peak_at >= rules.STUCK_STEPS
        # An optimizer is built with a rate of 1 so that the scheduler's factor is the rate.
        if has_stopped_rising and course.peak < rules.SPENT_RATE * course.built_with and course.built_with < 1:
            self.run.findings.notes.append(
                f"The learning rate never rose above {course.peak:.2g}, though the optimizer was built with "
                f"{course.built_with:.2g}. Unless this is a warm-up by epochs or the end of a schedule, check the "
                "scheduler: the function of a LambdaLR must return a factor, and not a rate."
            )

    def _note_early_fall(self, course: _Course) -> None:
        """Only the user knows how much of a run that was cut short was still to come."""
        if course.last < rules.LATE_RATE * course.peak:
            self.run.findings.notes.append(
                f"The learning rate has already fallen from {course.peak:.2g} to {course.last:.2g} in {course.updates} "
                f"steps. If the whole run is much longer, that is too early. {_HOW_OFTEN}"
            )

    def doubt(self) -> str | None:
        if self._courses and not self.tested:
            return "It was 0 in every step, and the run was too short to tell that from a warm-up."
        return None


def _built_with(optimizer: Optimizer) -> float:
    """A scheduler notes each group's own rate. One that is a tensor is left out, since reading it may wait."""
    rates = [group.get("initial_lr") for group in optimizer.param_groups]
    return max((rate for rate in rates if isinstance(rate, float)), default=0.0)
