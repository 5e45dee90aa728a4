"""Finds code that is wrong only the first time that it runs, as an autotuner whose trial runs leave a trace.

The first recording is the first call. If it differs from the real run after it, and a second recording does not, then
the difference is not the recorder's doing.
"""

import torch
from torch import Tensor

from gradproof._gradients import nodes, real_gradients
from gradproof._numerics import measures
from gradproof._numerics.tolerances import gradients as tolerances
from gradproof._report import Finding, Kind
from gradproof._run.subject import Subject
from gradproof._shadow.recording import Recording
from gradproof._shadow.tape import Load, Mark, Node, Op, Place, Tape

_ADVICE = "Look for an autotuner that does not restore what its trial runs write, or a buffer that starts uncleared."


def finding(subject: Subject, first: Recording, second: Recording) -> Finding | None:
    """What differs between the first call and a later one, unless the first drew other random numbers."""
    if len(first.leaves) != len(second.leaves) or not _have_same_draws(first.tape, second.tape):
        return None
    eps = measures.eps(first.lowest_dtype)
    for name, got, expected in zip(subject.output_names, first.native.outputs, second.native.outputs, strict=False):
        if tolerances.outputs_differ(measures.distance(got, expected), measures.norm(measures.finite(expected)), eps):
            evidence = {"tensor": name, **measures.worst_element(got, expected)} if got.shape == expected.shape else {}
            return _finding(f"another {name}", (), evidence, first, second, in_backward=False)
    if changes := real_gradients.changed(first, first.native.gradients, second.native.gradients):
        what = f"another gradient of {changes[0].leaf.name}"
        return _finding(what, real_gradients.names(changes), changes[0].evidence(), first, second, in_backward=True)
    return None


def _finding(
    what: str,
    names: tuple[str, ...],
    evidence: dict[str, object],
    first: Recording,
    second: Recording,
    *,
    in_backward: bool,
) -> Finding:
    place = _parting_place(first.tape, second.tape) or _parting_node(first.tape, second.tape)
    return Finding(
        kind=Kind.NOT_REPEATABLE,
        message=f"The first call gives {what} than later calls on the same inputs do. {_ADVICE}",
        site=place.site if place else None,
        names=names,
        phase="backward" if in_backward else "forward",
        source=nodes.as_source(place.line) if place else None,
        evidence=evidence,
    )


def _have_same_draws(first: Tape, second: Tape) -> bool:
    """A first call may draw a fixed table once, which shifts all later draws."""
    draws = [[each.data for each in tape.entries if isinstance(each, Load) and each.random] for tape in (first, second)]
    return len(draws[0]) == len(draws[1]) and all(map(torch.equal, *draws))


def _parting_place(first: Tape, second: Tape) -> Place | None:
    """Where the two runs first run another operator, or opaque code writes other values."""
    steps = [[entry for entry in tape.entries if not isinstance(entry, Mark)] for tape in (first, second)]
    return next((one.place for one, other in zip(*steps, strict=False) if not _is_same_step(one, other)), None)


def _is_same_step(one: Op | Load, other: Op | Load) -> bool:
    if isinstance(one, Load) and isinstance(other, Load):
        return not measures.distance(one.data, other.data)
    if isinstance(one, Op) and isinstance(other, Op):
        return one.func == other.func and one.place == other.place and _numbers(one) == _numbers(other)
    return False


def _numbers(op: Op) -> list[object]:
    return [arg for arg in op.args if isinstance(arg, int | float)]


def _parting_node(first: Tape, second: Tape) -> Place | None:
    """The first custom node whose results are others although no operator shows it, as when NumPy computes them."""
    pairs = [(one, other) for one, other in zip(first.nodes, second.nodes, strict=False) if one.custom]
    results = [(one, _outputs(one), _outputs(other)) for one, other in pairs]
    results += [(one, _gradients(one), _gradients(other)) for one, other in reversed(pairs)]
    return next((node.place for node, ours, theirs in results if any(map(measures.distance, ours, theirs))), None)


def _outputs(node: Node) -> list[Tensor]:
    """Those that came from outside torch, of which the tape has a copy."""
    return [mark.ref.buffer.initial for mark in node.outputs.values() if mark.ref.buffer.initial is not None]


def _gradients(node: Node) -> list[Tensor]:
    return [mark.native for mark in node.grad_inputs.values() if mark.native is not None]
