"""What the usual case shows before a sweep begins: a useless reference, or a backward that nobody asked to check."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from gradproof import _torch
from gradproof._conformance import calling, verdict
from gradproof._conformance.calling import OpResults
from gradproof._conformance.cases import Case
from gradproof._conformance.reference import ReferenceResult
from gradproof._conformance.runner import CaseRunner
from gradproof._conformance.sampled import SampleSpace
from gradproof._numerics import measures
from gradproof._numerics.tolerances import kernels as tolerances
from gradproof._report import GradproofError, ReportBuilder
from gradproof._run import user_code
from gradproof._shadow import graph


def prepare(runner: CaseRunner, usual: Case, builder: ReportBuilder) -> None:
    """Look at the usual case of a space. This may make the space's sample require gradients."""
    space = runner.space_of(usual)
    reference = runner.reference_or_error(usual)
    # A sample has run on the reference already, so there an error is only about this dtype or device.
    if isinstance(reference, user_code.SubjectError) and not isinstance(space, SampleSpace):
        message = f"On the usual sizes and options, {runner.inputs(usual)}: {reference}"
        raise GradproofError(message) from reference.__cause__
    if not isinstance(reference, ReferenceResult):
        return
    _review_reference(reference, builder)
    if isinstance(space, SampleSpace) and not space.sample.requires_grad and runner.run(usual).passed:
        _adopt_custom_backward(runner, space, usual, reference, builder)


def _review_reference(reference: ReferenceResult, builder: ReportBuilder) -> None:
    if not reference.output_count:
        raise GradproofError("The reference returns no tensor and changes none, so there is nothing to compare.")
    if reference.coarse:
        builder.note("The reference is opaque and does not run in float64, so its own rounding widens the limits.")
    if nans := sum(int(measures.dense(output).isnan().sum()) for output in reference.exact_outputs):
        builder.note(
            f"The reference gives NaN in {nans:,} of the elements for {reference.inputs}. "
            "Matching NaN does not count as a pass."
        )


def _adopt_custom_backward(
    runner: CaseRunner, space: SampleSpace, usual: Case, reference: ReferenceResult, builder: ReportBuilder
) -> None:
    """Check a backward that the user wrote, even though the sample does not ask for it."""
    gradients = None
    try:
        gradients = _custom_gradients(runner.kernel, reference)
    except user_code.SubjectError as error:
        if not calling.is_missing_backward(error):
            builder.doubt(verdict.backward_raises(f"for {reference.inputs}", error.brief))

    if gradients is not None:
        space.require_gradients([gradient is not None for gradient in gradients])
        runner.forget(space)
        _judge_first_backward(runner, usual, gradients)
    elif any(measures.is_float(tensor.dtype) for tensor in space.sample.tensors):
        builder.note("Gradients were not checked for a sample without requires_grad. Set that to check its backward.")


def _judge_first_backward(runner: CaseRunner, usual: Case, gradients: OpResults) -> None:
    """The backward that has just run was the kernel's first, and no case of the sweep can be that again."""
    reference = runner.reference_result(usual)
    if reference is None or runner.run(usual).gradients != "passed":
        return
    comparison = runner.comparison(usual, reference)
    failure = comparison.check_gradients(gradients)
    if failure is not None and not tolerances.is_gradual(comparison.error_ratio):
        failed = replace(runner.run(usual), status="failed", gradients="failed", failure=failure.only_at_first())
        runner.record(usual, replace(failed, error_ratio=comparison.error_ratio))


def _custom_gradients(kernel: Callable[..., Any], reference: ReferenceResult) -> OpResults | None:
    """The kernel's gradients for all floating-point arguments. None unless its graph has a custom backward.

    Raises:
        SubjectError: That backward raises.
    """
    inputs = reference.inputs
    leaves = [tensor.detach().clone().requires_grad_(measures.is_float(tensor.dtype)) for tensor in inputs.tensors]
    try:
        outputs = calling.forward(kernel, inputs.replaced(leaves), reference.written, "The kernel")
    except user_code.SubjectError:
        return None
    if not any(map(_torch.is_custom, graph.reachable(outputs, 0))):
        return None
    return calling.backward(outputs, reference.cotangents, leaves)
