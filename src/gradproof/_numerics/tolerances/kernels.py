"""How far each element of a kernel's result may lie from the exact result.

Each element has its own limit, so that one wrong lane shows. The limit is widened in stages, each only if the one
before leaves an error unexplained:

1. `spacing_limit`: a few spacings of the dtype.
2. `measured_limit`: also the reference's own error in that dtype, and its *noise*, which is how far the exact result
   moves when the reference's arithmetic is rounded at random.
3. `limit_with_jumps`: also the jumps at kinks and ties that rounding may cross.

Throughout, `size` holds the magnitude of each exact element, `typical` is `typical_size(size)`, and an *error ratio*
is an error divided by its limit.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from gradproof._numerics import measures
from gradproof._numerics.tolerances import FEW_ELEMENTS, is_half

# What a dtype allows

_HALF_SPACINGS = 2
"""Half precision is to be summed in float32 and rounded once, so long sums are no excuse for it."""

_FUNCTION_SPACINGS = 32
"""In float32 and float64, fast versions of functions such as `exp` may be a few digits short."""

_FLOAT32_INSIDE_SPACINGS = 8
"""A float64 kernel that works in float32 is let off already, so it gets little more than the rounding itself."""

_RECOMPUTED_FORWARD = 10
"""A backward often recomputes its forward, as flash attention does, and then their errors no longer cancel."""

_COARSE_REFERENCE = 2
"""If the reference cannot run in float64, then both sides of the comparison are rounded."""

_NOISE_MARGIN = 8.0
"""A kernel may round in more places than the reference does, and a few draws miss the largest noise."""

_ROUNDED_ONCE_NOISE_MARGIN = 2.5
"""A result that is computed finely and rounded once errs far less than a replay that rounds at each operator."""

_FLUSHED_THEN_SCALED = 64
"""A value below the smallest normal number may be flushed to zero, though a later factor would have scaled it up."""

_FLOAT16_SUBNORMAL_SPACINGS = 4
"""Float16's subnormal numbers are everyday values, which a kernel must round and not flush."""

_OVERFLOW_MARGIN = 4
"""Within this many limits of a dtype's largest value, rounding decides whether a result overflows."""


@dataclass(frozen=True)
class KernelRounding:
    """What rounding may cost one result of a kernel.

    Attributes:
        eps: The precision that the kernel is taken to work in.
        share: The share of its size by which an element may be off.
        noise_margin: How many times its noise an element may be off.
        underflow: What any element may lose at the bottom of the dtype's range.
        overflow: The size from which an element may overflow.
    """

    eps: float
    share: float
    noise_margin: float
    underflow: float = 0.0
    overflow: float = math.inf


def kernel_rounding(
    eps: float,
    dtype: torch.dtype,
    longest_dim: int,
    *,
    is_gradient: bool = False,
    float32_inside: bool = False,
    coarse_reference: bool = False,
) -> KernelRounding:
    """The allowances for one result.

    Args:
        eps: The precision of the coarsest dtype among the operator's inputs and outputs.
        dtype: The dtype of the result.
        longest_dim: The longest dimension of any input, which stands for the length of the operator's sums.
        is_gradient: The result comes from the backward.
        float32_inside: The kernel takes float64, but may work in float32.
        coarse_reference: What counts as exact is only the reference's result in its own dtype.
    """
    # A float8 result from integers or float8 alone has no other dtype to go by. It is computed in float32.
    only_float8 = not eps and measures.is_float(dtype)
    if float32_inside or only_float8:
        eps = max(eps, measures.eps(torch.float32))
    output_share = eps * _spacings(eps, longest_dim, float32_inside)
    if coarse_reference:
        output_share *= _COARSE_REFERENCE

    share = output_share
    if is_gradient and not is_half(eps):
        share *= _RECOMPUTED_FORWARD
    rounded_once = is_half(eps) or (float32_inside and not is_gradient)
    noise_margin = _ROUNDED_ONCE_NOISE_MARGIN if rounded_once else _NOISE_MARGIN
    if not measures.is_float(dtype):
        return KernelRounding(eps, share, noise_margin)

    if dtype.itemsize == 1:  # float8 is only stored and never computed in, so it adds one rounding
        share += measures.eps(dtype) / 2
    overflow = torch.finfo(dtype).max * (1 - _OVERFLOW_MARGIN * output_share)
    return KernelRounding(eps, share, noise_margin, _underflow(dtype, float32_inside), overflow)


def _spacings(eps: float, longest_dim: int, float32_inside: bool) -> float:
    """A sum may run in any order, and the errors of its n terms add up to about sqrt(n) spacings."""
    if is_half(eps):
        return _HALF_SPACINGS
    if float32_inside:
        return _FLOAT32_INSIDE_SPACINGS + math.sqrt(longest_dim) / 2
    return _FUNCTION_SPACINGS + math.sqrt(longest_dim)


def _underflow(dtype: torch.dtype, float32_inside: bool) -> float:
    if dtype.itemsize == 1:
        return torch.finfo(dtype).tiny
    if dtype == torch.float16:
        return _FLOAT16_SUBNORMAL_SPACINGS * measures.eps(dtype) * torch.finfo(dtype).tiny
    return _FLUSHED_THEN_SCALED * torch.finfo(torch.float32 if float32_inside else dtype).tiny


# Stage 1: the spacing of the dtype

_SAMPLED_FROM = 4096
"""From this many elements on, a sample of them gives the typical size just as well."""

_UPPER_QUARTILE = 0.75
"""The typical size is at most twice this quantile, so that a few huge elements do not loosen the limit of the rest."""

_SHORTEST_ROW = 16
"""A shorter row may be small by chance, so it gets no figure of its own."""

_QUIET_ROW = 1000
"""A row that is this many times smaller than the rest was most likely computed apart from them, at its own scale."""


def typical_size(size: Tensor) -> float:
    """The usual size among the elements that are not zero."""
    odd_step = 1 + 2 * (size.numel() // _SAMPLED_FROM)  # an even one could stay in a few columns
    sample = size.reshape(-1)[::odd_step]
    sample = sample[sample > 0]
    if len(sample) < FEW_ELEMENTS:
        sample = size[size > 0]
    if not len(sample):
        return 0.0
    quartile = float(sample.kthvalue(math.ceil(_UPPER_QUARTILE * len(sample))).values)
    return min(measures.rms(sample), 2 * quartile)


def lacks_typical_size(size: Tensor, typical: float) -> bool:
    """Whether a result may be small by chance, so that its typical size must come from a larger case."""
    return size.numel() < FEW_ELEMENTS or not typical


def spacing_limit(rounding: KernelRounding, size: Tensor, typical: float) -> Tensor:
    """A share of the element's size plus the typical size, which lets another formula cancel differently near zero."""
    return rounding.share * (size + _lowered_in_quiet_rows(typical, size)) + rounding.underflow


def _lowered_in_quiet_rows(allowance: Tensor | float, size: Tensor) -> Tensor:
    """An allowance for the whole tensor, capped in each row that is far below it. A row of zeros keeps all of it."""
    cap = size.amax(-1, keepdim=True) * _QUIET_ROW if _has_rows(size) else size.new_zeros(())
    whole = torch.zeros_like(cap) + allowance
    return torch.where(cap > 0, torch.minimum(cap, whole), whole)


def _has_rows(values: Tensor) -> bool:
    return values.ndim > 1 and values.shape[-1] >= _SHORTEST_ROW


# Stage 2: what rounding does to the reference

NOISE_DRAWS = (0, 1, 4, 12)
"""The noise is the largest move in so many random replays. More are run only while an error is unexplained."""

_OWN_ERROR_MARGIN = 2
"""Where the reference itself is off in the case's dtype, a kernel may be off too, and somewhat more."""

_POOLED_ERROR_MARGIN = 4
"""The reference may be right by luck in one element, so each also gets a multiple of the usual error of its row."""

_CANCELLED_TO_ZERO = 2.0**-46
"""A value below this share of the typical size is a zero, up to the rounding of float64."""


@dataclass(frozen=True)
class ReferenceRounding:
    """How far the reference's run in the case's dtype is from its exact result.

    Attributes:
        error: For each element; 0 where it `failed`.
        pooled: The usual error in each row, and at least that of the whole tensor.
        failed: Where it overflowed or gave NaN. A kernel may fail there too.
    """

    error: Tensor
    pooled: Tensor
    failed: Tensor


def reference_rounding(error: Tensor) -> ReferenceRounding:
    """Sum up the reference's error in each element, which is infinite where it failed."""
    finite = measures.finite(error)
    by_row = finite.square().mean(-1, keepdim=True).sqrt() if _has_rows(finite) else finite.new_zeros(())
    return ReferenceRounding(finite, by_row.clamp(min=typical_size(finite)), error.isinf())


def measured_limit(
    rounding: KernelRounding,
    size: Tensor,
    typical: float,
    noise: Tensor,
    own: ReferenceRounding,
    *,
    opaque_gradient: bool = False,
) -> Tensor:
    """`spacing_limit`, widened by the reference's noise and by its own error.

    With `opaque_gradient`, the result is a gradient of a reference whose inner steps could not be rounded.
    """
    # Where terms cancel, their size shows in the noise, and another order of work may lose a share of it.
    typical_term = max(typical, 2 * typical_size(noise) / rounding.eps)
    terms = size + noise / rounding.eps
    if opaque_gradient:
        # Terms that cancel in there make no noise. Such a row must count as zeros, or it would pass for a quiet one.
        terms = terms.masked_fill(size + noise < _CANCELLED_TO_ZERO * typical, 0)

    limit = rounding.share * (size + _lowered_in_quiet_rows(typical_term, terms)) + rounding.noise_margin * noise
    pooled = _lowered_in_quiet_rows(_POOLED_ERROR_MARGIN * own.pooled, noise + own.error)
    limit = limit + _OWN_ERROR_MARGIN * own.error + pooled + rounding.underflow
    return limit.masked_fill(own.failed, math.inf)


def measured_integer_limit(rounding: KernelRounding, noise: Tensor, own: ReferenceRounding) -> Tensor:
    """Whole numbers must be exact, except where rounding moves the reference's too."""
    return noise * rounding.noise_margin + own.error


# Stage 3: kinks and ties

KINK_DRAWS = 5
"""Each pair of replays crosses a nearby kink only by chance, so several are run."""

TIE_BREAKING_EPS = 2.0**-44
"""Inputs that move by this share are no longer tied, and still too close to change a smooth result."""

_KINK_SPACINGS = 64
"""A value this close to a kink may land on either side of it, after the errors of the steps before."""

_HALF_KINK_SPACINGS = 12
"""The same in half precision, whose inner steps are to run in float32."""

_INTEGER_KINK_REACH = 4
"""Whole numbers have no limit of their own to absorb a near miss, so their boundaries are sought further out."""

_MOVED_BY_A_TIE = 1e-6
"""Far more than `TIE_BREAKING_EPS` moves a smooth gradient, and far less than a share of a tied one."""


def kink_eps(eps: float, dtype: torch.dtype) -> float:
    """The size of the rounding errors with which to look for kinks in a result of this dtype."""
    reach = eps * (_HALF_KINK_SPACINGS if is_half(eps) else _KINK_SPACINGS)
    return reach if measures.is_float(dtype) else reach * _INTEGER_KINK_REACH


def jumps_at_kinks(up: Tensor, down: Tensor, dtype: torch.dtype) -> Tensor:
    """The jump that each element may make, from its moves under two opposite sets of rounding errors."""
    if measures.is_float(dtype):
        return (up + down).abs()  # the moves cancel wherever the result is smooth
    # Steps of whole numbers may cancel too. A boundary explains one step, once `limit_with_jumps` has doubled this.
    return ((up != 0) | (down != 0)) / 2


def jumps_with_ties(jumps: Tensor, tie_moves: Tensor, size: Tensor, typical: float) -> Tensor:
    """Tied elements may share a gradient in any way. `tie_moves` is how far breaking the ties moves each."""
    tied = tie_moves > _MOVED_BY_A_TIE * (size + typical)
    any_share = 2 * (measures.peak(tie_moves) + typical) + size
    return torch.where(tied, any_share, jumps)


def limit_with_jumps(limit: Tensor, jumps: Tensor) -> Tensor:
    """A replay may have crossed only half of a jump, as from a kink's middle value to one side."""
    return limit + 2 * jumps


# Judging by the limits

DRIFT_SHARE = 0.3
"""The share of their limits that many elements may use on average. Honest rounding uses about a tenth."""

_MANY_ELEMENTS = 4 * FEW_ELEMENTS
"""From here on, the average error is steady enough to be judged."""

_GARBAGE = 0.5
"""Rounding never moves a whole result by this share."""


def drifts(ratios: Tensor) -> bool:
    """Whether errors that are each within their limit are too large together. Then `DRIFT_SHARE` of it applies."""
    return ratios.numel() >= _MANY_ELEMENTS and measures.peak(ratios) <= 1 and measures.rms(ratios) > DRIFT_SHARE


def could_have_failed(limit: Tensor, size: Tensor) -> Tensor:
    """The elements whose limit is tight enough that meeting it proves something."""
    return limit < size / 2


_ONLY_ROUNDING = 1000
"""Values that are this many times smaller than their limit are what cancellation leaves of zero."""


def is_zero_but_for_rounding(resolution: float, in_double: bool) -> bool:
    """Whether a result that is too small for its limit is zero in exact arithmetic.

    In float64 the exact result is rounded as much as the kernel's, so there nothing else is that small.
    """
    return in_double or resolution > _ONLY_ROUNDING


def is_same_computation(in_float64: Tensor, in_own_dtype: Tensor) -> bool:
    """Whether an opaque reference understood float64 inputs. One that reads raw memory takes them for garbage."""
    wide = measures.finite(measures.real(measures.wide(in_float64)).double())
    own = measures.finite(measures.real(measures.wide(in_own_dtype)).double())
    return measures.distance(wide, own) <= _GARBAGE * measures.norm(own)


# Telling failures apart

CLEAR_ERROR_RATIO = 2.5
"""From this many times its limit, an error does not come and go with the values."""

_GRADUAL_BELOW = 4 * CLEAR_ERROR_RATIO
"""A wrong formula or index is off by far more than this many limits."""

_NEAR_THE_LIMIT = 0.5
"""A case that uses more of its limit than this might fail on other values."""

_DTYPE_HEADROOM = 4
"""An error may still show in a dtype whose spacing is a few times larger than it."""

_UNBOUNDED_RATIO = 1e300
"""Only NaN, infinity or an error in a result that should be all zeros is so many times its limit."""


_MUCH_WORSE = 10
"""One bug's error varies by less than this from input to input, so beyond it there may be a second."""


def is_much_worse(severity: float, other: float) -> bool:
    """Whether a failure must not be hidden behind another. Both are errors as a share of the right values."""
    return severity > _MUCH_WORSE * other


def is_unbounded(error_ratio: float) -> bool:
    """Whether an error is of another sort than a wrong number."""
    return error_ratio > _UNBOUNDED_RATIO


def is_gradual(error_ratio: float) -> bool:
    """Whether a failure looks like lost precision, which fades in and out instead of setting in at some size."""
    return error_ratio < _GRADUAL_BELOW


def passes_narrowly(error_ratio: float) -> bool:
    """Whether a pass is too close to say that a gradual failure is absent."""
    return error_ratio > _NEAR_THE_LIMIT


def could_show_at(other_eps: float, error_ratio: float, eps: float) -> bool:
    """Whether an error that was seen at the precision `eps` might be seen at another, or is hidden by its rounding."""
    return other_eps <= _DTYPE_HEADROOM * error_ratio * eps
