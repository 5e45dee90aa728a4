"""Which tensors share memory, from their addresses and strides alone.

To have the same storage is neither needed nor enough: two storages may wrap one array, and the slices of a flat
parameter share a storage but no element. So we compare *extents*, the bytes that each tensor's elements lie on.
"""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from types import SimpleNamespace
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from gradproof import _torch

T = TypeVar("T", bound=Hashable)

_MAX_WORK = 10**6
"""How many candidates NumPy may try for a common byte. Beyond that we assume that there is one."""

_FAKE_ADDRESS = 4096
"""Where the arrays that are never read begin. NumPy would refuse a null pointer."""


class Extent(NamedTuple):
    """Where a tensor's elements lie within `space`: a device, or one storage on the meta device. In bytes."""

    space: Hashable
    start: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int

    @property
    def stop(self) -> int:
        """Just past its last byte."""
        last_element = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return self.start + last_element + self.itemsize


def extent(tensor: Tensor) -> Extent | None:
    """None for a tensor without plain memory. A DTensor has that of its own shard."""
    tensor = _torch.local(tensor)
    if nn.parameter.is_lazy(tensor) or not _torch.is_strided(tensor) or not tensor.numel():
        return None
    storage = tensor.untyped_storage()
    itemsize = tensor.element_size()
    address = 0 if tensor.is_meta else storage.data_ptr()  # also 0 for memory that a sharded model has freed
    space = tensor.device if address else _torch.storage_id(storage)
    start = address + int(tensor.storage_offset()) * itemsize
    # The stride of a dimension of size 1 is arbitrary, and must not make equal extents differ.
    dimensions = zip(tensor.shape, tensor.stride(), strict=True)
    strides = tuple(stride * itemsize if size > 1 else 0 for size, stride in dimensions)
    return Extent(space, start, tuple(tensor.shape), strides, itemsize)


def overlapping(extents: Sequence[Extent | None]) -> Iterator[tuple[int, int]]:
    """Pairs of positions in `extents` that have a byte in common: enough of them to connect all that overlap.

    Example:
        >>> import torch
        >>> x = torch.zeros(8)
        >>> list(overlapping([extent(x[0::2]), extent(x[1::2]), extent(x[7:])]))
        [(1, 2)]
    """
    by_space: dict[Hashable, dict[int, Extent]] = {}
    for position, each in enumerate(extents):
        if each is not None:
            by_space.setdefault(each.space, {})[position] = each
    for in_space in by_space.values():
        yield from _overlapping_in_space(in_space)


def _overlapping_in_space(extents: dict[int, Extent]) -> Iterator[tuple[int, int]]:
    """Goes up through memory, and compares each extent only with those that have begun and not yet ended."""
    unfinished: dict[Extent, int] = {}
    for position in sorted(extents, key=lambda position: extents[position].start):
        current = extents[position]
        unfinished = {other: earlier for other, earlier in unfinished.items() if other.stop > current.start}
        for other, earlier in unfinished.items():
            if other == current or _share_a_byte(other, current):
                yield earlier, position
        unfinished.setdefault(current, position)


def joined(items: Iterable[T], links: Iterable[Sequence[T]]) -> list[list[T]]:
    """The groups that `links` join the items into, each in the order of `items`. This is union-find.

    Example:
        >>> joined("abcd", ["ca", "cd"])
        [['a', 'c', 'd'], ['b']]
    """
    parent = {item: item for item in items}

    def root(item: T) -> T:
        while parent[item] != item:
            parent[item] = parent[parent[item]]
            item = parent[item]
        return item

    for link in links:
        for item in link[1:]:
            parent[root(item)] = root(link[0])
    found: dict[T, list[T]] = {}
    for item in parent:
        found.setdefault(root(item), []).append(item)
    return list(found.values())


def _share_a_byte(first: Extent, second: Extent) -> bool:
    """NumPy solves this exactly, for arrays that point nowhere and are never read."""
    origin = min(first.start, second.start)
    arrays = _fake_array(first, origin), _fake_array(second, origin)
    try:
        return bool(np.shares_memory(*arrays, max_work=_MAX_WORK))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _fake_array(extent: Extent, origin: int) -> NDArray[np.uint8]:
    """An array of bytes with the layout of an extent, and one more dimension for the bytes of each element."""
    read_only = True
    interface = {
        "version": 3,
        "typestr": "|u1",
        "data": (_FAKE_ADDRESS + extent.start - origin, read_only),
        "shape": (*extent.shape, extent.itemsize),
        "strides": (*extent.strides, 1),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
