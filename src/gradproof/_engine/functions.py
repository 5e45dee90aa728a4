"""Follows each `autograd.Function` through a recording: its span on the tape, its arguments and its results."""

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointFunction

from gradproof._engine import measures, private
from gradproof._engine.tape import Node, Recall, flatten, substitute

if TYPE_CHECKING:
    from gradproof._engine.recorder import Recorder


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


class FunctionWatcher:
    """The part of the recorder that sits around `Function.apply`."""

    def __init__(self, recorder: "Recorder") -> None:
        self._recorder = recorder
        self._thread = threading.get_ident()
        self._operator: Recall | None = None

    def saw_operator(self, again: Recall | None) -> None:
        """A foreign operator ran inside the present forward."""
        self._operator = self._operator or again

    def may_be_leaf(self, tensor: Tensor) -> bool:
        """False for the throwaway leaves of a graph that a kernel or a backward builds for itself."""
        nested = self._recorder.inside is not None or private.running_node() is not None
        return not nested or isinstance(tensor, torch.nn.Parameter)

    def around(self, cls: Any, apply: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Apply a Function, and record it if it makes a node."""
        recorder = self._recorder
        if threading.get_ident() != self._thread or private.in_transform() or recorder.inside is not None:
            return apply(*args, **kwargs)
        if cls is CheckpointFunction:
            # Its inner graph exists only during the backward. The real run is held against this one later.
            recorder.tape.reentrant = True
            return args[0](*args[2:])
        tracked = [arg for arg in args if isinstance(arg, Tensor) and arg.requires_grad]
        if not recorder.in_forward:
            dense = [tensor for tensor in tracked if private.is_dense(tensor) and recorder.knows(tensor)]
            recorder.tape.recomputed += [recorder.mark(tensor, native=True) for tensor in dense]
        if not (recorder.in_forward and tracked and torch.is_grad_enabled()):
            return apply(*args, **kwargs)

        node = self._enter(cls, args, kwargs, tracked)
        try:
            result = apply(*args, **kwargs)
            outputs = [output for output in flatten(result) if output.requires_grad]
            with recorder.paused():
                for tensor in flatten(result) + tracked:
                    recorder.meet(tensor)
                    recorder.read(tensor, force=True)
        finally:
            recorder.inside = None
        with recorder.paused():
            self._leave(cls, node, outputs)
        return result

    def _enter(self, cls: Any, args: Any, kwargs: Any, tracked: list[Tensor]) -> Node:
        recorder = self._recorder
        with recorder.paused():
            recorder.flush()
            place = recorder.place()
            node = Node(f"{cls.__name__}Backward", place, custom=True, recall=recall(cls.apply, args, kwargs))
            for tensor in tracked:
                recorder.meet(tensor)
                recorder.note(tensor, place)
            start = len(recorder.tape.entries)
            floats = [tensor for tensor in flatten(args) if measures.is_float(tensor.dtype)]
            node.arguments = [recorder.mark(tensor, native=True) for tensor in floats if private.is_dense(tensor)]
            recorder.cuts.enter({recorder.read(tensor).buffer for tensor in tracked})
        node.forward = range(start, start)
        recorder.inside, self._operator = node, None
        return node

    def _leave(self, cls: Any, node: Node, outputs: list[Tensor]) -> None:
        recorder = self._recorder
        if cls.__name__.startswith("GeneratedBackwardFor_"):  # made by torch.library, and of no use without it
            node.recall = self._operator
        fed = any(mark.ref.buffer.live for mark in node.arguments)
        for output in outputs:
            buffer = recorder.read(output).buffer
            if fed and not buffer.live and buffer.initial is not None:
                node.opaque = node.opaque or "a result that no torch operator made"
            buffer.live = buffer.live or fed
            recorder.cuts.wrote(output, buffer, None)
            recorder.graph.note(output, node.place, node=node)
        node.forward = range(node.forward.start, len(recorder.tape.entries))
