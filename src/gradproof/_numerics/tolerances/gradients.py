"""How the gradient check judges its evidence.

Most of that evidence is a finite difference along a direction. These words recur:

- The *gap* is the finite difference minus what the backward predicts for it.
- The *noise* is how uncertain the finite difference is, as measured from second or fourth differences.
- The *threshold* is the smallest gap that noise and rounding cannot explain.
- The *change* is the size that a slope along such a direction typically has.
- The *resolution* is the threshold over the change: the smallest relative error that would be seen.
- A *kink* is a point with no derivative, such as `relu` at 0.
"""

import math

import torch
from torch import Tensor

from gradproof._numerics import measures
from gradproof._numerics.tolerances import CANCELLED_SHARE, EXACT, SEVEN_DIGIT_CONSTANT, is_half, one_rounding

_TINY = 1e-300
"""Added to a limit that may be zero, so that no error in units of it is 0 / 0."""

# Central differences in the float64 shadow

FINEST_RESOLUTION = 1e-7
"""No gap below this share of the change counts. At a step small enough to miss kinks, float64 leaves seven digits."""

SHARP_RESOLUTION = 1e-5
"""A resolution so good that no other step or point is worth trying."""

COARSEST_RESOLUTION = 1e-3
"""The worst resolution at which the shadow still passes a gradient. Beyond it the check is inconclusive."""

NOISE_MARGIN = 6
"""A gap counts from this many times its noise. Random noise gets that far about once in a billion draws."""

NEGLIGIBLE_SHARE = 1e-11
"""A gradient below this share of the largest one beside it is the shadow's own rounding."""

REAL_SHARE = 1e-9
"""A gradient, or a change in one, above this share is surely more than the shadow's own rounding."""


def smallest_gap(noise: float, rounding: float, change: float) -> float:
    """The threshold of a central difference. `rounding` is what rounding its inputs and outputs alone must cost."""
    return max(NOISE_MARGIN * math.hypot(noise, rounding), FINEST_RESOLUTION * change)


def gap_repeats(gap: float, at_other_step: float) -> bool:
    """Whether two steps show the same gap. That of a wrong gradient stays put, and that of a jump goes with 1/step."""
    return abs(at_other_step - gap) <= 0.25 * abs(gap)


def is_rounding_noise(noise: float, rounding: float) -> bool:
    """Whether noise comes from rounding and not from bends. Inner operators add to what the two ends must cost."""
    return noise < 30 * rounding


def is_kink(growth: float, noise: float, rounding: float) -> bool:
    """Whether a point lies on a kink, given the factor by which another step changed the threshold.

    Curvature shrinks with the step and rounding grows. Only a kink is equally noisy at every step.
    """
    return 0.8 < growth < 1.25 and not is_rounding_noise(noise, rounding)


def is_flat(change: float, threshold: float, magnitude: float) -> bool:
    """Whether a gradient is zero, and a slope of a millionth of the outputs' `magnitude` would have been seen."""
    return change <= EXACT and threshold <= 1e-6 * max(magnitude, 1.0)


def one_sided_slopes_agree(noise: float, gap: float) -> bool:
    """Whether a gap is far too large to be a choice between the slopes on either side, which differ by the noise."""
    return noise <= 0.01 * abs(gap)


def slopes_add_up(defect: float, gap: float, threshold: float) -> bool:
    """Whether `defect = slope(u + v) - slope(u) - slope(v)` is too small for a kink to explain a gap.

    The defect may use up the noise of its three slopes, but never most of the gap.
    """
    return abs(defect) <= 2 * max(0.02 * abs(gap), min(threshold, 0.3 * abs(gap)))


def has_faded(at_point: float, beside: float, largest: float) -> bool:
    """Whether the norm of a real gradient vanishes just beside the point, as on the flat side of a `clamp`."""
    return at_point > REAL_SHARE * largest and beside < 1e-6 * at_point


def is_drowned(own_change: float, change: float, threshold: float) -> bool:
    """Whether one tensor's part of the change is real, but so small that it could be 1% wrong and not show."""
    return NEGLIGIBLE_SHARE * change < own_change < 100 * threshold


# Single elements, against a second opinion


def element_tolerance(literal_eps: float) -> float:
    """The relative error of an element that is no fault yet, in code whose constants were rounded to `literal_eps`."""
    return max(SEVEN_DIGIT_CONSTANT, literal_eps / 2)


def element_excess(got: Tensor | None, expected: Tensor, tolerance: float, largest: float = 0.0) -> Tensor:
    """The error of each element in units of its limit, so that above 1 is wrong. None stands for zeros.

    The limit includes the tensor's typical size, since another formula cancels differently near zero. `largest` is
    the typical size of the largest gradient beside it.
    """
    error = (expected if got is None else got - expected).abs()
    return error / expected.abs().add_(measures.rms(expected)).mul_(tolerance).add_(NEGLIGIBLE_SHARE * largest + _TINY)


def outlier_excess(errors: Tensor, rms: float, tolerance: float, largest: float) -> float:
    """For the errors in the bins of a fold, above 1 if one of them may hold a wrong element of a tensor of size `rms`.

    Such a bin is beyond the least limit of an element, and stands out from the others, whose errors are those of
    rounded constants. Twelve medians are eight standard deviations, which are never reached by chance.
    """
    limit = tolerance * rms + NEGLIGIBLE_SHARE * largest + _TINY
    return measures.peak(errors) / max(limit, 12 * float(errors.abs().median()))


def jacobian_limit(slope: Tensor, noise: Tensor, typical: Tensor, eps: float) -> Tensor:
    """How far each entry of a Jacobian from real backwards may lie from its finite difference.

    A row beyond this is no finding yet: it gets the full check. `typical` is the root mean square of each row.
    """
    return NOISE_MARGIN * noise + max(8 * eps, 1e-6) * (slope.abs() + typical) + _TINY


def tangent_floor(slope: Tensor, bend: Tensor, value: Tensor, step: float) -> float:
    """The error that every element of a forward-mode tangent may have. `bend` is the noise of each slope.

    One element's noise may be zero by chance, so the median of all counts too, and so does the rounding of `value`.
    """
    typical_bend = float(bend.abs().median()) if bend.numel() else 0.0
    rounding = 16 * measures.eps(torch.float64) * measures.rms(value) / step
    return 30 * typical_bend + rounding + SEVEN_DIGIT_CONSTANT * measures.rms(slope)


def tangent_limit(slope: Tensor, bend: Tensor, floor: float) -> Tensor:
    """How far each element of a forward-mode tangent may lie from its finite difference."""
    return NOISE_MARGIN * bend.abs() + SEVEN_DIGIT_CONSTANT * slope.abs() + floor


# Finding the node or the line at fault


def breaks_balance(imbalance: float, threshold: float, change: float, product: float, step: float) -> bool:
    """Whether one node has a real part in a gap.

    Two nodes may share a gap that only just counts, hence half of its threshold. The node's own `change` may be far
    larger than that of the whole, and so may the `product` of its values and gradients, which rounding works on.
    """
    rounding = 4 * measures.eps(torch.float64) * product / step
    return abs(imbalance) > max(threshold / 2, 3 * FINEST_RESOLUTION * change, rounding)


def cancel_out(effect: float, other: float) -> bool:
    """Whether two errors undo each other, as scaling a gradient up and down again does. Together they are right."""
    return abs(effect + other) < 1e-4 * abs(effect)


def swallows_step(inner_magnitude: float, magnitude: float) -> bool:
    """Whether a value on the way is so much larger than the outputs that its rounding may be the whole gap."""
    return inner_magnitude > 2 * magnitude


def would_see(resolution: float, error: float) -> bool:
    """Whether a check that passed was so fine that it rules out a relative error which another one measured."""
    return resolution < error / 10


# The real run, in the user's own dtypes

HARMLESS_ERROR = 1e-4
"""A relative error of the real run below this is never a finding, whatever the dtype could have done."""

ROUNDING_MARGIN = 4.0
"""An error counts from this many times what emulated rounding explains, since that is only a random draw."""

SPACINGS_PER_OPERATOR = 4
"""How coarsely a whole run is emulated. One operator on the tape stands for a kernel that rounds at many steps."""

ALIKE_ROUNDING = 16.0
"""How far rounding errors outgrow independent random ones when many equal terms round the same way."""

GROSS_ERROR = 0.25
"""A real gradient that is this far from the shadow's is looked into, even if the recorded run had the same one."""


USELESS_ERROR = 0.5
"""A real result that is this far from the exact one is of no use, even if rounding explains it. It cannot pass."""

LOST_ERROR = 0.9
"""The same for the gradient of one tensor among many, which half precision may well move by tens of per cent."""


def rounding_limit(eps: float, spacings: float = ROUNDING_MARGIN) -> float:
    """The relative error up to which two computations of one gradient agree: a few spacings of their dtype."""
    return max(HARMLESS_ERROR, spacings * eps)


def mode_limit(eps: float) -> float:
    """How far forward mode and the backward may disagree. They share no rounding, and each rounds at every operator."""
    return rounding_limit(eps, spacings=16)


def exceeds_rounding(error: float, explained: float) -> bool:
    """Whether an error is more than bad luck beside the one that emulated rounding gave."""
    return error > ROUNDING_MARGIN * explained


def exceeds_kinks(error: float, kinks: float) -> bool:
    """Whether an error is well beyond that of all the elements which rounding can push across a kink."""
    return error > 2 * kinks


def gradient_size(norm: float, count: int, largest: float) -> float:
    """What the error of a gradient with `count` elements is relative to. `largest` is a root mean square."""
    return max(norm, CANCELLED_SHARE * largest * math.sqrt(count))


def cancels_to_noise(exact: float, error: float, largest: float, eps: float) -> bool:
    """Whether a real gradient is the rounding of terms that cancel. All three sizes are root mean squares.

    A gradient that is merely small keeps its digits. An `eps` of 1e-6 in a denominator leaves a few of them.
    """
    return exact <= 1e-5 * largest and error > (1.0 if is_half(eps) else 0.01) * exact


def is_stale_copy(distance: float, size: float) -> bool:
    """Whether a tensor was made from a weight, by a cast and perhaps some steps ago. Unrelated ones differ by 140%."""
    return distance < 0.1 * size


def layout_floor(own_norm: float, largest_norm: float) -> float:
    """The least that a change in one result of a backward is measured against, from its norms in a plain run.

    A constant `grad_output` may cancel to pure rounding, as in a softmax, and so may one result beside the others.
    """
    return max(own_norm, 0.01 * largest_norm)


def follows_real_run(distance: float, size: float, eps: float = 0.0) -> bool:
    """Whether the shadow took the real run's path. It may rightly take another, such as an eigenvector's other sign."""
    return distance <= max(1e-3, eps) * size


def is_saturated(error: float, incoming: float, eps: float) -> bool:
    """Whether the error of a gradient is no more than that of rounding the `incoming` one, whatever is left of it."""
    return error <= eps * incoming


def outputs_differ(distance: float, size: float, eps: float) -> bool:
    """Whether two runs differ by more than another order of their sums explains."""
    return distance > max(100 * measures.eps(torch.float32), 4 * eps) * size


def computes_other_values(distance: float, size: float, eps: float) -> bool:
    """Whether the real run is another function than the eager one. A compiler's fusions alone stay well below this."""
    return size > 0 and outputs_differ(distance / 10, size, eps)


def nudge_shows(distance: float, size: float, eps: float) -> bool:
    """Whether outputs moved when a value that left torch was changed. Half precision must not hide a small term."""
    return distance > min(16 * eps, HARMLESS_ERROR) * size


def grows_with_nudge(distance: float, at_double: float) -> bool:
    """Whether twice the change moves the outputs further, as arithmetic on a value does and a branch on it does not."""
    return at_double > 1.2 * distance


# Opaque kernels, integrated along a segment in their own dtype

RANDOM_DIRECTION_MARGIN = 3
"""The gap along a random direction is the error times a standard normal number, which may be small by chance."""


def segment_noise(output_bends: float, slope_bends: float, level: float, grain: float, eps: float) -> float:
    """The noise of a segment's gap.

    A fourth difference has sqrt(70) times the noise of one point. The difference of the two ends has sqrt(2) times,
    and Boole's rule over four steps about 2.1 times: hence the two weights.

    Args:
        output_bends: The norm of the fourth differences of the weighted outputs.
        slope_bends: The same for the gradient times the step.
        level: The norm of the weighted outputs, which are rounded at least once.
        grain: The spacing on which they lie, where that is known. Rounding to it leaves about 0.3 of it.
        eps: The kernel's precision.
    """
    of_outputs = math.hypot(0.2 * output_bends, one_rounding(eps) * level)
    return max(math.hypot(of_outputs, 0.25 * slope_bends), 0.3 * grain)


def segment_threshold(noise: float, shared_bend: float, change: float, eps: float) -> float:
    """The smallest gap that counts along a segment.

    `shared_bend` is the fourth difference of the summed slope. It bounds the error of Boole's rule where all elements
    bend the same way, which noise that adds up in squares would miss.
    """
    return 5 * noise + 0.3 * abs(shared_bend) + max(eps / 2, 1e-6) * change


def gap_scales(gap: float, at_half_length: float, half_threshold: float) -> bool:
    """Whether half the segment shows half the gap. That of a jump or a sharp bend does not scale with the length."""
    slack = min(half_threshold, 0.3 * abs(gap))
    return abs(at_half_length - gap / 2) <= 0.15 * abs(gap) + slack


def kernel_is_resolved(uniform_resolution: float, eps: float) -> bool:
    """Whether a kernel was checked finely enough to pass. Half precision can do little more than see a wrong factor."""
    return uniform_resolution <= (0.25 if is_half(eps) else 0.05)
