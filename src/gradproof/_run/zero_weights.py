"""Weights that are all zero, and random values to put in their place.

No gradient passes back through a zero weight, and no value forward, so it hides every fault before it. LoRA's second
matrix, a zero-initialised gate and a residual branch's last layer all start that way. A check therefore looks a second
time, with such weights random; `Guard.starting_from` puts the values in place.
"""

import math

import torch
from torch import Tensor

from gradproof import _torch
from gradproof._numerics import measures

_SIZE = 0.1
"""Of the branch's output, relative to its input. Small enough to keep a trained model in its usual range."""


def is_plain(tensor: Tensor) -> bool:
    """Whether a tensor has floating-point values of its own, for which others could stand."""
    return _torch.is_dense(tensor) and measures.is_float(tensor.dtype) and tensor.numel() > 0


def is_zero(tensor: Tensor) -> bool:
    """Whether a tensor has floating-point values, and all of them are zero."""
    return _is_filled_with(tensor, 0)


def is_ones(tensor: Tensor) -> bool:
    """Whether all its values are 1, as those of a fresh norm's gain."""
    return _is_filled_with(tensor, 1)


def _is_filled_with(tensor: Tensor, value: float) -> bool:
    # One element settles it for nearly every weight, which saves reading the model.
    return is_plain(tensor) and tensor.detach()[(0,) * tensor.ndim].item() == value and bool((tensor == value).all())


def random_like(weight: Tensor, generator: torch.Generator) -> Tensor:
    """Values for a zero weight, none of them zero, that scale with its fan-in as a usual initialisation does."""
    fan_in = math.prod(weight.shape[1:])
    values = measures.random_signed_sizes(weight, generator, torch.complex64 if weight.is_complex() else torch.float32)
    return (values * _SIZE / math.sqrt(fan_in)).to(weight.dtype)
