"""Raw memory: the bytes of a storage, a quick fingerprint of them, and how much room is left."""

import ctypes
import math
import os
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from gradproof._numerics import placement
from gradproof._report import GradproofError

_CRC_BYTES = 16_384

HUGE_BYTES = 2**22
"""From this size on, `empty` gives memory that is quicker to fill than torch's own."""

Fingerprint = tuple[int, int, int]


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
    """Changes when the bytes do: a sum of all of them, and a checksum of the first, which also sees their order."""
    size = storage.nbytes()
    if storage.device.type != "cpu":
        return size, int(flat(storage, torch.int64).sum()), int(flat(storage, torch.uint8)[-8:].sum())
    address = storage.data_ptr()
    head = zlib.crc32(ctypes.string_at(address, min(size, _CRC_BYTES))) if size else 0
    if size <= _CRC_BYTES:
        return size, 0, head
    return size, int(flat(storage, torch.int64).sum()), zlib.crc32(ctypes.string_at(address + size - 8, 8), head)


def available(device: torch.device) -> int | None:
    """The bytes that can still be allocated on a device, where the system tells."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    try:
        lines = dict(line.split(":") for line in Path("/proc/meminfo").read_text().splitlines())
        room = int(lines["MemAvailable"].split()[0]) * 1024
    except (OSError, KeyError, ValueError):
        known = "SC_PHYS_PAGES" in getattr(os, "sysconf_names", ())
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if known else None
    try:
        group = Path("/sys/fs/cgroup")
        used = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())["anon"]
        return min(room, int((group / "memory.max").read_text()) - int(used))
    except (OSError, KeyError, ValueError):
        return room


def require(needed: int, device: torch.device) -> None:
    """Refuse work that would not fit, before the machine runs out."""
    device = placement.device_for(device)
    room = available(device) if needed > 2**24 else None
    if room is not None and needed > room:
        elsewhere = "" if device.type == "cpu" else " shadow_device='cpu' moves it to the CPU."
        raise GradproofError(
            f"The float64 shadow needs about {needed / 2**30:.1f} GiB on {device}, and {room / 2**30:.1f} GiB "
            f"are free. Use a smaller batch, or check a part at a time with include=['name.of.a.module'].{elsewhere}"
        )
