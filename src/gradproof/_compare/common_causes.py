"""Causes that both searches can find by themselves, with no mismatch to diagnose."""

from collections.abc import Iterator
from dataclasses import dataclass

from gradproof._compare.alignment import CallPair
from gradproof._compare.discrepancy import Cause, Discrepancy
from gradproof._compare.matching.calls import is_fed_alike
from gradproof._compare.mismatch import Symptom
from gradproof._compare.roles import CANDIDATE, Both, Role
from gradproof._numerics import measures
from gradproof._report import Kind
from gradproof._run.model import Call
from gradproof._run.values import Value


@dataclass(frozen=True)
class OtherShape(Cause):
    """A site returns something that cannot be compared."""

    kind = Kind.DIFFERENT_CODE
    outputs: Both[Value]

    def describe(self) -> str:
        expected, got = (f"{measures.dtype_name(value.dtype)} of shape {value.shape}" for value in self.outputs)
        return f"This site returns {got}, and the reference {expected}."


def first_other_shapes(root: CallPair, output: str = "") -> Discrepancy:
    """For models whose `output` cannot be compared: the first site that takes alike tensors and returns unlike ones."""
    order = {call: index for index, call in enumerate(_in_order_of_return(root.candidate))}
    inner = [(calls, pair) for pair in root.walk() for calls in pair.misshapen if is_fed_alike(calls)]
    if not inner:
        return blame_shapes(root.calls, root.parent, output)
    return blame_shapes(*min(inner, key=lambda each: order[each[0].candidate]))


def blame_shapes(calls: Both[Call], parent: CallPair | None, output: str = "") -> Discrepancy:
    """Two calls return tensors that cannot be compared: those named `output`, or else their first."""
    outputs = calls.map(lambda call: (call.outputs.get(output) or next(iter(call.outputs.values()))).value)
    return Discrepancy(OtherShape(outputs), "forward", CallPair.of(calls, parent))


def _in_order_of_return(call: Call) -> Iterator[Call]:
    for child in call.children:
        yield from _in_order_of_return(child)
    yield call


@dataclass(frozen=True)
class OverwritesGradient(Cause):
    """A custom backward writes into the gradient that it gets. `symptom` is what that did to the `victim` site."""

    kind = Kind.BACKWARD_OVERWRITES
    role: Role = CANDIDATE
    victim: str = ""
    symptom: Symptom | None = None

    def describe(self) -> str:
        if self.symptom is None:
            return (
                "Its backward writes into its incoming gradient, which other parts of the graph may still need. Write "
                "to a copy."
            )
        return (
            f"In the {self.role} its backward writes into its incoming gradient, which other parts of the graph "
            f"still need: in {self.victim or 'the root'}, {self.symptom}. Write to a copy."
        )
