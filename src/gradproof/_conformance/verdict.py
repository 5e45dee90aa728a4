"""What a sweep without findings may claim, and why it may still be no pass."""

from gradproof._conformance.cases import Case
from gradproof._conformance.runner import CaseRunner
from gradproof._conformance.sampled import SampleSpace
from gradproof._conformance.sweep import TriedCases, Variation

_WHY_NOTHING_PASSED = {
    "known": "Every case is a known failure",
    "unsupported": "The kernel refuses every case",
    "skipped": "Nothing could be compared",
}
"""By the status of a case, the most telling first."""


def claim(runner: CaseRunner, tried: TriedCases) -> str:
    """What a pass says."""
    passed = [runner.results[case] for case in tried if runner.results[case].passed]
    what = "Values and gradients" if any(result.gradients == "passed" for result in passed) else "Values"
    return f"{what} agree with the reference in {len(passed):,} cases"


def resolution(runner: CaseRunner, tried: TriedCases) -> float | None:
    """The widest limit at the usual sizes, as a share of the outputs' size. None if no case passed."""
    if not any(runner.results[case].passed for case in tried):
        return None
    return max(runner.results[case].resolution for case, variation in tried.items() if variation is Variation.NONE)


def why_nothing_passed(runner: CaseRunner, tried: TriedCases) -> str:
    """For a sweep in which no case passed and none failed."""
    for status, words in _WHY_NOTHING_PASSED.items():
        for case in tried:
            result = runner.results[case]
            if result.status == status and result.reason:
                return f"{words}. For {runner.inputs(case)}: {result.reason.rstrip('.')}."
    return "Nothing was compared: the inputs cannot be made in the dtypes that were asked for."


def doubt_about_gradients(runner: CaseRunner, tried: TriedCases) -> str | None:
    """Right values make no pass if the backward raises, or if it refuses all that a sample or a spec asks of it."""
    unsupported = [case for case in tried if runner.results[case].gradients == "unsupported"]
    if raising := [case for case in unsupported if runner.results[case].backward_raised]:
        return _backward_raises_in(runner, raising)

    checked_spaces = {case.space for case in tried if runner.results[case].gradients == "passed"}
    for case in unsupported:
        if case.space not in checked_spaces and not runner.space_of(case).backward_optional:
            return _no_gradient_checked(runner, case)
    return None


def backward_raises(where: str, error: str) -> str:
    """The words for a backward whose error is no refusal."""
    return (
        f"The kernel's backward raises {where}, which its forward accepts ({error}). Mend it, or raise "
        "NotImplementedError for what it does not support."
    )


def _backward_raises_in(runner: CaseRunner, cases: list[Case]) -> str:
    first = cases[0]
    inputs = runner.inputs(first)
    assert inputs is not None
    where = f"for {runner.describe(first, inputs)}"
    if len(cases) > 1:
        where = f"in {len(cases):,} cases, first {where}"
    return backward_raises(where, runner.results[first].reason)


def _no_gradient_checked(runner: CaseRunner, case: Case) -> str:
    what = f"samples[{case.space}]" if isinstance(runner.space_of(case), SampleSpace) else "the spec"
    return (
        f"No gradient was checked for {what}, which asks for one ({runner.results[case].reason}). Give the "
        "kernel a backward, or inputs that require no gradient."
    )
