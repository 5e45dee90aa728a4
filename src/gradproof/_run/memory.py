"""Raw memory: the bytes of a storage, a quick fingerprint of them, and how much room is left."""

import ctypes
import math
import os
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gradproof._numerics import placement
from gradproof._report import GradproofError

HUGE_BYTES = 2**22
"""From this size on, `empty` gives memory that is quicker to fill than torch's own."""

_CHECKSUM_BYTES = 16_384
"""A checksum is slower than a sum, so it covers only this much of a storage."""

_WORD_BYTES = 8
_ALWAYS_FITS_BYTES = 2**24
"""Up to this size it is not worth asking the system how much room there is."""

_GIB = 2**30


class Fingerprint(NamedTuple):
    """A few numbers that change when the bytes of a storage do.

    Attributes:
        size: In bytes.
        total: The sum of its 64-bit words, or 0 where the checksum covers them all.
        checksum: Of its first bytes, whose order a sum would not see, and of its last, which may fill no whole word.
    """

    size: int
    total: int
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


def fingerprint(storage: torch.UntypedStorage) -> Fingerprint:
    """The fingerprint of a storage's present bytes."""
    size = storage.nbytes()
    if storage.device.type != "cpu":  # only an operator can read this memory, so the checksum is a sum too
        tail = flat(storage, torch.uint8)[-_WORD_BYTES:]
        return Fingerprint(size, _sum_of_words(storage), int(tail.sum()))
    address = storage.data_ptr()
    checksum = zlib.crc32(ctypes.string_at(address, min(size, _CHECKSUM_BYTES))) if size else 0
    if size <= _CHECKSUM_BYTES:
        return Fingerprint(size, 0, checksum)
    checksum = zlib.crc32(ctypes.string_at(address + size - _WORD_BYTES, _WORD_BYTES), checksum)
    return Fingerprint(size, _sum_of_words(storage), checksum)


def _sum_of_words(storage: torch.UntypedStorage) -> int:
    return int(flat(storage, torch.int64).sum())


def available(device: torch.device) -> int | None:
    """The bytes that can still be allocated on a device, where the system tells."""
    if device.type == "cuda":
        free, _ = torch.cuda.mem_get_info(device)
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return free + cached
    on_machine = _available_on_linux()
    if on_machine is None:
        return _physical_memory()
    in_container = _available_in_cgroup()
    return on_machine if in_container is None else min(on_machine, in_container)


def _available_on_linux() -> int | None:
    try:
        fields = dict(line.split(":") for line in Path("/proc/meminfo").read_text().splitlines())
        kibibytes = int(fields["MemAvailable"].split()[0])
    except (OSError, KeyError, ValueError):
        return None
    return kibibytes * 1024


def _available_in_cgroup() -> int | None:
    """What a container's limit leaves, if it has one. Cached files can be dropped, so they do not count as used."""
    group = Path("/sys/fs/cgroup")
    try:
        usage = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
        return int((group / "memory.max").read_text()) - int(usage["anon"])
    except (OSError, KeyError, ValueError):
        return None


def _physical_memory() -> int | None:
    if "SC_PHYS_PAGES" not in getattr(os, "sysconf_names", ()):
        return None
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def require(needed: int, device: torch.device) -> None:
    """Refuse work that needs more bytes than the shadow's device has, before the machine runs out."""
    device = placement.device_for(device)
    if needed <= _ALWAYS_FITS_BYTES:
        return
    room = available(device)
    if room is not None and needed > room:
        elsewhere = "" if device.type == "cpu" else " shadow_device='cpu' moves it to the CPU."
        raise GradproofError(
            f"The float64 shadow needs about {needed / _GIB:.1f} GiB on {device}, and {room / _GIB:.1f} GiB "
            f"are free. Use a smaller batch, or check a part at a time with include=['name.of.a.module'].{elsewhere}"
        )
