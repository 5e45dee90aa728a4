"""Runs the trials of one property, and turns a failure into a small case with a place and a cause."""

import functools
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from gradproof._invariants import dependence
from gradproof._invariants.dependence import Dependence
from gradproof._invariants.inputs import Inputs
from gradproof._invariants.locate import Culprit
from gradproof._invariants.outcomes import Comparer, Outcome
from gradproof._invariants.properties import Property
from gradproof._invariants.trials import Trial, UntestableError
from gradproof._numerics import tolerances
from gradproof._run.user_code import SubjectError

_SMALLER_LENGTHS = (8, 12, 16, 24, 32, 64, 128, 512, 2048)
_SMALLER_ROWS = (2, 4)
_MOST_KINDS = 4
_HIDDEN_BY_ZEROS = "It shows only once the weights that are now all zero have moved, as they do in training."


@dataclass
class Failure:
    """A trial that does not hold, on the smallest inputs that were found.

    Attributes:
        only: The traits that all failing trials have, and some that hold have not.
        excuse: Why it may be by design.
        needs_woken_zeros: It does not show at the model's present weights.
    """

    outcome: Outcome
    culprit: Culprit
    excuse: str | None
    only: list[str] = field(default_factory=list)
    dependence: Dependence | None = None
    description: str | None = None
    needs_woken_zeros: bool = False


@dataclass
class Judgement:
    """What became of a property.

    Attributes:
        resolution: The coarsest tolerance among the trials that held. None if there is none.
        untested: For each trial that could not be judged, why not.
        asides: Failures of trials that can only be a note or a warning.
    """

    failure: Failure | None = None
    resolution: float | None = None
    untested: dict[str, str] = field(default_factory=dict)
    asides: list[Failure] = field(default_factory=list)
    is_in_doubt: bool = False


@dataclass
class _Round:
    """All trials on one set of inputs. Only their first failure of each kind keeps its tensors."""

    held: list[Trial] = field(default_factory=list)
    failed: list[Trial] = field(default_factory=list)
    kinds: dict[tuple[object, ...], Outcome] = field(default_factory=dict)


def _kind(trial: Trial) -> tuple[object, ...]:
    return trial.traits, trial.at_most


def _holds_without(trait: str, failed: Trial, held: list[Trial]) -> bool:
    """Whether a trial holds that lacks this trait of a failed one, and has all its others."""
    return any(set(failed.traits) - set(trial.traits) == {trait} for trial in held)


class Judge:
    """Judges one property. Raises `UntestableError` if it cannot even start."""

    def __init__(self, prop: Property) -> None:
        self._property = prop
        self._runner = prop.target.runner
        self._runner.wakes_zeros = False
        self._inputs = prop.start()
        self._comparer = Comparer(self._runner, prop.target.layout(self._inputs))

    def judge(self, wakes_zeros: bool) -> Judgement:
        """Try all trials, since the first to fail may be by design and a later one not."""
        judgement = Judgement()
        self._runner.wakes_zeros = wakes_zeros and bool(self._runner.zero_weights)
        try:
            found = self._round(judgement)
            for outcome in found.kinds.values():
                if outcome.trial.at_most != "finding":
                    judgement.asides.append(Failure(outcome, Culprit(), outcome.trial.excuse))
            judgement.failure = self._gravest(found)
        finally:
            self._runner.wakes_zeros = False
        return judgement

    def _round(self, judgement: Judgement) -> _Round:
        found = _Round()
        for trial in self._property.trials(self._inputs):
            if _kind(trial) in found.kinds:
                continue
            try:
                outcome = self._judged(trial, judgement)
            except (SubjectError, UntestableError) as error:
                if not trial.is_optional:
                    reason = f"it raises {error.brief.rstrip('.')}" if isinstance(error, SubjectError) else str(error)
                    judgement.untested[trial.what] = reason
                continue
            if not outcome.holds:
                found.failed.append(trial)
                found.kinds[_kind(trial)] = outcome
            elif trial.at_most == "finding" and trial.is_proof:
                found.held.append(trial)
                judgement.resolution = max(judgement.resolution or 0.0, outcome.tolerance)
        return found

    def _judged(self, trial: Trial, judgement: Judgement) -> Outcome:
        outcome = self._comparer.run(trial)
        if outcome.holds:
            self._property.require_reached(outcome)
            return outcome
        has_drawn = outcome.plain.has_drawn or outcome.varied.has_drawn
        if has_drawn and not trial.plain.real_draws and not self._property.counts_draws:
            judgement.is_in_doubt = True
            raise UntestableError("the model draws random numbers that two runs cannot share. Try eval mode")
        if tolerances.is_half(max(outcome.plain.eps, outcome.varied.eps)):
            judgement.is_in_doubt = True
            raise UntestableError("the runs differ, but in half precision that may be rounding. Try float32")
        return outcome

    def _gravest(self, found: _Round) -> Failure | None:
        """The first failure that has no excuse, or else the first."""
        first = None
        for outcome in [each for each in found.kinds.values() if each.trial.at_most == "finding"][:_MOST_KINDS]:
            failure = self._failure(outcome)
            first = first or failure
            if failure.excuse is None or self._property.target.expects(self._property.name):
                first = failure
                break
        if first is not None:
            self._explain(first, found)
        return first

    def _failure(self, outcome: Outcome) -> Failure:
        was_awake = self._runner.wakes_zeros
        needs_zeros = False
        if was_awake:
            self._runner.wakes_zeros = False
            at_present = self._failing(outcome.trial)
            self._runner.wakes_zeros = needs_zeros = at_present is None
            outcome = at_present or outcome
        outcome = self._shrunk(outcome)
        culprit = self._property.locate(self._comparer, outcome)
        self._runner.reset()
        excuse = _HIDDEN_BY_ZEROS if needs_zeros else self._property.excuse(outcome, culprit)
        self._runner.wakes_zeros = was_awake
        return Failure(outcome, culprit, excuse, needs_woken_zeros=needs_zeros)

    def _failing(self, trial: Trial) -> Outcome | None:
        with suppress(SubjectError, UntestableError):
            outcome = self._comparer.run(trial)
            return None if outcome.holds else outcome
        return None

    def _shrunk(self, outcome: Outcome) -> Outcome:
        """The same kind of failure on fewer rows and positions, if there is one."""
        size = outcome.trial.varied.inputs.data.numel()
        for inputs in self._smaller_inputs():
            with suppress(SubjectError, UntestableError):
                alike = (trial for trial in self._property.trials(inputs) if _kind(trial) == _kind(outcome.trial))
                smaller = (trial for trial in alike if trial.varied.inputs.data.numel() < size)
                if failing := next(filter(None, map(self._failing, smaller)), None):
                    return failing
        return outcome

    def _smaller_inputs(self) -> Iterator[Inputs]:
        inputs, layout = self._inputs, self._comparer.layout
        lengths = [] if layout.length_error else [each for each in _SMALLER_LENGTHS if each < inputs.length]
        counts = [] if layout.rows_error else [each for each in _SMALLER_ROWS if each < inputs.rows]
        for length in [*lengths, inputs.length]:
            short = inputs.take_positions(range(length)) if length < inputs.length else inputs
            for count in [*counts, inputs.rows] if length < inputs.length else counts:
                smaller = short.first_rows(count)
                if not smaller.length or all(map(smaller.real_positions, range(count))):
                    yield smaller

    def _explain(self, failure: Failure, found: _Round) -> None:
        prop, outcome = self._property, failure.outcome
        self._runner.wakes_zeros = failure.needs_woken_zeros
        failed = [trial for trial in found.failed if trial.at_most == "finding"]
        common = [trait for trait in outcome.trial.traits if all(trait in trial.traits for trial in failed)]
        failure.only = [trait for trait in common if _holds_without(trait, outcome.trial, found.held)]
        if prop.axis is not None:
            may_depend = functools.partial(prop.may_depend, outcome.trial)
            failure.dependence = dependence.measure(self._comparer, outcome, prop.axis, may_depend)
        failure.description = prop.describe(self._comparer, outcome, failure.dependence)
