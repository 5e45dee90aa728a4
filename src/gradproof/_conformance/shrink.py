"""The simplest case that still fails."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from gradproof._conformance.bench import Bench
from gradproof._conformance.cases import PLAIN, SEEDS, Case
from gradproof._conformance.sweep import SIZES
from gradproof._conformance.truth import ReferenceResult

Fails = Callable[[Case], bool]


def shrink(bench: Bench, case: Case, fails: Fails, first: Case) -> Case:
    """Undo each variation that the failure does not need, moving towards the `first` case, and then cut the sizes."""
    for _ in range(3):
        before = case
        while (simpler := next(filter(fails, _simpler(bench, case, first)), None)) is not None:
            case = simpler
        for axis in sorted(range(len(case.sizes)), key=lambda axis: -case.sizes[axis]):
            case = _shorter(case, axis, fails)
        if case == before:
            break
    return case


def _simpler(bench: Bench, case: Case, first: Case) -> Iterator[Case]:
    for change in (
        {"again": False},
        {"special": None},
        {"layout": PLAIN, "target": None},
        {"dtype": first.dtype},
        {"device": first.device},
    ):
        if (other := replace(case, **change)) != case:
            yield other
    for option, choice in enumerate(case.choices):
        if choice != first.choices[option]:
            yield case.choosing(option, first.choices[option])
    truth = bench.truth(case)
    if case.layout != PLAIN and case.target is None and isinstance(truth, ReferenceResult):
        for name in [*(name for name, _ in truth.inputs.tensors()), SEEDS]:
            yield replace(case, target=name)


def _shorter(case: Case, axis: int, fails: Fails) -> Case:
    size = case.sizes[axis]
    low = 0
    for small in (n for n in SIZES if n < size):
        if fails(case.sized(axis, small)):
            size = small
            break
        low = small
    size = boundary(low, size, lambda n: fails(case.sized(axis, n)))
    case = case.sized(axis, size)
    # If certain values are at fault, they are now at the far end, and what lies before them can go.
    for keep in (n for n in (1, 2, 4, 8) if n < size):
        tail = case.moved(axis, size - keep).sized(axis, keep)
        if not fails(case.sized(axis, keep)) and fails(tail):
            return tail
    return case


def boundary(low: int, high: int, holds: Callable[[int], bool]) -> int:
    """The smallest size above `low` for which something holds that does for `high`, by bisection."""
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if holds(middle) else (middle, high)
    return high
