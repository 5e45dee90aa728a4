"""The choices of one recording."""

from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from gradproof._torch import Schema


class DrawListener(Protocol):
    """Follows the random operators of one recording after another."""

    def restart(self) -> None:
        """A recording begins."""

    def __call__(self, schema: Schema, args: Any, results: list[Tensor], site: str | None, /) -> None:
        """A random operator has run, at a site of the forward or else in the backward."""


@dataclass(frozen=True)
class Options:
    """How to record.

    Attributes:
        poison: Fill uninitialised memory with NaN instead of zeros, so that a read of it shows.
        trace: Keep what is needed to trace NaN and infinity to their origin.
        protect: Give each custom backward packed copies of its incoming gradients.
        plain: Avoid fused vendor kernels, which have no float64 form.
        foreign: Stock operators to treat as opaque.
        soften: Make additive masks gentler, so that a small step shows beside them.
        calls: Keep each module's inputs and outputs.
        gradients: Keep the real values of all gradients. With `calls`, a custom node turns this on.
        widen: Compute large half-precision products in float32, where the CPU is very slow at them.
        careful: Wait for the device at each operator, to see at once whether its arguments were written unseen.
        draws: Is told of each random operator, and may overwrite its results.
    """

    poison: bool = True
    trace: bool = False
    protect: bool = False
    plain: bool = False
    foreign: frozenset[str] = frozenset()
    soften: bool = True
    calls: bool = False
    gradients: bool = False
    widen: bool = False
    careful: bool = False
    draws: DrawListener | None = None
