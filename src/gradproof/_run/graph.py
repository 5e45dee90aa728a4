"""A `Graph`: one forward as values and the nodes that compute them.

An ONNX file, an exported program and a jaxpr have operators where a `Run` has calls of modules, and may have lost all
names. A torch module becomes a graph too, with a node for each tensor that crosses the boundary of a call.
"""

import functools
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import Flag, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradproof._numerics import measures
from gradproof._numerics.quantisation import Rounding
from gradproof._numerics.tolerances.shipped import DECLARED_SHARE
from gradproof._run.model import Run


class Does(Flag):
    """What a node does beside plain arithmetic."""

    NOTHING = 0
    MOVES = auto()
    """It only copies or rearranges elements."""
    CHOOSES = auto()
    """Its result jumps where rounding tips a near tie, as that of a top-k does."""
    DRAWS = auto()
    EXPONENTIATES = auto()
    """An absolute error in its input is a relative one in its result, as in a softmax."""


class Setting(NamedTuple):
    """An attribute of a node, such as `epsilon=1e-05`, and the value that torch's setting would have for it."""

    name: str
    value: Any
    in_torch: Any


@dataclass(eq=False, repr=False)
class Node:
    """One operator, or for a torch module all the code that leads to one tensor.

    Attributes:
        site: The module that it belongs to, as far as the graph tells.
        settings: Its attributes, by torch's names for them.
        numbers: The literal numbers that it computes with.
        roundings: Where it quantises values.
        port: For a torch module, the tensor's name at a call, such as "output" or "args[0]".
        child: If that is an input of an inner call, its site.
    """

    name: str
    op: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    site: str | None = None
    source: str | None = None
    does: Does = Does.NOTHING
    settings: Mapping[str, Setting] = field(default_factory=dict)
    numbers: tuple[float, ...] = ()
    roundings: tuple[Rounding, ...] = ()
    port: str | None = None
    child: str | None = None


class Segment(NamedTuple):
    """The part of a graph that computes one value from some others.

    Attributes:
        nodes: In the order of execution.
        starts: The given values that it reads.
        stored: The weights and constants that it reads.
    """

    nodes: list[Node]
    starts: list[str]
    stored: list[str]

    def does(self, what: Does) -> bool:
        """Whether one of its nodes does that."""
        return any(what in node.does for node in self.nodes)

    @property
    def roundings(self) -> list[Rounding]:
        """Those of all its nodes."""
        return [rounding for node in self.nodes for rounding in node.roundings]


@dataclass(eq=False, repr=False)
class Graph:
    """One forward.

    Attributes:
        nodes: In the order of execution.
        values: The inputs, and what the nodes computed, as far as it is known. Quantised values are dequantised.
        stored: Weights and constants, as they are stored.
        inputs: The names of the inputs among the `values`.
        outputs: The name of each output's value, by the name that the model gives the output.
        run: For a torch module, its calls.
        returned: For a torch module, the values that each call site returns.
    """

    nodes: list[Node] = field(default_factory=list)
    values: dict[str, Tensor] = field(default_factory=dict)
    stored: dict[str, Tensor] = field(default_factory=dict)
    inputs: list[str] = field(default_factory=list)
    outputs: dict[str, str] = field(default_factory=dict)
    run: Run | None = None
    returned: dict[str, list[str]] = field(default_factory=dict)

    @functools.cached_property
    def producers(self) -> dict[str, Node]:
        """The node that computes each value."""
        return {name: node for node in self.nodes for name in node.outputs}

    @functools.cached_property
    def consumers(self) -> dict[str, list[Node]]:
        """The nodes that read each value."""
        found: dict[str, list[Node]] = {}
        for node in self.nodes:
            for name in node.inputs:
                found.setdefault(name, []).append(node)
        return found

    @functools.cached_property
    def order(self) -> dict[str, int]:
        """When each value comes into being."""
        names = [*self.stored, *self.inputs, *self.producers]
        return {name: place for place, name in enumerate(names)}

    @functools.cached_property
    def live(self) -> set[str]:
        """The values that depend on the inputs. The others may have been folded into constants."""
        found = set(self.inputs)
        for node in self.nodes:
            if not found.isdisjoint(node.inputs):
                found.update(node.outputs)
        return found

    @functools.cached_property
    def precision(self) -> torch.dtype:
        """The coarsest dtype that it works in. A lone cast below that is a fault, and no declared precision."""
        floats = [each.dtype for each in self.values.values() if each.is_floating_point() and each.itemsize > 1]
        usual = [dtype for dtype in set(floats) if floats.count(dtype) >= DECLARED_SHARE * len(floats)]
        return measures.coarsest(usual or [torch.float32])

    def tensor(self, name: str) -> Tensor:
        """A value or a stored tensor."""
        return self.values[name] if name in self.values else self.stored[name]

    def segment(self, name: str, given: Container[str]) -> Segment:
        """What computes a value, back to the `given` ones and the inputs."""
        nodes: set[Node] = set()
        ends: set[str] = set()
        waiting = [name]
        while waiting:
            each = waiting.pop()
            node = self.producers.get(each)
            if node is None or (each in given and each != name):
                ends.add(each)
            elif node not in nodes:
                nodes.add(node)
                waiting += node.inputs
        known = self.in_order(each for each in ends if each in self.order)
        return Segment(
            sorted(nodes, key=lambda node: self.order[node.outputs[0]]),
            [each for each in known if each not in self.stored],
            [each for each in known if each in self.stored],
        )

    def following(self, names: Iterable[str], ends: Container[str] = ()) -> Iterator[str]:
        """The values computed from some others, those with the fewest nodes in between first, up to the `ends`."""
        level = list(names)
        seen: set[str] = set()
        while level:
            later = [out for name in level for node in self.consumers.get(name, ()) for out in node.outputs]
            fresh = self.in_order(set(later) - seen)
            seen.update(fresh)
            yield from fresh
            level = [name for name in fresh if name not in ends]

    def in_order(self, names: Iterable[str]) -> list[str]:
        """Some values in the order of execution."""
        return sorted(names, key=self.order.__getitem__)
