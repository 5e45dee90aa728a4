"""A sweep as a pytest test, with a case for each dtype and device."""

from collections.abc import Callable
from typing import Any

import torch

from gradproof._conformance import grid, kernel_import, run
from gradproof._conformance.plan import SweepPlan
from gradproof._numerics import measures
from gradproof._report import GradproofError, Report
from gradproof._run import arguments


def make_test(plan: SweepPlan, kernel: Callable[..., Any]) -> Callable[..., None]:
    """The parametrized test function."""
    try:
        import pytest
    except ImportError as error:
        raise GradproofError("as_test needs pytest. Install it with: pip install pytest") from error
    import_lines = kernel_import.lines_for(kernel)  # now, while the user's module is on the stack

    def test(dtype: torch.dtype, device: str) -> None:
        __tracebackhide__ = True
        result = run.check(plan.narrowed(dtype, device), kernel, arguments.seed(0), import_lines)
        if result.report.verdict != "fail":
            if result.known_failures:
                pytest.xfail(" ".join(grid.known_failure_notes(result.known_failures)))
            # A kernel that refuses every dtype must not be skipped throughout.
            if _was_refused(result.report) and run.accepts_anything(plan, kernel):
                pytest.skip(f"the kernel does not support {measures.dtype_name(dtype)} on {device}")
        result.report.raise_if_failed()

    pairs = [(dtype, device) for device in plan.all_devices() for dtype in plan.all_dtypes()]
    ids = [f"{measures.dtype_name(dtype)}-{device}" for dtype, device in pairs]
    return pytest.mark.parametrize(("dtype", "device"), pairs, ids=ids)(test)


def _was_refused(report: Report) -> bool:
    return any(cell["unsupported"] for cell in report.grid) and not any(cell["passed"] for cell in report.grid)
