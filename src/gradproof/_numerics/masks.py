"""Additive attention masks. One model hides a position with -inf and another with -1e4, and both mean the same."""

import math
from collections.abc import Callable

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


def agrees_in_part(got: Tensor, expected: Tensor, share: float) -> bool:
    """Whether some elements agree to `share` of their size. Zeros and masks do not count, since they often do."""
    got = got.to(expected.device)
    if not measures.is_float(expected.dtype):
        return bool((got == expected).any())
    size = expected.abs()
    return bool((((got - expected).abs() < share * size) & (size < -MILD_MASK_LEVEL)).any())


def error_without_worst_rows(got: Tensor, expected: Tensor, left_out: Callable[[int], int]) -> float:
    """The `relative_error` of the other rows. `left_out` says how many of some number of rows do not count."""
    width = expected.shape[-1] if expected.ndim > 1 else 1
    got, expected = (measures.wide(each.to(expected.device)).reshape(-1, width) for each in (got, expected))
    kept = len(got) - left_out(len(got))
    best = (got != expected).sum(1) if not measures.is_float(got.dtype) else _row_errors(got, expected)
    rows = best.argsort()[:kept]
    return relative_error(got[rows], expected[rows]) if kept > 0 else 0.0


def _row_errors(got: Tensor, expected: Tensor) -> Tensor:
    return torch.where(got == expected, 0, got - expected).abs().square().sum(1)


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
