"""Where two values differ most, as plain data for a finding."""

import math
from typing import Any

import torch

from gradproof._numerics import measures
from gradproof._run.distance import UNSCALED, Scales
from gradproof._run.values import Value

_MOST_ELEMENTS = 2**27
"""Both tensors are widened to float64, which is not worth several GB."""


def worst_element(a: Value | None, b: Value | None, scales: Scales = UNSCALED) -> dict[str, Any]:
    """The worst element and a heat map, if both are whole. `a` is the reference's value and `b` the candidate's."""
    if a is None or b is None or not (a.whole and b.whole) or a.shape != b.shape or not 0 < a.count < _MOST_ELEMENTS:
        return {}
    expected, got = measures.wide(a.tensor()), measures.wide(b.tensor())
    got = got.to(expected.device)
    if a.is_float and b.is_float:
        got, expected = got / scales[1], expected / scales[0]
        same = got == expected  # equal infinities would give NaN
        return measures.worst_element(torch.where(same, 0, got), torch.where(same, 0, expected))
    found = measures.worst_element(got.double(), expected.double())
    return found | {key: int(found[key]) for key in ("got", "expected") if math.isfinite(found[key])}
