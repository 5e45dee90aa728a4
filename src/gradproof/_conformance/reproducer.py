"""Asks whether other cases fail as a given one does, within a budget of work.

The budget counts elements and not seconds, so that the same seed gives the same report.
"""

import math

from gradproof._conformance.cases import Case
from gradproof._conformance.runner import CaseRunner
from gradproof._conformance.sweep import QUICK_COST
from gradproof._numerics.tolerances import kernels as tolerances

_BUDGET = 2**22
_BUDGET_IN_FAILING_CASES = 8
"""A large failing case still gets this many cases of its own size."""

_COST_OF_ANY_CASE = 2**14
"""Even a tiny case takes as long as the work on this many elements."""

_LARGEST_COST = 4 * QUICK_COST
_LARGEST_GROWTH = 2.1
"""No case is tried that is larger than both that cost and this multiple of the failing one: a size doubled, plus 1."""


class FailureReproducer:
    """Tries cases beside one that fails.

    It cannot tell once its budget is spent, for a much larger case, or after a fatal failure.

    Attributes:
        gradual: The error is not far above rounding, so it will fade in and out rather than set in at some size.
    """

    def __init__(self, runner: CaseRunner, failing: Case) -> None:
        result = runner.run(failing)
        assert result.failure is not None
        self._runner = runner
        self._family = result.failure.family
        self._error_ratio = result.error_ratio
        self._largest_cost = max(_LARGEST_COST, _LARGEST_GROWTH * runner.cost(failing))
        self._budget = max(_BUDGET, _BUDGET_IN_FAILING_CASES * runner.elements.get(failing, 0))
        self.gradual = tolerances.is_gradual(result.error_ratio)

    def fails(self, case: Case) -> bool:
        """Whether the case has a failure of the same family."""
        if not self._run_if_affordable(case):
            return False
        failure = self._runner.results[case].failure
        return failure is not None and failure.family == self._family

    def fails_clearly(self, case: Case) -> bool:
        """Whether it fails well above its limit, or as far above as the first. One at the very edge shows little."""
        if not self.fails(case):
            return False
        error_ratio = self._runner.results[case].error_ratio
        if tolerances.is_unbounded(error_ratio) and not math.isinf(self._error_ratio):
            return False  # a wrong number has turned into NaN, which is often another bug
        return error_ratio >= min(self._error_ratio, tolerances.CLEAR_ERROR_RATIO)

    def reproduces(self, case: Case, narrow_pass_counts: bool = False) -> bool | None:
        """True if the case fails on either of two sets of values, False if it passes, and None if that is unclear."""
        for attempt in (case, case.redrawn()):
            if self.fails(attempt):
                return True
            result = self._runner.results.get(attempt)
            if result is None or not result.passed:
                return None if attempt is case else False  # if only the second could not be judged, the first decides
            if self.gradual and not narrow_pass_counts and tolerances.passes_narrowly(result.error_ratio):
                return None
        return False

    def _run_if_affordable(self, case: Case) -> bool:
        """Returns whether the runner now has a result for the case."""
        if case in self._runner.results:
            return True
        if self._runner.fatal or self._budget < 0 or self._runner.cost(case) > self._largest_cost:
            return False
        self._runner.run(case)
        self._budget -= _COST_OF_ANY_CASE + self._runner.elements.get(case, 0)
        return True
