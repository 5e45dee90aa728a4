"""Explains a wrong gradient at one of torch's own nodes whose formula is right when it is applied afresh.

Its backward must then have read other values than its forward had.
"""

import torch

from gradproof._run.frames import Line
from gradproof._shadow.tape import Load, Node, Op, Tape


def explain(tape: Tape, node: Node) -> tuple[str, Line | None]:
    """A message that says how the values changed, and the line that changed them."""
    redrawn = _redrawn_numbers(tape)
    if redrawn is not None:
        message = (
            "The gradient is wrong because checkpointing computes this part again with other random numbers. Keep "
            "preserve_rng_state=True, and draw from torch's global generator."
        )
        return message, redrawn.place.line
    message = (
        f"The gradient is wrong because a tensor that {node.name} saved has changed by the time of the backward. Look "
        "for a write through .data, for saved_tensors_hooks, or for state that changes a checkpoint's second run."
    )
    culprit = _first_write_to_saved(tape, node) or node
    return message, culprit.place.line


def _redrawn_numbers(tape: Tape) -> Load | None:
    """A random draw of the forward that came out differently when the backward repeated its line."""
    forward_draws: dict[tuple[Line | None, tuple[int, ...]], list[Load]] = {}
    for entry in tape.entries:
        if not isinstance(entry, Load):
            continue
        key = entry.place.line, entry.ref.shape
        if entry.position < tape.forward_end:
            forward_draws.setdefault(key, []).append(entry)
        elif key in forward_draws and not any(torch.equal(entry.data, draw.data) for draw in forward_draws[key]):
            return entry
    return None


def _first_write_to_saved(tape: Tape, node: Node) -> Op | None:
    """The first operator between a node's forward and its backward that writes to what the backward reads."""
    saved = {ref.buffer for op in tape.ops(node.backward) for ref in op.reads}
    forward_end = max((mark.position for mark in node.outputs.values()), default=0)
    for op in tape.ops(range(forward_end, node.backward.start)):
        if any(ref.buffer in saved for ref in op.writes):
            return op
    return None
