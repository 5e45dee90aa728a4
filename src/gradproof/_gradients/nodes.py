"""What the tape tells about one node of the graph: which code it is, and which line made a gradient."""

from collections import Counter
from typing import NamedTuple

import torch

from gradproof import _torch
from gradproof._run.frames import Line
from gradproof._shadow.recording import Leaf
from gradproof._shadow.tape import Buffer, Edge, Mark, Node, Op, Tape

_MOST_COMPARISONS_WITHOUT_LOOP = 4


class BackwardCode(NamedTuple):
    """The same for all nodes that run the same backward, so that a fault in it is reported once."""

    name: str
    defined_at: Line | None


def backward_code(node: Node) -> BackwardCode:
    """Which backward a node runs."""
    return BackwardCode(node.name, node.defined_at)


def iterates(tape: Tape, node: Node) -> bool:
    """Whether a custom forward loops and compares values, as a solver or a search does."""
    comparisons = Counter(
        op.place.line for op in tape.ops(node.forward) if any(ref.dtype == torch.bool for ref in op.results)
    )
    return max(comparisons.values(), default=0) > _MOST_COMPARISONS_WITHOUT_LOOP


def leaf_name_at(edge: Edge | None, leaves: list[Leaf]) -> str | None:
    """The name of the leaf that an edge leads straight to, if it does."""
    if edge is None:
        return None
    return next((leaf.name for leaf in leaves if leaf.node is edge.node), None)


def gradient_line(tape: Tape, node: Node, edge: Edge | None = None) -> Line | None:
    """The line that computes a node's gradient (for `edge`), or else the line that calls its operator."""
    if not node.custom:
        return node.place.line
    wanted = _returned_buffers(node, edge)
    last_cast = None
    for op in reversed(tape.ops(node.backward)):
        # What autograd itself does to a returned gradient has the line of the forward.
        if op.place.line == node.place.line or not _writes_any(op, wanted):
            continue
        if not _is_cast(op):
            return op.place.line
        # A final `.to(dtype)` is not where the formula is, so look for what it read.
        wanted = [op.reads[0].buffer]
        last_cast = last_cast or op.place.line
    return last_cast or node.defined_at or node.place.line


def hook_line(tape: Tape, node: Node, arrived: list[Mark]) -> Line | None:
    """The line that made one of the gradients which `arrived` at a node."""
    for mark in arrived:
        for op in reversed(tape.ops(range(tape.forward_end, mark.position))):
            if _writes_any(op, [mark.ref.buffer]):
                return op.place.line
    return node.place.line


def as_source(line: Line | None) -> str | None:
    """A line as `Finding.source` holds it."""
    return str(line) if line else None


def _returned_buffers(node: Node, edge: Edge | None) -> list[Buffer]:
    return [mark.ref.buffer for index, mark in node.grad_inputs.items() if edge is None or node.inputs[index] == edge]


def _writes_any(op: Op, buffers: list[Buffer]) -> bool:
    return any(ref.buffer in buffers for ref in op.results)


def _is_cast(op: Op) -> bool:
    return _torch.schema(op.func).name in _torch.COPIES and op.reads[0].buffer.live
