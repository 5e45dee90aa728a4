"""The first recording and the first real run of a subject, and what makes them unfit to be checked further."""

from dataclasses import dataclass, replace

import torch

from gradproof import _torch
from gradproof._gradients import first_call, kept_outputs, real_gradients
from gradproof._numerics import measures
from gradproof._numerics.tolerances import gradients as tolerances
from gradproof._overrides import announce
from gradproof._report import Finding, GradproofError, ReportBuilder
from gradproof._report.words import listing
from gradproof._run import heap, scratch, user_code
from gradproof._run.subject import Results, Subject, UnsteadyError
from gradproof._shadow import finite, products
from gradproof._shadow.options import Options
from gradproof._shadow.recording import Recording, record
from gradproof._shadow.tape import Mark

_FLOAT16_COTANGENT_SCALE = 2.0**-8


class NothingToCheckError(GradproofError):
    """No tensor requires a gradient, or no output depends on one."""


@dataclass(frozen=True)
class FirstRuns:
    """A recording, and the `real` run that had no recorder and no hook."""

    recording: Recording
    real: Results

    @property
    def distinct(self) -> list[Results]:
        """The results of both runs, once if the recording has stood in for the real one."""
        return [self.real] if self.real is self.recording.native else [self.real, self.recording.native]


def make(subject: Subject, builder: ReportBuilder) -> FirstRuns | None:
    """Run the subject both ways. None if there is NaN or infinity, or a faulty first call, which is then reported.

    Raises:
        NothingToCheckError: There is no gradient.
        UnsteadyError: The subject does not repeat itself.
    """
    announce("recording a forward and backward")
    outputs_are_open = subject.writes_are_outputs and subject.cotangents is None and subject.first_order is None
    recording = _first_recording(subject)
    if outputs_are_open and (kept := kept_outputs.find(subject, recording)):
        subject.kept_outputs, subject.cotangents = kept, None
        recording = record(subject, recording.options)
    _require_gradient(subject, recording)
    subject.accumulate = recording.tape.reentrant
    announce("running the real thing")
    runs = _finite_runs(subject, _with_real_run(subject, recording, builder), builder)
    if runs is None:
        return None
    _require_steady(subject, runs)
    if finding := _first_call_finding(subject, runs):
        builder.findings.append(finding)
        return None
    return runs


def differ_in_outputs(run: Results, other: Results, recording: Recording) -> bool:
    """Whether two runs of a recording's subject differ by more than another order of their sums explains."""
    eps = measures.eps(recording.lowest_dtype)
    return tolerances.outputs_differ(output_distance(run, other), output_size(other), eps)


def output_distance(run: Results, other: Results) -> float:
    """The norm of the difference between the outputs of two runs."""
    return measures.total(map(measures.distance, run.outputs, other.outputs))


def output_size(run: Results) -> float:
    """The norm of a run's finite outputs."""
    return measures.total(measures.norm(measures.finite(output)) for output in run.outputs)


def _first_recording(subject: Subject) -> Recording:
    options = Options(widen=scratch.is_large(subject.leaves))
    try:
        return record(subject, options)
    except user_code.SubjectError as error:
        if subject.copy_arguments or not _torch.is_in_place_on_leaf(error):
            raise
        subject.copy_arguments = True
        return record(subject, options)


def _with_real_run(subject: Subject, recording: Recording, builder: ReportBuilder) -> FirstRuns:
    """In a large model with only torch's own eager operators, a real backward would just repeat the recorded one."""
    if recording.options.widen and recording.tape.is_complete and not recording.user_backward:
        if recording.tape.widened:
            builder.note(products.note(recording.lowest_dtype))
        if _repeats_forward(subject, recording):
            return FirstRuns(recording, recording.native)
    elif recording.tape.widened:  # the two runs must round alike
        recording = record(subject, replace(recording.options, widen=False))
    with recording.as_recorded():
        return FirstRuns(recording, subject.run())


def _repeats_forward(subject: Subject, recording: Recording) -> bool:
    subject.reset()
    heap.trim()
    with recording.as_recorded():
        outputs = subject.forward()
    recorded = recording.native.outputs
    is_same = len(outputs) == len(recorded) and not any(map(measures.distance, outputs, recorded))
    subject.guard.restore_parked()
    return is_same


def _require_gradient(subject: Subject, recording: Recording) -> None:
    if not recording.leaves:
        raise NothingToCheckError(
            "Nothing requires a gradient. Call .requires_grad_() on the floating-point arguments to check, or "
            "unfreeze a parameter."
        )
    if not recording.outputs:
        raise NothingToCheckError("The function returns no floating-point tensor, so it has no gradient to check.")
    # A gradient may well be constant, and then its own gradient is rightly zero.
    if subject.first_order is None and not _may_depend_on_leaves(recording):
        raise NothingToCheckError(
            f"No output depends on {listing([leaf.name for leaf in recording.leaves])}, the tensors that require a "
            "gradient. Return a result that is computed from them."
        )


def _may_depend_on_leaves(recording: Recording) -> bool:
    """Whether an output may depend on a leaf, if only by a path that autograd does not know."""
    if any(output.edge or output.value.ref.buffer.live for output in recording.outputs):
        return True
    return bool(recording.tape.escapes or recording.tape.samples) or any(cut.reads for cut in recording.tape.cuts)


def _finite_runs(subject: Subject, runs: FirstRuns, builder: ReportBuilder) -> FirstRuns | None:
    """Report NaN and infinity. Otherwise return runs that have none."""
    if finite.bad_outputs(runs.real):
        builder.findings.append(finite.output_finding(subject, record(subject, Options(trace=True)), runs.real))
        return None
    if finite.bad_outputs(runs.recording.native):
        # A recording fills unwritten memory with NaN. This forward reads some, if only to multiply it by 0.
        runs = replace(runs, recording=record(subject, Options(poison=False)))
    if runs.recording.lowest_dtype == torch.float16 and subject.loss is None and finite.bad_gradients(runs.real):
        runs = _with_smaller_cotangents(subject, runs, builder)
    if any(map(finite.bad_gradients, runs.distinct)):
        builder.findings += finite.gradient_findings(_traced(subject, runs.recording), runs.real)
        return None
    if not all(map(measures.all_finite, runs.real.outputs)):
        builder.note("Some outputs are -inf, as masked scores are; no gradient was sent through those elements.")
    return runs


def _with_smaller_cotangents(subject: Subject, runs: FirstRuns, builder: ReportBuilder) -> FirstRuns:
    """Scale the subject's cotangents down for good, if they alone are why float16 overflows.

    A random gradient of size 1 at every output is far larger than a real one.
    """
    cotangents = [cotangent * _FLOAT16_COTANGENT_SCALE for cotangent in subject.cotangents or ()]
    smaller = subject.seeded(cotangents).run()
    if finite.bad_gradients(smaller) or _overflows_needlessly(subject, runs.recording, smaller):
        return runs
    builder.note(
        f"float16 overflows for incoming gradients of size 1, so they were scaled by {_FLOAT16_COTANGENT_SCALE:.1g}."
    )
    subject.cotangents = cotangents
    return FirstRuns(record(subject, runs.recording.options), smaller)


def _overflows_needlessly(subject: Subject, recording: Recording, smaller: Results) -> bool:
    """Whether a custom backward overflows on the way to gradients that float16 could hold."""
    largest = max(measures.peak(measures.dense(grad)) for grad in smaller.gradients if grad is not None)
    if largest / _FLOAT16_COTANGENT_SCALE > torch.finfo(torch.float16).max:
        return False
    tape = _traced(subject, recording).tape
    for position, spoiled_reads in tape.spoiled.items():
        entry = tape.entries[position]
        if position < tape.forward_end or spoiled_reads or isinstance(entry, Mark):  # no overflow begins here
            continue
        if entry.node is not None and entry.node.custom:
            return True
    return False


def _traced(subject: Subject, recording: Recording) -> Recording:
    """The same recording again, with a note of each entry that makes NaN or infinity."""
    return record(subject, replace(recording.options, trace=True))


def _require_steady(subject: Subject, runs: FirstRuns) -> None:
    def differs(other: Results) -> bool:
        return differ_in_outputs(other, runs.real, runs.recording)

    # The recorded run may differ merely because it was not compiled, so a second real run decides.
    if differs(runs.recording.native) and differs(subject.run()):
        raise UnsteadyError("two runs give different outputs")


def _first_call_finding(subject: Subject, runs: FirstRuns) -> Finding | None:
    """If only the first recording is unlike the real run, then its being the first call is the cause."""
    if _is_like_real(runs.recording, runs.real):
        return None
    second = record(subject, runs.recording.options)
    return first_call.finding(subject, runs.recording, second) if _is_like_real(second, runs.real) else None


def _is_like_real(recording: Recording, real: Results) -> bool:
    if real is recording.native:
        return True
    if len(recording.leaves) != len(real.gradients) or differ_in_outputs(recording.native, real, recording):
        return False
    return not real_gradients.changed(recording, recording.native.gradients, real.gradients)
