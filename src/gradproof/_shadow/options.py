"""The choices of one recording."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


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
        draws: Gets `(schema, args, results, in_forward)` after each random operator, and may overwrite the results.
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
    draws: Callable[..., Any] | None = None
