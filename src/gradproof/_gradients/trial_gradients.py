"""Incoming gradients with the unusual layouts and values that a backward must cope with."""

import torch
from torch import Tensor

from gradproof._gradients.real_backward import Gradients

_STRIDED_OFFSET = 16
"""A strided gradient starts this many elements into its storage: not at 0, but aligned as kernels may assume."""

_EXPANDED_SHRINK = 4
"""Equal values add up where random ones cancel, so an expanded gradient is made smaller lest it overflow."""


def with_scalars_at(value: int, grads: Gradients) -> Gradients:
    """Each scalar gradient set to `value`, and the others scaled by it, so that the whole is linear in `value`."""

    def changed(grad: Tensor) -> Tensor:
        return torch.full_like(grad, value) if grad.numel() == 1 else grad * value

    return [None if grad is None else changed(grad) for grad in grads]


def without_output(index: int, grads: Gradients, *, as_zeros: bool) -> Gradients:
    """The gradients with None or zeros for one output. A node never runs with no gradient at all."""
    result = list(grads)
    left_out = grads[index] if index < len(grads) else None
    if left_out is not None and sum(grad is not None for grad in grads) > 1:
        result[index] = torch.zeros_like(left_out) if as_zeros else None
    return result


def strided(grad: Tensor) -> Tensor:
    """The same values, with the dimensions reversed in memory, gaps between them, and an offset."""
    order = list(reversed(range(grad.ndim)))
    room = grad.new_zeros(2 * grad.numel() + _STRIDED_OFFSET)[_STRIDED_OFFSET::2]
    return room.view([grad.shape[dim] for dim in order]).permute(order).copy_(grad)


def expanded(grad: Tensor) -> Tensor:
    """One value at every index. The memory behind it is full size, so a kernel that ignores strides cannot crash."""
    room = grad.new_zeros(grad.numel() + 1)
    if grad.numel():
        values = grad.reshape(-1)
        room[0] = values[values.abs().argmax()] / _EXPANDED_SHRINK
    return room[0].expand(grad.shape)
