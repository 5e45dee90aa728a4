"""For a kernel that is wrong only at first: what makes a call a first one. An autotuner starts anew for each shape."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from gradproof._conformance import dimensions
from gradproof._conformance.cases import Case
from gradproof._conformance.conditions import FailureCondition, OnFirstCall
from gradproof._conformance.runner import CaseRunner
from gradproof._numerics import measures

_LARGER_BY = (2, 4)
"""Multiples keep whatever divisibility the kernel needs, and leave the bucket into which it may sort sizes."""


def conditions_of(runner: CaseRunner, failed: Case, dtypes: Sequence[torch.dtype]) -> list[FailureCondition]:
    """Try sizes and dtypes that the kernel has not seen yet."""
    case = replace(failed, second_call=False)
    keys = []
    for axis in range(len(case.sizes)):
        if _any_fails_at_first(runner, _with_new_sizes(runner, case, axis)):
            keys.append(f"size of {dimensions.axis_name(runner.space_of(case), case, axis)}")
    if len(keys) == len(case.sizes) > 1:
        keys = ["shape"]
    seen = {other.dtype for other in runner.results}
    new_dtypes = [replace(case, dtype=name) for name in map(measures.dtype_name, dtypes) if name not in seen]
    if _any_fails_at_first(runner, new_dtypes):
        keys.append("dtype")
    return [OnFirstCall(keys)] if keys else []


def _with_new_sizes(runner: CaseRunner, case: Case, axis: int) -> list[Case]:
    seen = {other.sizes[axis] for other in runner.results if other.space == case.space}
    size = max(case.sizes[axis], 1)
    sizes = [*(factor * size for factor in _LARGER_BY), size + 1]
    return [case.with_size(axis, other) for other in sizes if other not in seen]


def _any_fails_at_first(runner: CaseRunner, cases: list[Case]) -> bool:
    """The first case that the kernel takes decides."""
    result = next((result for result in map(runner.run, cases) if result.accepted), None)
    return result is not None and result.failure is not None and result.failure.is_only_at_first
