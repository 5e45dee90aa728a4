"""The balance that a right gradient keeps, measured in the float64 shadow.

Let the backward start from the cotangent `u` and deliver the gradient `g`. Then along any direction `v`,

    u · (f(x + hv) - f(x - hv)) / 2h  =  g · v

The left side is a sum of *terms*, one for each output. The right side is a sum over *variables*, the tensors that move.

A node that is not to be judged is *cut out*: its outputs join the variables, and its inputs join the terms. A *cut*,
such as `detach()`, is *held* by keeping what is read through it at its unmoved value, which is how autograd sees it.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, MutableMapping
from functools import partial
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from gradproof._gradients.point import BasePoint, Direction, Move, Variable
from gradproof._numerics import measures
from gradproof._numerics.folding import Summary, Tiled
from gradproof._run import scratch
from gradproof._run.extents import Extent, overlapping
from gradproof._shadow.adjoint import Adjoint
from gradproof._shadow.recording import Recording
from gradproof._shadow.replay import Holds, Replay, Shift, Watch, overwrite, store
from gradproof._shadow.tape import Buffer, Load, Mark, Node, Op, Ref, StopGradient

SHADOW_EPS = measures.eps(torch.float64)

_MOST_ELEMENTS_MULTIPLIED = 2**21
"""For a larger tensor, the norm of value times gradient is estimated, which spares a temporary of its size."""

_ReplayT = TypeVar("_ReplayT", bound=Replay)


class Term(NamedTuple):
    """The change of a value, weighted by a gradient."""

    value: Mark
    gradient: Mark
    sign: int

    @property
    def marks(self) -> tuple[Mark, Mark]:
        """What identifies the term, whichever side of a balance it is on."""
        return self.value, self.gradient


class CentralDifference(NamedTuple):
    """The two sides of the balance at one step.

    Attributes:
        got: The slope that the backward predicts.
        expected: The slope that the forward shows.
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

    @property
    def is_finite(self) -> bool:
        """False if the step left the function's domain."""
        return math.isfinite(self.gap + self.noise)


class Balance:
    """The terms and variables of one recording.

    Args:
        recording: The forward and backward to measure.
        cut_out: Nodes whose backward is not judged.
        held_cuts: Cuts that count as part of the function.
        waived: Terms that make up for the imbalance of accepted hooks and nodes.
    """

    def __init__(
        self,
        recording: Recording,
        cut_out: Iterable[Node],
        held_cuts: Iterable[StopGradient],
        waived: Iterable[Term] = (),
    ) -> None:
        self.recording = recording
        self.tape = recording.tape
        self.cut_out = list(cut_out)
        self.held_cuts = list(held_cuts)
        self.waived = list(waived)
        self.variables = [Variable(leaf.name, leaf.node, leaf.value, leaf.gradient) for leaf in recording.leaves]
        self.terms = [Term(output.value, output.seed, 1) for output in recording.outputs] + self.waived
        for node in self.cut_out:
            self._cut_out(node)
        # A leaf is moved before a replay starts. These are written into it on the way.
        self.inner_variables = [variable for variable in self.variables if not variable.node.leaf]

    def holding(self, cuts: Iterable[StopGradient]) -> "Balance":
        """The same with other cuts held. It has the same variables, so points and directions serve both."""
        other = Balance(self.recording, self.cut_out, cuts, self.waived)
        other.variables = self.variables
        other.inner_variables = self.inner_variables
        return other

    def base_point(self, offset: Direction | None = None, least_magnitude: float = 0.0) -> BasePoint:
        """Run the forward and the backward. Every cut's value is kept, so any can be held later."""
        offset, holds = offset or {}, Holds(self.tape.cuts)
        folds = scratch.is_large(leaf.tensor for leaf in self.recording.leaves)
        point = BasePoint(offset, holds, partial(self._run_at, offset, holds), folds)
        point.run_again(self._watch_for(point))
        products = (
            measures.product_norm(point.tensors[term.gradient], point.tensors[term.value]) for term in self.terms
        )
        point.magnitude = max(measures.total(products), least_magnitude)
        for variable in self.variables:
            if variable.gradient is None:
                _measure_variable(point, variable, None)
        return point

    def _run_at(self, offset: Direction, holds: Holds, watch: Watch) -> None:
        for variable in self.inner_variables:
            if variable in offset:
                watch[variable.value].insert(0, partial(_add_move, offset[variable]))
        Replay(self.tape, _shifts(offset, 1.0), watch, holds).run()

    def replay(self, point: BasePoint, direction: Direction, step: float, watch: Watch) -> Replay:
        """A pass, not yet run, at `step` along `direction` from the point."""
        return self._prepare(Replay, point, direction, step, watch)

    def adjoint(self, point: BasePoint, spans: list[range], watch: Watch) -> Adjoint:
        """A pass at the point, not yet run, whose operators within `spans` torch can differentiate."""
        return self._prepare(partial(Adjoint, spans=spans), point, {}, 0.0, watch)

    def values(self, point: BasePoint, direction: Direction, step: float, marks: Iterable[Mark]) -> dict[Mark, Tensor]:
        """The tensors at some marks of the forward, at `step` along `direction`."""
        found: dict[Mark, Tensor] = {}
        self.replay(point, direction, step, storing(found, marks)).run(self.tape.forward_end)
        return found

    def predict(self, point: BasePoint, direction: Direction) -> float:
        """The right side of the balance: the slope that the point's gradients promise along a direction."""
        return math.fsum(self.slopes(point, direction).values())

    def slopes(self, point: BasePoint, direction: Direction) -> dict[Variable, float]:
        """Each variable's part of that."""
        moves = self._with_shared_memory(direction)
        dots = {each: dot_with(point.gradients[each], move) for each, move in moves.items() if each in point.gradients}
        unknown = [variable for variable, dot in dots.items() if dot is None]
        dots |= point.of_gradients(unknown, lambda each, gradient: measures.dot(gradient, moves[each].pattern))
        return {variable: moves[variable].factor * dot for variable, dot in dots.items() if dot is not None}

    def measure(self, point: BasePoint, direction: Direction, step: float, got: float = 0.0) -> CentralDifference:
        """The left side of the balance, set beside the prediction `got`."""
        marks = [term.value for term in self.terms]
        ahead = self.values(point, direction, step, marks)
        behind = self.values(point, direction, -step, marks)
        changes, bends = [], []
        for value, gradient, sign in self.terms:
            pieces = measures.pieces(point.tensors[gradient], point.tensors[value], ahead[value], behind[value])
            for weights, centre, up, down in pieces:
                change, bend = _differences(weights, centre, up, down)
                changes.append(sign * measures.dot(weights, change))
                bends.append(measures.norm(bend.mul_(weights)))
        input_magnitude = measures.total(point.products[variable] for variable in direction)
        return CentralDifference(
            step=step,
            got=got,
            expected=sum(changes) / (2 * step),
            noise=measures.total(bends) / (2 * step),
            rounding=SHADOW_EPS * math.hypot(input_magnitude, point.magnitude) / (2 * step),
        )

    def leaf_shifts(self, direction: Direction) -> dict[Buffer, list[Shift]]:
        """How a step of 1 moves each buffer that holds leaves, and that nothing else changes."""
        buffers = (leaf.value.ref.buffer for leaf in self.recording.leaves)
        found: dict[Buffer, list[Shift]] = {buffer: [] for buffer in buffers if buffer.is_constant}
        for shift in _shifts(direction, 1.0):
            if shift.ref.buffer in found:
                found[shift.ref.buffer].append(shift)
        return found

    def unshared_variables(self) -> list[Variable]:
        """The variables that share no memory with another, nor within themselves."""
        shared = {variable for group in self._sharing_groups() for variable in group}
        return [variable for variable in self.variables if variable not in shared]

    def _cut_out(self, node: Node) -> None:
        made = self._buffers_made_by(node)
        for number, value in node.outputs.items():
            gradient = node.grad_outputs.get(number)
            if value.ref.buffer in made and not value.ref.overlaps() and not value.ref.buffer.whole:
                self.variables.append(Variable(f"output {number} of {node.name}", node, value, gradient))
            elif gradient is not None:
                # An alias of an input cannot be moved by itself, so its effect is subtracted instead.
                self.terms.append(Term(value, gradient, -1))
        for index, gradient in node.grad_inputs.items():
            edge = node.inputs[index]
            if edge is not None and edge.value is not None:
                self.terms.append(Term(edge.value, gradient, 1))

    def _buffers_made_by(self, node: Node) -> set[Buffer]:
        """The memory that is a node's own, as opposed to that of its arguments."""
        outputs = {value.ref.buffer for value in node.outputs.values()}
        if not node.forward:  # torch's own node: one operator, or else a view
            return outputs if node.opaque or node.op else set()
        made = outputs - {mark.ref.buffer for mark in node.arguments}
        for position in node.forward:
            entry = self.tape.entries[position]
            if isinstance(entry, Op):
                made.update(ref.buffer for ref in entry.results)
            elif isinstance(entry, Load):
                made.add(entry.ref.buffer)
        return made

    def _watch_for(self, point: BasePoint) -> Watch:
        """The listeners that apply a point's offset, and fill in its tensors and its sets of nodes."""
        marks = {mark for term in self.terms for mark in term.marks}
        marks |= {variable.value for variable in self.inner_variables}
        watch = storing(point.tensors, marks)
        for variable in self.variables:
            if variable.gradient is not None:
                watch[variable.gradient].append(partial(_measure_variable, point, variable))
        for node in self.tape.nodes:
            for mark in node.grad_outputs.values():
                watch[mark].append(partial(_note_if_busy, point, node))
            for mark in node.steering:
                watch[mark].append(partial(_note_if_strayed, point, node, mark))
        return watch

    def _prepare(
        self, make: Callable[..., _ReplayT], point: BasePoint, direction: Direction, step: float, watch: Watch
    ) -> _ReplayT:
        for variable in self.inner_variables:
            centre = point.tensors[variable.value]
            watch[variable.value].insert(0, partial(_write_moved, centre, direction.get(variable), step))
        shifts = _shifts(point.offset, 1.0) + _shifts(direction, step)
        return make(self.tape, shifts, watch, point.holds.narrowed(self.held_cuts))

    def _sharing_groups(self) -> list[list[Variable]]:
        """The leaves of each buffer in which some elements share an address."""
        groups: dict[Buffer, list[Variable]] = {}
        for variable in self.variables:
            if variable.node.leaf:
                groups.setdefault(variable.value.ref.buffer, []).append(variable)
        return [group for group in groups.values() if _overlap([variable.value.ref for variable in group])]

    def _with_shared_memory(self, direction: Direction) -> Direction:
        """How far each variable really moves, given that leaves which share memory move each other."""
        result = dict(direction)
        for group in self._sharing_groups():
            buffer = group[0].value.ref.buffer
            moved = torch.zeros(buffer.size, dtype=torch.float64, device=buffer.device)
            for variable in group:
                if variable in direction:
                    variable.value.ref.add_into(moved, direction[variable].pattern, direction[variable].factor)
            result.update({variable: Move(variable.value.ref.view(moved), 1.0) for variable in group})
        return result


def storing(found: MutableMapping[Mark, Tensor], marks: Iterable[Mark]) -> Watch:
    """Listeners for a replay that put the tensor at each mark into `found`."""
    return defaultdict(list, {mark: [partial(store, found, mark)] for mark in marks})


def dot_with(gradient: Summary, move: Move) -> float | None:
    """The inner product of a gradient and a move's pattern. None if that takes more than the gradient's fold."""
    if not gradient.is_folded:
        return measures.dot(gradient.values, move.pattern)
    return measures.dot(gradient.values, move.source.tile) if isinstance(move.source, Tiled) else None


def _measure_variable(point: BasePoint, variable: Variable, gradient: Tensor | None) -> None:
    value = point.value(variable)
    point.sizes[variable] = measures.rms(value)
    point.norms[variable] = 0.0
    if gradient is not None and variable.gradient is not None:
        gradient = measures.dense(gradient)
        summary = Summary.of(gradient, may_fold=point.folds)
        if variable.gradient.ref.buffer.written and not summary.is_folded:
            summary = summary._replace(values=gradient.clone())
        point.gradients[variable], point.norms[variable] = summary, summary.norm
    if gradient is not None and gradient.numel() < _MOST_ELEMENTS_MULTIPLIED:
        point.products[variable] = measures.product_norm(gradient, value)
    else:
        # This is too high where the large values and the large gradients are different elements.
        point.products[variable] = point.sizes[variable] * point.norms[variable]


def _differences(weights: Tensor, centre: Tensor, ahead: Tensor, behind: Tensor) -> tuple[Tensor, Tensor]:
    """The first and the second difference of each element."""
    change = ahead - behind
    bend = (ahead - centre).add_(behind).sub_(centre)
    if measures.all_finite(bend):
        return change, bend
    # An element that is infinite at the point itself, or has no weight, does not mean that the step left the domain.
    counts = centre.isfinite() & (weights != 0)
    return torch.where(counts, change, 0), torch.where(counts, bend, 0)


def _shifts(direction: Direction, step: float) -> list[Shift]:
    return [
        Shift(variable.value.ref, move.source, move.factor * step)
        for variable, move in direction.items()
        if variable.node.leaf
    ]


def _overlap(refs: list[Ref]) -> bool:
    """Whether any two elements of these tensors share an address."""
    extents = [_extent_in_bytes(ref) for ref in refs if math.prod(ref.shape)]
    return any(overlapping(extents)) or any(ref.overlaps() for ref in refs)


def _extent_in_bytes(ref: Ref) -> Extent:
    size = ref.dtype.itemsize
    return Extent(ref.buffer, ref.offset * size, ref.shape, tuple(stride * size for stride in ref.stride), size)


def _add_move(move: Move, target: Tensor) -> None:
    target.add_(move.pattern, alpha=move.factor)


def _write_moved(centre: Tensor, move: Move | None, step: float, target: Tensor) -> None:
    overwrite(target, centre if move is None else torch.add(centre, move.pattern, alpha=move.factor * step))


def _note_if_busy(point: BasePoint, node: Node, gradient: Tensor) -> None:
    if node not in point.busy and measures.any_nonzero(gradient):
        point.busy.add(node)


def _note_if_strayed(point: BasePoint, node: Node, mark: Mark, value: Tensor) -> None:
    if mark.native is not None and not torch.equal(value, mark.native):
        point.strayed.add(node)
