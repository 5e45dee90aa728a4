"""Maps the storages of a run to the tape's buffers, and notices writes that bypass the dispatcher.

A kernel that has a tensor's address can change it with no operator to show for it. So we take a fingerprint of each
storage when an operator writes it, and take it again when one reads it. To compare the two waits for the device. That
is done at once only around code that is known to be opaque, and for all others together at the end.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from gradproof import _torch
from gradproof._numerics import placement
from gradproof._report import GradproofError
from gradproof._run import memory
from gradproof._run.guard import Guard, SavedStorage
from gradproof._run.outputs import refuse_nested
from gradproof._shadow.tape import Buffer, Ref

# Each use of a tensor earns the right to fingerprint this many elements of its buffer.
_CREDIT_PER_USE = 4096
_CREDIT_PER_ELEMENT = 8


def constant(tensor: Tensor) -> Ref:
    """A buffer of its own that holds a copy of the tensor's present values."""
    copy = placement.moved(tensor.detach()).resolve_conj().resolve_neg().clone(memory_format=torch.contiguous_format)
    data = memory.flat(copy.untyped_storage(), copy.dtype.to_real())
    buffer = Buffer(data.dtype, len(data), copy.device, initial=data)
    return Ref(buffer, copy.dtype, tuple(copy.shape), copy.stride())


def whole_vector(buffer: Buffer) -> Ref:
    """All of a buffer, as a vector."""
    return Ref(buffer, buffer.dtype, (buffer.size,), (1,))


class _KnownStorage(NamedTuple):
    weak: _torch.StorageWeakRef
    """Keeps the storage's id from being given to another, without keeping its memory."""
    buffers: dict[torch.dtype, Buffer]
    """One for each dtype that it was read as."""


class BufferTable:
    """The buffers of one recording. A `careful` table compares each fingerprint at once."""

    def __init__(self, guard: Guard, careful: bool) -> None:
        self._guard = guard
        self._careful = careful
        self._to_compare: list[tuple[memory.Fingerprint, memory.Fingerprint]] = []
        self._read_in_place: dict[Buffer, SavedStorage] = {}
        self._storages: dict[int, _KnownStorage] = {}
        self._whole = _torch.WeakIdKeyDictionary()  # for tensors with no plain storage, a buffer for each tensor
        self._fingerprints: dict[Buffer, memory.Fingerprint | None] = {}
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
            return self._whole_ref(tensor, made)
        storage = tensor.untyped_storage()
        dtype = tensor.dtype.to_real()
        size = storage.nbytes() // dtype.itemsize
        key = _torch.storage_id(storage)
        if key not in self._storages:
            self._storages[key] = _KnownStorage(_torch.StorageWeakRef(storage), {})
        by_dtype = self._storages[key].buffers

        buffer = by_dtype.get(dtype)
        if buffer is None:
            buffer = Buffer(dtype, size, placement.device_for(tensor.device))
            if literal or by_dtype:  # no operator on the tape computes it, or not as this dtype
                self._start_from_copy(buffer, storage)
            elif not made:
                self._start_from_guard(buffer, tensor)
            by_dtype[dtype] = buffer
        elif size > buffer.size:  # the storage was resized
            buffer.size = size
        offset = int(tensor.storage_offset())
        return Ref(
            buffer, tensor.dtype, tuple(tensor.shape), tensor.stride(), offset, tensor.is_conj(), tensor.is_neg()
        )

    def _whole_ref(self, tensor: Tensor, made: bool) -> Ref:
        if tensor not in self._whole:
            if _torch.is_wrapper(tensor):
                _require_own_memory(tensor)
            initial = None if made else placement.copied(tensor)
            device = placement.device_for(tensor.device)
            self._whole[tensor] = Buffer(tensor.dtype, 0, device, initial=initial, whole=True)
        shape = () if tensor.is_nested else tuple(tensor.shape)
        return Ref(self._whole[tensor], tensor.dtype, shape)

    def _start_from_copy(self, buffer: Buffer, storage: torch.UntypedStorage) -> None:
        buffer.initial = placement.copied(memory.flat(storage, buffer.dtype))
        self._fingerprints[buffer] = memory.fingerprint(storage)

    def _start_from_guard(self, buffer: Buffer, tensor: Tensor) -> None:
        """The guard copies memory that is older than the run in order to restore it, and the tape shares that copy.

        Where the guard has parked its copy, the tape reads the memory in place.
        """
        storage = tensor.untyped_storage()
        self._guard.keep_tensor(tensor)
        saved = self._guard.keep_storage(storage)
        buffer.key = buffer_key(tensor)
        self._fingerprints[buffer] = saved.fingerprint
        if saved.contents.is_parked and storage.device == buffer.device:
            self._read_in_place[buffer] = saved
            buffer.initial = memory.flat(storage, buffer.dtype)
        else:
            buffer.initial = _saved_values(saved, buffer)

    def finish(self) -> bool:
        """End the recording. Returns whether it has missed a write, which only a `careful` table is sure to see."""
        in_place = self._read_in_place
        pairs = [(_fingerprint_of_start(buffer), saved.fingerprint) for buffer, saved in in_place.items()]
        differ = memory.differing(pairs + self._to_compare)
        for buffer, has_changed in zip(in_place, differ, strict=False):
            if has_changed or buffer.written:
                buffer.initial = _saved_values(in_place[buffer], buffer)
        return any(differ[len(pairs) :])

    def expose(self, buffer: Buffer) -> None:
        """Code outside the dispatcher has this buffer's address, so it is verified at every use."""
        self._exposed.add(buffer)

    def settle(self, tensor: Tensor, buffer: Buffer) -> None:
        """Take the present bytes as known to the tape."""
        if not buffer.whole:
            affordable = self._afford_fingerprint(tensor, buffer)
            self._fingerprints[buffer] = memory.fingerprint(tensor.untyped_storage()) if affordable else None

    def changed(self, tensor: Tensor, buffer: Buffer, *, force: bool, in_custom_node: bool) -> bool:
        """Whether the bytes differ from what the tape knows. They count as known afterwards."""
        if buffer.whole or not (force or self._afford_fingerprint(tensor, buffer)):
            return False
        before = self._fingerprints.get(buffer)
        now = memory.fingerprint(tensor.untyped_storage())
        self._fingerprints[buffer] = now
        if before is None or before.size != now.size:  # to be resized is not to be written
            return False
        if self._careful or in_custom_node or buffer in self._exposed or memory.differ_at_a_glance(before, now):
            return before != now
        if isinstance(now.total, Tensor):
            self._to_compare.append((before, now))
        return False

    def _afford_fingerprint(self, tensor: Tensor, buffer: Buffer) -> bool:
        """Whether the uses of a buffer have paid for reading all of it, which spends what they have earned.

        Without this, a loop over small slices of a large buffer would take quadratic time.
        """
        credit = self._credit.get(buffer, 0) + _CREDIT_PER_ELEMENT * tensor.numel() + _CREDIT_PER_USE
        enough = credit >= buffer.size or buffer in self._exposed
        self._credit[buffer] = 0 if enough else credit
        return enough


def _saved_values(saved: SavedStorage, buffer: Buffer) -> Tensor:
    return memory.flat(saved.contents.tensor().untyped_storage(), buffer.dtype)


def _fingerprint_of_start(buffer: Buffer) -> memory.Fingerprint:
    assert buffer.initial is not None
    return memory.fingerprint(buffer.initial.untyped_storage())


def _require_own_memory(wrapper: Tensor) -> None:
    """A subclass that only wraps other tensors has no values to copy, and torch crashes at the attempt."""
    refuse_nested("A value inside the function", wrapper)
    if not _torch.has_memory(wrapper):
        raise GradproofError(
            f"A value inside the function is a {type(wrapper).__name__}, a tensor subclass that gradproof cannot "
            "follow. Check the same code on plain tensors."
        )


def buffer_key(tensor: Tensor) -> tuple[int, torch.dtype]:
    """The `key` that a dense tensor's buffer has in every recording that it is older than."""
    return _torch.storage_id(tensor.untyped_storage()), tensor.dtype.to_real()
