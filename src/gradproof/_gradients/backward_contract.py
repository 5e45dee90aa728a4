"""What autograd asks of every backward, and one plain run does not show.

Each custom backward is fed the same gradient packed, strided, expanded and a second time. It must answer alike, and
leave alone the memory that it was given. It must also be linear where backwards tend to take a shortcut.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradproof import _torch
from gradproof._gradients import demands, nodes, trial_gradients
from gradproof._gradients.real_backward import (
    ChangeLayout,
    ChangeValues,
    FreshForward,
    Gradients,
    ObservedBackward,
)
from gradproof._numerics import measures
from gradproof._numerics.tolerances import gradients as tolerances
from gradproof._report import Finding, Kind, ReportBuilder
from gradproof._run import user_code
from gradproof._run.frames import Line
from gradproof._run.subject import Subject
from gradproof._shadow.evidence import node_evidence
from gradproof._shadow.recording import Leaf, Recording
from gradproof._shadow.tape import Node

_OUTPUTS_LEFT_OUT = 4
"""How many of a node's outputs are tried as unused."""


@dataclass(frozen=True)
class ContractResult:
    """What the later stages must know of the findings here.

    Attributes:
        broken: Some backward needs a packed copy of its gradient, if its formula is to be judged.
        spoils_saved_values: Some backward writes into values of the forward.
    """

    broken: bool = False
    spoils_saved_values: bool = False


@dataclass(frozen=True)
class _Breach:
    """A demand that one node does not meet. `wrong_inputs` is empty for a write, which may harm any of them."""

    demand: demands.Demand
    wrong_inputs: list[int] = field(default_factory=list)
    element: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class _Shortcut:
    """Gradients for which a backward may have a branch. Its result must be `factor` times that for ordinary ones."""

    demand: demands.Demand
    special: ChangeValues
    ordinary: ChangeValues
    factor: float = 1.0


def check(subject: Subject, recording: Recording, builder: ReportBuilder) -> ContractResult:
    """Report each backward that overwrites memory, or whose answer depends on a layout or on an earlier run."""
    custom_nodes = [node for node in recording.tape.nodes if node.custom]
    if not custom_nodes:
        return ContractResult()
    forward = FreshForward(subject)
    if not forward.has_nodes(custom_nodes):
        builder.note("Strided gradients and a second backward were not tried: the graph differs from run to run.")
        return ContractResult()

    plain = forward.backward()
    trials = _ContractTrials(subject, recording, plain, builder)
    results = [{number: _Breach(demands.no_write_into(what)) for number, what in plain.overwrote.items()}]
    if not plain.spoiled_saved_values:  # or else every node that saved them would seem unrepeatable
        results.append(trials.second_run(forward))
    if not any(results) and trials.has_run_twice:
        trials.reuse(forward)
    del forward  # hold only one graph at a time
    results += [trials.strided(), trials.expanded()]

    groups = _first_breaches(results, custom_nodes)
    builder.findings += [trials.finding(group, breach) for breach, group in groups]
    return ContractResult(bool(groups), plain.spoiled_saved_values)


def check_shortcuts(subject: Subject, recording: Recording, sound: list[Node], builder: ReportBuilder) -> None:
    """Try the gradients for which backwards have branches of their own: exactly 1, and none for an unused output.

    Only `sound` nodes are judged, since a surrogate or a wrong formula need not be linear.
    """
    shortcuts = _shortcuts_for(sound)
    if not shortcuts:
        return
    custom_nodes = [node for node in recording.tape.nodes if node.custom]
    forward = FreshForward(subject)
    if not forward.has_nodes(custom_nodes):
        return
    trials = _ContractTrials(subject, recording, forward.backward(), builder)
    reported = set()
    for shortcut in shortcuts:
        for number, breach in trials.shortcut(shortcut).items():
            node = custom_nodes[number]
            if node in sound and nodes.backward_code(node) not in reported:
                reported.add(nodes.backward_code(node))
                builder.findings.append(trials.finding([node], breach))


def spoiled_by(
    subject: Subject, recording: Recording, second_forward: Callable[[], None], builder: ReportBuilder
) -> list[tuple[Node, Finding]]:
    """Each backward that answers differently once `second_forward` has run after its own forward."""
    custom_nodes = [node for node in recording.tape.nodes if node.custom]
    forward = FreshForward(subject)
    if not custom_nodes or not forward.has_nodes(custom_nodes):
        return []
    trials = _ContractTrials(subject, recording, forward.backward(), builder)
    groups = _first_breaches([trials.after(second_forward)], custom_nodes)
    return [(group[0], trials.finding(group, breach)) for breach, group in groups]


def _first_breaches(results: list[dict[int, _Breach]], custom_nodes: list[Node]) -> list[tuple[_Breach, list[Node]]]:
    """Each node's first breach, in the order of the backward, with the nodes that share its code and its kind."""
    first: dict[int, _Breach] = {}
    for breaches in results:
        first = breaches | first
    groups: dict[tuple[nodes.BackwardCode, Kind], tuple[_Breach, list[Node]]] = {}
    for number in sorted(first, reverse=True):
        node = custom_nodes[number]
        _, group = groups.setdefault((nodes.backward_code(node), first[number].demand.kind), (first[number], []))
        group.append(node)
    return list(groups.values())


def _shortcuts_for(sound: list[Node]) -> list[_Shortcut]:
    shortcuts = []
    if any(math.prod(mark.ref.shape) == 1 for node in sound for mark in node.grad_outputs.values()):
        demand = demands.right_when("is exactly 1, as in loss.backward()")
        shortcuts.append(
            _Shortcut(
                demand,
                partial(trial_gradients.with_scalars_at, 1),
                partial(trial_gradients.with_scalars_at, 2),
                factor=0.5,
            )
        )
    most_outputs = max((len(node.grad_outputs) for node in sound if node.custom), default=0)
    if most_outputs > 1:
        for index in range(min(most_outputs, _OUTPUTS_LEFT_OUT)):
            demand = demands.right_when(f"is missing for output {index}, as it is when that output is not used")
            missing = partial(trial_gradients.without_output, index, as_zeros=False)
            shortcuts.append(_Shortcut(demand, missing, partial(trial_gradients.without_output, index, as_zeros=True)))
    return shortcuts


class _ContractTrials:
    """Pairs of backwards that must agree, in which each node gets the gradients that it got in a `plain` one.

    Each trial returns the breaches by node number.
    """

    def __init__(self, subject: Subject, recording: Recording, plain: ObservedBackward, builder: ReportBuilder) -> None:
        self._subject = subject
        self._recording = recording
        self._plain = plain
        self._builder = builder
        self._reusable: FreshForward | None = None
        self.has_run_twice = False
        self._limit = tolerances.rounding_limit(measures.eps(recording.lowest_dtype))

    def second_run(self, forward: FreshForward) -> dict[int, _Breach]:
        """Run again the backward of the forward that gave the plain one."""

        def run() -> tuple[ObservedBackward, ObservedBackward]:
            again = forward.backward(self._plain)
            self.has_run_twice = True
            return self._plain, again

        return self._compare(demands.SECOND_RUN, run)

    def reuse(self, forward: FreshForward) -> None:
        """Later trials need no forward of their own, since this one's backward repeats itself."""
        self._reusable = forward

    def after(self, second_forward: Callable[[], None]) -> dict[int, _Breach]:
        """Run another forward between a forward and its backward."""

        def run() -> tuple[ObservedBackward, ObservedBackward]:
            forward = FreshForward(self._subject)
            with _torch.eager():
                second_forward()
            return self._plain, forward.backward(self._plain)

        return self._compare(demands.SECOND_FORWARD, run)

    def strided(self) -> dict[int, _Breach]:
        """Feed the same values in another layout."""
        return self._compare(demands.STRIDED, lambda: (self._plain, self._backward(layout=trial_gradients.strided)))

    def expanded(self) -> dict[int, _Breach]:
        """Feed one value for all elements, once packed and once with strides of 0."""

        def run() -> tuple[ObservedBackward, ObservedBackward]:
            packed = self._backward(layout=lambda grad: trial_gradients.expanded(grad).contiguous())
            return packed, self._backward(layout=trial_gradients.expanded)

        return self._compare(demands.EXPANDED, run)

    def shortcut(self, shortcut: _Shortcut) -> dict[int, _Breach]:
        """Feed the special values of a shortcut, and the ordinary ones."""

        def run() -> tuple[ObservedBackward, ObservedBackward]:
            special = self._backward(values=shortcut.special)
            ordinary = self._backward(values=shortcut.ordinary)
            for number, grads in ordinary.returned.items():
                ordinary.returned[number] = [None if grad is None else grad * shortcut.factor for grad in grads]
            return ordinary, special

        return self._compare(shortcut.demand, run)

    def finding(self, group: list[Node], breach: _Breach) -> Finding:
        """The finding for nodes that run the same code. `breach` is that of the first."""
        node = group[0]
        line = node.defined_at or node.place.line
        if breach.demand.kind is Kind.BACKWARD_OVERWRITES:
            leaves, evidence = self._harm_of_write(group)
            line = _overwriting_line(self._recording, node) or line
        else:
            leaves, evidence = self._harm_of_wrong_inputs(group, breach)
        return Finding(
            kind=breach.demand.kind,
            message=f"{node.name} {breach.demand.failure}.",
            site=node.place.site,
            names=tuple(leaf.name for leaf in leaves),
            phase="backward",
            source=nodes.as_source(line),
            evidence=evidence | node_evidence(group),
        )

    def _backward(self, layout: ChangeLayout = torch.clone, values: ChangeValues = list) -> ObservedBackward:
        reusable, self._reusable = self._reusable, None  # a backward that raises or writes may have spoiled it
        observed = (reusable or FreshForward(self._subject)).backward(self._plain, layout, values)
        self._reusable = None if observed.overwrote else reusable
        return observed

    def _compare(
        self, demand: demands.Demand, run: Callable[[], tuple[ObservedBackward, ObservedBackward]]
    ) -> dict[int, _Breach]:
        """`run` gives the backward that is expected, and the one on trial."""
        try:
            expected, got = run()
        except user_code.SubjectError as error:
            self._builder.note(f"A custom backward {demand.refusal}: {error.brief}")
            return {}
        breaches = {}
        for number, right in expected.returned.items():
            wrong = self._wrong_gradients(got.returned.get(number, right), right, self._plain.returned[number])
            if wrong:
                first_pair = next(iter(wrong.values()))
                breaches[number] = _Breach(demand, list(wrong), measures.worst_element(*first_pair))
        return breaches

    def _wrong_gradients(
        self, returned: Gradients, right: Gradients, plain: Gradients
    ) -> dict[int, tuple[Tensor, Tensor]]:
        """For each input of one node whose gradient differs: what it got, and what it should have."""
        norms = [0.0 if grad is None else measures.norm(grad) for grad in plain]
        wrong = {}
        for index, (got, expected) in enumerate(zip(returned, right, strict=True)):
            if expected is None:
                continue
            if got is None:
                got = torch.zeros_like(expected)
            if self._differs(got, expected, tolerances.layout_floor(norms[index], max(norms))):
                wrong[index] = got, expected
        return wrong

    def _differs(self, got: Tensor, expected: Tensor, least_size: float = 0.0) -> bool:
        size = max(measures.norm(measures.finite(measures.dense(expected))), least_size)
        return measures.distance(got, expected) > self._limit * size

    def _harm_of_wrong_inputs(self, group: list[Node], breach: _Breach) -> tuple[list[Leaf], dict[str, Any]]:
        edges = [edge for node in group for index, edge in enumerate(node.inputs) if index in breach.wrong_inputs]
        leaves = self._recording.behind(edges)
        if edges[0] is None:
            return leaves, breach.element
        name = nodes.leaf_name_at(edges[0], leaves) or f"input {breach.wrong_inputs[0]} of {group[0].name}"
        return leaves, breach.element | {"tensor": name}

    def _harm_of_write(self, group: list[Node]) -> tuple[list[Leaf], dict[str, Any]]:
        """The leaves that a write harmed in the recording, where no node got a copy. Or else all that it might."""
        recording = self._recording
        harmed = []
        evidence: dict[str, Any] = {}
        for leaf, got, expected in zip(
            recording.leaves, recording.native.gradients, self._plain.leaf_gradients, strict=True
        ):
            if got is not None and expected is not None and self._differs(got, expected):
                harmed.append(leaf)
                evidence = evidence or {"tensor": leaf.name, **measures.worst_element(got, expected)}
        return harmed or recording.behind(edge for node in group for edge in node.inputs), evidence


def _overwriting_line(recording: Recording, node: Node) -> Line | None:
    borrowed = {mark.ref.buffer for mark in (*node.arguments, *node.outputs.values(), *node.grad_outputs.values())}
    for op in recording.tape.ops(node.backward):
        if any(ref.buffer in borrowed for ref in op.writes):
            return op.place.line
    return None
