"""Raw memory: the bytes of a storage, a quick fingerprint of them, and how much room is left."""

import ctypes
import math
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gradproof._numerics import measures, placement
from gradproof._report import GradproofError
from gradproof._run import free_memory

HUGE_BYTES = 2**22
"""From this size on, `empty` gives memory that is quicker to fill than torch's own."""

_CHECKSUM_BYTES = 16_384
"""A checksum is slower than a sum, so it covers only this much of a storage."""

_WORD_BYTES = 8
_ALWAYS_FITS_BYTES = 2**24
"""Up to this size it is not worth asking the system how much room there is."""

_GIB = 2**30
_AMPLE_BYTES = 4 * _GIB


class NoRoomError(GradproofError):
    """The work does not fit in memory."""


class Fingerprint(NamedTuple):
    """A few numbers that change when the bytes of a storage do.

    Attributes:
        size: In bytes.
        total: The sum of its 64-bit words, or 0 where the checksum covers them all. It stays on the storage's device,
            so that taking a fingerprint does not wait for that device. Comparing two does.
        checksum: Of its first bytes, whose order a sum would not see, and of its last, which may fill no whole word.
    """

    size: int
    total: int | Tensor
    checksum: int


def flat(storage: torch.UntypedStorage, dtype: torch.dtype) -> Tensor:
    """The whole storage as a vector of `dtype`, with a version counter of its own."""
    size = storage.nbytes() // dtype.itemsize
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, 0, (size,), (1,))


def empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """A packed tensor for our own use, whose memory may not be resized.

    NumPy asks Linux for huge pages and torch does not. Touching small pages costs five times as much as a copy.
    """
    size = math.prod(shape) * dtype.itemsize
    if device.type != "cpu" or size < HUGE_BYTES:
        return torch.empty(shape, dtype=dtype, device=device)
    return torch.from_numpy(np.empty(size, np.uint8)).view(dtype).view(shape)


def converted(vector: Tensor, dtype: torch.dtype) -> Tensor:
    """A copy of a vector in `dtype`, on the shadow's device."""
    device = placement.device_for(vector.device)
    if len(vector) * dtype.itemsize < HUGE_BYTES:
        return vector.to(device, dtype, copy=True)
    return empty(vector.shape, dtype, device).copy_(vector)


def widened(tensor: Tensor) -> Tensor:
    """A copy in float64 or complex128, on the same device. That of a transposed matrix is transposed too."""
    dtype = measures.wide_dtype(tensor.dtype)
    if tensor.numel() * dtype.itemsize < HUGE_BYTES:
        return tensor.to(dtype)
    strides = torch.empty_like(tensor, device="meta").stride()
    return empty([tensor.numel()], dtype, tensor.device).as_strided(tensor.shape, strides).copy_(tensor)


def fingerprint(storage: torch.UntypedStorage) -> Fingerprint:
    """The fingerprint of a storage's present bytes."""
    size = storage.nbytes()
    if storage.device.type != "cpu":  # only an operator can read this memory, so there is no checksum
        total = _sum_of_words(storage)
        if size % _WORD_BYTES:
            total += flat(storage, torch.uint8)[-(size % _WORD_BYTES) :].sum()
        return Fingerprint(size, total, 0)
    address = storage.data_ptr()
    checksum = zlib.crc32(ctypes.string_at(address, min(size, _CHECKSUM_BYTES))) if size else 0
    if size <= _CHECKSUM_BYTES:
        return Fingerprint(size, 0, checksum)
    checksum = zlib.crc32(ctypes.string_at(address + size - _WORD_BYTES, _WORD_BYTES), checksum)
    return Fingerprint(size, _sum_of_words(storage), checksum)


def _sum_of_words(storage: torch.UntypedStorage) -> Tensor:
    return flat(storage, torch.int64).sum()


def differing(pairs: Sequence[tuple[Fingerprint, Fingerprint]]) -> list[bool]:
    """For each pair of fingerprints whether they differ, with one wait for each device."""
    answers = [differ_at_a_glance(*pair) for pair in pairs]
    undecided: dict[torch.device, dict[int, Tensor]] = {}
    for index, (one, other) in enumerate(pairs):
        if isinstance(one.total, Tensor) and not answers[index]:
            undecided.setdefault(one.total.device, {})[index] = one.total != other.total
    for flags in undecided.values():
        for index, flag in zip(flags, torch.stack(list(flags.values())).tolist(), strict=True):
            answers[index] = flag
    return answers


def differ_at_a_glance(one: Fingerprint, other: Fingerprint) -> bool:
    """Whether two fingerprints differ in what is known without waiting for a device."""
    return (one.size, one.checksum) != (other.size, other.checksum)


def available(device: torch.device) -> int | None:
    """The bytes that can still be allocated on a device, where the system tells."""
    return free_memory.on_device(device)


def is_ample(needed: int, device: torch.device) -> bool:
    """Whether so many bytes would leave plenty free on a device."""
    return (available(device) or 0) > needed + _AMPLE_BYTES


def require(needed: int, device: torch.device, what: str, way_out: str) -> None:
    """Refuse work that needs more bytes than a device has, before the machine runs out."""
    room = None if needed <= _ALWAYS_FITS_BYTES else available(device)
    if room is not None and needed > room:
        raise NoRoomError(
            f"{what} needs about {in_gib(needed)} more on {device}, and {in_gib(room)} are free. {way_out}"
        )


def is_failed_allocation(error: BaseException) -> bool:
    """Whether an error says that memory ran out. Torch has no class for that on the CPU."""
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error)


def in_gib(size: int) -> str:
    """Such as "1.5 GiB"."""
    return f"{size / _GIB:.{1 if size >= _GIB else 2}f} GiB"
