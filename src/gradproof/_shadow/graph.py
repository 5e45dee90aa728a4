"""Copies the autograd graph onto the tape: each node, where its values are, and where its gradients are."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from gradproof import _torch
from gradproof._run import frames
from gradproof._shadow.options import Options
from gradproof._shadow.tape import Edge, Mark, Node, Op, Place, Tape

TorchNode = torch.autograd.graph.Node


def reachable(outputs: Sequence[Tensor], first: int) -> list[TorchNode]:
    """The nodes behind `outputs` that were made from number `first` on, in the order of the forward."""
    found: dict[TorchNode, None] = {}
    todo = [output.grad_fn for output in outputs]
    while todo:
        node = todo.pop()
        if node is None or node in found or _torch.leaf_of(node) is not None:
            continue
        if _torch.node_number(node) < first:
            continue
        found[node] = None
        todo.extend(parent for parent, _ in node.next_functions)
    return sorted(found, key=_torch.node_number)


def leaves_behind(nodes: Sequence[TorchNode | None]) -> Iterator[Tensor]:
    """The leaves that a gradient reaches from these nodes."""
    seen, todo = set(), list(nodes)
    while todo:
        node = todo.pop()
        if node is not None and node not in seen:
            seen.add(node)
            todo.extend(parent for parent, _ in node.next_functions)
            if (leaf := _torch.leaf_of(node)) is not None:
                yield leaf


class Graph:
    """The nodes of one recording.

    Attributes:
        leaves: The tensors older than the run that require a gradient, by `id`.
    """

    def __init__(self, tape: Tape, mark: Callable[..., Mark]) -> None:
        self.leaves: dict[int, tuple[Tensor, Node]] = {}
        self.first = _torch.last_node_number() + 1
        self._keep_all = False
        self._tape = tape
        self._mark = mark
        self._nodes: dict[TorchNode, Node] = {}
        self._old: dict[tuple[TorchNode, int], Node] = {}

    def running(self) -> Node | None:
        """The node whose backward, or one of whose hooks, is running."""
        node = _torch.running_node()
        return None if node is None else self._nodes.get(node)

    def add_leaf(self, tensor: Tensor) -> None:
        """Take a tensor as one whose gradient is checked."""
        if id(tensor) not in self.leaves:
            node = Node("leaf", Place(("",), None), leaf=True, outputs={0: self._mark(tensor)})
            self.leaves[id(tensor)] = tensor, node
            if tensor.grad_fn is not None:
                self._old[tensor.grad_fn, tensor.output_nr] = node

    def add_custom(self, source: TorchNode, node: Node, outputs: dict[int, Tensor]) -> None:
        """Take in the node of a Function whose forward has just ended, before autograd attaches it to the outputs."""
        self._nodes[source] = node
        node.outputs = {number: self._mark(output) for number, output in outputs.items()}

    def note(self, tensor: Tensor, place: Place, op: Op | None = None) -> Node | None:
        """Mark a tensor as the output of its node."""
        source = tensor.grad_fn
        if source is None or _torch.node_number(source) < self.first:
            return None
        if source not in self._nodes:
            self._nodes[source] = Node(_torch.node_name(source), place, custom=_torch.is_custom(source), op=op)
        known = self._nodes[source]
        if tensor.output_nr not in known.outputs:
            known.outputs[tensor.output_nr] = self._mark(tensor)
        return known

    def edge(self, tensor: Tensor) -> Edge | None:
        """The edge that a tensor's gradient goes to."""
        if tensor.grad_fn is None:
            return Edge(self.leaves[id(tensor)][1], 0) if id(tensor) in self.leaves else None
        return self._edge(tensor.grad_fn, tensor.output_nr)

    def close(self, outputs: Sequence[Tensor], hooks: ExitStack, options: Options) -> None:
        """Link the nodes behind `outputs`, and watch their gradients until `hooks` closes."""
        sources = reachable(outputs, self.first)
        self._keep_all = options.gradients or (options.calls and any(map(_torch.is_custom, sources)))
        for source in sources:
            if source not in self._nodes:
                self._nodes[source] = Node(
                    _torch.node_name(source), Place(("",), None), custom=_torch.is_custom(source)
                )
        for source in sources:
            node = self._nodes[source]
            node.inputs = [self._edge(parent, number) for parent, number in source.next_functions]
            if (function := _torch.function_of(source)) is not None:
                _torch.FUNCTIONS.require()  # only a graph with such a node depends on having seen its forward
                node.defined_at = frames.definition(function.backward) or frames.definition(function.vjp)
            before = self._before(node, options.protect and node.custom)
            hooks.enter_context(_torch.NODE_HOOKS.installed(_torch.NodeHooks(source, before, self._after(node))))
            self._tape.nodes.append(node)

    def _edge(self, source: Any, number: int) -> Edge | None:
        if source in self._nodes:
            return Edge(self._nodes[source], number)
        if (leaf := _torch.leaf_of(source)) is not None:
            return self.edge(leaf)
        return Edge(self._old[source, number], 0) if (source, number) in self._old else None

    def _marks(self, node: Node, grads: Sequence[Tensor | None]) -> dict[int, Mark]:
        return {
            i: self._mark(grad, native=self._keep_all or node.custom or bool(node.opaque))
            for i, grad in enumerate(grads)
            if grad is not None
        }

    def _before(self, node: Node, protect: bool) -> Callable[..., Any]:
        def hook(grads: Sequence[Tensor | None]) -> Any:
            if protect:
                grads = tuple(packed_copy(grad) for grad in grads)
            node.grad_outputs = self._marks(node, grads)
            node.backward = range(len(self._tape.entries), len(self._tape.entries))
            return grads if protect else None

        return hook

    def _after(self, node: Node) -> Callable[..., None]:
        def hook(grads: Sequence[Tensor | None], _: Any) -> None:
            node.grad_inputs = self._marks(node, grads)
            node.backward = range(node.backward.start, len(self._tape.entries))

        return hook


def packed_copy(grad: Tensor | None) -> Tensor | None:
    """A contiguous copy that a backward may read and overwrite as it likes."""
    return grad.clone(memory_format=torch.contiguous_format) if grad is not None and _torch.is_dense(grad) else grad
