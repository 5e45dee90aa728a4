"""A finding for each bug of a kernel, with its evidence and a script that reproduces it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Literal

import torch

from gradproof._conformance import conditions, first_calls, kernel_calls, messages, script
from gradproof._conformance.cases import Case
from gradproof._conformance.failures import KernelFailure
from gradproof._conformance.grouping import KernelBug, find_bugs
from gradproof._conformance.reference import ReferenceResult
from gradproof._conformance.runner import CaseRunner
from gradproof._conformance.sampled import SampleSpace
from gradproof._report import Finding, Kind, ReportBuilder
from gradproof._run import frames


def add_findings(
    runner: CaseRunner,
    tried: Sequence[Case],
    dtypes: Sequence[torch.dtype],
    import_lines: list[str],
    builder: ReportBuilder,
) -> None:
    """Add a finding for each distinct failure among the cases that were tried. `dtypes` are all that may be."""
    # If the sweep itself broke off, what failed before may have had the same cause.
    if not runner.fatal:
        _add_bugs(runner, tried, import_lines, builder)
    # Looking into the bugs runs more cases, and one of those may have been fatal.
    if runner.fatal:
        case, failure = runner.fatal
        needs = first_calls.conditions_of(runner, case, dtypes) if failure.is_only_at_first else []
        builder.findings.insert(0, finding_for(runner, KernelBug(case, failure, needs), import_lines))
        builder.note("The sweep stopped at the first finding, since later calls would only inherit it.")


def _add_bugs(runner: CaseRunner, tried: Sequence[Case], import_lines: list[str], builder: ReportBuilder) -> None:
    bugs, left_over = find_bugs(runner, tried)
    for bug in bugs:
        builder.findings.append(finding_for(runner, bug, import_lines))
        if _may_need_equal_sizes(runner, bug):
            builder.note(
                "Sizes that are equal in the sample were varied apart, since the reference accepts that. If they "
                "must be equal, make the kernel or the reference raise."
            )
    if left_over:
        builder.note(f"{left_over} more failing cases were not looked into. Mend these first.")


def _may_need_equal_sizes(runner: CaseRunner, bug: KernelBug) -> bool:
    """Whether a bug depends on some size, and its case has two sizes apart that are equal in the sample."""
    space = runner.space_of(bug.case)
    if not isinstance(space, SampleSpace):
        return False
    usual = space.usual_sizes
    varied_apart = len(set(zip(usual, bug.case.sizes, strict=True))) > len(set(usual))
    return varied_apart and any(isinstance(need, conditions.AtSizes) and len(need.axes) == 1 for need in bug.conditions)


def finding_for(runner: CaseRunner, bug: KernelBug, import_lines: list[str]) -> Finding:
    """The finding for one bug. It does not call the kernel."""
    exception = None if bug.exception is None else str(runner.inputs(bug.exception))
    pattern = conditions.describe_all(bug.conditions, exception)
    message = messages.failure_message(bug.failure, pattern)

    reference = runner.reference_result(bug.case)
    assert reference is not None
    failure = bug.failure
    if failure.kind == Kind.CRASH and reference.has_gradients:
        failure = replace(failure, needs_graph=True, backward=True)  # either direction may have been running

    evidence = failure.evidence | _case_evidence(runner, bug.case, reference)
    if pattern:
        evidence["pattern"] = pattern
    if bug.worst is not None:
        inputs = runner.inputs(bug.worst.case)
        assert inputs is not None
        where = runner.describe(bug.worst.case, inputs)
        message += " " + messages.worse_elsewhere(bug.worst.failure, where)
        evidence["worst"] = bug.worst.failure.evidence | {"input": where}
    if program := script.write(_scripted_call(runner, bug.case, reference), failure, import_lines, message):
        evidence["script"] = program

    phase: Literal["forward", "backward"] = "backward" if failure.backward else "forward"
    return Finding(
        kind=failure.kind,
        message=message,
        names=failure.names,
        phase=None if failure.kind == Kind.CRASH else phase,
        source=_source_of(runner.kernel, failure),
        evidence=evidence,
    )


def _case_evidence(runner: CaseRunner, case: Case, reference: ReferenceResult) -> dict[str, Any]:
    facts = runner.space_of(case).facts(case) | {"dtype": case.dtype}
    return {
        "input": runner.describe(case, reference.inputs),
        "shapes": {name: list(tensor.shape) for name, tensor in reference.inputs.named_tensors},
        "case": {key: _as_json(value) for key, value in facts.items()},
    }


def _as_json(value: Any) -> str | int | float | None:
    return value if isinstance(value, str | int | float | None) else repr(value)


def _scripted_call(runner: CaseRunner, case: Case, reference: ReferenceResult) -> script.ScriptedCall:
    return script.ScriptedCall(
        inputs=reference.inputs.replaced(kernel_calls.laid_out_leaves(reference.inputs, case)),
        cotangents=kernel_calls.laid_out_cotangents(reference, case),
        written=reference.written,
        other_inputs=runner.earlier_inputs(case),
    )


def _source_of(kernel: Callable[..., Any], failure: KernelFailure) -> str | None:
    """Where the kernel is defined. For the `apply` of an autograd Function, that is its forward or backward."""
    owner = getattr(kernel, "__self__", None)
    line = frames.definition(getattr(owner, "backward" if failure.backward else "forward", kernel))
    return str(line) if line else None
