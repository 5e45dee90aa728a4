"""When two runs that should give the same answer count as different.

An element's error is its difference over its own size plus the tensor's typical size, and a tensor's is its largest.
"""

EXACT = 1e-10
"""Far above float64's rounding, and far below the 1e-8 of a fault that hides under float32's."""

_ROUNDINGS = 512
"""Where an operator has no float64 form, a run has this many times its `eps` to spare for all that follows."""

_COARSEST = 0.25

VANISHING_GRADIENT = 1e-3
"""A gradient below this share of the others' typical size may be pure rounding, like that of the keys' bias."""

JITTER_SHARES = (1e-3, 1e-6)
"""Stored values are moved by these shares of their `stored_rounding`, and both must tell the same.

The first may tip a `round` or a top-k, so that the model jumps. The second may drown in float64's own rounding.
"""

MOST_FROM_STORED_ROUNDING = 0.5
"""A larger error is never put down to that."""

SAME_MODEL_SINGLE = 1e-2
SAME_MODEL_HALF = 0.5
"""The median error by which a real run may be off its float64 twin. A kernel that misreads float64 is further off."""

FINEST_SHARE = 0.01
COARSEST_MATCH = 1e-6
"""A value is looked for in the other run to this share of the output's error. Coarser matches would come by chance."""


def same_answer(eps: float) -> float:
    """The largest error that rounding explains, in runs whose coarsest arithmetic has this `eps`."""
    return min(max(EXACT, _ROUNDINGS * eps), _COARSEST)


def stored_rounding(eps: float) -> float:
    """How far off a value may be that was stored with this `eps`. A rotary table's angles lose more than one."""
    return min(64 * eps, 1 / 64)
