"""Is the backward still right when it is not the only thing that happens, as in any real training loop?

Two things are tried. Another forward comes between a forward and its backward, as with two views of a batch or a
chosen and a rejected answer. And `.grad` holds the gradient of an earlier micro-batch.
"""

from torch import Tensor, nn

from gradproof import _torch
from gradproof._gradients import backward_contract, nodes, real_gradients
from gradproof._gradients.checked import CheckedRun
from gradproof._gradients.real_gradients import ChangedGradient
from gradproof._numerics import measures
from gradproof._report import Finding, Kind, ReportBuilder
from gradproof._run import scratch, user_code
from gradproof._run.guard import Guard
from gradproof._run.subject import Subject
from gradproof._shadow.evidence import node_evidence
from gradproof._shadow.recording import Leaf, Recording
from gradproof._shadow.tape import Edge, Node

_EARLIER_GRADIENT = 2.0
"""What `.grad` holds beforehand, in units of the gradient. With 1, to double it would look like adding to it."""


def check(subject: Subject, checked: CheckedRun, builder: ReportBuilder) -> None:
    """Report a backward that reads state which a later forward replaces, or that replaces `.grad`."""
    recording = checked.recording
    if not recording.user_backward and not recording.tape.reentrant:  # torch's own nodes keep no such state
        return
    if _changes(subject, recording, second_forward=True, earlier_gradient=True) == []:  # the usual case, in one run
        return
    if changes := _changes(subject, recording, earlier_gradient=True):
        builder.findings += _overwritten_grad(checked, changes)
    changes = _changes(subject, recording, second_forward=True)
    if changes is None:
        builder.note("A second forward before the backward raises an error, so that was not tried.")
    elif changes:
        builder.findings += _shared_state(subject, checked, changes, builder)


def _changes(
    subject: Subject, recording: Recording, *, second_forward: bool = False, earlier_gradient: bool = False
) -> list[ChangedGradient] | None:
    """The gradients that are not those of the recording in such a run. None if it raises, which is no silent bug."""
    plain = recording.native.gradients
    pairs = zip(recording.leaves, plain, strict=True)
    earlier = [_earlier_gradient(leaf, gradient) if earlier_gradient else None for leaf, gradient in pairs]
    scratch.park_gradients()
    subject.reset()
    try:
        with _torch.eager():
            outputs = [output.clone() for output in subject.forward()]  # the next forward may reuse their memory
            if second_forward:
                _forward_on_other_inputs(subject)
            got = subject.backward(outputs, subject.cotangents_for(outputs), onto=earlier)
    except user_code.SubjectError:
        return None
    for index, own in enumerate(plain):  # made again, since the backward may have added to it in place
        again = None if earlier[index] is None else _earlier_gradient(recording.leaves[index], own)
        earlier[index] = own if own is None or again is None else again + own
    return real_gradients.changed(recording, got, expected=earlier)


def _earlier_gradient(leaf: Leaf, gradient: Tensor | None) -> Tensor | None:
    if gradient is None or not _torch.is_dense(gradient) or not leaf.tensor.is_leaf:
        return None
    return _EARLIER_GRADIENT * gradient.detach()


def _forward_on_other_inputs(subject: Subject) -> None:
    """Inputs of the same shapes and in the same range. Later integer ones may be offsets, which must stay in order."""
    first_integers = next((tensor for _, tensor in subject.arguments if not measures.is_float(tensor.dtype)), None)

    def other(tensor: Tensor) -> Tensor:
        if isinstance(tensor, nn.Parameter) or not _torch.is_dense(tensor):
            return tensor
        if not measures.is_float(tensor.dtype):
            return tensor.roll(1) if tensor is first_integers else tensor.clone()
        factors = measures.random_signed_sizes(tensor, subject.generator).abs() / 2
        return (tensor.detach() * factors).requires_grad_(tensor.requires_grad)

    with Guard(subject.seed):  # so that the backward draws the random numbers that it would have
        subject.on_other_arguments(other).call()


def _shared_state(
    subject: Subject, checked: CheckedRun, changes: list[ChangedGradient], builder: ReportBuilder
) -> list[Finding]:
    """Blame the custom nodes that answer differently. If none does, a checkpoint or a hook reads the state."""
    found = backward_contract.spoiled_by(subject, checked.recording, lambda: _forward_on_other_inputs(subject), builder)
    if found:
        return [finding for node, finding in found if not checked.waivers.covers(node)]
    if builder.accepted:  # a hook that is accepted may follow a schedule
        return []
    message = (
        f"The gradient of {changes[0].leaf.name} is wrong when another forward runs before the backward. A checkpoint "
        "or a hook reads state that each forward replaces, such as an attribute of a module. Pass it as an argument."
    )
    names, evidence = real_gradients.names(changes), changes[0].evidence()
    return [Finding(kind=Kind.WRONG_GRADIENT, message=message, names=names, phase="backward", evidence=evidence)]


def _overwritten_grad(checked: CheckedRun, changes: list[ChangedGradient]) -> list[Finding]:
    """One finding for each piece of code, in the order of the backward."""
    by_code: dict[nodes.BackwardCode | None, list[tuple[Node | None, ChangedGradient]]] = {}
    for change in changes:
        node = _writer_of_grad(checked.recording, change.leaf)
        if not checked.waivers.allows_tensor(change.leaf.name):
            by_code.setdefault(nodes.backward_code(node) if node else None, []).append((node, change))
    return [_overwrite_finding(group) for group in by_code.values()]


def _writer_of_grad(recording: Recording, leaf: Leaf) -> Node | None:
    """The custom node that computed a leaf's gradient, or else one that has the leaf as its input."""
    tape = recording.tape
    if leaf.gradient is not None:
        for op in tape.ops(range(tape.forward_end, len(tape.entries))):
            if op.node and op.node.custom and any(ref.buffer is leaf.gradient.ref.buffer for ref in op.results):
                return op.node
    return next((node for node in tape.nodes if node.custom and Edge(leaf.node, 0) in node.inputs), None)


def _overwrite_finding(group: list[tuple[Node | None, ChangedGradient]]) -> Finding:
    writers = [node for node, _ in group if node is not None]
    changes = [change for _, change in group]
    who = writers[0].name if writers else "The backward"
    return Finding(
        kind=Kind.BACKWARD_OVERWRITES,
        message=f"{who} replaces the .grad of {changes[0].leaf.name} instead of adding to it, so the gradients of "
        "earlier micro-batches are lost. Return the gradient from the backward, and let autograd accumulate it.",
        site=writers[0].place.site if writers else None,
        names=real_gradients.names(changes),
        phase="backward",
        source=nodes.as_source(writers[0].defined_at) if writers else None,
        evidence=changes[0].evidence() | (node_evidence(writers) if writers else {}),
    )
