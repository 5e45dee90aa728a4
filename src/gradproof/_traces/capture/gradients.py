"""The gradients at the boundary of each call, from hooks on autograd nodes.

An identity node at each boundary would be simpler, but it changes the order of the gradients' sums, and so the bits.
"""

import bisect
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradproof import _torch
from gradproof._numerics import measures
from gradproof._run import sketch
from gradproof._run.model import Call, Port
from gradproof._run.staging import Staged, Staging
from gradproof._run.values import Value

# By the names of torch's autograd nodes: operators whose derivative has steps, and those whose value has.
_KINKS = re.compile(
    "Relu|relu|Threshold|Hard|Clamp|Abs|Max|Min|Amax|Amin|Median|Topk|Sort|Where|Elu|shrink|L1Loss|Margin|GridSampler"
    "|EmbeddingBag|Renorm|CopySlices|Cdist|Rnn"
)
_JUMPS = re.compile("Topk|Sort|Kthvalue|^(Max|Min)Backward0|Round|Floor|Ceil|Trunc|Sign|FakeQuantize|Remainder|Fmod")

GraphEdge = tuple[Any, int]
"""An output of an autograd node, or the id of a leaf with `_LEAF`."""

_LEAF = -1


@dataclass(eq=False)
class Span:
    """The autograd nodes that a call made, numbered above `start` and up to `stop`, and the edges of its outputs."""

    call: Call
    start: int = 0
    stop: int = 0
    inputs: list[tuple[Port, list[GraphEdge]]] = field(default_factory=list)
    outputs: list[tuple[Port, list[GraphEdge]]] = field(default_factory=list)

    def made(self, number: int) -> bool:
        """Whether the node of this number was made during the call."""
        return self.start < number <= self.stop


def unnested(tensor: Tensor) -> Tensor:
    """A jagged tensor's rows end to end, and any other nested tensor padded with zeros."""
    if not tensor.is_nested:
        return tensor
    return _torch.jagged_values(tensor) if tensor.layout == torch.jagged else tensor.to_padded_tensor(0.0)


class LocalGradient(NamedTuple):
    """This rank's values, and where they lie if they are part of a DTensor."""

    values: Tensor
    sharding: _torch.Sharding | None

    @classmethod
    def of(cls, tensor: Tensor, port: Port) -> "LocalGradient":
        """In the shape of its port, which that of a view's base is not."""
        values, sharding = unnested(_torch.local(tensor)), _torch.sharding(tensor)
        return cls(values.reshape(port.value.shape) if _torch.is_dense(values) and not sharding else values, sharding)


@dataclass(eq=False)
class _Share:
    """What one call sends back to one of its inputs, in `parts` from several nodes."""

    port: Port
    parts: int = 0
    arrived: int = 0
    total: Tensor | None = None
    sharding: _torch.Sharding | None = None

    def receive(self, part: Tensor | None) -> None:
        """One of the nodes has run."""
        self.arrived += 1
        if part is None:
            return
        gradient, sharding = LocalGradient.of(part, self.port)
        if self.total is None:  # a later node may write into it, so only the last part needs no copy
            self.total = gradient if self.arrived == self.parts else gradient.clone()
            self.sharding = sharding
        elif sharding != self.sharding:  # only a collective could add them
            self.port.mixed = True
        elif _torch.is_dense(self.total):
            self.total += gradient
        else:
            self.total = gradient + self.total


class _Boundaries:
    """The edges at which the calls of one forward take their inputs and give their outputs."""

    def __init__(self, spans: list[Span]) -> None:
        self._inputs: dict[GraphEdge, list[tuple[Span, _Share]]] = {}
        self._outputs: dict[GraphEdge, list[tuple[Span, Port]]] = {}
        for span in spans:
            for port, edges in span.inputs:
                share = _Share(port)
                for edge in edges:
                    self._inputs.setdefault(edge, []).append((span, share))
            for port, edges in span.outputs:
                self._outputs.setdefault(edges[0], []).append((span, port))

    def output_nodes(self) -> set[Any]:
        """The nodes that made the outputs."""
        return {node for node, index in self._outputs if index != _LEAF}

    def crossed_by(self, node: Any, number: int) -> list[tuple[int, _Share]]:
        """Which of a node's results leave a call for one of its inputs. An output that it reads is marked as mixed."""
        sends = []
        for index, (target, output) in enumerate(node.next_functions):
            leaf = _torch.leaf_of(target)
            edge = (target, output) if leaf is None else (id(leaf), _LEAF)
            sends += [(index, share) for span, share in self._inputs.get(edge, ()) if span.made(number)]
            for span, port in self._outputs.get(edge, ()):
                port.mixed |= span.made(number)
        return sends


class GradientWatcher:
    """Hooks the graph of each forward. `safely` runs a function unless the step is over, and catches its errors."""

    def __init__(
        self, store: Callable[[LocalGradient, Value], Value | None], safely: Callable[..., Any], results: Staging
    ) -> None:
        self._store, self._safely, self._results = store, safely, results
        self.listening = True
        self._handles: list[Any] = []
        self._unfinished: set[_Share] = set()
        self._spans: list[Span] = []
        self._owners: list[tuple[int, Call | None]] = []

    def enter(self, call: Call, tensors: dict[str, Tensor]) -> Span:
        """A call begins."""
        span = Span(
            call, inputs=[(port, _edges(tensors[name])) for name, port in call.inputs.items() if port.requires_grad]
        )
        span.start = _torch.last_node_number()
        self._owners.append((span.start, call))
        return span

    def leave(self, span: Span, tensors: dict[str, Tensor], parent: Call | None) -> None:
        """A call has returned."""
        for name, port in span.call.outputs.items():
            if port.requires_grad:
                edges, port.mixed = _edges(tensors[name]), tensors[name].is_leaf
                span.outputs.append((port, edges))
                self._watch_output(port, tensors[name], edges)
        if span.outputs:
            span.call.dead_ends = 0  # it has a graph, whose dead ends `survey` will count
        span.stop = _torch.last_node_number()
        self._owners.append((span.stop, parent))
        self._spans.append(span)
        _mark_shared_gradients(span, is_inner=parent is not None)

    def survey(self) -> None:
        """Walk the graph that the outermost call has built, and hook each edge that leaves a call."""
        boundaries, owners = _Boundaries(self._spans), self._owners
        self.forget()
        if not owners:  # `include=` left out every site of this call
            return
        starts = [number for number, _ in owners]
        for node, number in _nodes_behind(boundaries.output_nodes(), range(starts[0] + 1, starts[-1] + 1)):
            _, owner = owners[bisect.bisect_left(starts, number) - 1]
            if owner is not None:
                self._describe(node, owner)
            if sends := boundaries.crossed_by(node, number):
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

    def _watch_output(self, port: Port, tensor: Tensor, edges: list[GraphEdge]) -> None:
        def keep(gradient: Tensor | None) -> None:
            if gradient is not None:
                self._keep(LocalGradient.of(gradient, port), port)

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
                share.receive(gradients[index])
                self._unfinished.add(share)
                if share.arrived == share.parts:
                    self._finish(share)

        for _, share in sends:
            share.parts += 1
        self._handles.append(node.register_hook(self._hook(sent)))

    def _finish(self, share: _Share) -> None:
        if share.total is not None:
            self._keep(LocalGradient(share.total, share.sharding), share.port)
        share.arrived, share.total = 0, None
        self._unfinished.discard(share)

    def _keep(self, gradient: LocalGradient, port: Port) -> None:
        port.gradient = self._store(gradient, port.value)
        if port.gradient is None or port.gradient.full_shape != port.value.full_shape:
            port.gradient, port.mixed = None, True

    def _describe(self, node: Any, call: Call) -> None:
        """Add what a node of its own code says about a call."""
        name = node.name()
        if getattr(_torch.function_of(node), "__module__", "").startswith("torch.distributed."):
            return  # FSDP2 and DTensor add such nodes, which only move values
        if _torch.function_of(node) is None and "CppNode" not in name:
            call.has_kinks |= bool(_KINKS.search(name))
            call.has_jumps |= bool(_JUMPS.search(name))
            call.dead_ends = (call.dead_ends or 0) + sum(target is None for target, _ in node.next_functions)
            dtype = _torch.cast_result(node)
            if dtype is not None and measures.is_coarser(dtype, call.coarsest_dtype):
                call.coarsest_dtype = dtype
            return
        call.custom_backward = True
        self._watch_for_overwrite(node, call)

    def _watch_for_overwrite(self, node: Any, call: Call) -> None:
        """A backward that writes into its incoming gradient changes that gradient's digest."""
        before: list[Staged] = []

        def stage(gradients: Sequence[Tensor | None]) -> list[Staged]:
            dense = [sketch.packed(each) for each in gradients if each is not None and _torch.is_dense(each)]
            return [part for values in dense for part in sketch.stage_digest(values, self._results)]

        def compare(first: list[Staged], second: list[Staged]) -> None:
            call.overwrites_gradient |= sketch.staged_digest(first) != sketch.staged_digest(second)

        def begins(gradients: Sequence[Tensor | None]) -> None:
            before[:] = stage(gradients)

        def ends(_: Any, gradients: Sequence[Tensor | None]) -> None:
            self._results.then(functools.partial(compare, before.copy(), stage(gradients)))
            before.clear()

        self._handles += [node.register_prehook(self._hook(begins)), node.register_hook(self._hook(ends))]


def _mark_shared_gradients(span: Span, is_inner: bool) -> None:
    """One tensor has one gradient, however many places it is in: twice among the arguments, or in and out again."""
    ports = span.inputs + span.outputs
    first_edges = [edges[0] for _, edges in ports]
    for port, edges in ports:
        port.mixed |= first_edges.count(edges[0]) > 1
    if is_inner and span.call.autocast is not None:  # autocast casts a leaf once, for all who use it
        for port, edges in span.inputs:
            port.mixed |= edges[0][1] == _LEAF


def _nodes_behind(ends: set[Any], numbers: range) -> Iterator[tuple[Any, int]]:
    """Each node that leads to one of the `ends` and was made during this forward, with its number."""
    todo, seen = list(ends), set(ends)
    while todo:
        node = todo.pop()
        if (number := _torch.node_number(node)) in numbers:
            yield node, number
            for target, _ in node.next_functions:
                if target is not None and target not in seen:
                    seen.add(target)
                    todo.append(target)


def _edges(tensor: Tensor) -> list[GraphEdge]:
    """Where a tensor's gradient goes. After an in-place operator on a view it goes to the view's base instead."""
    if tensor.grad_fn is None:
        return [(id(tensor), _LEAF)]
    base = None if tensor.is_nested else _torch.view_base(tensor)
    edges = [(tensor.grad_fn, tensor.output_nr)]
    alike = base is not None and base.numel() == tensor.numel() and base.dtype == tensor.dtype
    if base is not None and alike and base.grad_fn is not None and base.is_contiguous() and tensor.is_contiguous():
        edges.append((base.grad_fn, base.output_nr))
    return edges
