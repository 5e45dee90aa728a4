"""A second opinion on every element of a gradient: the recorded forward, differentiated with torch's own formulas.

It ignores custom backwards and hooks, so it shows what they should have returned. It shares torch's own mistakes, so
it only points at elements, and a finite difference decides.
"""

from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor

from gradproof._gradients.balance import Balance, BasePoint, Variable, storing
from gradproof._numerics import measures
from gradproof._numerics.tolerances import SEVEN_DIGIT_CONSTANT
from gradproof._numerics.tolerances import gradients as tolerances
from gradproof._shadow.adjoint import Adjoint
from gradproof._shadow.float64_ops import NoFloat64Error
from gradproof._shadow.tape import Edge, Mark, Node, Ref, Tape


@dataclass(frozen=True)
class WrongInputGradient:
    """What a custom backward returned for one input, and what it should have."""

    edge: Edge
    got: Tensor
    expected: Tensor


def expected_gradients(balance: Balance, point: BasePoint) -> dict[Variable, Tensor]:
    """The second opinion on each variable's gradient, where there is one."""
    forward = range(balance.tape.forward_end)
    adjoint = balance.adjoint(point, [forward], defaultdict(list))
    stops = [variable.value for variable in balance.inner_variables]
    leaves = {variable.value: variable.value.ref for variable in balance.variables if variable.node.leaf}
    try:
        adjoint.run(forward.stop)
        cotangents = [(term.value, point.tensors[term.gradient] * term.sign) for term in balance.terms]
        found = adjoint.sweep(forward, cotangents, stops, leaves)
    except NoFloat64Error:
        return {}
    # The sweep gives one gradient for each address, which cannot be divided among variables that share it.
    expected = {variable: found[variable.value] for variable in balance.unshared_variables()}
    return {variable: gradient for variable, gradient in expected.items() if measures.all_finite(gradient)}


def element_tolerance(tape: Tape) -> float:
    """The relative error in one element that is not yet a fault, given the constants in this run."""
    return tolerances.element_tolerance(max((node.literal_eps for node in tape.nodes), default=0.0))


def disputed_variables(tape: Tape, point: BasePoint, expected: dict[Variable, Tensor]) -> list[Variable]:
    """The variables with an element whose gradient is not the expected one, the worst first."""
    largest = max((measures.rms(gradient) for gradient in expected.values()), default=0.0)
    tolerance = element_tolerance(tape)
    excess = {
        variable: measures.peak(tolerances.element_excess(point.gradient(variable), gradient, tolerance, largest))
        for variable, gradient in expected.items()
    }
    worst_first = sorted(excess, key=excess.__getitem__, reverse=True)
    return [variable for variable in worst_first if excess[variable] > 1]


def wrong_input_gradients(
    balance: Balance, point: BasePoint, nodes: list[Node]
) -> dict[Node, list[WrongInputGradient]]:
    """For the custom nodes that have any, the inputs whose gradient is wrong given the one that the node got."""
    if not nodes:
        return {}
    gradients: dict[Mark, Tensor] = {}
    marks = [mark for node in nodes for mark in (*node.grad_outputs.values(), *node.grad_inputs.values())]
    adjoint = balance.adjoint(point, [node.forward for node in nodes], storing(gradients, marks))
    try:
        adjoint.run()
        by_node = {node: _wrong_inputs_of(node, adjoint, gradients) for node in nodes}
    except NoFloat64Error:
        return {}
    return {node: wrong for node, wrong in by_node.items() if wrong}


def _wrong_inputs_of(node: Node, adjoint: Adjoint, gradients: dict[Mark, Tensor]) -> list[WrongInputGradient]:
    cotangents = [
        (node.outputs[number], gradients[mark]) for number, mark in node.grad_outputs.items() if number in node.outputs
    ]
    inputs = _inputs_on_tape(node)
    wrong = []
    for edge, expected in adjoint.sweep(node.forward, cotangents, (), inputs).items():
        if inputs[edge].overlaps():
            continue
        # A tensor that is passed twice gets the sum of two gradients.
        returned = [gradients[mark] for index, mark in node.grad_inputs.items() if node.inputs[index] == edge]
        got = sum(returned, torch.zeros_like(expected))
        if measures.peak(tolerances.element_excess(got, expected, SEVEN_DIGIT_CONSTANT)) > 1:
            wrong.append(WrongInputGradient(edge, got, expected))
    return wrong


def _inputs_on_tape(node: Node) -> dict[Edge, Ref]:
    return {edge: edge.value.ref for edge in node.inputs if edge is not None and edge.value is not None}
