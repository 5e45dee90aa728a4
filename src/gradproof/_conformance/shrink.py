"""The simplest case that still fails."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from gradproof._conformance.cases import GRAD_OUTPUT, Case
from gradproof._conformance.layouts import CONTIGUOUS
from gradproof._conformance.runner import CaseRunner
from gradproof._conformance.size_rules import bisect_sizes
from gradproof._conformance.sweep import SIZES

_MOST_ROUNDS = 3
"""A smaller case may no longer need some variation, so both steps are repeated."""

_TAIL_SIZES = (1, 2, 4, 8)


def shrink(runner: CaseRunner, case: Case, fails: Callable[[Case], bool], plainest: Case) -> Case:
    """Undo each variation that the failure does not need, moving towards `plainest`, and then cut the sizes."""
    for _ in range(_MOST_ROUNDS):
        before = case
        while (simpler := next(filter(fails, _simpler_cases(runner, case, plainest)), None)) is not None:
            case = simpler
        largest_first = sorted(range(len(case.sizes)), key=case.sizes.__getitem__, reverse=True)
        for axis in largest_first:
            case = _without_head(_shortened(case, axis, fails), axis, fails)
        if case == before:
            break
    return case


def _simpler_cases(runner: CaseRunner, case: Case, plainest: Case) -> Iterator[Case]:
    """Each case that is one step simpler."""
    undone = [
        replace(case, second_call=False),
        replace(case, special=None),
        replace(case, layout=CONTIGUOUS, target=None),
        replace(case, dtype=plainest.dtype),
        replace(case, device=plainest.device),
        *(case.with_choice(option, choice) for option, choice in enumerate(plainest.choices)),
    ]
    yield from (other for other in undone if other != case)

    # The layout may be needed on only one of the tensors.
    reference = runner.reference_result(case)
    if case.layout != CONTIGUOUS and case.target is None and reference is not None:
        for name in [*reference.inputs.names, GRAD_OUTPUT]:
            yield replace(case, target=name)


def _shortened(case: Case, axis: int, fails: Callable[[Case], bool]) -> Case:
    """The case at the smallest size of one axis that fails."""

    def fails_at(size: int) -> bool:
        return fails(case.with_size(axis, size))

    # Failure need not be monotonic in the size, so go up through the telling sizes before bisecting.
    passing = 0
    failing = case.sizes[axis]
    for size in SIZES:
        if size >= failing:
            break
        if fails_at(size):
            failing = size
            break
        passing = size
    return case.with_size(axis, bisect_sizes(passing, failing, fails_at))


def _without_head(case: Case, axis: int, fails: Callable[[Case], bool]) -> Case:
    """If certain values are at fault, they are at the far end of a shortened axis, and what lies before them can go."""
    size = case.sizes[axis]
    for keep in _TAIL_SIZES:
        if keep >= size:
            break
        head = case.with_size(axis, keep)
        tail = head.shifted(axis, size - keep)
        if not fails(head) and fails(tail):
            return tail
    return case
