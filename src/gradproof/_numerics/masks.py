"""Additive attention masks. One model hides a position with -inf and another with -1e4, and both mean the same."""

import math

import torch
from torch import Tensor

from gradproof._numerics import measures
from gradproof._numerics.tolerances.masks import MASK_LEVEL, MILD_MASK_LEVEL


def has_mask(tensor: Tensor) -> bool:
    """Whether some element is low enough to be a mask."""
    return (
        tensor.is_floating_point() and not float(tensor.min()) > MILD_MASK_LEVEL
    )  # true for NaN too, which hides the minimum


def without_masks(got: Tensor, expected: Tensor) -> tuple[Tensor, Tensor]:
    """Both tensors, with zeros wherever both hide, whichever large number each does that with."""
    # A mild mask is known by being the tensor's lowest value. Other values near it are real ones.
    is_mask = (expected <= MASK_LEVEL) | (expected == expected.min())
    hidden = is_mask & (expected <= MILD_MASK_LEVEL) & (got <= MILD_MASK_LEVEL)
    return torch.where(hidden, 0, got), torch.where(hidden, 0, expected)


def may_hold_mask(norm: float) -> bool:
    """Whether a tensor of this norm can hold a mask. Most cannot, which spares a pass over them."""
    return math.isnan(norm) or norm >= -MILD_MASK_LEVEL


def relative_error(got: Tensor, expected: Tensor, least_rms: float = 0.0) -> float:
    """The norm of the difference over that of `expected`, masks aside. For integers, the share that differs.

    `least_rms` stands in for the size of a smaller `expected`, such as a gradient that is truly zero.
    """
    got = got.to(expected.device)
    if not measures.is_float(expected.dtype):
        return float((got != expected).double().mean())
    size = measures.norm(expected)
    if may_hold_mask(size) and has_mask(expected):
        got, expected = without_masks(got, expected)
        size = measures.norm(measures.finite(expected))
    error = measures.distance(got, expected)
    if not error or not math.isfinite(error):
        return error
    return error / (max(size, least_rms * math.sqrt(expected.numel())) or error)
