"""When an added constant counts as an attention mask, as in `scores + mask`, and what the shadow makes of it."""

from torch import Tensor

MASK_LEVEL = -1e8
"""An added constant at or below this is a mask: no score survives beside it in float32."""

MILD_MASK_LEVEL = -9.9e3
"""A value at or below this may be a mask. The mildest in common use is -1e4, which bfloat16 rounds to -9984."""

_SOFT_MASK_DEPTH = 1e3
"""`exp(-1000)` is exactly zero in float64, so a softmax cannot tell a mask of this depth from a deeper one."""

_SOFT_MASK_PER_SCORE = 4
"""Two scores differ by at most twice the largest. The rest is room for the step of a finite difference."""


def soft_mask_depth(largest_score: Tensor) -> Tensor:
    """How far below zero a mask must be to hide such scores, while float64 can still see a small step beside it."""
    return _SOFT_MASK_DEPTH + _SOFT_MASK_PER_SCORE * largest_score
