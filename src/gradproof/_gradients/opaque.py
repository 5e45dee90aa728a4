"""Checks, in their own dtype, the kernels that the shadow had to cut out, and whole runs that it cannot follow."""

from dataclasses import dataclass
from typing import Any

from gradproof._gradients import kernels, nodes, segment_search
from gradproof._gradients.quadrature import OpaqueKernel
from gradproof._gradients.segment_search import KernelFault, KernelResolution
from gradproof._gradients.waivers import describe_place
from gradproof._numerics import patterns
from gradproof._numerics.tolerances import gradients as tolerances
from gradproof._report import Finding, Kind, ReportBuilder
from gradproof._run.subject import Subject
from gradproof._shadow.evidence import node_evidence
from gradproof._shadow.recording import Recording
from gradproof._shadow.tape import Edge, Node, Place, Tape

_MOST_LEAVES_ONE_BY_ONE = 4


@dataclass(frozen=True)
class _NodeFault:
    """A fault of one node's kernel, and the edge that the wrong gradient takes."""

    node: Node
    edge: Edge | None
    fault: KernelFault


def check_nodes(
    subject: Subject, recording: Recording, opaque_nodes: list[Node], builder: ReportBuilder
) -> dict[Node, float]:
    """Call each kernel again, on the inputs that it had in the run. Returns the resolution of each node that held.

    All calls of one kernel are reported together.
    """
    groups: dict[nodes.BackwardCode, list[Node]] = {}
    for node in reversed(opaque_nodes):
        if node.recall is not None:
            groups.setdefault(nodes.backward_code(node), []).append(node)
    resolutions: dict[Node, float] = {}
    for group in groups.values():
        if resolution := _check_calls(subject, recording, group, builder):
            resolutions |= dict.fromkeys(group, resolution)
    return resolutions


def agrees_at_large_steps(subject: Subject, node: Node, error: float) -> bool:
    """Whether large steps, fine enough to see a relative `error`, find the node's gradient right.

    A forward that bisects is a staircase: flat for a tiny step, though its backward is right for the limit.
    """
    if node.recall is None:
        return False
    kernel = kernels.of_node(subject, node, node.recall)
    results = [segment_search.examine(kernel, [number], subject.generator) for number in range(len(kernel.inputs))]
    return all(
        isinstance(result, KernelResolution) and tolerances.would_see(result.any_error, error) for result in results
    )


def check_whole(subject: Subject, recording: Recording, why: str, builder: ReportBuilder) -> float | None:
    """Check the real run from end to end, with differences in its own dtype. Returns the resolution if it holds.

    `why` says what made that necessary.
    """
    kernel = kernels.of_subject(subject, recording)
    results = [segment_search.examine(kernel, numbers, subject.generator) for numbers in _leaves_to_move(recording)]
    faults = [result for result in results if isinstance(result, KernelFault)]
    if faults:
        builder.findings.append(_whole_run_finding(subject, recording, faults, why))
        return None
    resolutions = [result for result in results if isinstance(result, KernelResolution)]
    return _report_no_fault(why, resolutions, kernel.eps, builder) if resolutions else None


def _check_calls(subject: Subject, recording: Recording, calls: list[Node], builder: ReportBuilder) -> float | None:
    """Check the nodes of one kernel, an input at a time. Returns the resolution if they hold."""
    faults = []
    resolutions = []
    eps = 0.0
    for node in calls:
        assert node.recall is not None
        kernel = kernels.of_node(subject, node, node.recall)
        edges = kernels.input_edges(node, node.recall, kernel)
        eps = max(eps, kernel.eps)
        for number in _inputs_to_move(kernel):
            result = segment_search.examine(kernel, [number], subject.generator)
            if isinstance(result, KernelFault):
                faults.append(_NodeFault(node, edges[number], result))
            else:
                resolutions.append(result)
    if faults:
        builder.findings.append(_node_finding(subject, recording, faults))
    elif resolutions:
        first = calls[0]
        why = f"{first.name} {describe_place(first.place)} is opaque ({first.opaque})"
        return _report_no_fault(why, resolutions, eps, builder)
    return None


def _inputs_to_move(kernel: OpaqueKernel) -> list[int]:
    if not kernel.cotangents:
        return []
    return [number for number, tensor in enumerate(kernel.inputs) if tensor.numel()]


def _leaves_to_move(recording: Recording) -> list[list[int]]:
    """The numbers of the leaves, in groups that move together. Each group costs dozens of whole runs."""
    numbers = [
        number for number, leaf in enumerate(recording.leaves) if leaf.tensor.numel() and not leaf.value.ref.overlaps()
    ]
    if len(numbers) > _MOST_LEAVES_ONE_BY_ONE:
        return [numbers]
    return [[number] for number in numbers]


def _report_no_fault(why: str, resolutions: list[KernelResolution], eps: float, builder: ReportBuilder) -> float | None:
    """Note and return the coarsest of the resolutions, or say that it is too coarse."""
    wrong_scale = max(resolution.wrong_scale for resolution in resolutions)
    if not tolerances.kernel_is_resolved(wrong_scale, eps):
        builder.doubt(f"{why}, and differences in its own dtype are too noisy to judge it. Try a wider dtype.")
        return None
    wrong_scale = max(wrong_scale, tolerances.FINEST_RESOLUTION)
    any_error = max(resolution.any_error for resolution in resolutions)
    any_error = max(min(any_error, 1.0), tolerances.FINEST_RESOLUTION)
    builder.note(
        f"{why}, so it was checked in its own dtype. That sees a wrong scale from {wrong_scale:.0e}, and "
        f"any other error from {any_error:.0e} of the whole gradient."
    )
    return min(any_error, tolerances.LOST_ERROR)  # a gradient that is lost has a wrong scale, which was seen


def _node_finding(subject: Subject, recording: Recording, faults: list[_NodeFault]) -> Finding:
    first = faults[0]
    node = first.node
    leaves = recording.behind(fault.edge for fault in faults)
    leaf_name = nodes.leaf_name_at(first.edge, leaves)
    tensor = leaf_name or f"input {first.fault.input_number} of {node.name}"
    cause = _describe(first.fault, subject)
    return Finding(
        kind=Kind.WRONG_GRADIENT,
        message=f"The gradient that {node.name} returns for {leaf_name or 'its input'} {cause}.",
        site=node.place.site,
        names=tuple(leaf.name for leaf in leaves),
        phase="backward",
        source=nodes.as_source(nodes.gradient_line(recording.tape, node, first.edge)),
        evidence=_evidence(tensor, first.fault, cause) | node_evidence([fault.node for fault in faults]),
    )


def _whole_run_finding(subject: Subject, recording: Recording, faults: list[KernelFault], why: str) -> Finding:
    names = tuple(recording.leaves[fault.input_number].name for fault in faults)
    cause = _describe(faults[0], subject)
    evidence = _evidence(names[0], faults[0], cause)
    uncallable = _uncallable_nodes(recording.tape)
    if uncallable:
        evidence |= node_evidence(uncallable)
    place = _likeliest_place(recording.tape, uncallable)
    return Finding(
        kind=Kind.WRONG_GRADIENT,
        message=f"The gradient of {names[0]} {cause}. {why}, so the run was checked as a whole.",
        site=place.site if place else None,
        names=names,
        phase="backward",
        source=nodes.as_source(place.line) if place else None,
        evidence=evidence,
    )


def _uncallable_nodes(tape: Tape) -> list[Node]:
    """The custom kernels that could not be checked by themselves, in the order of the backward."""
    return [node for node in reversed(tape.nodes) if node.custom and node.opaque and node.recall is None]


def _likeliest_place(tape: Tape, uncallable: list[Node]) -> Place | None:
    """The shadow found no fault, so it is most likely in the code that the shadow could not see."""
    if uncallable:
        return uncallable[0].place
    return tape.hidden_writes[0].place if tape.hidden_writes else None


def _describe(fault: KernelFault, subject: Subject) -> str:
    """Finish the sentence "The gradient ..."."""
    if fault.factor:
        shapes = [(name, tuple(tensor.shape)) for name, tensor in subject.arguments]
        return patterns.scaled(fault.factor, shapes).describe()
    return "is wrong" if fault.element.got else "is zero where the result does change with the input"


def _evidence(tensor: str, fault: KernelFault, cause: str) -> dict[str, Any]:
    return {"tensor": tensor, **fault.element.evidence(), "cause": cause}
