"""What a sweep without findings may claim, and why it may still be no pass."""

from gradproof._conformance import accounting
from gradproof._conformance.cases import Case
from gradproof._conformance.failures import CaseResult
from gradproof._conformance.runner import CaseRunner
from gradproof._conformance.sampled import SampleSpace
from gradproof._conformance.sweep import TriedCases, Variation
from gradproof._report import Coverage, Item

_WHY_NOTHING_PASSED = {
    "known": "Every case is a known failure",
    "unsupported": "The kernel refuses every case",
    "skipped": "Nothing could be compared",
}
"""By the status of a case, the most telling first."""


def coverage_of(runner: CaseRunner, tried: TriedCases) -> Coverage:
    """What became of each output, written argument and gradient."""

    def results(*variations: Variation) -> list[CaseResult]:
        return [runner.results[case] for case in tried if tried[case] in variations]

    return accounting.of_sweep(results(Variation.NONE), results(Variation.OPTIONS), results(*Variation))


def claim(runner: CaseRunner, tried: TriedCases, coverage: Coverage) -> str:
    """What a pass says. Gradients that only finite differences have checked are in a note."""
    passed = [runner.results[case] for case in tried if runner.results[case].passed]
    compared = any(result.gradients == "passed" for result in passed) and coverage.verified(phase="backward")
    what = "Values and gradients" if compared else "Values"
    return f"{what} agree with the reference in {len(passed):,} {'case' if len(passed) == 1 else 'cases'}"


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


def unjudged_gradients(runner: CaseRunner, tried: TriedCases, coverage: Coverage) -> list[Item]:
    """Those that a usual case asked for in vain, and that no other case has verified."""
    refused = [
        case for case in tried if tried[case] is Variation.NONE and runner.results[case].gradients == "unsupported"
    ]
    calls = filter(None, map(runner.inputs, refused))
    asked = [
        accounting.gradient_of(name) for call in calls for name, tensor in call.named_tensors if tensor.requires_grad
    ]
    return [item for item in asked if item not in coverage.verified()]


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
