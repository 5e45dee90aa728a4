"""Turns the places that break the balance into findings: which tensors, which element, and why."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradproof import _torch
from gradproof._gradients import directions, verdict
from gradproof._gradients.localize import Suspect
from gradproof._gradients.shadow import Direction, Shadow, Source
from gradproof._gradients.step_search import Probe
from gradproof._numerics import measures, patterns
from gradproof._report import Finding, Kind
from gradproof._report.words import percent
from gradproof._run.frames import Line
from gradproof._shadow.adjoint import Adjoint
from gradproof._shadow.float64_ops import NoFloat64Error
from gradproof._shadow.recording import upstream
from gradproof._shadow.replay import Watch, store
from gradproof._shadow.tape import Edge, Load, Mark, Node, Tape, node_evidence

_PROBED_ONE_BY_ONE = 8
_STALE = "stale"


@dataclass
class _Local:
    """What a custom backward returned for one input, and what it should have."""

    edge: Edge
    got: Tensor
    expected: Tensor


def source_of(tape: Tape, node: Node, edge: Edge | None = None) -> Line | None:
    """The line that computes a node's gradient (for `edge`), or else the line that calls its operator."""
    if not node.custom:
        return node.place.line
    results = [mark.ref.buffer for i, mark in node.grad_inputs.items() if edge is None or node.inputs[i] == edge]
    cast = None
    for op in reversed(tape.ops(node.backward)):
        if op.place.line != node.place.line and any(ref.buffer in results for ref in op.results):
            if _torch.schema(op.func).name not in _torch.COPIES or not op.reads[0].buffer.live:
                return op.place.line
            results, cast = [op.reads[0].buffer], cast or op.place.line  # a last cast is not where the formula is
    return cast or node.defined_at or node.place.line


def iterates(tape: Tape, node: Node) -> bool:
    """Whether a custom forward loops and compares values, as a solver or a search does."""
    ops = tape.ops(node.forward)
    compares = Counter(op.place.line for op in ops if any(ref.dtype == torch.bool for ref in op.results))
    return max(compares.values(), default=0) > 4


def findings(
    shadow: Shadow, decided: verdict.Verdict, suspects: list[Suspect], shapes: patterns.Shapes
) -> list[Finding]:
    """One finding for each faulty piece of code, however many times it runs."""
    probe, tape = decided.probe, shadow.tape
    expected = verdict.reference(shadow, probe.point)
    wrong = verdict.mismatches(shadow, probe.point, expected)
    local = _local(shadow, probe, [s.node for s in suspects if s.node.custom and s.node.forward and s.edge is None])
    groups: dict[Any, list[Suspect]] = {}
    for suspect in suspects:
        node = suspect.node
        key: Any = node.name, node.defined_at or node.place.line
        if suspect.edge is not None:
            key = _hook_line(tape, suspect)
        elif node in local:  # one piece of code may be wrong in two ways
            cause = patterns.find(local[node][0].got, local[node][0].expected, ()).describe()
            key = *key, cause if "times too" in cause else None
        elif not node.custom and any(source.node in upstream(node.inputs) for source in wrong):
            key = _STALE  # torch's formula is right when it is applied afresh
        groups.setdefault(key, []).append(suspect)

    found = []
    for key, group in (groups or {None: []}).items():
        first = group[0] if group else None
        parts = local.get(first.node, []) if first and first.edge is None else []
        edges = [part.edge for part in parts] + [edge for s in group[bool(parts) :] for edge in s.inputs]
        reached = upstream(edges) if group else {source.node for source in shadow.sources}
        candidates = [source for source in shadow.sources if source.node in reached]
        guilty = [source for source in candidates if source in wrong]
        if guilty:
            chosen = _closest(guilty, parts, probe, expected)
            got = probe.point.gradient(chosen)
            got = torch.zeros_like(expected[chosen]) if got is None else got
            evidence = {"tensor": chosen.name, **measures.worst_element(got, expected[chosen])}
            pair = (parts[0].got, parts[0].expected) if parts else (got, expected[chosen])
            cause = patterns.find(*pair, [*shapes, *_shapes(first)], _indices(first)).describe()
            cause = _missing_conjugate(shadow, first, parts, cause)
        else:
            guilty, evidence = _by_halving(shadow, probe, candidates or shadow.sources)
            cause = _cause_of_element(evidence, [*shapes, *_shapes(first)])
        names = _leaf_names(shadow, guilty)
        if first is not None and not first.node.leaf:
            evidence |= node_evidence([suspect.node for suspect in group])
        line = _line(tape, first, parts[0].edge if parts else None)
        message = _message(first, cause, names, parts, decided)
        if key == _STALE and first is not None:
            message, line = _stale(tape, first.node)
        elif len(group) > 1:
            message += f" It runs {len(group)} times, and the element shown has the effect of them all."
        elif first is not None and first.share < 1e-3 and iterates(tape, first.node):
            message += f" The error is about {first.share:.0e}, which may be the tolerance of the forward's solver."
        found.append(
            Finding(
                kind=Kind.WRONG_GRADIENT,
                message=message,
                site=_site(shadow, first),
                names=names,
                phase="backward",
                source=str(line) if line else None,
                evidence=evidence | {"cause": cause},
            )
        )
    return found


def _message(
    suspect: Suspect | None, cause: str, names: tuple[str, ...], parts: list[_Local], decided: verdict.Verdict
) -> str:
    tail = "; it is right beside these inputs, so look at exact zeros and ties" if decided.only_at_point else ""
    if suspect is None:
        return f"The gradient {cause}{tail}."
    node = suspect.node
    if suspect.edge is not None:
        into = names[0] if node.leaf and names else node.name
        return f"A hook changes the gradient on its way into {into}, so that it {cause}{tail}."
    if not node.custom:
        return f"The gradient through torch's own {node.name} {cause}{tail}."
    inputs = [edge for edge in node.inputs if edge is not None]
    which = f" for its input {node.inputs.index(parts[0].edge)}" if parts and len(inputs) > 1 else ""
    return f"The gradient that {node.name} returns{which} {cause}{tail}."


def _site(shadow: Shadow, suspect: Suspect | None) -> str | None:
    """A hook on a leaf counts as being where the leaf is first used."""
    if suspect is None or not suspect.node.leaf:
        return None if suspect is None else suspect.node.place.site
    users = (node for node in shadow.tape.nodes if Edge(suspect.node, 0) in node.inputs)
    return next((node.place.site for node in users), None)


def _line(tape: Tape, suspect: Suspect | None, edge: Edge | None) -> Line | None:
    if suspect is None:
        return None
    return _hook_line(tape, suspect) if suspect.edge is not None else source_of(tape, suspect.node, edge)


def _hook_line(tape: Tape, suspect: Suspect) -> Line | None:
    """The line that made the gradient which arrived at a node."""
    arrived = [term.gradient for term in suspect.terms if term.sign < 0]
    for mark in arrived:
        for op in reversed(tape.ops(range(tape.forward_end, mark.position))):
            if any(ref.buffer is mark.ref.buffer for ref in op.results):
                return op.place.line
    return suspect.node.place.line


def _stale(tape: Tape, node: Node) -> tuple[str, Line | None]:
    """Why one of torch's nodes read other values in the backward than the forward had."""
    redrawn = _redrawn(tape)
    if redrawn is not None:
        return (
            "The gradient is wrong because checkpointing computes this part again with other random numbers. Keep "
            "preserve_rng_state=True, and draw from torch's global generator."
        ), redrawn.place.line
    saved = {ref.buffer for op in tape.ops(node.backward) for ref in op.reads}
    since = range(max((mark.position for mark in node.outputs.values()), default=0), node.backward.start)
    writers = [op for op in tape.ops(since) if any(ref.buffer in saved for ref in op.writes)]
    return (
        f"The gradient is wrong because a tensor that {node.name} saved has changed by the time of the backward. Look "
        "for a write through .data, for saved_tensors_hooks, or for state that changes a checkpoint's second run."
    ), (writers[0] if writers else node).place.line


def _redrawn(tape: Tape) -> Load | None:
    """A random draw of the forward that came out differently when the backward repeated its line."""
    draws: dict[tuple[Line | None, tuple[int, ...]], list[Load]] = {}
    for entry in tape.entries:
        if isinstance(entry, Load):
            key = entry.place.line, entry.ref.shape
            if entry.position < tape.forward_end:
                draws.setdefault(key, []).append(entry)
            elif key in draws and not any(torch.equal(entry.data, other.data) for other in draws[key]):
                return entry
    return None


def _closest(guilty: list[Source], parts: list[_Local], probe: Probe, expected: dict[Source, Tensor]) -> Source:
    """The tensor that shows the fault most plainly: the node's own input, or the one that is furthest off."""

    def error(source: Source) -> float:
        got = probe.point.gradient(source)
        apart = measures.norm(expected[source]) if got is None else measures.distance(got, expected[source])
        return apart / (measures.norm(expected[source]) or apart)

    direct = [source for source in guilty for part in parts if part.edge.node is source.node]
    return direct[0] if direct else max(guilty, key=lambda source: (source.node.leaf, error(source)))


def _leaf_names(shadow: Shadow, guilty: list[Source]) -> tuple[str, ...]:
    """A node that was cut out hands a wrong gradient on to the leaves behind it."""
    nodes = {source.node for source in guilty}
    nodes |= upstream(edge for source in guilty for edge in source.node.inputs)
    return tuple(leaf.name for leaf in shadow.recording.leaves if leaf.node in nodes)


def _shapes(suspect: Suspect | None) -> patterns.Shapes:
    if suspect is None:
        return []
    values = [edge.value for edge in suspect.inputs if edge is not None and edge.value is not None]
    return [("its input", value.ref.shape) for value in values]


def _indices(suspect: Suspect | None) -> list[Tensor]:
    again = suspect.node.recall if suspect else None
    tensors = [arg for arg in again.args if isinstance(arg, Tensor)] if again else []
    return [tensor for tensor in tensors if tensor.dtype in (torch.int32, torch.int64) and _torch.is_dense(tensor)]


def _missing_conjugate(shadow: Shadow, suspect: Suspect | None, parts: list[_Local], cause: str) -> str:
    if suspect is None or not parts or not parts[0].got.is_complex() or not cause.startswith("is off by"):
        return cause
    ops = shadow.tape.ops(suspect.node.backward)
    conjugates = any(ref.conj for op in ops for ref in op.reads) or any("conj" in str(op.func) for op in ops)
    return cause if conjugates else f"{cause}; a complex backward needs conjugates, and this one takes none"


def _local(shadow: Shadow, probe: Probe, nodes: list[Node]) -> dict[Node, list[_Local]]:
    """For each custom node, the inputs whose gradient is wrong, given the gradient that it got."""
    if not nodes:
        return {}
    seen: dict[Mark, Tensor] = {}
    marks = [mark for node in nodes for mark in (*node.grad_outputs.values(), *node.grad_inputs.values())]
    watch: Watch = defaultdict(list, {mark: [partial(store, seen, mark)] for mark in marks})
    adjoint = shadow.replay(probe.point, {}, 0.0, watch, partial(Adjoint, spans=[node.forward for node in nodes]))
    result: dict[Node, list[_Local]] = {}
    try:
        adjoint.run()
        for node in nodes:
            cotangents = [(node.outputs[n], seen[mark]) for n, mark in node.grad_outputs.items() if n in node.outputs]
            wanted = {edge: edge.value.ref for edge in node.inputs if edge is not None and edge.value is not None}
            for edge, expected in adjoint.sweep(node.forward, cotangents, (), wanted).items():
                returned = [seen[mark] for index, mark in node.grad_inputs.items() if node.inputs[index] == edge]
                got = sum(returned, torch.zeros_like(expected))
                if not wanted[edge].overlaps() and measures.peak(verdict.excess(got, expected, verdict.CONSTANTS)) > 1:
                    result.setdefault(node, []).append(_Local(edge, got, expected))
    except NoFloat64Error:
        return {}
    return result


def _by_halving(shadow: Shadow, probe: Probe, sources: list[Source]) -> tuple[list[Source], dict[str, Any]]:
    """Find wrong tensors, and a wrong element, with finite differences alone."""
    point, step = probe.point, probe.best.step

    def gap(direction: Direction) -> float:
        return shadow.measure(point, direction, step, shadow.predict(point.gradient, direction)).gap

    moved = [source for source in sources if source in probe.direction] or list(probe.direction)
    while len(moved) > _PROBED_ONE_BY_ONE:
        halves = moved[: len(moved) // 2], moved[len(moved) // 2 :]
        moved = max(halves, key=lambda half: abs(gap({source: probe.direction[source] for source in half})))
    gaps = {source: gap({source: probe.direction[source]}) for source in moved}
    worst = max(gaps, key=lambda source: abs(gaps[source]))
    guilty = [source for source in moved if source is worst or abs(gaps[source]) > probe.threshold()]

    pattern, factor = probe.direction[worst]
    low, high, inside = 0, pattern.numel(), gaps[worst]
    while high - low > 1:
        middle = (low + high) // 2
        part = pattern.new_zeros(pattern.numel())
        part[low:middle] = pattern.reshape(-1)[low:middle]
        left = gap({worst: (part.view(pattern.shape), factor)})
        low, high, inside = (low, middle, left) if abs(left) >= abs(inside - left) else (middle, high, inside - left)
    index = measures.unravel(low, pattern.shape)
    expected: Any = 0.0
    for unit in (1, 1j) if pattern.is_complex() else (1,):
        direction = directions.element(shadow, point, worst, index, unit)
        expected += unit * shadow.measure(point, direction, step, 0.0).expected / direction[worst][1]
    gradient = point.gradient(worst)
    got = 0.0 if gradient is None else gradient[index].item()
    return guilty, {"tensor": worst.name, "index": list(index), "got": got, "expected": expected}


def _cause_of_element(evidence: dict[str, Any], shapes: patterns.Shapes) -> str:
    got, expected = evidence["got"], evidence["expected"]
    if abs(got) <= 1e-6 * abs(expected):
        return "is zero in places where the result does change with the input"
    if abs(expected) <= 1e-6 * abs(got):
        return "is not zero in places where the result does not change with the input"
    ratio = complex(got / expected)
    words = patterns.scaled(ratio.real, shapes).describe() if ratio.real and abs(ratio.imag) < 1e-6 else ""
    return words if ";" in words else f"is off by {percent(abs(ratio - 1))} in the element shown"
