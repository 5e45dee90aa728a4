"""The same elements in another arrangement: reshaped, channels last, transposed, or split into heads."""

import functools
import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor

Shape = tuple[int, ...]

SAMPLES = 512
"""This many elements stand for a tensor when its counterpart is looked for."""

_MOST_DIMS = 5


class Layout(NamedTuple):
    """How to get from one tensor to another: drop its dims of size 1, permute the others, and reshape to `shape`.

    Example:
        >>> Layout((3, 2), (1, 0)).apply(torch.arange(6).view(1, 2, 3)).tolist()
        [[0, 3], [1, 4], [2, 5]]
    """

    shape: Shape
    permutation: Shape | None = None

    def apply(self, tensor: Tensor) -> Tensor:
        """The tensor in this arrangement."""
        moved = tensor if self.permutation is None else tensor.squeeze().permute(self.permutation)
        return moved.reshape(self.shape)

    def undo(self, tensor: Tensor, shape: Shape) -> Tensor:
        """The inverse of `apply`, for a tensor that had `shape` before."""
        if self.permutation is None:
            return tensor.reshape(shape)
        sizes = _squeezed(shape)
        back = [self.permutation.index(dim) for dim in range(len(sizes))]
        return tensor.reshape([sizes[dim] for dim in self.permutation]).permute(back).reshape(shape)


def _squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def of_weights(source: Shape, target: Shape) -> list[Layout]:
    """Every order of the dims, since a kernel may be both transposed and split into heads."""
    if math.prod(source) != math.prod(target):
        return []
    dims = len(_squeezed(source))
    others = list(itertools.permutations(range(dims)))[1:] if dims <= _MOST_DIMS else []
    return [Layout(target), *(Layout(target, each) for each in others)]


def of_values(source: Shape, target: Shape, permute_equal: bool) -> list[Layout]:
    """A reshape or a permutation, but not both: that is how a wrong flatten looks.

    Without `permute_equal`, tensors of one shape must be in one arrangement.
    """
    if source == target and not permute_equal:
        return [Layout(target)]
    sizes = _squeezed(source)
    return [
        layout
        for layout in of_weights(source, target)
        if layout.permutation is None or tuple(sizes[dim] for dim in layout.permutation) == _squeezed(target)
    ]


@functools.lru_cache(maxsize=4096)
def _places(source: Shape, layout: Layout) -> Tensor:
    """Where the samples of a tensor in `layout` lie before it is rearranged, as row-major positions."""
    count = math.prod(source)
    generator = torch.Generator().manual_seed(count)
    if count <= SAMPLES:
        places = torch.arange(count, device="cpu")
    else:
        places = torch.randint(count, (SAMPLES,), generator=generator, device="cpu")
    if layout.permutation is None:
        return places
    sizes, found = _squeezed(source), torch.zeros_like(places)
    for dim in reversed(layout.permutation):
        found += places % sizes[dim] * math.prod(sizes[dim + 1 :])
        places = places // sizes[dim]
    return found


def samples(tensor: Tensor, layout: Layout | None = None) -> Tensor:
    """A few elements at fixed places of the rearranged tensor, in float64 on the CPU, with 0 for NaN and infinity."""
    shape = tuple(tensor.shape)
    picked = tensor.take(_places(shape, layout or Layout(shape)).to(tensor.device))
    return picked.cpu().double().nan_to_num(0.0, 0.0, 0.0)
