"""What the autograd graph of a loss shows before its backward runs. Reading it changes nothing."""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from torch import Tensor
from torch.autograd.graph import Node

from gradproof import _torch

_VIEWS = ("TBackward", "Transpose", "View", "Permute", "Slice", "Select", "Squeeze", "Unsqueeze", "Expand", "AsStrided")
"""A view reads its weight's present values, however old its node is."""

_FLAT = ("Round", "Sign", "Sgn", "Floor", "Ceil", "Trunc")
"""Operators whose derivative is zero everywhere."""


@dataclass
class Leaf:
    """A tensor that the backward will reach, and the numbers of the first and last nodes that read it."""

    tensor: Tensor
    oldest_read: float = math.inf
    newest_read: float = -math.inf


@dataclass
class Graph:
    """The nodes behind a loss, each with those that it sends gradients to.

    It keeps the graph alive, so nothing may hold it beyond the backward.
    """

    roots: list[Node]
    inputs: dict[Node, list[Node]] = field(default_factory=dict)

    @classmethod
    def behind(cls, tensors: Iterable[Tensor]) -> "Graph":
        """The graph of some results."""
        graph = cls([tensor.grad_fn for tensor in tensors if tensor.grad_fn is not None])
        todo = list(graph.roots)
        while todo:
            node = todo.pop()
            if node not in graph.inputs:
                graph.inputs[node] = [each for each, _ in node.next_functions if each is not None]
                todo += graph.inputs[node]
        return graph

    @functools.cached_property
    def numbers(self) -> dict[int, Node]:
        """The nodes that compute something, by their numbers."""
        return {_torch.node_number(node): node for node, inputs in self.inputs.items() if inputs}

    @functools.cached_property
    def _names(self) -> dict[Node, str]:
        return {node: node.name() for node in self.inputs}

    def _named(self, prefixes: tuple[str, ...]) -> list[Node]:
        return [node for node, name in self._names.items() if name.startswith(prefixes)]

    def leaves(self) -> list[Leaf]:
        """The tensors that get a `.grad`. A reentrant checkpoint hides those inside it."""
        tensors = {node: _torch.leaf_of(node) for node, inputs in self.inputs.items() if not inputs}
        leaves = {node: Leaf(tensor) for node, tensor in tensors.items() if tensor is not None}
        views = set(self._named(_VIEWS))
        for node, inputs in self.inputs.items():
            for source in () if node in views else inputs:
                while source in views and self.inputs[source]:
                    source = self.inputs[source][0]
                if source in leaves:
                    leaf, number = leaves[source], _torch.node_number(node)
                    leaf.oldest_read, leaf.newest_read = min(leaf.oldest_read, number), max(leaf.newest_read, number)
        return list(leaves.values())

    def behind_flat_operators(self) -> dict[int, str]:
        """By `id`, the leaves whose every path to the loss has a derivative of zero, and an operator on that path."""
        flat = self._named(_FLAT)
        open_paths = self._reach(self.roots, blocked=set(flat)) if flat else set()
        cut_off = {each: node for node in flat for each in self._reach([node], blocked=set()) - open_paths}
        leaves = {node: _torch.leaf_of(node) for node in cut_off}
        return {
            id(leaf): cut_off[node].name().partition("Backward")[0].lower()
            for node, leaf in leaves.items()
            if leaf is not None
        }

    def _reach(self, start: list[Node], blocked: set[Node]) -> set[Node]:
        found, todo = set(), list(start)
        while todo:
            node = todo.pop()
            if node not in found and node not in blocked:
                found.add(node)
                todo += self.inputs[node]
        return found

    def label_counts(self) -> list[Tensor]:
        """For each cross entropy, how many labels it counts."""
        return [count for node in self._named(("NllLoss",)) if (count := _torch.counted_labels(node)) is not None]
