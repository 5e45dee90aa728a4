"""What stands for a tensor in a trace: a digest of its bits, its norm, a random projection and a sample.

Stored traces depend on every constant and formula here. A `Measurement` does the arithmetic where the tensor is and
waits for nothing. Its few results become a `Summary` once they are on the host.
"""

import functools
import hashlib
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from gradproof._numerics import measures
from gradproof._run import projection, staging
from gradproof._run.projection import Projection
from gradproof._run.staging import Staged, Staging

SMALL = 1024
"""A tensor with up to this many elements is no larger than its sketch, and is kept whole."""

SAMPLES = projection.SAMPLES
PROJECTED = projection.ROWS * projection.COLUMNS
LENGTH = PROJECTED + SAMPLES

_RUN_BYTES, _SUM_ABOVE_BYTES = 8 * 508, 2**14

_CPU_PART = 64 * projection.BLOCK
"""A tensor is read in parts. On a CPU one stays in the cache for all three passes."""

_ACCELERATOR_PART = 1024 * projection.BLOCK
"""Larger parts need fewer kernels. Each temporary of this size takes 67 MB in float32."""

_SQUARES_UNDERFLOW_BELOW = 1e-15
_SUMS_OVERFLOW_FROM = 1e30
_LARGEST_NORM = 1e300


class Summary(NamedTuple):
    """The digest, the norm of the cleaned values, how many were NaN or +inf, and the sketch if it was asked for."""

    digest: str
    norm: float
    bad: int
    sketch: Tensor | None


class _PartSize(NamedTuple):
    """What the device finds in one part of so many `elements`.

    Attributes:
        good: How many are neither NaN nor +inf.
        peak: The largest magnitude after cleaning.
        squares: The sum of the squares after dividing by that, which can neither overflow nor underflow.
    """

    elements: int
    good: Staged
    peak: Staged
    squares: Staged

    def norm(self) -> float:
        peak = float(self.peak.array)
        return peak * math.sqrt(self.squares.array) if peak else 0.0

    def bad(self) -> int:
        return self.elements - int(self.good.array)


class Measurement:
    """One pass over a packed tensor, which may change as soon as this has been made."""

    def __init__(self, values: Tensor, sketched: bool, results: Staging) -> None:
        flat = part = _flat(values)
        digest_parts = []
        self._norms: list[float] = []
        self._sizes: list[_PartSize] = []
        self._sketch: tuple[Staged, Staged] | None = None
        projected = Projection(flat.numel(), flat) if sketched else None
        for start, raw in _parts(flat):
            if flat.nbytes > _SUM_ABOVE_BYTES:
                digest_parts.append(results.keep(_sums(raw)))
            part = self._measure_size(raw, results)
            if projected is not None:
                projected.add(part, start)
        self._digest: str | list[Staged] = [*digest_parts, results.keep(_unsummed(flat).clone())]
        if projected is not None:
            is_one_part = part.numel() == flat.numel()  # which is cleaned already
            picked = projection.picked(part) if is_one_part else cleaned_copy(projection.picked(flat))
            self._sketch = results.keep(projected.sums()), results.keep(picked)

    @functools.cached_property
    def summary(self) -> Summary:
        """Read it only after the staging's wait."""
        norm = min(measures.total([*self._norms, *(size.norm() for size in self._sizes)]), _LARGEST_NORM)
        found = Summary(self._ended_digest(), norm, sum(size.bad() for size in self._sizes), None)
        if self._sketch is None:
            return found
        sums, picked = (each.array for each in self._sketch)
        with np.errstate(all="ignore"):
            sketch = np.concatenate([projection.scaled(sums), picked], dtype=picked.dtype)
        return found._replace(sketch=torch.from_numpy(sketch if norm < _SUMS_OVERFLOW_FROM else np.nan_to_num(sketch)))

    def still_fits(self, values: Tensor) -> bool:
        """Whether a tensor is unchanged: by the sample if there is one, else by all its bits. Only if `can_peek`."""
        if self._sketch is not None:
            _, picked = self._sketch
            if (picked.array == _floats(projection.picked(_flat(values))).numpy()).all():
                return True
        return self._ended_digest() == digest(values)

    def _ended_digest(self) -> str:
        """It takes the place of its parts, which grow with the tensor."""
        if not isinstance(self._digest, str):
            self._digest = staged_digest(self._digest)
        return self._digest

    def _measure_size(self, raw: Tensor, results: Staging) -> Tensor:
        """Note the norm of one part and its count of NaN. Returns it cleaned."""
        part, hidden = _floats(raw), _hidden(raw)
        # Few tensors need cleaning, and on a CPU it costs more than all the rest. A device cannot be asked.
        if staging.can_peek(raw) and (norm := _norm_if_clean(part, hidden)) is not None:
            self._norms.append(norm)
            return part
        good = results.keep((part < math.inf).sum())
        part = _cleaned(part, hidden)
        peak = torch.linalg.vector_norm(part, math.inf)
        squares = (part / peak).square_().sum()
        self._sizes.append(_PartSize(part.numel(), good, results.keep(peak), results.keep(squares)))
        return part


def packed(tensor: Tensor) -> Tensor:
    """The values as real numbers in row-major order, outside any graph."""
    return measures.real(measures.dense(tensor.detach())).resolve_neg().contiguous()


def as_bytes(values: Tensor) -> Tensor:
    """The memory of a packed tensor, as a vector of bytes."""
    return _flat(values).view(torch.uint8)


def summarise(values: Tensor, sketched: bool) -> Summary:
    """Measure a packed tensor, and wait for the result."""
    results = Staging()
    measurement = Measurement(values, sketched, results)
    results.wait()
    return measurement.summary


def digest(values: Tensor) -> str:
    """Changes with the bits of a packed tensor. Sums over short runs keep it as fast as the memory."""
    return _hashed(part.numpy(force=True) for part in _digest_parts(values))


def stage_digest(values: Tensor, results: Staging) -> list[Staged]:
    """Begin the digest of a packed tensor, without a wait. `staged_digest` ends it."""
    *sums, rest = _digest_parts(values)
    return [results.keep(part) for part in (*sums, rest.clone())]


def staged_digest(parts: list[Staged]) -> str:
    """The digest, once its parts are on the host."""
    return _hashed(part.array for part in parts)


def cleaned(values: Tensor) -> Tensor:
    """Floats to compute with: -1 for whichever huge number a mask hides with, and 0 for NaN and +inf."""
    hidden, values = _hidden(values), _floats(values)
    return values if staging.can_peek(values) and measures.norm(values) < -hidden else _cleaned(values, hidden)


def cleaned_copy(values: Tensor) -> Tensor:
    """As `cleaned`, without first looking whether there is anything to clean."""
    return _cleaned(_floats(values), _hidden(values))


def places(count: int) -> np.ndarray:
    """Where the sample of a tensor lies, in row-major order."""
    return projection.places(count)


def sample(values: Tensor) -> Tensor:
    """The cleaned elements at fixed random places, or all of a small tensor."""
    flat = _flat(values)
    return cleaned(projection.picked(flat) if flat.numel() > SMALL else flat)


def _cleaned(floats: Tensor, hidden: float) -> Tensor:
    return F.threshold(floats.nan_to_num(nan=0.0, posinf=0.0), hidden, -1.0, inplace=True)


def _norm_if_clean(part: Tensor, hidden: float) -> float | None:
    """The norm in a single pass. None if the part has a mask, NaN or infinity, or its squares overflow."""
    norm = math.sqrt(part.dot(part).item())
    if norm < _SQUARES_UNDERFLOW_BELOW:
        return measures.peak(part) and measures.norm(part)
    is_clean = norm < -hidden or (norm < math.inf and float(part.min()) > hidden)
    return norm if is_clean else None


def _hidden(values: Tensor) -> float:
    """Values up to this one are a mask."""
    return -6e4 if values.dtype == torch.float16 else -1e8


def _floats(values: Tensor) -> Tensor:
    return values if values.dtype in (torch.float64, torch.float32) else values.float()


def _flat(values: Tensor) -> Tensor:
    return values.as_strided((values.numel(),), (1,))


def _parts(flat: Tensor) -> Iterator[tuple[int, Tensor]]:
    """Each with its start. All but the last hold whole blocks of the projection, and whole runs of the digest."""
    count, length = flat.numel(), _CPU_PART if flat.is_cpu else _ACCELERATOR_PART
    # Weights that are mapped from a checkpoint may lie at an odd address, where a dot product is eight times slower.
    misaligned = flat.data_ptr() % flat.element_size()
    for start in range(0, count, length):
        part = flat if count <= length else flat[start : start + length]
        yield start, part.clone() if misaligned else part


def _digest_parts(values: Tensor) -> list[Tensor]:
    flat = _flat(values)
    return [_sums(flat), _unsummed(flat)] if flat.nbytes > _SUM_ABOVE_BYTES else [_unsummed(flat)]


def _sums(flat: Tensor) -> Tensor:
    """The wrapping sum of each whole run of 508 words."""
    size = flat.element_size()
    runs = flat.as_strided((flat.nbytes // _RUN_BYTES, _RUN_BYTES // size), (_RUN_BYTES // size, 1))
    aligned = not flat.storage_offset() * size % 8 and (flat.is_cpu or not flat.data_ptr() % 8)
    return (runs if aligned else runs.clone()).view(torch.int64).sum(1)


def _unsummed(flat: Tensor) -> Tensor:
    """The bytes that are hashed as they are: all of a small tensor's, or else those after the last whole run."""
    data, size = flat.view(torch.uint8), flat.nbytes
    return data[size - size % _RUN_BYTES :] if size > _SUM_ABOVE_BYTES else data


def _hashed(parts: Iterable[np.ndarray]) -> str:
    found = hashlib.sha256()
    for part in parts:
        found.update(part.data)
    return found.hexdigest()[:16]
