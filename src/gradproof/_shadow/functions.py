"""Follows each `autograd.Function` through a recording: its span on the tape, its arguments and its results."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from gradproof import _torch
from gradproof._numerics import measures
from gradproof._shadow.tape import Node, Recall, flatten, substitute
from gradproof._torch import FunctionCall

if TYPE_CHECKING:
    from gradproof._shadow.recorder import Recorder


def recall(function: Callable[..., Any], args: Any, kwargs: Any) -> Recall:
    """Copy what is needed to make this call again."""
    copies: dict[int, Tensor] = {}

    def copy(tensor: Tensor) -> Tensor:
        if id(tensor) not in copies:
            copies[id(tensor)] = tensor.detach().clone().requires_grad_(tensor.requires_grad)
        return copies[id(tensor)]

    args, kwargs = substitute((tuple(args), kwargs), Tensor, copy)
    device = next((tensor.device.type for tensor in copies.values()), "cpu")
    cast = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return Recall(function, args, kwargs, (device, torch.get_autocast_dtype(device)) if cast else None)


class FunctionWatcher(_torch.FunctionListener):
    """The part of the recorder that sits around the forward of each Function."""

    def __init__(self, recorder: "Recorder") -> None:
        self._recorder = recorder
        self._operator: Recall | None = None

    def saw_operator(self, again: Recall | None) -> None:
        """A foreign operator ran inside the present forward."""
        self._operator = self._operator or again

    def may_be_leaf(self, tensor: Tensor) -> bool:
        """False for the throwaway leaves of a graph that a kernel or a backward builds for itself."""
        nested = self._recorder.inside is not None or _torch.running_node() is not None
        return not nested or isinstance(tensor, torch.nn.Parameter)

    def inline_checkpoint(self) -> bool:
        """Its inner graph exists only during the backward. The real run is held against the inlined one later."""
        if self._recorder.inside is not None:
            return False
        self._recorder.tape.reentrant = True
        return True

    def around_forward(self, call: FunctionCall) -> AbstractContextManager[None]:
        """Record the call if it makes a node of the graph under check."""
        recorder = self._recorder
        if recorder.inside is not None:
            return nullcontext()
        if not recorder.in_forward:  # checkpointing runs it again
            dense = [tensor for tensor in call.tracked if _torch.is_dense(tensor) and recorder.knows(tensor)]
            recorder.tape.recomputed += [recorder.mark(tensor, native=True) for tensor in dense]
            return nullcontext()
        return self._recording(call) if call.makes_node else nullcontext()

    @contextmanager
    def _recording(self, call: FunctionCall) -> Iterator[None]:
        recorder = self._recorder
        node = self._enter(call)
        try:
            yield
            with recorder.paused():
                for tensor in flatten(call.result) + call.tracked:  # the forward may have written through pointers
                    recorder.meet(tensor)
                    recorder.read(tensor, force=True)
        finally:
            recorder.inside = None
        with recorder.paused():
            self._leave(call, node)

    def _enter(self, call: FunctionCall) -> Node:
        recorder = self._recorder
        with recorder.paused():
            recorder.flush()
            place = recorder.place()
            again = recall(call.function.apply, call.args, call.kwargs)
            node = Node(f"{call.function.__name__}Backward", place, custom=True, recall=again)
            for tensor in call.tracked:
                recorder.meet(tensor)
                recorder.note(tensor, place)
            start = len(recorder.tape.entries)
            floats = [tensor for tensor in flatten(call.args) if measures.is_float(tensor.dtype)]
            node.arguments = [recorder.mark(tensor, native=True) for tensor in floats if _torch.is_dense(tensor)]
            recorder.cuts.enter({recorder.read(tensor).buffer for tensor in call.tracked})
        node.forward = range(start, start)
        recorder.inside, self._operator = node, None
        return node

    def _leave(self, call: FunctionCall, node: Node) -> None:
        recorder = self._recorder
        if call.wraps_library_operator:
            node.recall = self._operator
        fed = any(mark.ref.buffer.live for mark in node.arguments)
        for output in call.outputs.values():
            buffer = recorder.read(output).buffer
            if fed and not buffer.live and buffer.initial is not None:
                node.opaque = node.opaque or "a result that no torch operator made"
            buffer.live = buffer.live or fed
            recorder.cuts.returned(output)
        recorder.graph.add_custom(call.node, node, call.outputs)
        node.forward = range(node.forward.start, len(recorder.tape.entries))
