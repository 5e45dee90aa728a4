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

from gradproof._engine import measures

SMALL = 1024
"""A tensor with up to this many elements is no larger than its sketch, and is kept whole."""

ROWS, COLUMNS, SAMPLES = 8, 127, 256
PROJECTED = ROWS * COLUMNS
LENGTH = PROJECTED + SAMPLES

_FOLD, _WIDTH, _FOLD_ABOVE = 64, 2 * COLUMNS, 2**17
_BLOCK = _FOLD * _WIDTH
_RUN, _SUM_ABOVE = 4 * COLUMNS, 2**14

_signs: dict[tuple[int, torch.device, torch.dtype], Tensor] = {}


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
    """One pass over a packed tensor, in parts that stay in the cache."""
    flat = _flat(values)
    length = _BLOCK * (128 if flat.is_cpu else 8192)
    sums, norms, folded, bad = [], [], [], 0
    for start in range(0, len(flat), length):
        raw = flat[start : start + length]
        sums += [_sums(raw)] if flat.nbytes > _SUM_ABOVE else []
        part = _floats(raw)
        size = math.sqrt(float(torch.dot(part, part)))
        if size < 1e-15:  # the squares may have underflowed
            size = measures.peak(part) and measures.norm(part)
        elif not size < -_hidden(raw) and not (size < math.inf and float(part.min()) > _hidden(raw)):
            bad += int((part.isnan() | part.isposinf()).sum())
            part = cleaned(raw)
            size = measures.norm(part)
        norms.append(size)
        if sketched:
            folded += _folded(part, start) if len(flat) > _FOLD_ABOVE else [part]
    summary = Summary(_hashed(flat, sums), min(measures.total(norms), 1e300), bad, None)
    if not sketched:
        return summary
    sketch = torch.cat([_project(folded).cpu(), sample(values).cpu()])
    return summary._replace(sketch=sketch.to(_floats(flat[:0]).dtype).nan_to_num())


def sample(values: Tensor) -> Tensor:
    """The cleaned elements at fixed random places, or all of a small tensor."""
    flat = _flat(values)
    if len(flat) > SMALL:
        flat = flat[_places(len(flat), flat.device)]
    return cleaned(flat)


def still_fits(summary: Summary, values: Tensor) -> bool:
    """Whether a tensor is unchanged: by all its bits if it was kept whole, else by the sketch's sample alone."""
    if summary.sketch is None:
        return summary.digest == digest(values)
    flat = _flat(values)
    return torch.equal(
        summary.sketch[PROJECTED:], _floats(flat[_places(len(flat), flat.device)]).cpu()
    ) or summary.digest == digest(values)


def _hidden(values: Tensor) -> float:
    """Values up to this one are a mask."""
    return -6e4 if values.dtype == torch.float16 else -1e8


def _floats(values: Tensor) -> Tensor:
    return values if values.dtype == torch.float64 else values.float()


def _flat(values: Tensor) -> Tensor:
    return values.as_strided((values.numel(),), (1,))


def _sums(flat: Tensor) -> Tensor:
    """The wrapping sum of each whole run of 508 words."""
    data = flat.view(torch.uint8)[: flat.nbytes - flat.nbytes % (8 * _RUN)]
    aligned = not data.storage_offset() % 8 and (data.is_cpu or not data.data_ptr() % 8)
    return (data if aligned else data.clone()).view(torch.int64).view(-1, _RUN).sum(1)


def _hashed(flat: Tensor, sums: list[Tensor]) -> str:
    rest = flat.view(torch.uint8)[8 * _RUN * sum(map(len, sums)) :]
    data = torch.cat([*(part.view(torch.uint8) for part in sums), rest]) if sums else rest
    return hashlib.sha256(data.cpu().numpy().data).hexdigest()[:16]


@functools.lru_cache(256)
def _places(count: int, device: torch.device) -> Tensor:
    return torch.from_numpy((_hashes(0, SAMPLES) % np.uint64(count)).astype(np.int64)).to(device)


def _folded(part: Tensor, start: int) -> list[Tensor]:
    """Signed sums of 64 rows at a time, which cost no more than reading them."""
    whole = len(part) // _BLOCK * _BLOCK
    found = []
    for at, piece in (start, part[:whole]), (start + whole, part[whole:]):
        if len(piece):
            blocks = (piece if len(piece) >= _BLOCK else _padded([piece], _BLOCK)).view(-1, _FOLD, _WIDTH)
            signs = _sign_rows(1, 8 * at // _BLOCK, 8 * len(blocks), piece).view(-1, 1, _FOLD)
            exact = piece.is_cpu and torch.backends.mkldnn.matmul.fp32_precision in ("none", "ieee")  # type: ignore[attr-defined]
            found.append((torch.bmm(signs, blocks) if exact else (signs.mT * blocks).sum(1)).view(-1))  # no TF32
    return found


def _project(parts: list[Tensor]) -> Tensor:
    flat = _padded(parts, COLUMNS)
    rows = (flat.cpu() if flat.is_mps else flat).view(-1, COLUMNS)
    pieces = ((start, rows[start : start + 2048].double()) for start in range(0, len(rows), 2048))
    products = [_sign_rows(2, start, len(piece), piece).T @ piece for start, piece in pieces]
    return torch.stack(products).sum(0).view(-1) / math.sqrt(ROWS)


def _padded(parts: list[Tensor], multiple: int) -> Tensor:
    return torch.cat([*parts, parts[0].new_zeros(-sum(map(len, parts)) % multiple)])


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
