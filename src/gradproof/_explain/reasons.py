"""Why a row's attributions are not complete: first as data, then in words."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto

from gradproof._explain.quadrature import AdaptiveIntegral, Obstacle
from gradproof._numerics.tolerances import attributions as tolerances
from gradproof._numerics.tolerances import is_half
from gradproof._report.words import percent

PADDING_HINT = "If the model masks its padding, give another token as baselines=, such as that for unknown words."


class EndFault(Enum):
    """What is wrong at an end of the path, so that not even an exact integral would be complete."""

    INPUT_NOT_FINITE = auto()
    BASELINE_NOT_FINITE = auto()
    DEPENDS_ON_BATCH = auto()
    BYPASS = auto()


@dataclass(frozen=True)
class Incompleteness:
    """Its cause, and for a bypass, the share of the target's change that goes round the chosen layers."""

    cause: Obstacle | EndFault
    bypassed_share: float = 0.0


def diagnose(
    integral: AdaptiveIntegral, value_at_exact_start: Callable[[], float], whole_batch_only: bool
) -> Incompleteness:
    """The cause for an integral that misses its tolerance.

    The integral starts just inside the path. `value_at_exact_start` runs the model once more, at its very start.
    """
    if not math.isfinite(integral.value):
        return Incompleteness(EndFault.INPUT_NOT_FINITE)
    if not math.isfinite(integral.baseline_value):
        return Incompleteness(EndFault.BASELINE_NOT_FINITE)
    if integral.obstacle is Obstacle.NOT_FINITE:
        return Incompleteness(Obstacle.NOT_FINITE)
    if integral.obstacle is Obstacle.WRONG_GRADIENT and whole_batch_only:
        return Incompleteness(Obstacle.WRONG_GRADIENT)  # where rows affect each other, the ends tell nothing more

    allowed = integral.tolerance * integral.scale / 2  # at each of the two ends
    noise = tolerances.rerun_noise(integral.eps, integral.value_size)
    if at_an_end := _at_the_ends(integral, max(allowed, noise), value_at_exact_start):
        return at_an_end
    if is_half(integral.eps) and noise > allowed:  # such rounding looks like jumps, or like a wrong gradient
        return Incompleteness(Obstacle.ROUNDING)
    return Incompleteness(integral.obstacle or Obstacle.ROUNDING)


def _at_the_ends(
    integral: AdaptiveIntegral, limit: float, value_at_exact_start: Callable[[], float]
) -> Incompleteness | None:
    """The cause, if an end of the path is further than `limit` from the value that the target should have there."""
    if abs(integral.stop_value - integral.value) > limit:
        return Incompleteness(EndFault.DEPENDS_ON_BATCH)
    missed = abs(integral.start_value - integral.baseline_value)
    if missed > limit:
        if abs(value_at_exact_start() - integral.baseline_value) <= limit:
            return Incompleteness(Obstacle.JUMP)
        return Incompleteness(EndFault.BYPASS, bypassed_share=missed / integral.scale)
    return None


_SENTENCES: dict[Obstacle | EndFault, str] = {
    EndFault.INPUT_NOT_FINITE: "The target is NaN or infinite at the input itself.",
    EndFault.BASELINE_NOT_FINITE: "The target is NaN or infinite at the baseline. Choose another.",
    EndFault.DEPENDS_ON_BATCH: (
        "The model gives another result for the same row in another batch. Its rows must be independent, and not "
        "random."
    ),
    EndFault.BYPASS: (
        "A path from the inputs to the target goes round the chosen layers, and carries {share} of the change. Add "
        "the layers on it, or give the inputs that take it themselves as their baselines."
    ),
    Obstacle.NOT_FINITE: "The target or its gradient is NaN or infinite on the path. Choose another baseline.",
    Obstacle.WRONG_GRADIENT: (
        "The gradient is not the slope of the target, so more points do not help. Look for detach, no_grad or a "
        "straight-through step; gp.check_gradients finds them."
    ),
    Obstacle.JUMP: (
        "The target jumps on the path, and no gradient accounts for a jump. Look for a discrete choice in the model, "
        "or for a norm of a baseline of zeros, and try another baseline."
    ),
    Obstacle.ROUNDING: (
        "The rounding of the model's dtype is larger than the tolerance. Use a wider dtype, or a larger tolerance."
    ),
    Obstacle.OUT_OF_POINTS: "The path is too rough for this tolerance, even with 4,000 points. Use a larger one.",
}


def describe(incompleteness: Incompleteness, has_tokens: bool, whole_batch_only: bool) -> str:
    """The reason that the user reads. `has_tokens` says that some baseline is made of integers."""
    cause = incompleteness.cause
    text = _SENTENCES[cause].format(share=percent(incompleteness.bypassed_share))
    if has_tokens and cause in (EndFault.BASELINE_NOT_FINITE, EndFault.BYPASS):
        return f"{text} {PADDING_HINT}"
    if whole_batch_only and cause is Obstacle.WRONG_GRADIENT:
        return f"{text} Rows that affect each other, or random draws, do this too."
    return text
