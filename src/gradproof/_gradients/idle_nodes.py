"""Checks the user's code that got only zeros as its gradient, as behind a mask, a closed gate or a dead ReLU.

Any backward turns zeros into zeros, so the run says nothing about it. A custom Function can be called again by itself,
with a random gradient. Torch's own nodes are taken on trust.
"""

import math
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch

from gradproof._gradients import coverage, nodes, stages
from gradproof._gradients.checked import CheckedRun
from gradproof._report import Finding, GradproofError, Kind, ReportBuilder
from gradproof._run.subject import Subject
from gradproof._shadow.evidence import node_evidence
from gradproof._shadow.tape import Node, Recall, Tape

_HOOK_IDLE = "A hook there gets only zeros at these inputs. Try inputs that send a gradient through it."
_NODE_IDLE = "A custom backward there gets only zeros at these inputs, and cannot be checked by itself. Try others."
_NODE_EMPTY = "A custom backward there gets only empty tensors. Try inputs that send some rows through it."


def check(subject: Subject, checked: CheckedRun, builder: ReportBuilder) -> None:
    """Check each idle custom node by itself, and leave open what cannot be."""
    tape = checked.recording.tape
    idle = [node for node in checked.idle_nodes if not checked.waivers.allows(node.place, node)]
    hooked = [node for node in idle if checked.recording.user_backward and _has_hook(tape, node)]
    builder.coverage.miss([coverage.of_site(node.place.site) for node in hooked], _HOOK_IDLE)

    custom = [node for node in idle if node.custom and not checked.waivers.covers(node)]
    with_values = {nodes.backward_code(node) for node in tape.nodes if node.custom and not _is_empty(node)}
    faulty: set[nodes.BackwardCode] = set()
    for node in custom:
        code = nodes.backward_code(node)
        if code not in with_values:  # one expert may get no token, as long as another does
            builder.coverage.miss([coverage.of_site(node.place.site)], _NODE_EMPTY)
        elif not _is_empty(node) and code not in faulty and _is_faulty_alone(subject, checked, node, builder):
            faulty.add(code)


def _is_empty(node: Node) -> bool:
    return not any(math.prod(mark.ref.shape) for mark in node.outputs.values())


def _has_hook(tape: Tape, node: Node) -> bool:
    """Whether a node's gradient was computed after the engine had turned to it, and before its backward began."""
    arrived = {mark.ref.buffer for mark in node.grad_outputs.values()}
    for position in reversed(range(tape.forward_end, node.backward.start)):
        for op in tape.ops([position]):
            if op.node is not node:
                return False
            if any(ref.buffer in arrived for ref in op.results):
                return True
    return False


def _is_faulty_alone(subject: Subject, checked: CheckedRun, node: Node, builder: ReportBuilder) -> bool:
    own = ReportBuilder()
    alone = None if node.recall is None else _check_call(subject, node, node.recall, own)
    # Its arguments may lie outside its domain just because they are masked.
    findings = [finding for finding in own.findings if finding.kind != Kind.NON_FINITE_VALUE]
    if findings:
        builder.findings.append(_in_the_model(findings[0], checked, node))
    elif alone is None:
        builder.coverage.miss([coverage.of_site(node.place.site)], _NODE_IDLE)
    else:
        builder.coverage.verify(coverage.sites_around(subject, [node]), alone.coarsest)
    return bool(findings)


def _check_call(subject: Subject, node: Node, recall: Recall, builder: ReportBuilder) -> CheckedRun | None:
    def call(*args: Any, **kwargs: Any) -> Any:
        with torch.autocast(*recall.autocast) if recall.autocast else nullcontext():
            return recall.function(*args, **kwargs)

    part = Subject(call, recall.args, recall.kwargs, subject.guard, subject.seed, within=(subject, node.place.site))
    called = subject.sites.called
    try:
        return stages.run(part, (), builder)
    except GradproofError:
        return None
    finally:
        subject.sites.called = called  # the report lists the sites of the whole run


def _in_the_model(finding: Finding, checked: CheckedRun, node: Node) -> Finding:
    return replace(
        finding,
        message=f"{finding.message} It gets only zeros at these inputs, so it was checked by itself.",
        site=node.place.site,
        names=tuple(leaf.name for leaf in checked.recording.behind(node.inputs)),
        evidence=finding.evidence | node_evidence([node]),
    )
