"""Padded positions, as an `attention_mask` declares them. Two right models may return anything there."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradproof import _torch
from gradproof._run import tree

_OF_ANOTHER_SEQUENCE = ("memory", "encoder", "cross")
"""In the name of a mask, these say that it belongs to what is attended to."""


class _Mask(NamedTuple):
    """An argument that marks padding. `real` is True at the other positions, where the argument is `real_value`."""

    name: str
    tensor: Tensor
    real_value: int

    @property
    def real(self) -> Tensor:
        return self.tensor == self.real_value


def real_positions(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    """For each row of the batch, True at the positions that are no padding. None if no argument marks any as that."""
    masks = _masks(function, args, kwargs)
    own = [mask for mask in masks if not any(word in mask.name for word in _OF_ANOTHER_SEQUENCE)]
    return (own or masks)[0].real if masks else None


def removed(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The same inputs with no padding. A model may also know it from pad tokens or from lengths, so those go too."""
    masks = _masks(function, args, kwargs)

    def unpadded(tensor: Tensor) -> Tensor:
        if own := [mask for mask in masks if mask.tensor is tensor]:
            return torch.full_like(tensor, own[0].real_value)
        if not _torch.is_dense(tensor) or tensor.dtype not in (torch.int32, torch.int64):
            return tensor
        for real in (mask.real.to(tensor.device) for mask in masks):
            if tensor.shape == real.shape:
                return torch.where(real, tensor, tensor[real][0])
            if torch.equal(tensor.long(), real.sum(1)):
                return torch.full_like(tensor, real.shape[1])
        return tensor

    return tree.replace((args, kwargs), unpadded)


def _masks(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[_Mask]:
    named = tree.tensors(_by_parameter(function, args) | kwargs)
    # Torch's own layers take a `*padding_mask`, which marks the padding instead.
    return [
        _Mask(name, tensor, real_value=int("attention_mask" in name))
        for name, tensor in named
        if ("attention_mask" in name or "padding_mask" in name) and _has_zeros_and_ones(tensor)
    ]


def _has_zeros_and_ones(tensor: Tensor) -> bool:
    return _torch.is_dense(tensor) and tensor.ndim == 2 and tensor.unique().tolist() == [0, 1]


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
