"""Padded positions, as an `attention_mask` declares them. Two right models may return anything there."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from gradproof import _torch
from gradproof._run import tree


def real_positions(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    """For each row of the batch, True at the positions that are no padding. None if no argument marks any as that."""
    for name, mask in tree.tensors(_by_parameter(function, args) | kwargs):
        if (
            not _torch.is_dense(mask)
            or mask.ndim != 2
            or not ((mask == 0) | (mask == 1)).all()
            or mask.unique().numel() < 2
        ):
            continue
        if "attention_mask" in name:
            return mask != 0
        if "padding_mask" in name:  # torch's own layers mark the padding instead
            return mask == 0
    return None


def _by_parameter(function: Callable[..., Any], args: tuple[Any, ...]) -> dict[str, Any]:
    try:
        parameters = inspect.signature(
            _torch.unwrapped(function).forward if isinstance(function, nn.Module) else function
        ).parameters
    except (TypeError, ValueError):  # a built-in function may have no signature
        return {}
    return dict(zip(parameters, args, strict=False))


def zeroed(result: Any, positions: Tensor) -> Any:
    """A model's result, with zeros at the padded positions of each tensor that has a place for every position."""

    def zero(tensor: Tensor) -> Tensor:
        dim = _dim_of_positions(tensor, *positions.shape)
        if dim is None:
            return tensor
        shape = [size if index in (0, dim) else 1 for index, size in enumerate(tensor.shape)]
        return tensor.masked_fill(torch.logical_not(positions).to(tensor.device).view(shape), 0)

    return tree.replace(result, zero)


def _dim_of_positions(tensor: Tensor, rows: int, length: int) -> int | None:
    """Caches and attention weights have the heads before the positions."""
    if not _torch.is_dense(tensor) or tensor.ndim < 2 or len(tensor) != rows:
        return None
    return next((dim for dim in ((2, 1) if tensor.ndim > 3 else (1,)) if tensor.shape[dim] == length), None)
