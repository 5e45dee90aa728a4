"""From the many failing cases of a sweep to the few bugs behind them.

The plainest failing case is shrunk, and its conditions are found. All other failures that meet those are put down to
the same bug, and the rest get the next turn.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

from gradproof._conformance.cases import Case
from gradproof._conformance.condition_search import ConditionSearch
from gradproof._conformance.conditions import FailureCondition, all_hold
from gradproof._conformance.failures import KernelFailure
from gradproof._conformance.reproducer import FailureReproducer
from gradproof._conformance.runner import CaseRunner, FailedCase
from gradproof._conformance.shrink import shrink
from gradproof._numerics.tolerances import kernels as tolerances

_MOST_INVESTIGATED = 4


@dataclass(frozen=True)
class KernelBug:
    """A failure in its simplest case, and when it happens.

    Attributes:
        exception: A case that seems to have the same bug, though it does not meet the conditions.
        worst: One that is put down to it too, and is much further off.
    """

    case: Case
    failure: KernelFailure
    conditions: Sequence[FailureCondition] = ()
    exception: Case | None = None
    worst: FailedCase | None = None

    def with_cases(self, merged: Sequence[FailedCase]) -> "KernelBug":
        """With the worst of further cases that count as this bug, if that would be hidden behind the one shown."""
        worst = max(merged if self.worst is None else [self.worst, *merged], key=lambda failed: failed.failure.severity)
        return (
            replace(self, worst=worst)
            if tolerances.is_much_worse(worst.failure.severity, self.failure.severity)
            else self
        )

    def identity(self) -> Hashable:
        """Equal for two that are taken for one bug."""
        marks = {condition.distinguishing_mark() for condition in self.conditions if condition.sharp}
        return self.failure.family, self.failure.names, frozenset(marks - {None})


def find_bugs(runner: CaseRunner, tried: Sequence[Case]) -> tuple[list[KernelBug], int]:
    """The distinct bugs, and how many failing cases were not looked into."""
    pending = _failed_cases(runner, tried)
    bugs: dict[Hashable, KernelBug] = {}
    for _ in range(_MOST_INVESTIGATED):
        if not pending:
            break
        found, *pending = pending
        bug = _investigate(runner, found, tried)
        if runner.fatal:  # the search was cut short, so its conditions may be false
            return [*bugs.values(), replace(bug, conditions=())], 0
        merged = [other for other in pending if _has_same_cause(runner, other, found, bug)]
        explained = {other.case for other in merged}
        pending = [other for other in pending if other.case not in explained]

        first = bugs.setdefault(bug.identity(), bug)
        if _is_first_exception(found.case, bug, first):
            first = replace(first, exception=found.case)
        bugs[bug.identity()] = first.with_cases([found, *merged])
    return list(bugs.values()), len(pending)


def _failed_cases(runner: CaseRunner, tried: Sequence[Case]) -> list[FailedCase]:
    """The plainest first, but those that fail clearly before those that only just do."""
    clear, marginal = [], []
    for case in tried:
        result = runner.results[case]
        if result.failure is None:
            continue
        if result.error_ratio < tolerances.CLEAR_ERROR_RATIO:
            marginal.append(FailedCase(case, result.failure))
        else:
            clear.append(FailedCase(case, result.failure))
    return clear + marginal


def _investigate(runner: CaseRunner, found: FailedCase, tried: Sequence[Case]) -> KernelBug:
    plainest = next(case for case in tried if case.space == found.case.space and runner.results[case].accepted)
    shrunk = shrink(runner, found.case, FailureReproducer(runner, found.case).fails_clearly, plainest)
    conditions = ConditionSearch(runner, found.case, shrunk, tried).run()
    return KernelBug(shrunk, runner.results[shrunk].failure or found.failure, conditions)


def _has_same_cause(runner: CaseRunner, other: FailedCase, found: FailedCase, bug: KernelBug) -> bool:
    """Whether the bug that was behind `found` explains another failure too."""
    if other.failure.family != found.failure.family:
        return False
    if all_hold(bug.conditions, other.case):
        return True
    # Two errors near the limit are most likely the same loss of precision.
    return all(tolerances.is_gradual(runner.results[failed.case].error_ratio) for failed in (found, other))


def _is_first_exception(found: Case, bug: KernelBug, first: KernelBug) -> bool:
    """Whether a case, whose `bug` is taken for the one seen `first`, shows that its conditions are too narrow."""
    # Another dtype may have another vector width, and that is neither a second bug nor an exception.
    same_dtype = bug.case.dtype == first.case.dtype == found.dtype
    return first.exception is None and same_dtype and not all_hold(first.conditions, found)
