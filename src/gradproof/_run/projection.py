"""The random parts of a sketch: the signs that a tensor is projected with, and the places of its sample.

Stored traces depend on every constant and formula here. Nothing here waits for a device.
"""

import functools
import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from gradproof import _torch
from gradproof._run import staging
from gradproof._run.staging import Queue

ROWS, COLUMNS, SAMPLES = 8, 127, 256

_FOLD, _WIDTH, _FOLD_ABOVE = 64, 2 * COLUMNS, 2**17
BLOCK = _FOLD * _WIDTH
"""A large tensor is first *folded*: the 64 rows of each block of so many elements are summed with random signs."""

_PLACES_SEED, _FOLD_SEED, _PROJECTION_SEED = 0, 1, 2
_SIGNS_IN_A_HASH = 8
_KEPT_HASHES = 2**18


class Projection:
    """The projection of a tensor of `count` elements, summed on the device of `like` from the parts that it is given.

    A CPU is spared passes over the memory, and an accelerator kernels.
    """

    def __init__(self, count: int, like: Tensor) -> None:
        self._folds, self._queue = count > _FOLD_ABOVE, Queue.of(like)
        self._on_cpu = staging.can_peek(like)
        self._dtype = torch.float64 if _torch.has_float64(like.device) else torch.float32
        self._sums: Tensor | None = None

    def add(self, part: Tensor, start: int) -> None:
        """Add the cleaned elements from `start` on."""
        if self._folds:
            runs = _split_at_blocks(part, start) if self._on_cpu else [(part, start)]
            pieces = [self._folded(_padded(run, at, BLOCK), at // BLOCK) for run, at in runs]
            part, start = pieces[0] if len(pieces) == 1 else torch.cat(pieces), start // BLOCK * _WIDTH
        sums = self._projected(_padded(part, start, COLUMNS).view(-1, COLUMNS), start // COLUMNS)
        self._sums = sums if self._sums is None else self._sums.add_(sums)

    def sums(self) -> Tensor:
        """8 x 127 signed sums, which `scaled` turns into the numbers of a sketch."""
        if self._sums is None:  # an empty shard
            return torch.zeros(ROWS, COLUMNS, dtype=self._dtype, device=self._queue.device)
        return self._sums

    def _folded(self, blocks: Tensor, first: int) -> Tensor:
        """The signed sum of the rows of each block, which costs no more than reading them."""
        rows, hashes = blocks.view(-1, _FOLD, _WIDTH), _FOLD // _SIGNS_IN_A_HASH
        signs = _signs(_FOLD_SEED, hashes * first, hashes * rows.shape[0], blocks.dtype, self._queue)
        if self._on_cpu and self._matmul_is_exact:
            return torch.bmm(signs.view(-1, 1, _FOLD), rows).view(-1)
        return (signs.view(-1, _FOLD, 1) * rows).sum(1).view(-1)

    def _projected(self, rows: Tensor, first: int) -> Tensor:
        signs = _signs(_PROJECTION_SEED, first, rows.shape[0], self._dtype, self._queue)
        if self._on_cpu:
            return signs.T.mm(rows.double())
        # An accelerator's product of matrices may drop digits, or be refused as not deterministic.
        return (signs.view(-1, ROWS, 1) * rows.view(-1, 1, COLUMNS)).sum(0)

    @functools.cached_property
    def _matmul_is_exact(self) -> bool:
        """The user may have lowered it to TF32 or bfloat16."""
        return _torch.cpu_matmul_is_exact()


def scaled(sums: np.ndarray) -> np.ndarray:
    """A projection's sums as a vector in float64, whose norm is about that of the tensor."""
    return sums.astype(np.float64).ravel() / math.sqrt(ROWS)


def places(count: int) -> np.ndarray:
    """Where the sample of a tensor lies, in row-major order."""
    found: np.ndarray = _hashes(_PLACES_SEED, 0, SAMPLES) % np.uint64(count)
    return found.astype(np.int64)


def picked(flat: Tensor) -> Tensor:
    """A copy of the elements at those places."""
    return flat[_places_on(Queue.of(flat), flat.numel())]


@functools.lru_cache(256)
def _places_on(queue: Queue, count: int) -> Tensor:
    return queue.upload(places(count))


def _split_at_blocks(part: Tensor, start: int) -> list[tuple[Tensor, int]]:
    """The whole blocks of a part and its ragged ends, each with its start, so that only those ends need padding."""
    count = part.numel()
    head = min(count, -start % BLOCK)
    tail = count - (count - head) % BLOCK
    return [(part[begin:end], start + begin) for begin, end in ((0, head), (head, tail), (tail, count)) if begin < end]


def _padded(part: Tensor, start: int, unit: int) -> Tensor:
    """With zeros around it, so that it begins and ends at a multiple of `unit`."""
    before, after = start % unit, -(start + part.numel()) % unit
    return F.pad(part, (before, after)) if before or after else part


def _signs(seed: int, start: int, count: int, dtype: torch.dtype, queue: Queue) -> Tensor:
    """Rows of eight signs, one for each hash."""
    stop = start + count
    if stop > _KEPT_HASHES:  # a shard may lie far into its tensor
        return _new_signs(seed, start, count, dtype, queue)
    return _first_signs(seed, 1 << (stop - 1).bit_length(), dtype, queue)[start:stop]


@functools.lru_cache(256)
def _first_signs(seed: int, count: int, dtype: torch.dtype, queue: Queue) -> Tensor:
    """`count` is a power of two, so all the tables of one seed are together at most twice as large as its largest."""
    return _new_signs(seed, 0, count, dtype, queue)


def _new_signs(seed: int, start: int, count: int, dtype: torch.dtype, queue: Queue) -> Tensor:
    """From the bits of the low byte of each hash."""
    bits = np.unpackbits(_hashes(seed, start, count).astype(np.uint8)[:, None], axis=1, bitorder="little")
    return queue.upload(bits.astype(np.int8) * 2 - 1).to(dtype)


def _hashes(seed: int, start: int, count: int) -> np.ndarray:
    """SplitMix64. Unlike a library's generator, it cannot change between releases."""
    x = np.arange(start + 1, start + count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(seed)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    result: np.ndarray = x ^ (x >> np.uint64(31))
    return result
