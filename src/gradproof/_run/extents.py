"""Which tensors share memory, from their addresses and strides alone."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from types import SimpleNamespace
from typing import NamedTuple, TypeVar

import numpy as np
from torch import Tensor, nn

from gradproof import _torch

T = TypeVar("T", bound=Hashable)

_MOST_WORK = 10**6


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
        return (
            self.start + self.itemsize + sum((n - 1) * step for n, step in zip(self.shape, self.strides, strict=True))
        )


def extent(tensor: Tensor) -> Extent | None:
    """None for a tensor without plain memory. A DTensor has that of its own shard."""
    tensor = _torch.local(tensor)
    if nn.parameter.is_lazy(tensor) or not _torch.is_strided(tensor) or not tensor.numel():
        return None
    storage, size = tensor.untyped_storage(), tensor.element_size()
    address = 0 if tensor.is_meta else storage.data_ptr()  # also 0 for memory that a sharded model has freed
    space = tensor.device if address else _torch.storage_id(storage)
    strides = tuple(step * size if n > 1 else 0 for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return Extent(space, address + int(tensor.storage_offset()) * size, tuple(tensor.shape), strides, size)


def overlapping(extents: Sequence[Extent | None]) -> Iterator[tuple[int, int]]:
    """The positions of tensors that have a byte in common. Interleaved slices have none."""
    spaces: dict[Hashable, list[tuple[Extent, int]]] = {}
    for index, each in enumerate(extents):
        if each is not None:
            spaces.setdefault(each.space, []).append((each, index))
    for found in spaces.values():
        open_: dict[Extent, int] = {}
        for each, index in sorted(found, key=lambda item: item[0].start):
            open_ = {other: position for other, position in open_.items() if other.stop > each.start}
            yield from ((position, index) for other, position in open_.items() if other == each or _meet(other, each))
            open_.setdefault(each, index)


def joined(items: Iterable[T], links: Iterable[Sequence[T]]) -> list[list[T]]:
    """The connected sets, each in the order of `items`."""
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


def _meet(a: Extent, b: Extent) -> bool:
    """NumPy solves this exactly, for arrays that point nowhere and are never read."""
    arrays = []
    for each in (a, b):
        shape, strides = (*each.shape, each.itemsize), (*each.strides, 1)
        address = 4096 + each.start - min(a.start, b.start)
        interface = {"version": 3, "typestr": "|u1", "data": (address, True), "shape": shape, "strides": strides}
        arrays.append(np.asarray(SimpleNamespace(__array_interface__=interface)))
    try:
        return bool(np.shares_memory(arrays[0], arrays[1], max_work=_MOST_WORK))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True
