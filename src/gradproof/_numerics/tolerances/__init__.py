"""Every threshold that can change a verdict, each with its reason. No check has one of its own.

This file has the rules that all checks share. The modules beside it say how each kind of evidence is judged by them.
All errors are relative: the norm of a difference over the norm of the right value. `eps` is a dtype's spacing at 1.
"""

EXACT = 1e-10
"""Two runs of one formula in the float64 shadow agree to about 1e-14, so a larger error means another formula."""

SEVEN_DIGIT_CONSTANT = 2e-6
"""Kernels write constants such as sqrt(2/pi) to seven digits, so a right formula may be this far off."""

FEW_ELEMENTS = 64
"""The rounding errors of fewer elements do not average out, so one draw of them may be small or large by chance."""

CANCELLED_SHARE = 1e-3
"""A gradient that is truly zero is all rounding. So its error is measured against at least this share of the largest
gradient beside it."""

_FLOAT64_EPS = 2.0**-52
_FLOAT32_EPS = 2.0**-23


def is_double(eps: float) -> bool:
    """Whether a precision is that of float64."""
    return eps <= _FLOAT64_EPS


def is_half(eps: float) -> bool:
    """Whether a precision is coarser than that of float32."""
    return eps > _FLOAT32_EPS


def one_rounding(eps: float) -> float:
    """The usual error of a tensor that was rounded once: each element is off by up to `eps / 2`."""
    return eps / 4


def rounding_of_difference(eps: float, size: float) -> float:
    """The most that is lost by subtracting two rounded numbers of this size. It is an absolute error."""
    return 2 * eps * size
