"""Checks, in their own dtype, the kernels that the shadow had to cut out, and whole runs that it cannot follow."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from gradproof import _torch
from gradproof._gradients import diagnose, quadrature
from gradproof._gradients.quadrature import Kernel, Outcome
from gradproof._gradients.waivers import at
from gradproof._numerics import measures, patterns
from gradproof._report import Finding, Kind, ReportBuilder
from gradproof._run import user_code
from gradproof._run.subject import Results, Subject
from gradproof._shadow.recording import Recording
from gradproof._shadow.replay import overwrite
from gradproof._shadow.tape import Edge, Node, Recall, flatten, node_evidence, substitute

_ONE_BY_ONE = 4


def check_nodes(subject: Subject, recording: Recording, nodes: list[Node], builder: ReportBuilder) -> None:
    """Call each kernel again, on the inputs that it had in the run."""
    groups: dict[Any, list[Node]] = {}
    for node in reversed(nodes):
        groups.setdefault((node.name, node.defined_at), []).append(node)
    for group in groups.values():
        wrong: list[tuple[Node, Edge | None, Outcome]] = []
        outcomes, eps = [], 0.0
        for node in group:
            assert node.recall is not None
            kernel, edges = _kernel(subject, node, node.recall)
            eps = max(eps, kernel.eps)
            for number, edge in enumerate(edges):
                if kernel.inputs[number].numel() and kernel.cotangents:
                    outcome = quadrature.examine(kernel, [number], subject.generator)
                    outcomes.append(outcome)
                    wrong += [(node, edge, outcome)] * (outcome.element is not None)
        if wrong:
            builder.findings.append(_node_finding(subject, recording, wrong))
        elif outcomes:
            node = group[0]
            _conclude(f"{node.name} {at(node.place)} is opaque ({node.opaque})", outcomes, eps, builder)


def agrees_at_large(subject: Subject, node: Node, error: float) -> bool:
    """Whether large steps, fine enough to see a relative `error`, find the node's gradient right.

    A forward that bisects is a staircase: flat for a tiny step, though its backward is right for the limit.
    """
    if node.recall is None:
        return False
    kernel, _ = _kernel(subject, node, node.recall)
    outcomes = [quadrature.examine(kernel, [number], subject.generator) for number in range(len(kernel.inputs))]
    return all(outcome.element is None and outcome.resolution < error / 10 for outcome in outcomes)


def check_whole(subject: Subject, recording: Recording, why: str, builder: ReportBuilder) -> None:
    """Check the real run from end to end, with differences in its own dtype."""
    kernel = whole(subject, recording)
    numbers = [
        number for number, leaf in enumerate(recording.leaves) if leaf.tensor.numel() and not leaf.value.ref.overlaps()
    ]
    groups = [[number] for number in numbers] if len(numbers) <= _ONE_BY_ONE else [numbers]
    outcomes = [quadrature.examine(kernel, group, subject.generator) for group in groups]
    wrong = [outcome for outcome in outcomes if outcome.element is not None]
    if not wrong:
        _conclude(why, outcomes, kernel.eps, builder)
        return
    names = tuple(recording.leaves[(outcome.element or {})["number"]].name for outcome in wrong)
    cause = _cause(subject, wrong[0])
    write = next(iter(recording.tape.hidden_writes), None)
    nodes = [node for node in recording.tape.nodes if node.opaque and node.recall is None and node.custom]
    place = nodes[-1].place if nodes else write.place if write else None
    builder.findings.append(
        Finding(
            kind=Kind.WRONG_GRADIENT,
            message=f"The gradient of {names[0]} {cause}. {why}, so the run was checked as a whole.",
            site=place.site if place else None,
            names=names,
            phase="backward",
            source=str(place.line) if place and place.line else None,
            evidence=_evidence(names[0], wrong[0], cause) | (node_evidence(nodes[::-1]) if nodes else {}),
        )
    )


def whole(subject: Subject, recording: Recording) -> Kernel:
    """The subject as a kernel, whose inputs are changed in place under the guard."""
    subject.guard.reset()

    def run(values: dict[int, Tensor], cotangents: list[Tensor]) -> Results:
        def prepare() -> None:
            for number, value in values.items():
                overwrite(subject.leaves[number].data, value)

        return subject.seeded(cotangents).run(prepare)

    inputs = [leaf.detach().clone() for leaf in subject.leaves]
    return Kernel(inputs, subject.cotangents or [], run, measures.eps(recording.lowest_dtype))


def _kernel(subject: Subject, node: Node, again: Recall) -> tuple[Kernel, list[Edge | None]]:
    given = [tensor for tensor in flatten((again.args, again.kwargs)) if tensor.requires_grad]
    edges = dict(zip(map(id, given), [edge for edge in node.inputs if edge is not None], strict=False))
    inputs = list({id(tensor): tensor for tensor in given if _torch.is_dense(tensor)}.values())

    def forward(values: dict[int, Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        leaves = {
            id(tensor): (tensor.detach().clone().copy_(values[n]) if n in values else tensor.detach()).requires_grad_()
            for n, tensor in enumerate(inputs)
        }
        args, kwargs = substitute((again.args, again.kwargs), Tensor, lambda t: leaves.get(id(t), t).clone())
        subject.guard.reseed()
        with torch.autocast(*again.autocast) if again.autocast else nullcontext():
            result = user_code.forward(again.function, args, kwargs)
        return [output for output in flatten(result) if output.requires_grad], list(leaves.values())

    def run(values: dict[int, Tensor], cotangents: list[Tensor]) -> Results:
        outputs, leaves = forward(values)
        results = [output.detach().clone() for output in outputs]
        if [output.shape for output in outputs] != [seed.shape for seed in cotangents]:
            return Results(results, [])
        return Results(results, user_code.backward(outputs, [seed.clone() for seed in cotangents], leaves))

    outputs = [output.detach() for output in forward({})[0]]
    cotangents = []
    for number, output in zip(sorted(node.outputs) + [-1] * len(outputs), outputs, strict=False):
        got = node.grad_outputs[number].native if number in node.grad_outputs else None
        if got is None:  # an output that the run never used may have no backward at all
            cotangents.append(torch.zeros_like(output))
        else:
            seed = (
                measures.dense(got).to(output.device)
                if subject.one_row
                else measures.random_signs(output, subject.generator)
            )
            cotangents.append(torch.where(output.isfinite(), seed, 0).contiguous())
    dtypes = [tensor.dtype for tensor in inputs + outputs] + ([again.autocast[1]] if again.autocast else [])
    return Kernel(inputs, cotangents, run, max(map(measures.eps, dtypes))), [edges.get(id(tensor)) for tensor in inputs]


def _conclude(why: str, outcomes: list[Outcome], eps: float, builder: ReportBuilder) -> None:
    coarse, uniform = max(o.resolution for o in outcomes), max(o.uniform for o in outcomes)
    if uniform > (0.05 if eps < 1e-6 else 0.25):
        builder.doubt(f"{why}, and differences in its own dtype are too noisy to judge it. Try a wider dtype.")
        return
    builder.compared(max(min(coarse, 1.0), 1e-7))
    builder.note(
        f"{why}, so it was checked in its own dtype. That sees a wrong scale from {max(uniform, 1e-7):.0e}, and "
        f"any other error from {max(min(coarse, 1.0), 1e-7):.0e} of the whole gradient."
    )


def _cause(subject: Subject, outcome: Outcome) -> str:
    element = outcome.element or {}
    if outcome.ratio:
        return patterns.scaled(
            outcome.ratio, [(name, tuple(tensor.shape)) for name, tensor in subject.arguments]
        ).describe()
    return "is wrong" if element["got"] else "is zero where the result does change with the input"


def _evidence(tensor: str, outcome: Outcome, cause: str) -> dict[str, Any]:
    element = {key: value for key, value in (outcome.element or {}).items() if key != "number"}
    return {"tensor": tensor, **element, "cause": cause}


def _node_finding(subject: Subject, recording: Recording, wrong: list[tuple[Node, Edge | None, Outcome]]) -> Finding:
    node, edge, outcome = wrong[0]
    leaves = recording.behind(edge for _, edge, _ in wrong)
    direct = [leaf.name for leaf in leaves if edge is not None and leaf.node is edge.node]
    cause, line = _cause(subject, outcome), diagnose.source_of(recording.tape, node, edge)
    tensor = direct[0] if direct else f"input {(outcome.element or {})['number']} of {node.name}"
    return Finding(
        kind=Kind.WRONG_GRADIENT,
        message=f"The gradient that {node.name} returns for {tensor if direct else 'its input'} {cause}.",
        site=node.place.site,
        names=tuple(leaf.name for leaf in leaves),
        phase="backward",
        source=str(line) if line else None,
        evidence=_evidence(tensor, outcome, cause) | node_evidence([each for each, _, _ in wrong]),
    )
