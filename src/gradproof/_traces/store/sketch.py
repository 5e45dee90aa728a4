"""What stands for a tensor in a trace: a digest of its bits, its norm, a random projection and a sample.

Stored traces depend on every constant and formula here.
"""

import hashlib
import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gradproof._engine import measures

SMALL = 1024
"""A tensor with up to this many elements is no larger than its sketch, and is kept whole."""

ROWS, COLUMNS, SAMPLES = 8, 127, 256
PROJECTED = ROWS * COLUMNS
LENGTH = PROJECTED + SAMPLES

_FOLD, _WIDTH, _FOLD_ABOVE = 16, 4 * COLUMNS, 2**17
_BLOCK = _FOLD * _WIDTH
_WORDS = 509
_MASK, _HALF_MASK = -1e8, -6e4

_signs: dict[tuple[int, torch.device, torch.dtype], Tensor] = {}


class Summary(NamedTuple):
    """The norm of the cleaned values, how many were NaN or +inf, and the sketch if one was asked for."""

    norm: float
    bad: int
    sketch: Tensor | None


def packed(tensor: Tensor) -> Tensor:
    """The values as real numbers in row-major order, outside any graph."""
    return measures.real(measures.dense(tensor.detach())).resolve_neg().contiguous()


def digest(values: Tensor) -> str:
    """Changes with the bits of a packed tensor. Sums over short runs keep it as fast as the memory."""
    data = values.as_strided((values.numel(),), (1,)).view(torch.uint8)
    bulk = 0 if len(data) <= 2**16 else len(data) // (8 * _WORDS) * 8 * _WORDS
    found = hashlib.sha256(data[bulk:].cpu().numpy().data)
    if bulk:
        words = (data.clone() if data.storage_offset() % 8 or data.data_ptr() % 8 else data)[:bulk].view(torch.int64)
        found.update(words.view(-1, _WORDS).sum(1).cpu().numpy().data)
    return found.hexdigest()[:16]


def cleaned(values: Tensor) -> Tensor:
    """Floats to compute with: -1 for whichever huge number a mask hides with, and 0 for NaN and +inf."""
    hidden = _HALF_MASK if values.dtype == torch.float16 else _MASK
    values = _floats(values)
    if measures.norm(values) < -hidden:
        return values
    return torch.where(values <= hidden, -1, values).nan_to_num(nan=0.0, posinf=0.0)


def summarise(values: Tensor, sketched: bool) -> Summary:
    """One pass over a packed tensor, in parts that stay in the cache."""
    flat = values.view(-1)
    length = _BLOCK * (256 if flat.is_cpu else 8192)
    norms, bad = [], 0
    projection = torch.zeros(ROWS, COLUMNS, dtype=torch.float64) if sketched else None
    for start in range(0, len(flat), length):
        raw = flat[start : start + length]
        part = _floats(raw)
        size = math.sqrt(float(torch.dot(part, part)))
        if not 1e-15 < size < -_HALF_MASK:
            bad += int((part.isnan() | part.isposinf()).sum())
            part = cleaned(raw)
            size = measures.norm(part)
        norms.append(size)
        if projection is not None:
            projection += _project(part, start, len(flat) > _FOLD_ABOVE).cpu()
    norm = min(measures.total(norms), 1e300)
    if projection is None:
        return Summary(norm, bad, None)
    dtype = torch.float64 if values.dtype == torch.float64 else torch.float32
    sketch = torch.cat([projection.view(-1) / ROWS**0.5, sample(values).double().cpu()])
    return Summary(norm, bad, sketch.to(dtype).nan_to_num())


def sample(values: Tensor) -> Tensor:
    """The cleaned elements at fixed random places, or all of a small tensor."""
    flat = values.view(-1)
    if len(flat) > SMALL:
        flat = flat[torch.from_numpy((_hashes(0, SAMPLES) % np.uint64(len(flat))).astype(np.int64)).to(flat.device)]
    return cleaned(flat)


def _floats(values: Tensor) -> Tensor:
    return values if values.dtype == torch.float64 else values.float()


def _project(part: Tensor, start: int, fold: bool) -> Tensor:
    if fold:  # a signed sum of 16 rows at a time costs no more than reading them
        whole = len(part) // _BLOCK * _BLOCK
        pieces = [(start, part[:whole]), (start + whole, _padded(part[whole:], _BLOCK))]
        part = torch.cat([_folded(piece, at) for at, piece in pieces if len(piece)])
        start //= _FOLD
    part = part.cpu() if part.is_mps else part
    rows = _padded(part, COLUMNS).double().view(-1, COLUMNS)
    return _sign_rows(2, start // COLUMNS, len(rows), rows).T @ rows


def _folded(piece: Tensor, start: int) -> Tensor:
    blocks = piece.view(-1, _FOLD, _WIDTH)
    signs = _sign_rows(1, 2 * start // _BLOCK, 2 * len(blocks), piece).view(-1, 1, _FOLD)
    if piece.is_cpu and getattr(torch.backends.mkldnn, "matmul").fp32_precision in ("none", "ieee"):  # noqa: B009
        return torch.bmm(signs, blocks).view(-1)
    return (signs.mT * blocks).sum(1).view(-1)  # a product of matrices might be computed in TF32


def _padded(part: Tensor, multiple: int) -> Tensor:
    missing = -len(part) % multiple
    return torch.nn.functional.pad(part, (0, missing)) if missing else part


def _sign_rows(stream: int, start: int, count: int, like: Tensor) -> Tensor:
    """Rows of eight signs, from the low byte of each hash."""
    key = stream, like.device, like.dtype
    if key not in _signs or len(_signs[key]) < start + count:
        hashes = _hashes(stream, 2 * (start + count)).astype(np.uint8)
        bits = np.unpackbits(hashes[:, None], axis=1, bitorder="little")
        _signs[key] = torch.from_numpy(bits).to(like) * 2 - 1
    return _signs[key][start : start + count]


def _hashes(stream: int, count: int) -> np.ndarray:
    """SplitMix64 from the seed `stream`. Unlike a library's generator, it cannot change between releases."""
    x = np.arange(1, count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(stream)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    result: np.ndarray = x ^ (x >> np.uint64(31))
    return result
