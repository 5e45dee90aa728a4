"""Rules for two models that can both be replayed in the float64 shadow.

Their formulas must agree to `EXACT`, except where something was rounded before the tape saw it. Their real errors are
held to the *honest* error: that of the reference, really run in the candidate's precision.
"""

import math
import struct

import torch
from torch import Tensor

from gradproof._numerics import measures
from gradproof._numerics.tolerances import EXACT, FEW_ELEMENTS, is_double, is_half, one_rounding

ALIKE_WEIGHTS = 0.05
"""Two weights are taken for the same one, after a cast, some drift or a slip, up to this `|a - b| / (|a| + |b|)`."""

VISIBLE = EXACT / 100
"""A fault of the size `EXACT` may have faded to this by the time it leaves a site further out."""

BACKWARD_GROWTH = 10.0
"""A gradient passes through the forward's values once more, so it gets this many times the forward's allowance."""

EXACT_GRADIENT = BACKWARD_GROWTH * EXACT

EXACT_CANCELLED_SHARE = 1e-6
"""As `CANCELLED_SHARE`, for gradients in the shadow, whose rounding is far finer."""

MARGIN = 3.5
"""A real error may be this many times the honest one. Two orders of summation differ by up to about twice."""

FLOAT32_HONEST = 6e-6
"""The least that counts as honest in float32, where the reference may be luckily exact. With `MARGIN`, about 2e-5."""

KINK_ALLOWANCE = 100.0
"""Compiled code may put an element on the other side of a kink, which moves a gradient more than it moves a value."""

OTHER_FORMULA = 1e-3
"""A difference of this size is beyond all rounding of float32 constants, and so is another formula or convention."""

_TYPICAL_CONSTANTS = 1e-3, 1e4
"""Smaller constants are epsilons and larger ones masks. Rounding those has no effect."""

_CONSTANT_GROWTH = 100.0
_SHORTENED_DIGITS = range(6, 13)


def honest_floor(eps: float, count: int = FEW_ELEMENTS) -> float:
    """The least error that counts as honest: one rounding, and more for a few elements, which vary by chance."""
    rounding = one_rounding(eps) if count >= FEW_ELEMENTS else eps
    return max(rounding, EXACT if is_double(eps) else FLOAT32_HONEST)


def honest_error(eps: float, measured: float | None, gradient: bool) -> float:
    """The honest error of a tensor. If the reference could not be `measured` there, a few roundings are assumed."""
    if measured is not None:
        return max(one_rounding(eps), measured)
    return 4 * eps if gradient else eps


def error_limit(eps: float, honest: float, count: int, gradient: bool) -> float:
    """The real error that a site may add. A float32 gradient gets a higher floor, since it sums over the batch."""
    floor = honest_floor(eps, count)
    return MARGIN * max(honest, 4 * floor if gradient and not is_half(eps) else floor)


def whole_gradient_limit(custom_backward: bool) -> float:
    """How far a weight's whole gradient may differ although each use of it agrees within its own allowance."""
    return 1e-4 if custom_backward else 1e-7


def constant_rounding(constant: Tensor) -> float:
    """What it may cost that a constant was rounded to its dtype beforehand. Whole numbers were not.

    A float32 table, such as that of rotary embeddings, has often been computed in float32, with far larger errors.
    """
    if not measures.is_float(constant.dtype):
        return 0.0
    values = measures.real(measures.wide(constant)).abs()
    smallest, largest = _TYPICAL_CONSTANTS
    if not ((values > smallest) & (values < largest) & (values != values.round())).any():
        return 0.0
    eps = measures.eps(constant.dtype)
    return 2 * eps if is_half(eps) else _CONSTANT_GROWTH * eps


def is_shortened(number: float) -> bool:
    """Whether a number looks like an irrational constant that was typed to a few digits, or rounded to float32."""
    smallest, largest = _TYPICAL_CONSTANTS
    if not smallest < abs(number) < largest:
        return False
    digits = len(repr(abs(number)).replace(".", "").strip("0"))
    is_float32 = struct.unpack("f", struct.pack("f", number))[0] == number
    return digits in _SHORTENED_DIGITS or (digits > max(_SHORTENED_DIGITS) and is_float32)


FLOAT32_KERNEL_CONSTANT = 2.0**-23
"""Some of torch's kernels hold a constant such as 1/6 in float32, even when they run in float64."""

ZERO_GRADIENT_SHARE = 1e-12
"""A gradient below this share of the largest is zero but for the shadow's rounding, and so verifies nothing."""

PLAIN_VALUES = MARGIN * FLOAT32_HONEST
"""Python numbers and arrays are known only from real runs, which are made in at least float32 to settle a doubt."""

FAR_OFF = 0.25
"""Half precision costs the output of a deep model a few percent. One that is this far off is not the same output."""

LOST_GRADIENT = 0.9
"""Kinks move half-precision gradients by tens of percent. Beyond this, nothing is left of them."""

_FLIPPED_ROWS = 0.1
_FLATTENED_SHARE = 0.1
_ROUNDINGS_IN_A_SITE = 8
_NOTABLE_ERROR = 0.05


def rows_that_may_flip(rows: int) -> int:
    """In how many rows rounding may tip a near tie, so that a top-k picks something else."""
    return math.ceil(_FLIPPED_ROWS * rows)


def is_flattened(weight: Tensor, dtype: torch.dtype) -> bool:
    """Whether a cast wipes out much of what tells a weight's elements apart, as when all lie close to 7."""
    exact = measures.finite(measures.wide(weight))
    return measures.distance(exact.to(dtype), exact) > _FLATTENED_SHARE * measures.norm(exact - exact.mean()) > 0


def is_beyond_rounding(error: float, eps: float) -> bool:
    """Whether one site's error is too large to be a few roundings, however much the reference loses there too."""
    return error > max(_ROUNDINGS_IN_A_SITE * eps, _NOTABLE_ERROR)


def kinked_gradient_limit(forward_error: float) -> float:
    """How far the gradients of a site may differ, when rounded weights or constants make its forward differ.

    An error of `e` moves that share of the elements across a kink, which changes a gradient by `sqrt(e)`.
    """
    return EXACT_GRADIENT if forward_error <= EXACT else MARGIN * math.sqrt(forward_error)


FAR_LARGER = 20.0
"""An error that is this many times another cannot have merely faded to it."""


def has_vanished(inside: float, output: float) -> bool:
    """Whether a large difference `inside` a site is all but gone at its `output`, which only a convention is."""
    return output <= OTHER_FORMULA / 100 and inside > max(OTHER_FORMULA, 1e4 * output)


def equal_up_to_cast(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors of one shape are roundings of the same numbers."""
    if not (measures.is_float(a.dtype) and measures.is_float(b.dtype)):
        return bool((a == b).all())
    dtype = measures.coarsest([a.dtype, b.dtype])
    eps = measures.eps(dtype)
    if all(torch.equal(x.to(dtype), y.to(dtype)) for x, y in measures.pieces(a, b)):
        return True
    if {a.dtype, b.dtype} == {torch.bfloat16, torch.float16}:  # each was rounded by itself, and float16 underflows
        return torch.allclose(a.float(), b.float(), rtol=eps, atol=2.0**-24)
    if is_half(eps):  # a cast by way of another dtype may round a rare element the other way
        return float((a.to(dtype) != b.to(dtype)).float().mean()) < 0.01 and _all_within(a, b, eps)
    return _all_within(a, b, 4 * eps)


def _all_within(a: Tensor, b: Tensor, share: float) -> bool:
    return all(
        torch.allclose(measures.wide(x), measures.wide(y), rtol=share, atol=0, equal_nan=True)
        for x, y in measures.pieces(a, b)
    )


def is_uncorrelated(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors are as unrelated as two random draws: within four standard errors of no correlation."""
    a, b = a - a.mean(), b - b.mean()
    return abs(measures.dot(a, b)) <= measures.norm(a) * measures.norm(b) * min(0.7, 0.02 + 4 / math.sqrt(a.numel()))
