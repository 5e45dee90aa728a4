"""Habits of real kernels that one plain backward does not show.

Each custom backward is fed the same gradient packed, strided, expanded and a second time, and must answer alike and
leave alone what it was given.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradproof import _torch
from gradproof._gradients.accuracy import HARMLESS
from gradproof._numerics import measures
from gradproof._report import Finding, Kind, ReportBuilder
from gradproof._run import memory, user_code
from gradproof._run.subject import Subject
from gradproof._shadow import graph
from gradproof._shadow.recording import Recording
from gradproof._shadow.tape import Node, flatten, node_evidence

_OUTPUTS_TRIED = 4

Grads = Sequence[Tensor | None]
Layout = Callable[[Tensor], Tensor]
Values = Callable[[Grads], Grads]


@dataclass
class _Pass:
    """What each custom node got and returned in one backward, by its number in the forward."""

    incoming: dict[int, Grads] = field(default_factory=dict)
    returned: dict[int, Grads] = field(default_factory=dict)
    overwrote: dict[int, str] = field(default_factory=dict)
    gradients: Grads = ()


class _GivenMemory(_torch.FunctionListener):
    """The memory of each Function's inputs and outputs, which its backward must leave alone."""

    def __init__(self) -> None:
        self._storages: dict[Any, list[tuple[str, _torch.StorageWeakRef]]] = {}

    def inline_checkpoint(self) -> bool:
        return True  # as in the recording, so that both graphs have the same nodes

    @contextmanager
    def around_forward(self, call: _torch.FunctionCall) -> Iterator[None]:
        yield
        if call.makes_node:
            tensors = [("its input", tensor) for tensor in flatten(call.args) if tensor.requires_grad]
            tensors += [("its output", tensor) for tensor in call.outputs.values()]
            self._storages[call.node] = [
                (what, _torch.StorageWeakRef(tensor.untyped_storage()))
                for what, tensor in tensors
                if _torch.is_dense(tensor)
            ]

    def of(self, node: Any) -> list[tuple[str, torch.UntypedStorage]]:
        """The storages that still live, each with words for it."""
        return [(what, storage) for what, weak in self._storages.get(node, ()) if (storage := _torch.revive(weak))]


class _Graph:
    """A fresh real forward, whose backward can be run with chosen gradients at the custom nodes."""

    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        subject.guard.reset()
        first = _torch.last_node_number() + 1
        self._given = _GivenMemory()
        with _torch.eager(), _torch.FUNCTIONS.installed_if_working(self._given):
            self._outputs = subject.forward()
        self.nodes = [node for node in graph.reachable(self._outputs, first) if _torch.is_custom(node)]

    def backward(self, like: _Pass | None = None, layout: Layout = torch.clone, values: Values = list) -> _Pass:
        """One backward. With `like`, every node gets the values that it got there, so none inherits a fault."""
        result, prints = _Pass(), {}

        def before(number: int, grads: Grads) -> Grads:
            result.incoming[number] = like.incoming[number] if like else [graph.packed_copy(grad) for grad in grads]
            fed = tuple(
                layout(g) if g is not None and _torch.is_dense(g) else g for g in values(result.incoming[number])
            )
            watched = [
                ("its incoming gradient", g.untyped_storage()) for g in fed if g is not None and _torch.is_dense(g)
            ]
            watched += self._given.of(self.nodes[number])
            prints[number] = [(what, storage, memory.fingerprint(storage)) for what, storage in watched]
            return fed

        def after(number: int, grads: Grads, _: Grads) -> None:
            result.returned[number] = [None if grad is None else grad.detach().clone() for grad in grads]
            for what, storage, fingerprint in prints.pop(number):
                if memory.fingerprint(storage) != fingerprint:
                    result.overwrote[number] = what

        with ExitStack() as stack:
            stack.enter_context(_torch.eager())
            for number, node in enumerate(self.nodes):
                hooks = _torch.NodeHooks(node, partial(before, number), partial(after, number))
                stack.enter_context(_torch.NODE_HOOKS.installed(hooks))
            self._subject.guard.reseed()
            result.gradients = self._subject.backward(self._outputs, self._subject.cotangents_for(self._outputs), True)
        return result


def check(subject: Subject, recording: Recording, builder: ReportBuilder) -> dict[tuple[Any, ...], str]:
    """Add a finding for each bad habit. Returns what each faulty node overwrites, if anything, by `identity`."""
    nodes = [node for node in recording.tape.nodes if node.custom]
    if not nodes:
        return {}
    first = _Graph(subject)
    if [_torch.node_name(node) for node in first.nodes] != [node.name for node in nodes]:
        builder.note("Strided gradients and a second backward were not tried: the graph differs from run to run.")
        return {}
    share = max(HARMLESS, 4 * measures.eps(recording.lowest_dtype))
    plain = first.backward()
    faults: dict[int, tuple[Kind, str, dict[str, Any], list[int] | None]] = {}
    for number, what in plain.overwrote.items():
        text = (
            f"writes into {what}, which other parts of the graph, or a second backward, may still need. Write to a copy"
        )
        faults[number] = Kind.BACKWARD_OVERWRITES, text, {}, None

    def compare(make: Callable[[], tuple[_Pass, _Pass]], kind: Kind, trial: str, text: str) -> None:
        try:
            expected, got = make()
        except user_code.SubjectError as error:
            builder.note(f"A custom backward refuses {trial} with an error: {error.brief}")
            return
        for number, wrong, evidence in _differences(expected, got, plain, share):
            faults.setdefault(number, (kind, text, evidence, wrong))

    def again(used: _Graph) -> tuple[_Pass, _Pass]:
        return plain, used.backward(plain)

    if all(what == "its incoming gradient" for what in plain.overwrote.values()):
        text = "returns another gradient when it runs a second time on a retained graph. Leave what it saved unchanged"
        compare(partial(again, first), Kind.BACKWARD_NOT_REPEATABLE, "a second run", text)
    del first
    text = "returns another gradient when grad_output is {}, as it is after {}. Call .contiguous() on it first"
    compare(
        lambda: (plain, _Graph(subject).backward(plain, _strided)),
        Kind.GRAD_OUTPUT_LAYOUT,
        "a strided grad_output",
        text.format("strided", "a transpose or a slice"),
    )
    compare(
        lambda: (
            _Graph(subject).backward(plain, lambda grad: _expanded(grad).contiguous()),
            _Graph(subject).backward(plain, _expanded),
        ),
        Kind.GRAD_OUTPUT_LAYOUT,
        "an expanded grad_output",
        text.format("expanded", "sum() or mean()"),
    )

    groups: dict[tuple[Any, ...], list[int]] = {}
    for number in sorted(faults, reverse=True):
        groups.setdefault((identity(nodes[number]), faults[number][0]), []).append(number)
    for numbers in groups.values():
        builder.findings.append(_finding(recording, [nodes[n] for n in numbers], faults[numbers[0]], plain, share))
    return {identity(nodes[number]): plain.overwrote.get(number, "") for number in faults}


def check_shortcuts(subject: Subject, recording: Recording, sound: list[Node], builder: ReportBuilder) -> None:
    """Try the gradients for which backwards have branches of their own: exactly 1, and none for an unused output.

    Only `sound` nodes are judged, since a surrogate or a wrong formula need not be linear.
    """
    nodes = [node for node in recording.tape.nodes if node.custom]
    most = max((len(node.grad_outputs) for node in sound if node.custom), default=0)
    trials: list[tuple[Values, Values, float, str]] = []
    if any(math.prod(mark.ref.shape) == 1 for node in sound for mark in node.grad_outputs.values()):
        trials.append((partial(_scalars_at, 1), partial(_scalars_at, 2), 0.5, "is exactly 1, as in loss.backward()"))
    for index in range(min(most, _OUTPUTS_TRIED) if most > 1 else 0):
        words = f"is missing for output {index}, as it is when that output is not used"
        trials.append((partial(_without, index, False), partial(_without, index, True), 1.0, words))
    first = _Graph(subject) if trials else None
    if first is None or [_torch.node_name(node) for node in first.nodes] != [node.name for node in nodes]:
        return
    plain, share, seen = first.backward(), max(HARMLESS, 4 * measures.eps(recording.lowest_dtype)), set()
    for special, ordinary, factor, words in trials:
        try:
            got, expected = (_Graph(subject).backward(plain, values=values) for values in (special, ordinary))
        except user_code.SubjectError as error:
            builder.note(f"A custom backward raises when grad_output {words}: {error.brief}")
            continue
        for number, grads in expected.returned.items():
            expected.returned[number] = [None if grad is None else grad * factor for grad in grads]
        for number, wrong, evidence in _differences(expected, got, plain, share):
            if nodes[number] in sound and identity(nodes[number]) not in seen:
                seen.add(identity(nodes[number]))
                fault = Kind.WRONG_GRADIENT, f"returns a wrong gradient when grad_output {words}", evidence, wrong
                builder.findings.append(_finding(recording, [nodes[number]], fault, plain, share))


def _scalars_at(value: int, grads: Grads) -> Grads:
    return [None if g is None else torch.full_like(g, value) if g.numel() == 1 else g * value for g in grads]


def _without(index: int, as_zeros: bool, grads: Grads) -> Grads:
    if sum(grad is not None for grad in grads) < 2:
        return grads
    return [g if i != index or g is None else torch.zeros_like(g) if as_zeros else None for i, g in enumerate(grads)]


def identity(node: Node) -> tuple[Any, ...]:
    """The same for all nodes that run the same backward, in any recording."""
    return node.name, node.defined_at


def _finding(
    recording: Recording,
    nodes: list[Node],
    fault: tuple[Kind, str, dict[str, Any], list[int] | None],
    plain: _Pass,
    share: float,
) -> Finding:
    (kind, text, evidence, wrong), node = fault, nodes[0]
    edges = [edge for each in nodes for i, edge in enumerate(each.inputs) if wrong is None or i in wrong]
    leaves, line = recording.behind(edges), node.defined_at or node.place.line
    if wrong and edges[0] is not None:
        direct = [leaf.name for leaf in leaves if leaf.node is edges[0].node]
        evidence = evidence | {"tensor": direct[0] if direct else f"input {wrong[0]} of {node.name}"}
    if kind == Kind.BACKWARD_OVERWRITES:
        line = _overwriting_line(recording, node) or line
        pairs = zip(recording.leaves, recording.native.gradients, plain.gradients, strict=True)
        harmed = [(leaf, a, b) for leaf, a, b in pairs if a is not None and b is not None and _apart(a, b, share)]
        if harmed:
            leaves = [leaf for leaf, _, _ in harmed]
            evidence = {"tensor": leaves[0].name, **measures.worst_element(*harmed[0][1:])}
    return Finding(
        kind=kind,
        message=f"{node.name} {text}.",
        site=node.place.site,
        names=tuple(leaf.name for leaf in leaves),
        phase="backward",
        source=str(line) if line else None,
        evidence=evidence | node_evidence(nodes),
    )


def _overwriting_line(recording: Recording, node: Node) -> Any:
    given = {mark.ref.buffer for mark in (*node.arguments, *node.outputs.values(), *node.grad_outputs.values())}
    ops = recording.tape.ops(node.backward)
    return next((op.place.line for op in ops if any(ref.buffer in given for ref in op.writes)), None)


def _apart(got: Tensor, expected: Tensor, share: float, floor: float = 0.0) -> bool:
    return measures.distance(got, expected) > share * max(
        measures.norm(measures.finite(measures.dense(expected))), floor
    )


def _differences(
    expected: _Pass, got: _Pass, plain: _Pass, share: float
) -> Iterator[tuple[int, list[int], dict[str, Any]]]:
    for number, right in expected.returned.items():
        # A constant grad_output may cancel to pure rounding, as in a softmax, so the plain pass sets the scale.
        sizes = [0.0 if grad is None else measures.norm(grad) for grad in plain.returned[number]]
        floors = [max(size, 0.01 * max(sizes)) for size in sizes]
        pairs = {
            i: (torch.zeros_like(b) if a is None else a, b)
            for i, (a, b) in enumerate(zip(got.returned.get(number, right), right, strict=True))
            if b is not None
        }
        wrong = [i for i, (a, b) in pairs.items() if _apart(a, b, share, floors[i])]
        if wrong:
            yield number, wrong, measures.worst_element(*pairs[wrong[0]])


def _strided(grad: Tensor) -> Tensor:
    """The same values, with the dimensions reversed in memory, gaps between them, and an offset."""
    order = list(reversed(range(grad.ndim)))
    room = grad.new_zeros(2 * grad.numel() + 16)[16::2]
    return room.view([grad.shape[dim] for dim in order]).permute(order).copy_(grad)


def _expanded(grad: Tensor) -> Tensor:
    """One value at every index. The memory behind it is full size, so a kernel that ignores strides cannot crash."""
    room = grad.new_zeros(grad.numel() + 1)
    room[0] = grad.reshape(-1)[grad.reshape(-1).abs().argmax()] / 4 if grad.numel() else 0
    return room[0].expand(grad.shape)
