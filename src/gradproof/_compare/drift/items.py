"""How a diff names what it accounts for, and why some of it has nothing to verify."""

from enum import StrEnum

from gradproof._compare.alignment import CallPair
from gradproof._report.coverage import Item, Part, Phase
from gradproof._run.model import Weight


class Reason(StrEnum):
    """The reasons that the searches give."""

    NOTHING_FINITE = "It is empty, or all NaN, in both runs. Record a step with real data."
    NO_ROWS = "It got no rows, as an expert does that no token is routed to."
    UNLIKELY_FLIP = (
        "Some of its integers differ, which rounding seldom causes. Record more steps to see if that recurs."
    )
    ZERO_GRADIENT = "It is zero in both runs, as it is before a zero weight. Record more steps to see it."
    NO_GRADIENT = "The backward reaches it in neither run."
    ALL_NOISE = "The terms of its gradient cancel, so that only rounding is left."


def of_site(pair: CallPair, phase: Phase) -> Item:
    """The forward or the backward of a call site."""
    return Item(Part.SITE, pair.site, phase)


def of_weight(weight: Weight, phase: Phase) -> Item:
    """A weight's value, which is its "forward", its gradient or its update."""
    return Item(Part.BUFFER if weight.buffer else Part.WEIGHT, weight.name, phase)


def of_output(site: str, name: str) -> Item:
    """A result of the model, or of a part that was called by itself."""
    return Item(Part.OUTPUT, f"{name} of {site}" if site else name, "forward")


def is_outermost(pair: CallPair) -> bool:
    """Whether the code around the model makes this call."""
    return pair.parent is not None and pair.parent.outside
