"""What stands for a tensor in a trace: a digest of its bits, its norm, a random projection and a sample.

Stored traces depend on every constant and formula here.
"""

import functools
import hashlib
import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gradproof import _torch
from gradproof._numerics import measures

SMALL = 1024
"""A tensor with up to this many elements is no larger than its sketch, and is kept whole."""

ROWS, COLUMNS, SAMPLES = 8, 127, 256
PROJECTED = ROWS * COLUMNS
LENGTH = PROJECTED + SAMPLES

_FOLD, _WIDTH, _FOLD_ABOVE = 64, 2 * COLUMNS, 2**17
_BLOCK = _FOLD * _WIDTH
_RUN, _SUM_ABOVE = 4 * COLUMNS, 2**14
_KEPT_ROWS = 2**18

_signs: dict[int, np.ndarray] = {}


class Summary(NamedTuple):
    """The digest, the norm of the cleaned values, how many were NaN or +inf, and the sketch if it was asked for."""

    digest: str
    norm: float
    bad: int
    sketch: Tensor | None


def packed(tensor: Tensor) -> Tensor:
    """The values as real numbers in row-major order, outside any graph."""
    return measures.real(measures.dense(tensor.detach())).resolve_neg().contiguous()


def digest(values: Tensor) -> str:
    """Changes with the bits of a packed tensor. Sums over short runs keep it as fast as the memory."""
    flat = _flat(values)
    return _hashed(flat, [_sums(flat)] if flat.nbytes > _SUM_ABOVE else [])


def cleaned(values: Tensor) -> Tensor:
    """Floats to compute with: -1 for whichever huge number a mask hides with, and 0 for NaN and +inf."""
    hidden, values = _hidden(values), _floats(values)
    if measures.norm(values) < -hidden:
        return values
    return torch.where(values <= hidden, -1, values).nan_to_num(nan=0.0, posinf=0.0)


def summarise(values: Tensor, sketched: bool) -> Summary:
    """One pass over a packed tensor. Torch reads it, and NumPy does the small steps, whose calls cost it less."""
    flat = _flat(values)
    count, length, hidden = flat.numel(), _BLOCK * (128 if flat.is_cpu else 8192), _hidden(flat)
    sums, norms, folded, bad, spoiled = [], [], [], 0, False
    for start in range(0, count, length):
        raw = flat if count <= length else flat[start : start + length]
        sums += [_sums(raw)] if flat.nbytes > _SUM_ABOVE else []
        part = _floats(raw)
        size = math.sqrt(torch.dot(part, part).item())
        if size < 1e-15:  # the squares may have underflowed
            size = measures.peak(part) and measures.norm(part)
        elif not size < -hidden and not (size < math.inf and float(part.min()) > hidden):
            bad += int((part.isnan() | part.isposinf()).sum())
            part, spoiled = cleaned(raw), True
            size = measures.norm(part)
        norms.append(size)
        if sketched:
            folded += _folded(part, start) if count > _FOLD_ABOVE else [part.numpy(force=True)]
    summary = Summary(_hashed(flat, sums), min(measures.total(norms), 1e300), bad, None)
    if not sketched:
        return summary
    picked = (sample(values) if spoiled else _picked(flat)).numpy(force=True)
    with np.errstate(all="ignore"):
        sketch = np.concatenate([_project(folded), picked], dtype=picked.dtype)
    return summary._replace(sketch=torch.from_numpy(sketch if summary.norm < 1e30 else np.nan_to_num(sketch)))


def projected(flat: Tensor, offset: int, total: int) -> np.ndarray:
    """What the cleaned elements from `offset` on add to the projection of a tensor of `total` elements."""
    unit = _BLOCK if total > _FOLD_ABOVE else COLUMNS
    lead = offset % unit
    head = min(len(flat), -lead % unit)
    parts = [(torch.nn.functional.pad(flat[:head], (lead, 0)), offset - lead), (flat[head:], offset + head)]
    found = np.zeros(PROJECTED)
    with np.errstate(all="ignore"):
        for part, start in parts[not head :]:
            if len(part) and unit == _BLOCK:
                found += _project(_folded(part, start), start // _BLOCK * 2)
            elif len(part):
                found += _project([part.numpy(force=True)], start // COLUMNS)
    return found


def places(count: int) -> np.ndarray:
    """Where the sample of a tensor lies, in row-major order."""
    return _places(count, torch.device("cpu")).numpy()


def sample(values: Tensor) -> Tensor:
    """The cleaned elements at fixed random places, or all of a small tensor."""
    flat = _flat(values)
    return cleaned(flat[_places(flat.numel(), flat.device)] if flat.numel() > SMALL else flat)


def still_fits(summary: Summary, values: Tensor) -> bool:
    """Whether a tensor is unchanged: by all its bits if it was kept whole, else by the sketch's sample alone."""
    if summary.sketch is None:
        return summary.digest == digest(values)
    picked = _picked(_flat(values)).numpy(force=True)
    return bool((summary.sketch.numpy()[PROJECTED:] == picked).all()) or summary.digest == digest(values)


def _picked(flat: Tensor) -> Tensor:
    return _floats(flat[_places(flat.numel(), flat.device)])


def _hidden(values: Tensor) -> float:
    """Values up to this one are a mask."""
    return -6e4 if values.dtype == torch.float16 else -1e8


def _floats(values: Tensor) -> Tensor:
    return values if values.dtype in (torch.float64, torch.float32) else values.float()


def _flat(values: Tensor) -> Tensor:
    return values.as_strided((values.numel(),), (1,))


def _sums(flat: Tensor) -> Tensor:
    """The wrapping sum of each whole run of 508 words."""
    size = flat.element_size()
    runs = flat.as_strided((flat.nbytes // (8 * _RUN), 8 * _RUN // size), (8 * _RUN // size, 1))
    aligned = not flat.storage_offset() * size % 8 and (flat.is_cpu or not flat.data_ptr() % 8)
    return (runs if aligned else runs.clone()).view(torch.int64).sum(1)


def _hashed(flat: Tensor, sums: list[Tensor]) -> str:
    found, data = hashlib.sha256(), flat.view(torch.uint8)
    for part in sums:
        found.update(part.numpy(force=True).data)
    summed = 8 * _RUN * sum(part.numel() for part in sums)
    found.update((data[summed:] if summed else data).numpy(force=True).data)
    return found.hexdigest()[:16]


@functools.lru_cache(256)
def _places(count: int, device: torch.device) -> Tensor:
    return torch.from_numpy((_hashes(0, SAMPLES) % np.uint64(count)).astype(np.int64)).to(device)


def _folded(part: Tensor, start: int) -> list[np.ndarray]:
    """Signed sums of 64 rows at a time, which cost no more than reading them."""
    first, (count, rest) = start // _BLOCK, divmod(part.numel(), _BLOCK)
    signs = _sign_rows(1, 8 * first, 8 * (count + 1)).reshape(-1, 1, _FOLD)
    found = []
    if count:
        blocks = part.as_strided((count, _FOLD, _WIDTH), (_BLOCK, _WIDTH, 1))
        weights = torch.from_numpy(signs[:count]).to(part)
        exact = part.is_cpu and _torch.cpu_matmul_is_exact()  # and not TF32 or bfloat16
        found.append((torch.bmm(weights, blocks) if exact else (weights.mT * blocks).sum(1)).numpy(force=True).ravel())
    if rest:
        last = _padded([part[-rest:].numpy(force=True)], _WIDTH).reshape(-1, _WIDTH)
        found.append(np.einsum("r,rc->c", signs[count, 0, : len(last)], last))
    return found


def _project(parts: list[np.ndarray], first: int = 0) -> np.ndarray:
    """In pieces too small for NumPy to start threads, which would compete with torch's."""
    rows = _padded(parts, COLUMNS).reshape(-1, COLUMNS)
    signs, total = _sign_rows(2, first, len(rows)), np.zeros((ROWS, COLUMNS))
    for start in range(0, len(rows), 256):
        total += signs[start : start + 256].T.astype(np.float64) @ rows[start : start + 256].astype(np.float64)
    return total.ravel() / math.sqrt(ROWS)


def _padded(parts: list[np.ndarray], multiple: int) -> np.ndarray:
    return np.concatenate([*parts, np.zeros(-sum(map(len, parts)) % multiple, parts[0].dtype)])


def _sign_rows(stream: int, start: int, count: int) -> np.ndarray:
    """Rows of eight signs, from the low byte of each hash."""
    if start + count > _KEPT_ROWS:  # a shard may lie far into its tensor
        return _as_signs(_hashes(stream, count, start))
    if len(_signs.get(stream, ())) < start + count:
        _signs[stream] = _as_signs(_hashes(stream, 2 * (start + count)))
    return _signs[stream][start : start + count]


def _as_signs(hashes: np.ndarray) -> np.ndarray:
    return np.unpackbits(hashes.astype(np.uint8)[:, None], axis=1, bitorder="little").astype(np.float32) * 2 - 1


def _hashes(stream: int, count: int, start: int = 0) -> np.ndarray:
    """SplitMix64 from the seed `stream`. Unlike a library's generator, it cannot change between releases."""
    x = np.arange(start + 1, start + count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(stream)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    result: np.ndarray = x ^ (x >> np.uint64(31))
    return result
