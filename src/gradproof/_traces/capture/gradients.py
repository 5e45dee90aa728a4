"""The gradients at the boundary of each call, from hooks on autograd nodes.

An identity node at each boundary would be simpler, but it changes the order of the gradients' sums, and so the bits.
"""

import bisect
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from gradproof import _torch
from gradproof._run import sketch
from gradproof._run.model import Call, Port, Value

_KINKS = re.compile(
    "Relu|relu|Threshold|Hard|Clamp|Abs|Max|Min|Amax|Amin|Median|Topk|Sort|Where|Elu|shrink|L1Loss|Margin|GridSampler"
    "|EmbeddingBag|Renorm|CopySlices|Cdist|Rnn"
)
_JUMPS = re.compile("Topk|Sort|Kthvalue|^(Max|Min)Backward0|Round|Floor|Ceil|Trunc|Sign|FakeQuantize|Remainder|Fmod")

Edge = tuple[Any, int]
"""An output of an autograd node, or a leaf by its id."""


@dataclass(eq=False)
class Span:
    """The autograd nodes that a call made, numbered above `start` and up to `stop`, and the edges of its outputs."""

    call: Call
    start: int = 0
    stop: int = 0
    inputs: list[tuple[Port, list[Edge]]] = field(default_factory=list)
    outputs: list[tuple[Port, list[Edge]]] = field(default_factory=list)


class Gradient(NamedTuple):
    """This rank's values, and where they lie if they are part of a DTensor."""

    values: Tensor
    sharding: _torch.Sharding | None

    @classmethod
    def of(cls, tensor: Tensor, port: Port) -> "Gradient":
        """In the shape of its port, which that of a view's base is not."""
        values, sharding = _torch.local(tensor), _torch.sharding(tensor)
        return cls(values.reshape(port.value.shape) if _torch.is_dense(values) and not sharding else values, sharding)


@dataclass(eq=False)
class _Share:
    """What one call sends back to one of its inputs, in `parts` from several nodes."""

    port: Port
    parts: int = 0
    arrived: int = 0
    total: Tensor | None = None
    sharding: _torch.Sharding | None = None


class GradientWatcher:
    """Hooks the graph of each forward. `safely` runs a function unless the step is over, and catches its errors."""

    def __init__(self, store: Callable[[Gradient, Value], Value | None], safely: Callable[..., Any]) -> None:
        self._store, self._safely = store, safely
        self.listening = True
        self._handles: list[Any] = []
        self._unfinished: set[_Share] = set()
        self._spans: list[Span] = []
        self._owners: list[tuple[int, Call | None]] = []

    def enter(self, call: Call, tensors: dict[str, Tensor]) -> Span:
        """A call begins."""
        span = Span(call, inputs=[(port, _edges(tensors[name])) for name, port in call.inputs.items() if port.tracked])
        span.start = _torch.last_node_number()
        self._owners.append((span.start, call))
        return span

    def leave(self, span: Span, tensors: dict[str, Tensor], parent: Call | None) -> None:
        """A call has returned."""
        for name, port in span.call.outputs.items():
            if port.tracked:
                edges, port.mixed = _edges(tensors[name]), tensors[name].is_leaf
                span.outputs.append((port, edges))
                self._watch_output(port, tensors[name], edges)
        span.stop = _torch.last_node_number()
        self._owners.append((span.stop, parent))
        self._spans.append(span)
        for port, edges in span.outputs:
            for given, others in span.inputs:
                if edges[0] == others[0]:
                    port.mixed = given.mixed = True
        for ports in (span.inputs, span.outputs):
            firsts = [edges[0] for _, edges in ports]
            for port, edges in ports:  # one tensor in two places has one gradient
                port.mixed |= firsts.count(edges[0]) > 1
        for port, edges in span.inputs:  # autocast casts a leaf once, for all who use it
            port.mixed |= edges[0][1] < 0 and parent is not None and span.call.autocast is not None

    def survey(self) -> None:
        """Walk the graph that the outermost call has built, and hook each edge that leaves a call."""
        spans, owners, self._spans, self._owners = self._spans, self._owners, [], []
        given: dict[Edge, list[tuple[Span, _Share]]] = {}
        returned: dict[Edge, list[tuple[Span, Port]]] = {}
        for span in spans:
            for port, edges in span.inputs:
                share = _Share(port)
                for edge in edges:
                    given.setdefault(edge, []).append((span, share))
            for port, edges in span.outputs:
                returned.setdefault(edges[0], []).append((span, port))
        starts = [number for number, _ in owners]
        todo = list({node for node, index in returned if index >= 0})
        seen = set(todo)
        while todo:
            node = todo.pop()
            number = _torch.node_number(node)
            if not starts[0] < number <= starts[-1]:
                continue
            if (owner := owners[bisect.bisect_left(starts, number) - 1][1]) is not None:
                self._describe(node, owner)
            sends = []
            for index, (target, output) in enumerate(node.next_functions):
                leaf = _torch.leaf_of(target)
                edge = (target, output) if leaf is None else (id(leaf), -1)
                sends += [(index, share) for span, share in given.get(edge, ()) if span.start < number <= span.stop]
                for span, port in returned.get(edge, ()):
                    port.mixed |= span.start < number <= span.stop
                if target is not None and target not in seen:
                    seen.add(target)
                    todo.append(target)
            if sends:
                self._watch_sends(node, sends)

    def forget(self) -> None:
        """The outermost call raised."""
        self._spans, self._owners = [], []

    def settle(self) -> None:
        """A backward has ended, perhaps without passing every node."""
        for share in list(self._unfinished):
            self._finish(share)

    def close(self) -> None:
        """Take the hooks off."""
        for handle in self._handles:
            handle.remove()
        self._handles.clear()
        self._unfinished.clear()
        self.forget()

    def _hook(self, work: Callable[..., None]) -> Callable[..., None]:
        def hook(*gradients: Any) -> None:
            if self.listening:
                self._safely(work, *gradients)

        return hook

    def _watch_output(self, port: Port, tensor: Tensor, edges: list[Edge]) -> None:
        def keep(gradient: Tensor | None) -> None:
            if gradient is not None:
                self._keep(Gradient.of(gradient, port), port)

        def keep_from(index: int, spare: bool) -> Callable[..., None]:
            return self._hook(lambda gradients: None if spare and port.gradient else keep(gradients[index]))

        if tensor.is_leaf:
            return
        handle = _torch.hook_first(tensor, self._hook(keep))  # a hook that the call set is part of its backward
        if handle is not None:
            self._handles.append(handle)
            return
        for place, (node, index) in enumerate(edges):
            self._handles.append(node.register_prehook(keep_from(index, spare=place > 0)))

    def _watch_sends(self, node: Any, sends: list[tuple[int, _Share]]) -> None:
        def sent(gradients: Sequence[Tensor | None], _: Any) -> None:
            for index, share in sends:
                share.arrived += 1
                if (part := gradients[index]) is not None:
                    gradient, sharding = Gradient.of(part, share.port)
                    if share.total is None:  # a later node may write into it
                        share.total = gradient if share.arrived == share.parts else gradient.clone()
                        share.sharding = sharding
                    elif sharding != share.sharding:  # only a collective could add them
                        share.port.mixed = True
                    elif _torch.is_dense(share.total):
                        share.total += gradient
                    else:
                        share.total = gradient + share.total
                self._unfinished.add(share)
                if share.arrived == share.parts:
                    self._finish(share)

        for _, share in sends:
            share.parts += 1
        self._handles.append(node.register_hook(self._hook(sent)))

    def _finish(self, share: _Share) -> None:
        if share.total is not None:
            self._keep(Gradient(share.total, share.sharding), share.port)
        share.arrived, share.total = 0, None
        self._unfinished.discard(share)

    def _keep(self, gradient: Gradient, port: Port) -> None:
        port.gradient = self._store(gradient, port.value)
        if port.gradient is None or port.gradient.full_shape != port.value.full_shape:
            port.gradient, port.mixed = None, True

    def _describe(self, node: Any, call: Call) -> None:
        name = node.name()
        if getattr(_torch.function_of(node), "__module__", "").startswith("torch.distributed."):
            return  # FSDP2 and DTensor add such nodes, which only move values
        if _torch.function_of(node) is None and "CppNode" not in name:
            call.kinks |= bool(_KINKS.search(name))
            call.jumps |= bool(_JUMPS.search(name))
            return
        call.custom = True
        before: list[str] = []

        def digests(gradients: Sequence[Tensor | None]) -> list[str]:
            return [sketch.digest(sketch.packed(g)) for g in gradients if g is not None and _torch.is_dense(g)]

        def begins(gradients: Sequence[Tensor | None]) -> None:
            before[:] = digests(gradients)

        def ends(_: Any, gradients: Sequence[Tensor | None]) -> None:
            call.overwrites |= digests(gradients) != before

        self._handles += [node.register_prehook(self._hook(begins)), node.register_hook(self._hook(ends))]


def _edges(tensor: Tensor) -> list[Edge]:
    """Where a tensor's gradient goes. After an in-place operator on a view it goes to the view's base instead."""
    if tensor.grad_fn is None:
        return [(id(tensor), -1)]
    base = _torch.view_base(tensor)
    edges = [(tensor.grad_fn, tensor.output_nr)]
    alike = base is not None and base.numel() == tensor.numel() and base.dtype == tensor.dtype
    if base is not None and alike and base.grad_fn is not None and base.is_contiguous() and tensor.is_contiguous():
        edges.append((base.grad_fn, base.output_nr))
    return edges
