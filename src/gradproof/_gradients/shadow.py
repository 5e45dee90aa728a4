"""The balance that a right gradient keeps, measured in float64.

Move the inputs along any direction. The change of the outputs, weighted by the gradients that the backward started
from, must equal the move weighted by the gradients that it delivered. A node that is not to be judged is cut out: its
outputs join the inputs that are moved, and its inputs join the outputs that are weighed.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradproof._numerics import measures
from gradproof._run.extents import Extent, overlapping
from gradproof._shadow.adjoint import Adjoint
from gradproof._shadow.recording import Recording
from gradproof._shadow.replay import Holds, Replay, Shift, Watch, overwrite, store
from gradproof._shadow.tape import Buffer, Load, Mark, Node, Op, StopGradient

EPS = 2.0**-52
_LARGE = 2**21


@dataclass(eq=False)
class Source:
    """A tensor that probes move: a leaf, or an output of a node that was cut out."""

    name: str
    node: Node
    value: Mark
    gradient: Mark | None


class Term(NamedTuple):
    """The change of a value, weighted by a gradient."""

    value: Mark
    gradient: Mark
    sign: int


Direction = dict[Source, tuple[Tensor, float]]
"""For each source that moves, a pattern and the factor to scale it by."""


@dataclass(eq=False)
class Point:
    """The shadow's forward and backward at the user's inputs, or at a small `offset` from them.

    Attributes:
        sizes: The root mean square of each source.
        norms: The norm of each source's gradient.
        products: The norm of each source times its gradient, which is the scale of its rounding errors.
        magnitude: The same for the outputs.
        strayed: Nodes in which the shadow would take another branch than the real run took.
    """

    offset: Direction
    holds: Holds
    tensors: dict[Mark, Tensor] = field(default_factory=dict)
    sizes: dict[Source, float] = field(default_factory=dict)
    norms: dict[Source, float] = field(default_factory=dict)
    products: dict[Source, float] = field(default_factory=dict)
    magnitude: float = 0.0
    strayed: set[Node] = field(default_factory=set)

    def gradient(self, source: Source) -> Tensor | None:
        """What the backward delivered to a source."""
        return None if source.gradient is None else self.tensors[source.gradient]


class Reading(NamedTuple):
    """A central difference beside the backward's prediction of it.

    Attributes:
        noise: The measured uncertainty of `expected`, from rounding, curvature and kinks.
        rounding: What rounding the inputs and outputs alone must cost at this step.
    """

    step: float
    got: float
    expected: float
    noise: float
    rounding: float

    @property
    def gap(self) -> float:
        """By how much the backward misses."""
        return self.expected - self.got


class Shadow:
    """A recording, with the nodes and cuts that the check accepts as they are."""

    def __init__(
        self, recording: Recording, excised: Iterable[Node], cuts: Iterable[StopGradient], terms: Iterable[Term] = ()
    ):
        self.recording, self.tape = recording, recording.tape
        self.excised, self.cuts, self.waived = list(excised), list(cuts), list(terms)
        self.sources = [Source(leaf.name, leaf.node, leaf.value, leaf.gradient) for leaf in recording.leaves]
        self.terms = [Term(output.value, output.seed, 1) for output in recording.outputs] + self.waived
        for node in self.excised:
            self._excise(node)
        self.injected = [source for source in self.sources if not source.node.leaf]

    def holding(self, cuts: Iterable[StopGradient]) -> "Shadow":
        """The same, with other cuts held."""
        other = Shadow(self.recording, self.excised, cuts, self.waived)
        other.sources, other.injected = self.sources, self.injected
        return other

    def settle(self, offset: Direction | None = None) -> Point:
        """Run the forward and the backward at a point. Every cut's value is kept, so any can be held later."""
        point = Point(offset or {}, Holds(self.tape.cuts))
        watch: Watch = defaultdict(list)
        for source in self.injected:
            if source in point.offset:
                watch[source.value].append(partial(_add, *point.offset[source]))
        marks = {mark for term in self.terms for mark in term[:2]} | {source.value for source in self.injected}
        for mark in marks | {source.gradient for source in self.sources if source.gradient is not None}:
            watch[mark].append(partial(store, point.tensors, mark))
        for node in self.tape.nodes:
            for mark in node.steering:
                watch[mark].append(partial(_compare_steering, point, node, mark))
        Replay(self.tape, self._shifts(point.offset, 1.0), watch, point.holds).run()

        parts = [measures.norm(measures.finite(point.tensors[t.gradient] * point.tensors[t.value])) for t in self.terms]
        point.magnitude = measures.total(parts)
        for source in self.sources:
            gradient = point.gradient(source)
            point.sizes[source] = measures.rms(self.value(point, source))
            point.norms[source] = 0.0 if gradient is None else measures.norm(gradient)
            point.products[source] = point.sizes[source] * point.norms[source]
            if gradient is not None and gradient.numel() < _LARGE:  # large values and large gradients may never meet
                point.products[source] = measures.norm(measures.finite(gradient * self.value(point, source)))
        return point

    def value(self, point: Point, source: Source) -> Tensor:
        """A source's value, without the point's offset if it is a leaf."""
        initial = source.value.ref.buffer.initial
        return (
            source.value.ref.view(initial) if source.node.leaf and initial is not None else point.tensors[source.value]
        )

    def replay(self, point: Point, direction: Direction, step: float, watch: Watch, kind: Any = Replay) -> Any:
        """A pass, not yet run, at `step` along `direction` from the point."""
        for source in self.injected:
            move = direction.get(source)
            watch[source.value].insert(0, partial(_inject, point.tensors[source.value], move, step))
        shifts = self._shifts(point.offset, 1.0) + self._shifts(direction, step)
        return kind(self.tape, shifts, watch, point.holds.narrowed(self.cuts))

    def values(self, point: Point, direction: Direction, step: float, marks: Iterable[Mark]) -> dict[Mark, Tensor]:
        """The tensors at some marks of the forward, at `step` along `direction`."""
        found: dict[Mark, Tensor] = {}
        watch: Watch = defaultdict(list, {mark: [partial(store, found, mark)] for mark in marks})
        self.replay(point, direction, step, watch).run(self.tape.forward_end)
        return found

    def predict(self, gradients: Callable[[Source], Tensor | None], direction: Direction) -> float:
        """The change that some gradients promise along a direction."""
        moves = self._effective(direction).items()
        return math.fsum(f * measures.dot(g, v) for source, (v, f) in moves if (g := gradients(source)) is not None)

    def measure(self, point: Point, direction: Direction, step: float, got: float) -> Reading:
        """Take a central difference."""
        marks = [term.value for term in self.terms]
        ahead, behind = (self.values(point, direction, sign * step, marks) for sign in (1, -1))
        expected, bends = [], []
        for value, gradient, sign in self.terms:
            whole = point.tensors[gradient], point.tensors[value], ahead[value], behind[value]
            for part, middle, up, down in measures.pieces(*whole):
                slope, bend = up - down, (up - middle).add_(down).sub_(middle)
                if not measures.all_finite(bend):  # infinite at the point itself is no fault of the step
                    slope, bend = (torch.where(middle.isfinite() & (part != 0), each, 0) for each in (slope, bend))
                expected.append(sign * measures.dot(part, slope))
                bends.append(measures.norm(bend.mul_(part)))
        inputs = measures.total(point.products[source] for source in direction)
        rounding = EPS * math.hypot(inputs, point.magnitude) / (2 * step)
        return Reading(step, got, sum(expected) / (2 * step), measures.total(bends) / (2 * step), rounding)

    def reference(self, point: Point) -> dict[Source, Tensor]:
        """The gradient of each source as the forward's own operators give it."""
        forward = range(self.tape.forward_end)
        adjoint = self.replay(point, {}, 0.0, defaultdict(list), partial(Adjoint, spans=[forward]))
        adjoint.run(forward.stop)
        cotangents = [(term.value, point.tensors[term.gradient] * term.sign) for term in self.terms]
        leaves = {source.value: source.value.ref for source in self.sources if source.node.leaf}
        found = adjoint.sweep(forward, cotangents, [source.value for source in self.injected], leaves)
        return {source: found[source.value] for source in self.alone()}

    def alone(self) -> list[Source]:
        """The sources that share no memory with another, nor within themselves."""
        shared = {source for group in self._sharing(self.sources) for source in group}
        return [source for source in self.sources if source not in shared]

    def _excise(self, node: Node) -> None:
        made = self._made_by(node)
        for number, value in node.outputs.items():
            gradient = node.grad_outputs.get(number)
            if value.ref.buffer in made and not value.ref.overlaps() and not value.ref.buffer.whole:
                self.sources.append(Source(f"output {number} of {node.name}", node, value, gradient))
            elif gradient is not None:
                self.terms.append(Term(value, gradient, -1))
        for index, gradient in node.grad_inputs.items():
            edge = node.inputs[index]
            if edge is not None and edge.value is not None:
                self.terms.append(Term(edge.value, gradient, 1))

    def _made_by(self, node: Node) -> set[Buffer]:
        if not node.forward:
            return {value.ref.buffer for value in node.outputs.values()} if node.opaque or node.op else set()
        entries = [self.tape.entries[position] for position in node.forward]
        made = {ref.buffer for entry in entries if isinstance(entry, Op) for ref in entry.results}
        made |= {entry.ref.buffer for entry in entries if isinstance(entry, Load)}
        given = {mark.ref.buffer for mark in node.arguments}
        return made | {value.ref.buffer for value in node.outputs.values() if value.ref.buffer not in given}

    def _shifts(self, direction: Direction, step: float) -> list[Shift]:
        return [Shift(source.value.ref, v, f * step) for source, (v, f) in direction.items() if source.node.leaf]

    def _sharing(self, sources: Sequence[Source]) -> list[list[Source]]:
        groups: dict[Buffer, list[Source]] = {}
        for source in sources:
            if source.node.leaf:
                groups.setdefault(source.value.ref.buffer, []).append(source)
        return [group for group in groups.values() if _overlap(group)]

    def _effective(self, direction: Direction) -> Direction:
        """Leaves that share memory move each other."""
        result = dict(direction)
        for group in self._sharing(self.sources):
            buffer = group[0].value.ref.buffer
            moved = torch.zeros(buffer.size, dtype=torch.float64, device=buffer.device)
            for source in group:
                if source in direction:
                    source.value.ref.add_into(moved, *direction[source])
            result.update({source: (source.value.ref.view(moved), 1.0) for source in group})
        return result


def _overlap(group: list[Source]) -> bool:
    found = []
    for ref in (source.value.ref for source in group if math.prod(source.value.ref.shape)):
        size = ref.dtype.itemsize
        found.append(Extent(ref.buffer, ref.offset * size, ref.shape, tuple(n * size for n in ref.stride), size))
    crossing = any(overlapping(found))
    return crossing or any(source.value.ref.overlaps() for source in group)


def _add(pattern: Tensor, factor: float, target: Tensor) -> None:
    target.add_(pattern, alpha=factor)


def _inject(centre: Tensor, move: tuple[Tensor, float] | None, step: float, target: Tensor) -> None:
    overwrite(target, centre if move is None else torch.add(centre, move[0], alpha=move[1] * step))


def _compare_steering(point: Point, node: Node, mark: Mark, value: Tensor) -> None:
    if mark.native is not None and not torch.equal(value, mark.native):
        point.strayed.add(node)
