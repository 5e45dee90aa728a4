"""Copies the autograd graph onto the tape: each node, where its values are, and where its gradients are.

Torch numbers its nodes as it makes them. So a node is older than the run if its number is below the run's first.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradproof import _torch
from gradproof._run import frames
from gradproof._shadow.options import Options
from gradproof._shadow.tape import Edge, Mark, Node, Op, Place, Tape

TorchNode = torch.autograd.graph.Node

_NOWHERE = Place(("",), None)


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


def all_nodes(nodes: Sequence[TorchNode | None]) -> set[TorchNode]:
    """These nodes and all that a gradient reaches from them, however old."""
    seen: set[TorchNode] = set()
    todo = list(nodes)
    while todo:
        node = todo.pop()
        if node is not None and node not in seen:
            seen.add(node)
            todo.extend(parent for parent, _ in node.next_functions)
    return seen


def leaves_behind(nodes: Sequence[TorchNode | None]) -> Iterator[Tensor]:
    """The leaves that a gradient reaches from these nodes."""
    return (leaf for leaf in map(_torch.leaf_of, all_nodes(nodes)) if leaf is not None)


def packed_copy(grad: Tensor | None) -> Tensor | None:
    """A contiguous copy that a backward may read and overwrite as it likes."""
    if grad is None or not _torch.is_dense(grad):
        return grad
    return grad.clone(memory_format=torch.contiguous_format)


def _note_norms(node: Node, grads: Sequence[Tensor | None]) -> None:
    with _torch.invisible():
        for number, grad in enumerate(grads):
            if grad is not None and _torch.is_dense(grad) and grad.itemsize > 1:  # float8 has no norm
                node.grad_outputs[number].norm = torch.linalg.vector_norm(grad)


class GraphLeaf(NamedTuple):
    """A tensor whose gradient is checked, and the node that stands for it on the tape."""

    tensor: Tensor
    node: Node


class GraphWatcher:
    """The nodes of one recording. `mark` puts a tensor on the tape.

    Attributes:
        leaves: The tensors older than the run that require a gradient, by `id`.
        first: The number of the first node that the run makes.
        measured: The nodes of whose incoming gradients the norm is kept.
    """

    def __init__(self, tape: Tape, mark: Callable[..., Mark]) -> None:
        self.leaves: dict[int, GraphLeaf] = {}
        self.first = _torch.last_node_number() + 1
        self.measured: set[Node] = set()
        self._tape = tape
        self._mark = mark
        self._nodes: dict[TorchNode, Node] = {}
        # A result of the user's earlier work is a leaf to us, though torch knows it by its node and output number.
        self._computed_leaves: dict[tuple[TorchNode, int], Node] = {}

    def running(self) -> Node | None:
        """The node whose backward, or one of whose hooks, is running."""
        node = _torch.running_node()
        return None if node is None else self._nodes.get(node)

    def add_leaf(self, tensor: Tensor) -> None:
        """Take a tensor as one whose gradient is checked."""
        if id(tensor) in self.leaves:
            return
        node = Node("leaf", _NOWHERE, leaf=True, outputs={0: self._mark(tensor)})
        self.leaves[id(tensor)] = GraphLeaf(tensor, node)
        if tensor.grad_fn is not None:
            self._computed_leaves[tensor.grad_fn, tensor.output_nr] = node

    def add_custom(self, source: TorchNode, node: Node, outputs: dict[int, Tensor]) -> None:
        """Take in the node of a Function whose forward has just ended, before autograd attaches it to the outputs."""
        self._nodes[source] = node
        node.outputs = {number: self._mark(output) for number, output in outputs.items()}

    def note(self, tensor: Tensor, place: Place, op: Op | None = None) -> Node | None:
        """Mark a tensor as the output of its node, and return that node if the run made it."""
        source = tensor.grad_fn
        if source is None or _torch.node_number(source) < self.first:
            return None
        if source not in self._nodes:
            self._add_node(source, place, op)
        node = self._nodes[source]
        if tensor.output_nr not in node.outputs:
            node.outputs[tensor.output_nr] = self._mark(tensor)
        return node

    def edge(self, tensor: Tensor) -> Edge | None:
        """The edge that a tensor's gradient goes to."""
        if tensor.grad_fn is not None:
            return self._edge(tensor.grad_fn, tensor.output_nr)
        leaf = self.leaves.get(id(tensor))
        return None if leaf is None else Edge(leaf.node, 0)

    def close(self, outputs: Sequence[Tensor], hooks: ExitStack, options: Options) -> None:
        """Link the nodes behind `outputs`, and watch their gradients until `hooks` closes."""
        sources = reachable(outputs, self.first)
        for source in sources:
            if source not in self._nodes:
                self._add_node(source, _NOWHERE, None)
        keep_all = options.gradients or (options.calls and any(map(_torch.is_custom, sources)))
        for source in sources:
            node = self._nodes[source]
            self._link(source, node)
            node_hooks = self._hooks_for(source, node, keep_all, protect=options.protect and node.custom)
            hooks.enter_context(_torch.NODE_HOOKS.installed(node_hooks))
            self._tape.nodes.append(node)

    def _add_node(self, source: TorchNode, place: Place, op: Op | None) -> None:
        self._nodes[source] = Node(_torch.node_name(source), place, custom=_torch.is_custom(source), op=op)

    def _link(self, source: TorchNode, node: Node) -> None:
        """Find where a node's gradients go, and the source of its backward if that is Python."""
        node.inputs = [self._edge(parent, number) for parent, number in source.next_functions]
        for (parent, _), edge in zip(source.next_functions, node.inputs, strict=True):
            if edge is None and isinstance(_torch.leaf_of(parent), nn.Parameter):
                self._tape.new_parameters.append(node)
        function = _torch.function_of(source)
        if function is not None:
            _torch.FUNCTIONS.require()  # only a graph with such a node depends on having seen its forward
            node.defined_at = frames.definition(function.backward) or frames.definition(function.vjp)

    def _edge(self, source: Any, number: int) -> Edge | None:
        if source in self._nodes:
            return Edge(self._nodes[source], number)
        leaf = _torch.leaf_of(source)
        if leaf is not None:
            return self.edge(leaf)
        computed = self._computed_leaves.get((source, number))
        return None if computed is None else Edge(computed, 0)

    def _hooks_for(self, source: TorchNode, node: Node, keep_all: bool, protect: bool) -> _torch.NodeHooks:
        """Hooks that mark the gradients into and out of a node, and the span of its backward on the tape."""
        entries = self._tape.entries

        def before(grads: Sequence[Tensor | None]) -> Any:
            if protect:
                grads = tuple(packed_copy(grad) for grad in grads)
            node.grad_outputs = self._mark_gradients(node, grads, keep_all)
            if node in self.measured:
                _note_norms(node, grads)
            node.backward = range(len(entries), len(entries))
            return grads if protect else None

        def after(grads: Sequence[Tensor | None], _: Any) -> None:
            node.grad_inputs = self._mark_gradients(node, grads, keep_all)
            node.backward = range(node.backward.start, len(entries))

        return _torch.NodeHooks(source, before, after)

    def _mark_gradients(self, node: Node, grads: Sequence[Tensor | None], keep_all: bool) -> dict[int, Mark]:
        """Real values cost memory, so by default they are kept only for nodes that are judged by them."""
        native = keep_all or node.custom or bool(node.opaque)
        return {number: self._mark(grad, native=native) for number, grad in enumerate(grads) if grad is not None}
