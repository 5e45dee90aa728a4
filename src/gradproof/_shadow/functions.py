"""Follows each `autograd.Function` through a recording: its span on the tape, its arguments and its results.

The operators of a custom forward go on the tape like any others, so the shadow can differentiate through them. What
this file adds is the node that owns them, against which the user's backward is then checked.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from gradproof import _torch
from gradproof._numerics import measures
from gradproof._shadow.operands import flatten, substitute
from gradproof._shadow.tape import Node, Recall
from gradproof._shadow.writer import TapeWriter
from gradproof._torch import FunctionCall


def copy_call(function: Callable[..., Any], args: Any, kwargs: Any) -> Recall:
    """Copy what is needed to make this call again. A tensor that is passed twice is copied once."""
    copies: dict[int, Tensor] = {}

    def copy(tensor: Tensor) -> Tensor:
        if id(tensor) not in copies:
            copies[id(tensor)] = tensor.detach().clone().requires_grad_(tensor.requires_grad)
        return copies[id(tensor)]

    args, kwargs = substitute((tuple(args), kwargs), Tensor, copy)
    device = next((tensor.device.type for tensor in copies.values()), "cpu")
    autocast = None
    if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
        autocast = device, torch.get_autocast_dtype(device)
    return Recall(function, args, kwargs, autocast)


class FunctionWatcher(_torch.FunctionListener):
    """The part of the recorder that sits around the forward of each Function."""

    def __init__(self, writer: TapeWriter) -> None:
        self._writer = writer

    def inline_checkpoint(self) -> bool:
        """Run a reentrant checkpoint as plain code, since its inner graph would exist only during the backward.

        The real run is held against the inlined one later.
        """
        if self._writer.inside is not None:
            return False
        self._writer.tape.reentrant = True
        return True

    def around_forward(self, call: FunctionCall) -> AbstractContextManager[None]:
        """Record the call if it makes a node of the graph under check."""
        if self._writer.inside is not None:  # the outer Function answers for it
            return nullcontext()
        if not self._writer.in_forward:
            self._note_recomputation(call)
            return nullcontext()
        return self._recording(call) if call.makes_node else nullcontext()

    def _note_recomputation(self, call: FunctionCall) -> None:
        """Checkpointing runs a forward again during the backward."""
        writer = self._writer
        known = [tensor for tensor in call.tracked if _torch.is_dense(tensor) and writer.knows(tensor)]
        writer.tape.recomputed += [writer.mark(tensor, native=True) for tensor in known]

    @contextmanager
    def _recording(self, call: FunctionCall) -> Iterator[None]:
        writer = self._writer
        with writer.paused():
            node = self._open_node(call)
        writer.inside = node
        writer.first_foreign_call = None
        try:
            yield
            with writer.paused():
                for tensor in flatten(call.result) + call.tracked:  # the forward may have written through pointers
                    writer.meet(tensor)
                    writer.read(tensor, force=True)
        finally:
            writer.inside = None
        with writer.paused():
            self._close_node(call, node)

    def _open_node(self, call: FunctionCall) -> Node:
        """The node of a call that is about to run, with its arguments marked."""
        writer = self._writer
        writer.flush()
        place = writer.place()
        recall = copy_call(call.function.apply, call.args, call.kwargs)
        node = Node(f"{call.function.__name__}Backward", place, custom=True, recall=recall)
        for tensor in call.tracked:
            writer.meet(tensor)
            writer.note(tensor, place)
        start = len(writer.tape.entries)
        node.forward = range(start, start)
        for tensor in flatten(call.args):
            if measures.is_float(tensor.dtype) and _torch.is_dense(tensor):
                node.arguments.append(writer.mark(tensor, native=True))
        writer.cuts.enter({writer.read(tensor).buffer for tensor in call.tracked})
        return node

    def _close_node(self, call: FunctionCall, node: Node) -> None:
        """Mark the results of a call that has returned, and add its node to the graph."""
        writer = self._writer
        if call.wraps_library_operator:  # such a Function cannot be applied by itself, but its operator can
            node.recall = writer.first_foreign_call
        has_live_argument = any(mark.ref.buffer.live for mark in node.arguments)
        for output in call.outputs.values():
            buffer = writer.read(output).buffer
            if has_live_argument and not buffer.live:
                if buffer.initial is not None:
                    node.make_opaque("a result that no torch operator made")
                buffer.live = True
            writer.cuts.returned(output)
        writer.graph.add_custom(call.node, node, call.outputs)
        node.forward = range(node.forward.start, len(writer.tape.entries))
