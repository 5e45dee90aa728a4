"""Rules for two runs that cannot be replayed, and so are judged by how far they have drifted apart.

A site is blamed for the error that it *adds*. It may round once more, and enlarge the error that it was given, which
is called the *inherited* error. Everything here is generous, since the runs' own drift is the only yardstick.
"""

import math

from gradproof._numerics.tolerances import EXACT, is_double, is_half, one_rounding

GROWTH = 10.0
"""How much well-conditioned code may enlarge the error that it inherits."""

FLOAT32_SITE = 2e-5
"""What one site may add in float32. Sums over thousands of terms, taken in another order, come to about a third."""

_SAME_NUMBERS = 1e-6
_SAME_DOUBLES = 1e-13

MOST_GAIN = 1e3
"""A site's *gain* is how much more than `GROWTH` it was seen to amplify. Beyond this its output is all cancellation."""

MOST_INNER_GAIN = 30.0
"""The same for a tensor in the middle of a site, and for a gradient, where the gain is only a guess."""

UNMEASURED_GAIN = 3.0
"""The gain that is assumed where no gradient shows it. In half precision the rounding is allowance enough."""

UNRECORDED_LAYERS = 5.0
"""The further gain of code that may hold any number of layers: a compiled module, or the code around the model."""

SCALAR_LIKE = 16
"""A tensor with fewer elements is likely a sum, such as a loss, in which errors that lean one way add up."""

MOST_CARRIED = 0.1
"""An input may be an earlier result of the model, as a recurrent state is. If it is further off, it is other data."""

NOISE_SHARE = 1e-2
"""A gradient that is smaller than this share of the largest beside it may be all noise."""

NEARLY_SCALING, MOSTLY_SCALING, PARTLY_SCALING = 0.99, 0.9, 0.7
"""Rounding has no direction. So it cannot explain a difference of which a change of scale makes up this share."""

UNRELATED = 0.5
"""Two weights that differ by more did not start from the same values."""

UNBELIEVABLE = 1e-6
"""Rounding is believed to have crossed a kink or a jump, until the chance of all crossings at a site is below this."""

PARALLEL_REPLICAS = 1e-3
"""Replicas of a gradient whose directions differ by more were not synchronised."""

SAME_REPLICAS = 1e-5
"""Replicas run the same kernels on the same numbers, so anything beyond float32's rounding is a fault."""

SAME_SETTING = 1e-6
"""A learning rate may have passed through float32."""


def site_rounding(eps: float) -> float:
    """The error that one site's own rounding may add."""
    return EXACT if is_double(eps) else max(2 * eps, FLOAT32_SITE)


def same_numbers(eps: float) -> float:
    """How far two tensors may differ that were made alike, such as batches, and differ by a cast to `eps` at most."""
    return max(eps, _SAME_DOUBLES if is_double(eps) else _SAME_NUMBERS)


def weight_cast_limit(eps: float, same_dtype: bool) -> float:
    """How far two weights may differ that were loaded from one checkpoint. In one dtype few elements round apart."""
    return same_numbers(one_rounding(eps) if same_dtype else eps)


def input_limit(eps: float, last_output_error: float, later_in_step: bool) -> float:
    """The error that an input of the model may have. It may be an earlier result, as a recurrent state is."""
    if not eps:
        return 0.0
    carried = GROWTH * last_output_error + (site_rounding(eps) if later_in_step else 0.0)
    return same_numbers(eps) + min(carried, MOST_CARRIED)


def noise(inherited: float, eps: float) -> float:
    """The inherited error, which is never less than the rounding that the inputs have been through."""
    return inherited + one_rounding(eps) / 2


def forward_limit(eps: float, inherited: float, gain: float) -> float:
    """The error that a tensor of the forward may have."""
    return site_rounding(eps) + GROWTH * gain * noise(inherited, eps)


def backward_limit(eps: float, inherited: float, gain: float, cancellation: float) -> float:
    """The error that a gradient may have. It would be `cancellation` times as large if no terms cancelled in it.

    The terms keep their errors as they cancel. A bias before a norm, say, has a gradient of nothing but noise.
    """
    of_terms = 3 * noise(inherited, eps) + (EXACT if is_double(eps) else FLOAT32_SITE) / 2
    return forward_limit(eps, inherited, gain) + of_terms * cancellation


def update_limit(eps: float, inherited: float, count: int) -> float:
    """The error that the median element of an update may have. A median of few elements is `GROWTH` times coarser."""
    return GROWTH * (site_rounding(eps) + inherited * (1 if count >= SCALAR_LIKE else GROWTH))


def unmeasured_gain(eps: float) -> float:
    """See `UNMEASURED_GAIN`."""
    return 1.0 if is_half(eps) else UNMEASURED_GAIN


# Rounding can move an element across a kink (ReLU) or a jump (top-k), which changes that element in full. With an
# inherited error `e`, about a share `e` of the elements cross, so the whole tensor moves by about `sqrt(e)`.


def may_be_flipped_indices(changed: float, inherited: float, count: int, drifted: bool = True) -> bool:
    """Whether rounding can explain that a share of some computed integers, such as an argmax, has `changed`.

    Once the runs have `drifted`, one or two may flip however few there are.
    """
    return changed <= max(30 * math.sqrt(inherited), 2 / count if drifted else 0.0) and changed < 0.5 + 1 / count


def may_be_jumps(excess: float, share: float, inherited: float, rows: int) -> bool:
    """Whether jumps in a few rows can explain an error that is `excess` beyond its limit, in a `share` of elements."""
    spread = 4 * math.sqrt(inherited)
    return share <= max(0.2, 2 / rows) + spread and excess <= spread + 3 / math.sqrt(rows)


def lies_on_a_grid(distinct: int, count: int) -> bool:
    """Whether so few of `count` float32 elements are `distinct` that they were quantised, which is a jump too."""
    return count > SCALAR_LIKE and distinct < 0.7 * count


def may_be_kinks(excess: float, forward_error: float, count: int) -> bool:
    """Whether kinks can explain a gradient's error that is `excess` beyond its limit."""
    return forward_error > 0 and excess <= 6 * math.sqrt(forward_error) + 30 / math.sqrt(count)


def may_be_hidden_kinks(share: float, forward_error: float) -> bool:
    """A custom backward does not tell whether it has kinks. It is believed to if only a small share is wrong."""
    return share < 0.02 + GROWTH * forward_error


def may_be_kinks_of_loss(share: float, forward_error: float, rows: int) -> bool:
    """A kink in a loss changes the gradient of an element or of a row, and not of a large `share` of them."""
    return share <= max(0.2, 2 / rows) + 4 * math.sqrt(forward_error)


def may_be_rerouting(error: float, honest: float, gradient: bool) -> bool:
    """Whether other experts for a few tokens can explain an error. In a float32 forward rounding seldom picks them."""
    return error < UNRELATED and (gradient or honest > FLOAT32_SITE / 2)


def chance_of_crossing(count: int, inherited: float, density: float) -> float:
    """The chance that one of `count` elements lies within `inherited` of a step, of which there are `density`."""
    return min(1.0, density * count * inherited)


KINK_DENSITY, JUMP_DENSITY, INDEX_DENSITY = 30.0, 100.0, 1e3
"""Steps in each unit of a typical value, with room to spare. The scores behind an index often lie close together."""

OTHER_TENSOR = 0.3
"""A tensor this far off is no drifted copy of the reference's. It is another tensor altogether."""

_CLOSE_OUTPUTS = 1e-4


def is_convention(inside: float, outputs: float, inherited: float) -> bool:
    """Whether a site is right although a tensor `inside` it is far off, since its `outputs` agree closely."""
    return inside > OTHER_TENSOR and outputs <= min(_CLOSE_OUTPUTS, 4 * inherited + 2 * _SAME_NUMBERS)


DRIFT_BETWEEN_STEPS = 4.0
"""How much the distance between two weights may grow where nothing was recorded that would explain it."""

SHORT_GAP = 20
"""Over more unrecorded steps than this, float32 runs may drift far apart from rounding alone."""

FAR_SHARE = 0.1
"""Weights have come far apart if their distance is this share of the way that they have travelled."""


def stands_out(share: float, usual: float) -> bool:
    """Whether one weight has drifted much more than the `usual` one, each as a share of the way it has travelled."""
    return share > 1e-3 + GROWTH**2 * usual


def clipping_limit(eps: float, inherited: float) -> float:
    """The error that a gradient may have at the optimizer, if it had `inherited` at the end of the backward."""
    return site_rounding(eps) + 4 * inherited


REMEMBERED_UPDATE = 0.3
"""An update that has shrunk keeps the errors of earlier ones, so it counts as this share of the largest at least."""

MATRIX_OPTIMIZER = 0.1
"""An optimizer such as Muon or Shampoo works on whole matrices, and in half precision. Its updates get this more."""


def exceeds_exact_update(error: float, eps: float, weight: float, update: float) -> bool:
    """Whether two updates from the very same bits are further apart than rounding of the weight and the step."""
    return error > 8 * eps * weight + 1e-3 * update


def is_about_one(ratio: float) -> bool:
    """Whether two runs scale their losses alike. Any other convention differs by the number of ranks, 2 or more."""
    return 0.8 < ratio < 1.25


def is_same_factor(ratio: float, factor: float) -> bool:
    """Whether a measured ratio of two gradients is this factor, in half precision too."""
    return abs(ratio / factor - 1) < 0.03


def replicas_updated_apart(error: float, eps: float, weight: float, update: float) -> bool:
    """Whether replicas that got one gradient differ by more than rounding of the weight, and a share of the step."""
    return update > 0 and error > max(4 * eps * weight, 0.01 * update)


def may_be_cut(factor: float) -> bool:
    """Whether a gradient can be this multiple of the right one because one of a few equal paths was cut."""
    return 0 < factor < 0.9


COARSEST_RESOLUTION = 0.5
"""Two tensors that are further apart are never counted as verified, however much drift the limit allows for."""


def resolution(error: float, limit: float) -> float:
    """The smallest error that would have kept a tensor from being verified. Infinite if its own `error` does."""
    return min(max(limit, error), COARSEST_RESOLUTION) if error <= COARSEST_RESOLUTION else math.inf


def is_all_noise(error: float, eps: float, inherited: float, cancellation: float) -> bool:
    """Whether a gradient's terms cancel so far that rounding is all that is left, so that nothing can be verified.

    In half precision the limit of many a real gradient is that wide, so there the two must also be far apart.
    """
    inherited = min(inherited, GROWTH * eps)  # a gradient that is far off for another reason is no noise
    of_cancelling = backward_limit(eps, inherited, 1.0, cancellation) - forward_limit(eps, inherited, 1.0)
    return of_cancelling > COARSEST_RESOLUTION and (error > COARSEST_RESOLUTION or not is_half(eps))


LIKELY_FLIP = 0.5
"""Integers that a model returns may differ in a pass only if rounding had this chance to flip one."""


def is_far_worse(error: float, first: float) -> bool:
    """Whether one of several tensors in a finding should be described in the place of the first."""
    return error > GROWTH * first


SAME_STEP = 0.25
"""A resumed run begins at a step of the original if its weights lie within this share of that step's update."""

OTHER_STATE = 0.05
"""The size of an optimizer's state moves less than this by a cast to bfloat16, and more if it was not loaded."""
