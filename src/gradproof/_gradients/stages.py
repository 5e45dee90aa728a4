"""The stages of one gradient check, in order."""

from dataclasses import replace

import torch

from gradproof._gradients import accuracy, backward_contract, escapes, formula, opaque, unchecked
from gradproof._gradients.localize import Suspect
from gradproof._gradients.waivers import Waivers
from gradproof._numerics import measures
from gradproof._overrides import announce
from gradproof._report import GradproofError, ReportBuilder
from gradproof._report.words import listing
from gradproof._run import memory, user_code
from gradproof._run.subject import Results, Subject, UnsteadyError
from gradproof._shadow import finite
from gradproof._shadow.float64_ops import NoFloat64Error
from gradproof._shadow.options import Options
from gradproof._shadow.recording import Recording, record, wider_options
from gradproof._shadow.tape import Mark

_SEED_SCALE = 2.0**-8


class NothingToCheckError(GradproofError):
    """No tensor requires a gradient, or no output depends on one."""


def run(subject: Subject, allow: tuple[str, ...], builder: ReportBuilder) -> Recording | None:
    """Check a subject. Returns its recording, unless the check stopped early."""
    try:
        announce("recording a forward and backward")
        recording = _first_recording(subject)
        announce("running the real thing")
        real = subject.run()
        checked = _finite(subject, recording, real, builder)
        if checked is None:
            return None
        recording, real = checked
        _require_steady(subject, recording, real)
        return _judge(subject, recording, real, allow, builder)
    except UnsteadyError as error:
        builder.doubt(
            f"The function does not repeat itself under a fixed seed: {error}. Draw random numbers from torch's, "
            "NumPy's or Python's global generator, and keep state in tensors or module attributes."
        )
        return None


def _first_recording(subject: Subject) -> Recording:
    try:
        recording = record(subject, Options())
    except user_code.SubjectError as error:
        if "leaf Variable that requires grad" not in str(error) or subject.copy_arguments:
            raise
        subject.copy_arguments = True  # it works in place on an argument
        recording = record(subject, Options())
    if not recording.leaves:
        raise NothingToCheckError(
            "Nothing requires a gradient. Call .requires_grad_() on the floating-point arguments to check, or "
            "unfreeze a parameter."
        )
    if not recording.outputs:
        raise NothingToCheckError("The function returns no floating-point tensor, so it has no gradient to check.")
    reached = any(output.edge or output.value.ref.buffer.live for output in recording.outputs)
    if not (reached or any(cut.reads for cut in recording.tape.cuts) or recording.tape.escapes or subject.first_order):
        raise NothingToCheckError(
            f"No output depends on {listing([leaf.name for leaf in recording.leaves])}, the tensors that require a "
            "gradient. Return a result that is computed from them."
        )
    subject.accumulate = recording.tape.reentrant
    return recording


def _finite(
    subject: Subject, recording: Recording, real: Results, builder: ReportBuilder
) -> tuple[Recording, Results] | None:
    """Report NaN and infinity. Otherwise return runs that have none."""
    if finite.bad_outputs(real):
        builder.findings.append(finite.output_finding(subject, record(subject, Options(trace=True)), real))
        return None
    if finite.bad_outputs(recording.native):  # the forward reads unwritten memory, if only to multiply it by 0
        recording = record(subject, Options(poison=False))
    if finite.bad_gradients(real) and recording.lowest_dtype == torch.float16 and subject.loss is None:
        # A random gradient of size 1 at every output is far larger than a real one, and may overflow by itself.
        cotangents = subject.cotangents
        subject.cotangents = [seed * _SEED_SCALE for seed in cotangents or ()]
        smaller = subject.run()
        if finite.bad_gradients(smaller) or _overflows_needlessly(subject.seeded(cotangents or []), recording, smaller):
            subject.cotangents = cotangents
        else:
            builder.note(
                f"float16 overflows for incoming gradients of size 1, so they were scaled by {_SEED_SCALE:.1g}."
            )
            recording, real = record(subject, recording.options), smaller
    if finite.bad_gradients(real) or finite.bad_gradients(recording.native):
        builder.findings += finite.gradient_findings(record(subject, replace(recording.options, trace=True)), real)
        return None
    if not all(map(measures.all_finite, real.outputs)):
        builder.note("Some outputs are -inf, as masked scores are; no gradient was sent through those elements.")
    return recording, real


def _overflows_needlessly(subject: Subject, recording: Recording, smaller: Results) -> bool:
    """Whether a custom backward overflows on the way to gradients that float16 could hold."""
    largest = max(measures.peak(measures.dense(grad)) for grad in smaller.gradients if grad is not None)
    if largest / _SEED_SCALE > torch.finfo(torch.float16).max:
        return False
    tape = record(subject, replace(recording.options, trace=True)).tape
    born = [
        tape.entries[position] for position, reads in tape.spoiled.items() if position >= tape.forward_end and not reads
    ]
    return any(not isinstance(entry, Mark) and entry.node is not None and entry.node.custom for entry in born)


def _apart(a: Results, b: Results, recording: Recording) -> float:
    """How far the outputs of two runs differ, in units of what rounding allows."""
    size = measures.total(measures.norm(measures.finite(output)) for output in a.outputs)
    distance = measures.total(map(measures.distance, a.outputs, b.outputs))
    allowed = max(100 * measures.eps(torch.float32), 4 * measures.eps(recording.lowest_dtype)) * size
    return distance / allowed if allowed else float(distance > 0) * 2


def _require_steady(subject: Subject, recording: Recording, real: Results) -> None:
    if _apart(real, recording.native, recording) > 1 and _apart(real, subject.run(), recording) > 1:
        raise UnsteadyError("two runs give different outputs")


def _judge(
    subject: Subject, recording: Recording, real: Results, allow: tuple[str, ...], builder: ReportBuilder
) -> Recording:
    before = len(builder.findings)
    announce("trying other gradient layouts")
    faulty = backward_contract.check(subject, recording, builder)
    if faulty:
        recording = record(subject, replace(recording.options, protect=True))
    spoils_others = any(what in ("its input", "its output") for what in faulty.values())

    def explained(suspect: Suspect) -> bool:
        return spoils_others and not suspect.node.custom

    announce("probing the float64 shadow")
    while True:
        _require_room(recording)
        waivers = Waivers(allow, subject.sites, recording.tape)
        try:
            checked = formula.check(subject, recording, waivers, builder, explained)
            break
        except NoFloat64Error as error:
            recording = record(subject, wider_options(recording.options, error))
    waivers.describe(builder)
    escapes.check(subject, recording, waivers, builder)

    tape = recording.tape
    ran = [node for node in tape.nodes if node.grad_outputs and node not in waivers.nodes and node not in waivers.stock]
    kernels = [node for node in ran if node.opaque]
    if kernels:
        announce("checking opaque kernels in their own dtype")
        opaque.check_nodes(subject, recording, [node for node in kernels if node.recall is not None], builder)
    announce("measuring the rounding of the real run")
    visible = [node for node in ran if node.custom and node.forward and not node.opaque and node not in checked.blamed]
    accuracy.check_custom_nodes(recording, visible, subject.seed, builder)
    if len(builder.findings) == before:
        backward_contract.check_shortcuts(subject, recording, visible + kernels, builder)
    if len(builder.findings) > before:
        return recording

    unseen = _why_unseen(subject, recording, real)
    if unseen and (waivers.nodes or waivers.cuts or waivers.stock or waivers.documented):
        builder.doubt(f"{unseen}, and a check of the whole run cannot leave its surrogates out. Check the parts alone.")
    elif unseen:
        announce("checking the whole run in its own dtype")
        opaque.check_whole(subject, recording, unseen, builder)
    else:
        accuracy.check_whole(recording, checked.point, real, subject.seed, builder)
    unchecked.note(subject, recording, builder)
    return recording


def _why_unseen(subject: Subject, recording: Recording, real: Results) -> str | None:
    """Why the shadow and the kernels' own checks do not cover the real run, if they do not."""
    tape = recording.tape
    if _apart(real, recording.native, recording) > 10:
        return "The real run computes other values than the same code run eagerly, as compiled dropout does"
    for node in tape.nodes:
        if node.opaque and node.recall is None and not node.opaque.startswith("the random"):
            return f"{node.name} is opaque ({node.opaque}) and cannot be called by itself"
    covered = {mark.ref.buffer for node in tape.nodes if node.opaque for mark in node.outputs.values()}
    needed = tape.sources([output.value.ref.buffer for output in recording.outputs], tape.forward_end)
    for write in tape.hidden_writes:
        if write.ref.buffer in needed and write.ref.buffer not in covered and not write.random:
            return f"Code outside autograd writes values that are used at {write.place.line or 'the output'}"
    if subject.first_order is not None and subject.first_order.has_opaque:
        return "The second derivative goes through an opaque kernel"
    return None


def _require_room(recording: Recording) -> None:
    """The shadow holds the tape's peak in float64, and a direction and gradients for the leaves beside it."""
    leaves = sum(leaf.tensor.numel() for leaf in recording.leaves)
    memory.require(8 * recording.tape.peak_elements() + 4 * leaves, recording.leaves[0].tensor.device)
