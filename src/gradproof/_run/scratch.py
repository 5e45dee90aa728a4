"""Where tensors wait that a check will need again, but not soon.

A `Shelf` keeps the first few in place. The others are *parked*: those of an accelerator in the host's memory, and
those of the host in one temporary file. That file has no name, so it is gone when the check ends, even by a kill.
"""

import ctypes
import gc
import shutil
import tempfile
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator, MutableMapping, Sequence
from contextlib import suppress
from typing import Any, Generic, TypeVar, overload

import torch
from torch import Tensor

from gradproof import _torch
from gradproof._numerics import measures
from gradproof._run import heap, memory

ROOM = 2**24
"""The bytes that may always stay in place. A model whose weights fit is *small*, and nothing is spared on it."""
LEAST_PARKED = 2**15
"""A tensor with fewer bytes is not worth a trip to the disk."""
_DISK_RESERVE = 2**29
"""What is left free on the disk, for the user's own files."""
_CPU = torch.device("cpu")
_Key = TypeVar("_Key")


class File:
    """Hands out regions. Layers repeat their sizes, so a region that is given back usually fits the next tensor."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(prefix="gradproof-")  # noqa: SIM115  (it lives as long as this object)
        weakref.finalize(self, self._file.close)
        self.size = 0
        self.free: defaultdict[int, list[int]] = defaultdict(list)

    def write(self, packed: Tensor) -> int:
        """Returns the offset. Raises `OSError` if the disk has no room."""
        spare = self.free[packed.nbytes]
        offset = spare.pop() if spare else self._grow(packed.nbytes)
        self._file.seek(offset)
        self._file.write(_bytes_of(packed))
        return offset

    def read(self, offset: int, packed: Tensor) -> None:
        """Fill a tensor from an offset."""
        self._file.seek(offset)
        self._file.readinto(_bytes_of(packed))

    def _grow(self, size: int) -> int:
        if not disk_holds(size):
            raise OSError("the disk is nearly full")
        self.size += size
        return self.size - size


_files: "weakref.WeakSet[File]" = weakref.WeakSet()
"""The one file that is open, for as long as a tensor is parked in it."""


def open_file() -> File:
    """The file that is open, or else a new one."""
    file = next(iter(_files), None) or File()
    _files.add(file)
    return file


def release() -> None:
    """A check has ended. Its tapes refer to themselves, so what they hold of a large model would linger."""
    if _files:
        gc.collect()
        heap.trim()


def disk_holds(size: int) -> bool:
    """Whether the folder for temporary files has room for so many more bytes."""
    try:
        return shutil.disk_usage(tempfile.gettempdir()).free >= size + _DISK_RESERVE
    except OSError:  # there is no folder that may be written to
        return False


def _bytes_of(packed: Tensor) -> Any:
    """A recorder would notice `.data_ptr()`, and `.numpy()` would make the user's storage one of a fixed size."""
    address = packed.untyped_storage().data_ptr() + int(packed.storage_offset()) * packed.itemsize
    return (ctypes.c_char * packed.nbytes).from_address(address)


class Kept:
    """A tensor that is in place until it is parked. Nobody may change it meanwhile."""

    def __init__(self, tensor: Tensor) -> None:
        self.shape, self.dtype, self.device = tensor.shape, tensor.dtype, tensor.device
        self.is_parked = False
        self._tensor: Tensor | None = tensor
        self._region: tuple[File, int] | None = None

    def tensor(self) -> Tensor:
        """The tensor. If it is parked, each call loads it anew."""
        if self._tensor is not None:
            return self._tensor.to(self.device) if self.is_parked else self._tensor
        assert self._region is not None
        file, offset = self._region
        with _torch.invisible():
            loaded = memory.empty(self.shape, self.dtype, _CPU)
            file.read(offset, loaded)
            return loaded.to(self.device)

    def is_zero(self) -> bool:
        """Whether all its elements are. The first one usually tells, which saves loading the others."""
        if self._region is not None:
            file, offset = self._region
            file.read(offset, first := torch.empty(1, dtype=self.dtype, device=_CPU))
            if measures.any_nonzero(first):
                return False
        return not measures.any_nonzero(self.tensor())

    def park(self) -> bool:
        """Let go of the tensor's memory, if there is another place for its values. Tells whether there was."""
        if not self.is_parked and self._tensor is not None and is_worth_parking(self._tensor):
            with _torch.invisible(), suppress(OSError):
                self._move(self._tensor.detach())
                self.is_parked = True
        return self.is_parked

    def _move(self, tensor: Tensor) -> None:
        packed = tensor.resolve_conj().resolve_neg().contiguous().cpu()
        if not tensor.is_cpu and memory.is_ample(packed.nbytes, _CPU):
            self._tensor = packed
            return
        file = open_file()
        offset = file.write(packed)
        weakref.finalize(self, file.free[packed.nbytes].append, offset)
        self._tensor, self._region = None, (file, offset)


def is_worth_parking(tensor: Tensor) -> bool:
    """Whether it is large and plain. An expanded tensor would grow on its way to the disk."""
    return _torch.is_dense(tensor) and LEAST_PARKED <= tensor.nbytes <= tensor.untyped_storage().nbytes()


def share_of_free(device: torch.device) -> int:
    """Room for a shelf of which a check has several at once, where time counts for more than memory."""
    return (memory.available(device) or 0) // 8


def is_large(tensors: Iterable[Tensor]) -> bool:
    """Whether these tensors together exceed the `ROOM`."""
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors) > ROOM


class Shelf:
    """Keeps tensors in place up to `ROOM` and `more_room` bytes, and parks the others."""

    def __init__(self, more_room: int = 0) -> None:
        self._room = ROOM + more_room

    def put(self, tensor: Tensor, *, copy: bool = False) -> Kept:
        """Keep a tensor. With `copy`, the caller may go on to change it."""
        if not is_worth_parking(tensor):
            return Kept(tensor.clone() if copy else tensor)
        kept = Kept(tensor)
        if tensor.nbytes > self._room and kept.park():
            return kept
        kept = Kept(tensor.clone()) if copy else kept
        self._room -= tensor.nbytes
        weakref.finalize(kept, self._give_back, tensor.nbytes)
        return kept

    def _give_back(self, size: int) -> None:
        self._room += size


class ShelvedDict(MutableMapping[_Key, Tensor], Generic[_Key]):
    """Tensors by a key, on a shelf of their own."""

    def __init__(self, more_room: int = 0) -> None:
        self.shelf = Shelf(more_room)
        self.kept: dict[_Key, Kept] = {}

    def __getitem__(self, key: _Key) -> Tensor:
        return self.kept[key].tensor()

    def __setitem__(self, key: _Key, tensor: Tensor) -> None:
        self.kept[key] = self.shelf.put(tensor)

    def __delitem__(self, key: _Key) -> None:
        del self.kept[key]

    def __contains__(self, key: object) -> bool:
        return key in self.kept

    def __iter__(self) -> Iterator[_Key]:
        return iter(self.kept)

    def __len__(self) -> int:
        return len(self.kept)


class GradientList(Sequence[Tensor | None]):
    """The gradients of one real backward. They stay in place until `park_gradients` needs their room."""

    def __init__(self, gradients: Sequence[Tensor | None]) -> None:
        self.kept = [None if gradient is None else Kept(gradient) for gradient in gradients]
        if is_large(gradient for gradient in gradients if gradient is not None):
            _gradients_in_place.add(self)

    @overload
    def __getitem__(self, index: int) -> Tensor | None: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Tensor | None]: ...
    def __getitem__(self, index: int | slice) -> Tensor | Sequence[Tensor | None] | None:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        kept = self.kept[index]
        return None if kept is None else kept.tensor()

    def __len__(self) -> int:
        return len(self.kept)


_gradients_in_place: "weakref.WeakSet[GradientList]" = weakref.WeakSet()


def kept_of(gradients: Sequence[Tensor | None]) -> list[Kept | None]:
    """A way to hold on to each gradient that does not keep it from being parked."""
    return (gradients if isinstance(gradients, GradientList) else GradientList(gradients)).kept


def park_gradients() -> None:
    """Make room for another backward, so that memory never holds the gradients of two."""
    while _gradients_in_place:
        for kept in _gradients_in_place.pop().kept:
            if kept is not None:
                kept.park()
        heap.trim()
