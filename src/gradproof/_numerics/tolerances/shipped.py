"""Rules for a candidate that is known as a graph of values: ONNX, an export, a Flax module or a quantised copy.

The reference is fed the candidate's own values wherever the two meet, so each error here is that of one site alone.
It is held to the *honest* error: how far the reference moves when its inputs and weights are rounded as the candidate's
format must round them.
"""

import math
from collections.abc import Iterable

from gradproof._numerics.quantisation import Rounding
from gradproof._numerics.tolerances import FEW_ELEMENTS, is_double, is_half
from gradproof._numerics.tolerances.comparison import FLOAT32_HONEST, MARGIN

DECLARED_SHARE = 0.2
"""A dtype is a graph's declared precision if this share of its values has it. A stray cast has far less."""

ALIKE = 0.5
"""Two values may be counterparts up to this relative distance. Unrelated ones are 1.4 apart, or 1 after a ReLU."""

NEAR_TIE = 1.02
"""Two distances within this factor cannot be told apart from samples."""

NAMED_TIE = 1.3
"""The value of the same name is taken unless another is nearer by this factor."""

EXACT_HONEST = 3e-9
"""In float64 a constant typed to eight or more digits, such as 0.79788456, still counts as the same."""

SINGLE_HONEST = 6e-7
"""The least that counts as honest in float32: five spacings, for other orders of summation and a fast `exp`."""

_FEW_ELEMENTS_FACTOR = 4
_FLOAT32_EPS = 2.0**-23
_MOST_ABSOLUTE = 1e-3

DRAWS = 6
"""A few elements, or the few rows of a classifier's weight, may round luckily. So the honest error of a site that is
near its limit is the largest of this many draws of the rounding."""

_LUCKIEST_DRAW = 20.0

QUANTISED_MARGIN = 2.0
"""A quantised layer may lose this many times what plain rounding to its format loses. Healthy ones reach about 1.2."""

MOST_HEADROOM = 16.0
"""A calibrated range may be this many times wider than one input needs. What a wider one costs is not the format's."""

RARE_CLIPPING = 0.005
"""Calibration clips outliers on purpose, up to this share of the elements."""

_CLIPPING_PER_ROUNDING = 3.0
"""Rare clipping may cost this many times what rounding does. Beyond that the outliers mattered."""

IMPROVED = 0.5
"""A guess at a counterpart is borne out if it brings a later value to this share of its distance."""

NEARER = 0.8
"""Of two ways to match a point, one is better if it leaves this share of the error at the next points."""

_MOST_GROWTH = 5.0
_QUANTISED_MATCH = 0.25

EXPLAINED = 0.35
"""A pattern explains an error if it leaves only this share of it. That changes the words, never a verdict."""

GRADIENT_IN_FLOAT32 = 1e-6
"""A weight's exact gradient is rounded to the weight's dtype on its way out."""


def honest_floor(eps: float, count: int) -> float:
    """The least error that counts as honest, for `count` elements in a precision."""
    if is_double(eps):
        return EXACT_HONEST
    floor = eps / 2 if is_half(eps) else SINGLE_HONEST
    return floor if count >= FEW_ELEMENTS else _FEW_ELEMENTS_FACTOR * floor


def absolute_rounding(input_rms: float, output_rms: float) -> float:
    """The honest error of a float32 activation whose result is far smaller than its input, up to a limit."""
    return min(_FLOAT32_EPS * input_rms / output_rms, _MOST_ABSOLUTE) if output_rms else 0.0


def limit(rounding: float, quantisation: float, count: int) -> float:
    """The error that a site may have, from the honest errors of its floating-point and its quantised steps."""
    margin = QUANTISED_MARGIN if count >= FEW_ELEMENTS else MARGIN
    return math.hypot(MARGIN * rounding, margin * quantisation)


def deserves_another_draw(error: float, limit: float) -> bool:
    """Whether an error is beyond its limit, but not so far that chance is ruled out."""
    return limit < error < _LUCKIEST_DRAW * limit


def is_a_match(distance: float, eps: float, quantised: bool) -> bool:
    """Whether a value that was computed from the right inputs is near enough to be the same one."""
    return distance < (_QUANTISED_MATCH if quantised else MARGIN * max(FLOAT32_HONEST, eps))


def format_error(rounding: Rounding) -> float:
    """The part of a quantiser's error that is owed to its format, as opposed to a bad range."""
    error = rounding.error * min(1.0, MOST_HEADROOM / max(rounding.headroom or 1.0, 1.0))
    if rounding.clipped > max(RARE_CLIPPING, 1 / rounding.count):
        return error
    return math.hypot(error, min(rounding.clip_error, _CLIPPING_PER_ROUNDING * error))


def may_explain(cost: float, error: float) -> bool:
    """Whether what a quantiser was seen to cost its own values may be the cause of a layer's error."""
    return error < _MOST_GROWTH * cost < math.inf


def is_clipping(rounding: Rounding) -> bool:
    """Whether a quantiser's range is too narrow for its values."""
    if math.isinf(rounding.clip_error):
        return rounding.clipped > max(RARE_CLIPPING, 1 / rounding.count)
    return rounding.clip_error > _CLIPPING_PER_ROUNDING * rounding.error


def output_limit(eps: float, errors: Iterable[float]) -> float:
    """How far off the outputs of one run may be, given those of another run that is known to be right."""
    return MARGIN * max(FLOAT32_HONEST, eps, *errors)
