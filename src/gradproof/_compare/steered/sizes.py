"""Inputs of other sizes, for each dynamic axis. Tracing bakes in what one size happened to do."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from gradproof._run import tree
from gradproof._run.graph import Graph
from gradproof._sources.source import Axis, Inputs, named_tensors

_THRESHOLD_WORDS = ("window", "chunk")
_LONGEST = 1024
"""A model's window is crossed on purpose only up to this length, which is still quick to run."""


class Resized(NamedTuple):
    """Inputs in which an axis has another size. `fallback` is tried if the reference cannot take them."""

    axis: Axis
    size: int
    inputs: Inputs
    fallback: "Resized | None" = None


def trials(inputs: Inputs, axes: list[Axis], reference: Graph) -> Iterator[Resized]:
    """Another batch size, and then with as few rows as possible a smaller and a larger size of each other axis."""
    tensors = named_tensors(inputs)
    axes = _merged(axes, tensors)
    batch = next((axis for axis in axes if all(dim == 0 for _, dim in axis.places)), None)
    few_rows = inputs if batch is None else _resized(inputs, batch, min(_size(batch, tensors), batch.least))
    for axis in axes:
        size = _size(axis, tensors)
        if axis is batch:
            options = [[axis.least if size > axis.least else size + 1]]
        else:
            # An odd size shows most. Some models need a multiple of their stride, and some have a longest input.
            options = [[size // 2 | 1, size // 2], [2 * size + 1, 2 * size, size + 1]]
            options += [[each + 2] for each in _thresholds(reference) if each > 2 * size][:1]
        for sizes in options:
            allowed = [each for each in sizes if each != size and axis.least <= each <= (axis.most or math.inf)]
            if trial := _with_fallbacks(inputs if axis is batch else few_rows, axis, allowed):
                yield trial


def _with_fallbacks(inputs: Inputs, axis: Axis, sizes: list[int]) -> Resized | None:
    if not sizes:
        return None
    return Resized(axis, sizes[0], _resized(inputs, axis, sizes[0]), _with_fallbacks(inputs, axis, sizes[1:]))


def _size(axis: Axis, tensors: dict[str, Tensor]) -> int:
    name, dim = axis.places[0]
    return tensors[name].shape[dim]


def _merged(axes: list[Axis], tensors: dict[str, Tensor]) -> list[Axis]:
    """An exporter may give the ids and their mask each an axis of its own, which can only change together."""
    groups: dict[tuple[int, int], Axis] = {}
    for axis in axes:
        key = axis.places[0][1], _size(axis, tensors)
        other = groups.get(key, axis)
        limits = [each.most for each in (axis, other) if each.most is not None]
        places = tuple(dict.fromkeys(other.places + axis.places))
        groups[key] = Axis(other.name, places, max(axis.least, other.least), min(limits, default=None))
    return [axis for axis in groups.values() if _size(axis, tensors)]


def _thresholds(reference: Graph) -> list[int]:
    """The lengths at which the reference's settings say that it takes another branch."""
    modules = () if reference.run is None else reference.run.modules.values()
    settings = [(name, value) for module in modules for name, value in module.settings.items() if type(value) is int]
    return sorted(
        {value for name, value in settings if any(word in name for word in _THRESHOLD_WORDS) and value <= _LONGEST}
    )


def _resized(inputs: Inputs, axis: Axis, size: int) -> Inputs:
    """Cut from the front or repeated, so that ids stay valid. A mask of left padding is cut from the back."""
    tensors = named_tensors(inputs)
    old = _size(axis, tensors)
    is_left_padded = any(_starts_with_padding(tensors[name], dim) for name, dim in axis.places)
    places = (torch.arange(size) + (old - size if is_left_padded and size < old else 0)) % old
    changed = {id(tensor): tensor for tensor in tensors.values()}
    for name, dim in dict.fromkeys(axis.places):
        key = id(tensors[name])
        if changed[key].shape[dim] == old:
            changed[key] = changed[key].index_select(dim, places.to(changed[key].device))
    resized: Inputs = tree.replace(inputs, lambda tensor: changed[id(tensor)])
    return resized


def _starts_with_padding(tensor: Tensor, dim: int) -> bool:
    is_mask = (
        dim == 1 and tensor.ndim == 2 and not tensor.is_floating_point() and tensor.long().unique().tolist() == [0, 1]
    )
    return is_mask and not bool(tensor[:, 0].all()) and bool(tensor[:, -1].all())
