"""What autograd asks of every backward, in the words of a finding."""

from dataclasses import dataclass

from gradproof._gradients.real_backward import Borrowed
from gradproof._report import Kind

_BORROWED_WORDS = {
    Borrowed.INPUT: "its input",
    Borrowed.OUTPUT: "its output",
    Borrowed.INCOMING_GRADIENT: "its incoming gradient",
}


@dataclass(frozen=True)
class Demand:
    """One thing that a backward must cope with.

    Attributes:
        kind: The finding for a backward that does not.
        failure: Finishes the sentence "MyBackward ..." for it.
        refusal: Finishes the sentence "A custom backward ..." for one that raises, which is no silent bug.
    """

    kind: Kind
    failure: str
    refusal: str = ""


def _layout_demand(article: str, layout: str, after: str) -> Demand:
    return Demand(
        Kind.GRAD_OUTPUT_LAYOUT,
        f"returns another gradient when grad_output is {layout}, as it is after {after}. "
        "Call .contiguous() on it first",
        f"refuses {article} {layout} grad_output with an error",
    )


def right_when(condition: str) -> Demand:
    return Demand(
        Kind.WRONG_GRADIENT,
        f"returns a wrong gradient when grad_output {condition}",
        f"raises when grad_output {condition}",
    )


def no_write_into(what: Borrowed) -> Demand:
    return Demand(
        Kind.BACKWARD_OVERWRITES,
        f"writes into {_BORROWED_WORDS[what]}, which other parts of the graph, or a second backward, may still need. "
        "Write to a copy",
    )


SECOND_RUN = Demand(
    Kind.BACKWARD_NOT_REPEATABLE,
    "returns another gradient when it runs a second time on a retained graph. Leave what it saved unchanged",
    "refuses a second run with an error",
)
SECOND_FORWARD = Demand(
    Kind.WRONG_GRADIENT,
    "returns a wrong gradient when another forward has run before it. It reads state that each forward replaces, such "
    "as an activation on the module. Keep that on ctx",
    "raises when another forward has run before it",
)
STRIDED = _layout_demand("a", "strided", "a transpose or a slice")
EXPANDED = _layout_demand("an", "expanded", "sum() or mean()")
