"""Why a row's attributions are not complete."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

from gradproof._explain.quadrature import Integral
from gradproof._report.words import percent

if TYPE_CHECKING:
    from gradproof._explain.path import Path

PADDING = "If the model masks its padding, give another token as baselines=, such as that for unknown words."

_STUCK = {
    "non-finite": "The target or its gradient is NaN or infinite on the path. Choose another baseline.",
    "gradient": (
        "The gradient is not the slope of the target, so more points do not help. Look for detach, no_grad or a "
        "straight-through step; gp.check_gradients finds them."
    ),
    "jump": (
        "The target jumps on the path, and no gradient accounts for a jump. Look for a discrete choice in the model, "
        "or for a norm of a baseline of zeros, and try another baseline."
    ),
    "rounding": (
        "The rounding of the model's dtype is larger than the tolerance. Use a wider dtype, or a larger tolerance."
    ),
    "budget": "The path is too rough for this tolerance, even with 4,000 points. Use a larger one.",
}


def why(integral: Integral, tolerance: float, eps: float, exact_start: Callable[[], float], path: "Path") -> str:
    """`exact_start` evaluates the very start of the path, which the integral avoids."""
    limit, (start, stop) = tolerance * integral.scale / 2, integral.ends
    noise = 4 * eps * max(abs(integral.real), abs(integral.base))
    padding = f" {PADDING}" * any(not tensor.is_floating_point() for tensor in path.baselines.values())
    if not math.isfinite(integral.real):
        return "The target is NaN or infinite at the input itself."
    if not math.isfinite(integral.base):
        return f"The target is NaN or infinite at the baseline. Choose another.{padding}"
    if integral.stuck == "gradient" and path.aligned:
        return f"{_STUCK['gradient']} Rows that affect each other, or random draws, do this too."
    if integral.stuck == "non-finite":
        return _STUCK["non-finite"]
    if abs(stop - integral.real) > max(limit, noise):
        return (
            "The model gives another result for the same row in another batch. Its rows must be independent, "
            "and not random."
        )
    if abs(start - integral.base) > max(limit, noise):
        if abs(exact_start() - integral.base) <= max(limit, noise):
            return _STUCK["jump"]
        return (
            f"A path from the inputs to the target goes round the chosen layers, and carries "
            f"{percent(abs(start - integral.base) / integral.scale)} of the change. Add the layers on it, or "
            f"give the inputs that take it themselves as their baselines.{padding}"
        )
    return _STUCK["rounding" if eps > 1e-5 and noise > limit else integral.stuck or "rounding"]
