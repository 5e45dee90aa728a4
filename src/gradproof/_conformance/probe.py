"""Asks whether other cases fail as a given one does, within a budget of work."""

import math
from dataclasses import replace

from gradproof._conformance.bench import Bench
from gradproof._conformance.cases import Case
from gradproof._conformance.sweep import BUDGET

CLEAR = 2.5
"""From this many times its limit, an error does not come and go with the values."""

_OVERHEAD = 2**14
_WORK = 2**22


class Probe:
    """Tries cases beside one that fails. Past its budget, for a much larger case or on a broken bench, it cannot tell.

    Attributes:
        gradual: The error is not far above rounding, so it will fade in and out rather than set in at some size.
    """

    def __init__(self, bench: Bench, failing: Case) -> None:
        outcome = bench.run(failing)
        assert outcome.fault is not None
        self._bench, self._family, self._strain = bench, outcome.fault.family, min(outcome.strain, CLEAR)
        self.gradual = outcome.strain < 4 * CLEAR
        self._most = math.inf if math.isinf(outcome.strain) else 1e300
        self._largest = max(4 * BUDGET, 2.1 * bench.spaces[failing.space].cost(failing.sizes))
        self._left = max(_WORK, 8 * bench.elements.get(failing, 0))

    def fails(self, case: Case) -> bool:
        """Whether the case has a fault of the same family."""
        fault = self._bench.run(case).fault if self._affordable(case) else None
        return fault is not None and fault.family == self._family

    def clearly(self, case: Case) -> bool:
        """Whether it fails, and not by less than the first. A case shrunk to the very edge would show little.

        Nor may a wrong number shrink to a NaN, which is often another bug.
        """
        return self.fails(case) and self._strain <= self._bench.run(case).strain <= self._most

    def verdict(self, case: Case, room: bool = True) -> bool | None:
        """True if it fails, False if it passes on two sets of values, with `room` to spare, and otherwise None."""
        for each in (case, replace(case, draw=case.draw + 1)):
            if self.fails(each):
                return True
            outcome = self._bench.outcomes.get(each)
            if outcome is None or outcome.status != "passed":
                return None if each is case else False
            if room and outcome.strain > 0.5 and self.gradual:
                return None
        return False

    def _affordable(self, case: Case) -> bool:
        if case in self._bench.outcomes:
            return True
        if self._bench.broken:
            return False
        if self._left < 0 or self._bench.spaces[case.space].cost(case.sizes) > self._largest:
            return False
        self._bench.run(case)
        self._left -= _OVERHEAD + self._bench.elements.get(case, 0)
        return True
