"""Finds the rows and the positions in each of a model's arguments."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradproof._invariants.inputs import Axes, Inputs, named_tensors
from gradproof._numerics.tolerances.masks import MASK_LEVEL
from gradproof._report import GradproofError


class Naming(NamedTuple):
    """What is known of the arguments besides their shapes.

    Attributes:
        main: The tensor with the data, and `mask` and `positions` those that go with it. They need not be passed.
        is_along: Whether a tensor can have the positions of `main`. A decoder's has not those of its encoder.
    """

    main: str
    mask: str | None = None
    positions: str | None = None
    is_along: Callable[[str], bool] = lambda name: True


def describe(args: Any, kwargs: Any, naming: Naming, batch_dim: int, sequence_dim: int | None) -> Inputs:
    """The arguments with their axes. A tensor has an axis if its size there is that of the main one."""
    tensors = named_tensors(args, kwargs)
    data = tensors[naming.main]
    batch = _existing("batch_dim", batch_dim, naming.main, data)
    sequence = None if sequence_dim is None else _existing("sequence_dim", sequence_dim, naming.main, data)
    if batch == sequence:
        raise GradproofError(f"batch_dim and sequence_dim are both dim {batch} of {naming.main}. Give two dims.")
    rows, length = data.shape[batch], 0 if sequence is None else data.shape[sequence]
    axes = {naming.main: Axes(batch, () if sequence is None else (sequence,))}
    for name, tensor in tensors.items():
        own_length = length if naming.is_along(name) else 0
        is_table = name in (naming.mask, naming.positions)
        axes.setdefault(name, _axes_of(tensor, data, axes[naming.main], rows, own_length, is_table))
    mask, positions = (name if _is_table(name, tensors, axes) else None for name in (naming.mask, naming.positions))
    return Inputs(args, kwargs, axes, naming.main, mask, positions)


def _existing(option: str, dim: int, name: str, data: Tensor) -> int:
    if not -data.ndim <= dim < data.ndim:
        raise GradproofError(f"{option}={dim} is no dim of {name}, which has the shape {list(data.shape)}.")
    return dim % data.ndim


def _is_table(name: str | None, tensors: dict[str, Tensor], axes: dict[str, Axes]) -> bool:
    """Whether it has one number for each position, and for each row or all at once."""
    if name is None or name not in tensors or len(axes[name].sequence) != 1:
        return False
    known = (axes[name].batch, *axes[name].sequence)
    return all(size == 1 for dim, size in enumerate(tensors[name].shape) if dim not in known)


def _axes_of(tensor: Tensor, data: Tensor, main: Axes, rows: int, length: int, is_table: bool) -> Axes:
    shape = tensor.shape
    if length > 1 and shape[-2:] == (length, length) and shape != data.shape[: len(shape)] and _is_mask(tensor):
        return Axes(0 if len(shape) > 2 and shape[0] == rows else None, (len(shape) - 2, len(shape) - 1))
    if len(shape) == 1 and shape[0] == length and (is_table or length != rows):
        return Axes(None, (0,))
    if is_table and shape == (rows, length):  # a padding mask has its rows first, even where the data does not
        return Axes(0, (1,))
    batch = _first_of_size(shape, rows, [main.batch, 0])
    is_like_data = len(shape) == data.ndim or not tensor.is_floating_point() or batch is not None
    candidates = [*main.sequence, *([1, len(shape) - 1] if is_table else [])] if is_like_data else []
    sequence = _first_of_size(shape, length, [dim for dim in candidates if dim != batch]) if length else None
    return Axes(batch, () if sequence is None else (sequence,))


def _first_of_size(shape: torch.Size, size: int, dims: list[Any]) -> int | None:
    return next((dim for dim in dims if 0 <= dim < len(shape) and shape[dim] == size), None)


def _is_mask(tensor: Tensor) -> bool:
    """Of ones and zeros, or additive."""
    return not tensor.is_complex() and bool(((tensor == 0) | (tensor == 1) | (tensor.float() <= MASK_LEVEL)).all())
