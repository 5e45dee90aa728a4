"""Cheap readings of tensors: a few elements of each, and single numbers that are read when it costs no wait."""

import ctypes
import functools
import math
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gradproof import _torch
from gradproof._numerics import measures

Sample = NDArray[np.float64]
Reading = Tensor | float
"""A number. One that lies on an accelerator stays a tensor, since to read it would be a wait."""

SAMPLE_SIZE = 128
_DIGEST_SIZE = 2**14
_GOLDEN_RATIO = (5**0.5 - 1) / 2
_C_TYPES: dict[torch.dtype, Any] = {torch.float32: ctypes.c_float, torch.float64: ctypes.c_double}


def plain(tensor: Tensor | None) -> Tensor | None:
    """The real numbers that this rank holds of a tensor. None if there are none, or they are hidden in a subclass."""
    if tensor is None:
        return None
    tensor = _torch.local(tensor)
    if tensor.layout != torch.strided:
        tensor = _torch.stored_values(tensor)
    return measures.real(tensor) if _torch.is_dense(tensor) and tensor.numel() else None


def take(tensors: Sequence[Tensor | None]) -> list[Sample | None]:
    """A sample of each tensor, with one wait for each device."""
    found: list[Sample | None] = [None] * len(tensors)
    with _torch.invisible():
        by_device: dict[torch.device, dict[int, Tensor]] = {}
        for index, tensor in enumerate(map(plain, tensors)):
            if tensor is not None:
                by_device.setdefault(tensor.device, {})[index] = _elements(tensor, SAMPLE_SIZE)
        for rows in by_device.values():
            table = torch.stack(list(rows.values())).cpu().double().numpy()
            for index, row in zip(rows, table, strict=True):
                found[index] = row
    return found


def _elements(tensor: Tensor, count: int) -> Tensor:
    if tensor.dtype.itemsize == 1:  # `take` has no kernel for some of these
        return tensor.flatten()[_places(tensor.numel(), count, tensor.device)].float()
    return tensor.take(_places(tensor.numel(), count, tensor.device))


@functools.lru_cache(maxsize=512)
def _places(size: int, count: int, device: torch.device) -> Tensor:
    """Spread by the golden ratio, since a fixed stride would stay in one column. A small tensor is read repeatedly."""
    numbers = np.arange(count)
    places = numbers % size if size <= count else (numbers * _GOLDEN_RATIO % 1 * size).astype(np.int64)
    with torch.inference_mode(False):
        return torch.from_numpy(places).to(device)


def norms(tensors: Sequence[Tensor | None]) -> list[float]:
    """The norm of each whole tensor, and 0 where there is none."""
    with _torch.invisible():
        parts = list(map(plain, tensors))
        found = iter(read(_torch.norms([part for part in parts if part is not None])))
    return [0.0 if part is None else next(found) for part in parts]


def read(readings: Sequence[Reading]) -> list[float]:
    """Their values, with one wait for each device."""
    scalars = {index: each for index, each in enumerate(readings) if isinstance(each, Tensor)}
    values = {index: each for index, each in enumerate(readings) if not isinstance(each, Tensor)}
    for device in {scalar.device for scalar in scalars.values()}:
        here = {index: scalar for index, scalar in scalars.items() if scalar.device == device}
        values.update(zip(here, torch.stack(list(here.values())).tolist(), strict=True))
    return [values[index] for index in range(len(readings))]


def reading(tensor: Tensor) -> Reading | None:
    """The present value of a tensor of one element, which the user may change in place later. None for any other."""
    with _torch.invisible():
        values = plain(tensor)
        if values is None or values.numel() != 1:
            return None
        value = peek(values)
        return values.detach().reshape(()).clone() if value is None else value


def digest(tensors: Sequence[Tensor], most: int = _DIGEST_SIZE) -> Reading | None:
    """One number that is equal for equal tensors, and hardly ever for others."""
    with _torch.invisible():
        parts = [part for part in map(plain, tensors) if part is not None]
        parts = [part for part in parts if part.device == parts[0].device]
        parts = [part.contiguous() if part.numel() <= most else _elements(part, most) for part in parts]
        if not parts:
            return None
        if is_on_cpu(parts[0]):
            return zlib.crc32(b"".join(ctypes.string_at(part.data_ptr(), part.nbytes) for part in parts))
        return functools.reduce(torch.add, map(_weighted_sum, parts))


def _weighted_sum(values: Tensor) -> Tensor:
    # A mask of `finfo.min` would drown all else.
    return values.flatten().float().clamp(-1e6, 1e6).dot(_irregular_factors(values.device)[: values.numel()])


@functools.cache
def _irregular_factors(device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.from_numpy(np.sin(np.arange(1, _DIGEST_SIZE + 1) ** 2.0).astype(np.float32)).to(device)


def is_on_cpu(tensor: Tensor) -> bool:
    """Whether there is nothing to wait for. Its memory can then be read directly, which is faster than any operator."""
    return tensor.is_cpu


def peek(scalar: Tensor) -> float | None:
    """The value of a tensor of one element if it `is_on_cpu`."""
    if not is_on_cpu(scalar):
        return None
    if scalar.dtype not in _C_TYPES:
        with _torch.invisible():
            scalar = scalar.float()
    return float(_C_TYPES[scalar.dtype].from_address(scalar.data_ptr()).value)


def rms(sample: Sample) -> float:
    """The root mean square of a sample."""
    return math.sqrt(sample @ sample / len(sample))


def are_equal(first: Sample | None, second: Sample | None) -> bool:
    """Whether two samples have the same bits, or are both missing."""
    if first is None or second is None:
        return first is second
    return first.tobytes() == second.tobytes()


class Readings:
    """Numbers that stay on the device until the next look, and are then handed over in their order."""

    def __init__(self) -> None:
        self._waiting: list[tuple[Reading, Callable[[float], None]]] = []

    def later(self, scalar: Reading, use: Callable[[float], None]) -> None:
        """Have `use` called with the value. Nothing may write to the tensor meanwhile."""
        self._waiting.append((scalar, use))

    def flush(self) -> None:
        """Read all that is waiting."""
        waiting, self._waiting = self._waiting, []
        with _torch.invisible():
            values = read([scalar for scalar, _ in waiting])
        for (_, use), value in zip(waiting, values, strict=True):
            use(value)
