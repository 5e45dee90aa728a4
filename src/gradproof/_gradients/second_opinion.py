"""A second opinion on every element of a gradient: the recorded forward, differentiated with torch's own formulas.

It ignores custom backwards and hooks, so it shows what they should have returned. It shares torch's own mistakes, so
it only points at elements, and a finite difference decides.
"""

import functools
import math
import weakref
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from gradproof._gradients.balance import Balance, dot_with
from gradproof._gradients.point import BasePoint, Direction, Variable
from gradproof._numerics import folding, measures
from gradproof._numerics.folding import Summary
from gradproof._numerics.tolerances import SEVEN_DIGIT_CONSTANT
from gradproof._numerics.tolerances import gradients as tolerances
from gradproof._run.scratch import ShelvedDict
from gradproof._shadow.adjoint import Adjoint
from gradproof._shadow.float64_ops import NoFloat64Error
from gradproof._shadow.tape import Edge, Mark, Node, Ref, Tape

_MOST_FETCHED = 3
"""Each folded gradient that is looked at in full takes two more passes."""


@dataclass(frozen=True)
class WrongInputGradient:
    """What a custom backward returned for one input, and what it should have."""

    edge: Edge
    got: Tensor
    expected: Tensor


class SecondOpinion:
    """What each variable's gradient should be at a point.

    Attributes:
        expected: For the variables on which there is an opinion, folded where the point's own gradients are.
    """

    def __init__(self, balance: Balance, point: BasePoint) -> None:
        self._balance, self._point = balance, point
        self._last_fetched: dict[Variable, Tensor] = {}
        try:
            found = {each: Summary.of(gradient, may_fold=point.folds) for each, gradient in self._sweep()}
        except NoFloat64Error:
            found = {}
        in_order = [variable for variable in balance.variables if variable in found]
        self.expected = {each: found[each] for each in in_order if measures.all_finite(found[each].values)}

    def whole(self, variable: Variable) -> Tensor:
        """Every element of one gradient. For a folded one that takes another sweep."""
        if not self.expected[variable].is_folded:
            return self.expected[variable].values
        if variable not in self._last_fetched:
            self._last_fetched = {variable: next(gradient for each, gradient in self._sweep() if each is variable)}
        return self._last_fetched[variable]

    def predict(self, direction: Direction) -> float:
        """The slope that it promises along a direction. Where it has no opinion, the backward's gradient counts."""
        slopes = self._balance.slopes(self._point, direction)
        dots = {each: dot_with(self.expected[each], move) for each, move in direction.items() if each in self.expected}
        if unknown := {variable for variable, dot in dots.items() if dot is None}:
            dots |= {each: measures.dot(g, direction[each].pattern) for each, g in self._sweep() if each in unknown}
        slopes |= {variable: direction[variable].factor * dot for variable, dot in dots.items() if dot is not None}
        return math.fsum(slopes.values())

    def relative_error(self, variable: Variable) -> float:
        """How far the backward's gradient is from it."""
        got, expected = self._point.gradients.get(variable), self.expected[variable]
        error = expected.norm if got is None else expected.distance(got)
        return error / (expected.norm or error or 1.0)

    @functools.cached_property
    def disputed(self) -> list[Variable]:
        """The variables with an element whose gradient is not the expected one, the worst first."""
        excess = {variable: self._excess_of_summary(variable) for variable in self.expected}
        if not any(each > 1 for each in excess.values()):
            # A fold dilutes one wrong element, as its limit grows with the number of elements in a bin.
            outliers = {each: self._outlier(each) for each, summary in self.expected.items() if summary.is_folded}
            for variable in _worst_first(outliers)[:_MOST_FETCHED]:
                excess[variable] = self._excess(self._point.gradient(variable), self.whole(variable), self._largest)
        return _worst_first(excess)

    def _excess_of_summary(self, variable: Variable) -> float:
        got, expected = self._point.gradients.get(variable), self.expected[variable]
        largest = folding.rms_of_fold(expected.shape, self._largest) if expected.is_folded else self._largest
        return self._excess(None if got is None else got.values, expected.values, largest)

    def _excess(self, got: Tensor | None, expected: Tensor, largest: float) -> float:
        return measures.peak(tolerances.element_excess(got, expected, self._tolerance, largest))

    def _outlier(self, variable: Variable) -> float:
        got, expected = self._point.gradients.get(variable), self.expected[variable]
        errors = expected.values if got is None else got.values - expected.values
        return tolerances.outlier_excess(errors, expected.rms, self._tolerance, self._largest)

    @functools.cached_property
    def _tolerance(self) -> float:
        return element_tolerance(self._balance.tape)

    @functools.cached_property
    def _largest(self) -> float:
        return max((gradient.rms for gradient in self.expected.values()), default=0.0)

    def _sweep(self) -> Iterator[tuple[Variable, Tensor]]:
        balance, forward = self._balance, range(self._balance.tape.forward_end)
        adjoint = balance.adjoint(self._point, [forward], defaultdict(list))
        adjoint.run(forward.stop)
        stops = [variable.value for variable in balance.inner_variables]
        leaves = {variable.value: variable.value.ref for variable in balance.variables if variable.node.leaf}
        cotangents = [(term.value, _signed(self._point.tensors[term.gradient], term.sign)) for term in balance.terms]
        # The sweep gives one gradient for each address, which cannot be divided among variables that share it.
        unshared = {variable.value: variable for variable in balance.unshared_variables()}
        for mark, gradient in adjoint.sweep(forward, cotangents, stops, leaves):
            if mark in unshared:
                yield unshared[mark], gradient


def on_all(balance: Balance, point: BasePoint) -> SecondOpinion:
    """The opinion on every variable. It is kept with the point, since the verdict and the diagnosis both ask."""
    key = frozenset(balance.held_cuts)
    if key not in point.opinions:
        point.opinions[key] = SecondOpinion(balance, weakref.proxy(point))  # a cycle would hold both for long
    opinion: SecondOpinion = point.opinions[key]
    return opinion


def _signed(tensor: Tensor, sign: int) -> Tensor:
    return tensor if sign == 1 else tensor * sign


def _worst_first(excess: dict[Variable, float]) -> list[Variable]:
    return sorted((variable for variable in excess if excess[variable] > 1), key=excess.__getitem__, reverse=True)


def element_tolerance(tape: Tape) -> float:
    """The relative error in one element that is not yet a fault, given the constants in this run."""
    return tolerances.element_tolerance(max((node.literal_eps for node in tape.nodes), default=0.0))


def wrong_input_gradients(
    balance: Balance, point: BasePoint, nodes: list[Node]
) -> dict[Node, list[WrongInputGradient]]:
    """For the suspects that have any, the inputs whose gradient is wrong given the one that the node got."""
    if not nodes:
        return {}
    adjoint = balance.adjoint(point, [node.forward for node in nodes], defaultdict(list))
    try:
        adjoint.run(max(node.forward.stop for node in nodes))
        by_node = {node: _wrong_inputs_of(node, adjoint, point.of_custom_nodes) for node in nodes}
    except NoFloat64Error:
        return {}
    return {node: wrong for node, wrong in by_node.items() if wrong}


def _wrong_inputs_of(node: Node, adjoint: Adjoint, gradients: ShelvedDict[Mark]) -> list[WrongInputGradient]:
    cotangents = [
        (node.outputs[number], gradients[mark]) for number, mark in node.grad_outputs.items() if number in node.outputs
    ]
    inputs = _inputs_on_tape(node)
    wrong = []
    for edge, expected in adjoint.sweep(node.forward, cotangents, (), inputs):
        if inputs[edge].overlaps():
            continue
        # A tensor that is passed twice gets the sum of two gradients.
        returned = [gradients[mark] for index, mark in node.grad_inputs.items() if node.inputs[index] == edge]
        got = sum(returned, torch.zeros_like(expected))
        if measures.peak(tolerances.element_excess(got, expected, SEVEN_DIGIT_CONSTANT)) > 1:
            wrong.append(WrongInputGradient(edge, got, expected))
    return sorted(wrong, key=lambda each: node.inputs.index(each.edge))


def _inputs_on_tape(node: Node) -> dict[Edge, Ref]:
    return {edge: edge.value.ref for edge in node.inputs if edge is not None and edge.value is not None}
