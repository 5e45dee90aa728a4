"""Checks a second time, with other values in the weights whose present ones hide a fault.

No gradient passes back through a weight that is all zero, so any backward before it seems right. A custom backward
that forgets a bias of zeros, or a gain of ones, is right too. Both are so only until the first step of training.
"""

from collections.abc import Callable
from dataclasses import replace

from torch import Tensor, nn

from gradproof._gradients import coverage
from gradproof._gradients.checked import CheckedRun
from gradproof._overrides import announce
from gradproof._report import Finding, Kind, ReportBuilder
from gradproof._report.words import listing
from gradproof._run import user_code, zero_weights
from gradproof._run.subject import Subject
from gradproof._shadow.buffers import buffer_key

CheckAgain = Callable[[ReportBuilder], CheckedRun | None]

_OUT_OF_DOMAIN = (Kind.NON_FINITE_VALUE, Kind.NON_FINITE_GRADIENT)
"""Our values may be ones that the weight never takes, so these findings say nothing about the model."""


def check(subject: Subject, first: CheckedRun, check_again: CheckAgain, builder: ReportBuilder) -> CheckedRun | None:
    """Look behind the weights that hide something. Returns the run that saw more, or None if it found a fault."""
    weights = _hiding_weights(subject, first)
    if not weights:
        return first
    names = [subject.name(weight) for weight in weights]
    announce("checking again with the zero weights random")
    own = ReportBuilder()
    second = _with_other_values(subject, weights, check_again, own)
    if findings := [finding for finding in own.findings if finding.kind not in _OUT_OF_DOMAIN]:
        builder.findings += [_with_explanation(finding, names) for finding in findings]
        return None
    if second is None:
        _leave_open(subject, first, names, builder)
        return first
    builder.coverage.absorb(own.coverage)
    _warn_if_stuck(first, second, builder)
    for accepted in own.accepted:
        builder.accept(accepted)
    builder.note(
        f"Checked a second time with random values in {listing(names, 2)}, since the present values would hide a wrong "
        "gradient in the layers before."
    )
    return second


def _hiding_weights(subject: Subject, checked: CheckedRun) -> list[Tensor]:
    """The weights to replace. Most fresh models have biases of zeros, so those alone are no reason to look again."""
    used = _used_weights(subject, checked)
    zeros = [weight for weight in used if zero_weights.is_zero(weight)]
    if any(node.custom for node in checked.recording.tape.nodes):
        return zeros + [weight for weight in used if weight.requires_grad and zero_weights.is_ones(weight)]
    hides_something = checked.idle_nodes or checked.with_zero_gradient or any(weight.ndim > 1 for weight in zeros)
    return zeros if hides_something else []


def _used_weights(subject: Subject, checked: CheckedRun) -> list[Tensor]:
    tape = checked.recording.tape
    read = {ref.buffer.key for op in tape.ops(range(tape.forward_end)) for ref in op.reads}
    # An opaque kernel reads its arguments where the tape does not see it.
    read |= {mark.ref.buffer.key for node in tape.nodes for mark in node.arguments}
    weights: list[Tensor] = [tensor for _, tensor in subject.named() if isinstance(tensor, nn.Parameter)]
    if checked.idle_nodes:  # a function may get its weights as plain tensors
        leaves = [leaf.tensor for leaf in checked.with_gradient if not isinstance(leaf.tensor, nn.Parameter)]
        weights += [tensor for tensor in leaves if tensor.is_contiguous() and zero_weights.is_zero(tensor)]
    return [weight for weight in weights if zero_weights.is_plain(weight) and buffer_key(weight) in read]


def _with_other_values(
    subject: Subject, weights: list[Tensor], check_again: CheckAgain, builder: ReportBuilder
) -> CheckedRun | None:
    values = {weight: weight.detach() + zero_weights.random_like(weight, subject.generator) for weight in weights}
    try:
        with subject.guard.starting_from(values):
            return check_again(builder)
    except user_code.SubjectError:
        return None


def _warn_if_stuck(first: CheckedRun, second: CheckedRun, builder: ReportBuilder) -> None:
    """Zero weights that hide one another, as both factors of a LoRA, get no gradient until one moves: never."""
    woken = {leaf.name for leaf in second.with_gradient}
    zeros = [leaf for leaf in first.weights if zero_weights.is_zero(leaf.tensor)]
    stuck = [leaf for leaf in zeros if leaf in first.with_zero_gradient and leaf.name in woken]
    # A zero weight that has a gradient will move, and may then set the others free.
    if len(stuck) > 1 and not any(leaf in first.with_gradient for leaf in zeros):
        names = tuple(leaf.name for leaf in stuck)
        message = (
            f"{listing(names)} are all zero, and so are their gradients, since each hides the other. They will not "
            "move. Start one of them at random values."
        )
        builder.warn(Finding(kind=Kind.CUT_GRADIENT, message=message, names=names, phase="backward"))


def _with_explanation(finding: Finding, names: list[str]) -> Finding:
    explanation = f"It does not show yet, but will once training has changed {listing(names, 1)}."
    return replace(finding, message=f"{finding.message} {explanation}", evidence=finding.evidence | {"behind": names})


def _leave_open(subject: Subject, first: CheckedRun, names: list[str], builder: ReportBuilder) -> None:
    hidden = [coverage.of_tensor(subject, leaf.tensor) for leaf in first.with_zero_gradient]
    hidden += [coverage.of_site(node.place.site) for node in first.idle_nodes]
    builder.coverage.miss(
        hidden,
        f"It may lie behind the zeros in {listing(names, 2)}, and the model cannot be judged with random values "
        "there. Check it after a step of training.",
    )
