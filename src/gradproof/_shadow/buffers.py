"""Maps the storages of a run to the tape's buffers, and notices writes that bypass the dispatcher."""

import torch
from torch import Tensor

from gradproof import _torch
from gradproof._numerics import placement
from gradproof._run import memory
from gradproof._run.guard import Guard
from gradproof._shadow.tape import Buffer, Ref

_FREE_CREDIT = 4096


def constant(tensor: Tensor) -> Ref:
    """A buffer of its own that holds a copy of the tensor's present values."""
    copy = placement.moved(tensor.detach()).resolve_conj().resolve_neg().clone(memory_format=torch.contiguous_format)
    data = memory.flat(copy.untyped_storage(), copy.dtype.to_real())
    buffer = Buffer(data.dtype, len(data), copy.device, initial=data)
    return Ref(buffer, copy.dtype, tuple(copy.shape), copy.stride())


def everything(buffer: Buffer) -> Ref:
    """The whole of a buffer, as a vector."""
    return Ref(buffer, buffer.dtype, (buffer.size,), (1,))


class Buffers:
    """The buffers of one recording."""

    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        self._storages: dict[int, tuple[_torch.StorageWeakRef, dict[torch.dtype, Buffer]]] = {}
        self._whole = _torch.WeakIdKeyDictionary()
        self._prints: dict[Buffer, memory.Fingerprint | None] = {}
        self._credit: dict[Buffer, int] = {}
        self._exposed: set[Buffer] = set()

    def knows(self, tensor: Tensor) -> bool:
        """Whether the tensor's memory has been seen before."""
        if not _torch.is_dense(tensor):
            return tensor in self._whole
        return _torch.storage_id(tensor.untyped_storage()) in self._storages

    def ref(self, tensor: Tensor, *, made: bool = False, literal: bool = False) -> Ref:
        """Where a tensor is on the tape.

        Memory that is new here counts as older than the run, and is guarded, unless an operator just `made` it or
        it is a `literal` that came from Python or NumPy.
        """
        if not _torch.is_dense(tensor):
            if tensor not in self._whole:
                initial, device = None if made else placement.copied(tensor), placement.device_for(tensor.device)
                self._whole[tensor] = Buffer(tensor.dtype, 0, device, initial=initial, whole=True)
            return Ref(self._whole[tensor], tensor.dtype, () if tensor.is_nested else tuple(tensor.shape))
        storage, dtype = tensor.untyped_storage(), tensor.dtype.to_real()
        key = _torch.storage_id(storage)
        if key not in self._storages:
            self._storages[key] = _torch.StorageWeakRef(storage), {}
        by_dtype, size = self._storages[key][1], storage.nbytes() // dtype.itemsize
        buffer = by_dtype.get(dtype)
        if buffer is None:
            buffer = Buffer(dtype, size, placement.device_for(tensor.device))
            if by_dtype or literal:
                buffer.initial = placement.copied(memory.flat(storage, dtype))
                self._prints[buffer] = memory.fingerprint(storage)
            elif not made:
                self._guard.keep_tensor(tensor)
                saved, self._prints[buffer] = self._guard.keep_storage(storage)
                buffer.key, buffer.initial = (key, dtype), memory.flat(saved.untyped_storage(), dtype)
            by_dtype[dtype] = buffer
        buffer.size = max(buffer.size, size)
        offset = int(tensor.storage_offset())
        return Ref(
            buffer, tensor.dtype, tuple(tensor.shape), tensor.stride(), offset, tensor.is_conj(), tensor.is_neg()
        )

    def expose(self, buffer: Buffer) -> None:
        """Code outside the dispatcher has this buffer's address, so it is verified at every use."""
        self._exposed.add(buffer)

    def settle(self, tensor: Tensor, buffer: Buffer) -> None:
        """Take the present bytes as known to the tape."""
        if not buffer.whole:
            affordable = self._affordable(tensor, buffer)
            self._prints[buffer] = memory.fingerprint(tensor.untyped_storage()) if affordable else None

    def changed(self, tensor: Tensor, buffer: Buffer, *, force: bool = False) -> bool:
        """Whether the bytes differ from what the tape knows. They count as known afterwards."""
        if buffer.whole or not (force or self._affordable(tensor, buffer)):
            return False
        before, now = self._prints.get(buffer), memory.fingerprint(tensor.untyped_storage())
        self._prints[buffer] = now
        return before is not None and before[0] == now[0] and before != now

    def _affordable(self, tensor: Tensor, buffer: Buffer) -> bool:
        """Keeps a loop over small slices of a large buffer linear: each use earns the right to read a few times
        its own size."""
        credit = self._credit.get(buffer, 0) + 8 * tensor.numel() + _FREE_CREDIT
        enough = credit >= buffer.size or buffer in self._exposed
        self._credit[buffer] = 0 if enough else credit
        return enough
