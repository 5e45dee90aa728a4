"""How far each element may lie from the exact result, and which elements of a kernel's result lie further.

The limit is built in stages, each only if the one before it leaves something unexplained: the dtype's own
spacing, then the errors of the reference and of a few noisy replays, then many replays that also look for kinks.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from gradproof._conformance.calling import Results
from gradproof._conformance.truth import TIE, ReferenceResult
from gradproof._numerics import measures

_FEW = 64
_DRAWS = (0, 1, 4, 12)
_KINK_DRAWS = 5
_RECOMPUTED = 10
_ROW = 16
_QUIET_ROW = 1000
_CANCELLED = 2.0**-46
_DRIFT = 0.3
"""The share of their limits that many elements may use on average. Honest rounding uses about a tenth."""


class Judgement(NamedTuple):
    """How one result compares.

    Attributes:
        limit: Infinite where an element is not judged.
        judged: How many finite elements could have failed.
        strain: The largest error, in units of its limit.
    """

    wrong: Tensor
    limit: Tensor
    judged: int
    strain: float


class Tolerance:
    """The limits for one truth, at the precision `eps`.

    Args:
        usual: The typical size of a result at the usual sizes, for a result too small to have one of its own.
        nan: NaN in the exact result must be matched. Otherwise it marks inputs outside the operator's domain.
        tight: Allow no more than rounding to float32, for a kernel that may do so inside.
    """

    def __init__(self, truth: ReferenceResult, usual: Callable[[int], float], nan: bool, tight: bool = False) -> None:
        self._truth, self._usual, self._nan, self._tight = truth, usual, nan, tight
        self._eps = max(truth.eps, measures.eps(torch.float32)) if tight else truth.eps
        self._draws: dict[tuple[float, int, bool], Results] = {}
        # Sums in float32 may run in any order and functions may be a few digits short. Half precision has no such
        # excuse, since it is to be summed in float32.
        spacings = (8 + truth.longest**0.5 / 2) if tight else (32 + truth.longest**0.5)
        self._half = self._eps > 1e-4
        self._share = self._eps * (2 if self._half else spacings) * (2 if truth.coarse else 1)

    def judge(self, index: int, result: Tensor) -> Judgement:
        """Hold one of the kernel's results to the exact one."""
        exact = self._truth.exact[index]
        assert exact is not None
        exact, floating = _numbers(exact), measures.is_float(result.dtype)
        error, size = _distance(_numbers(result).to(exact.device), exact), exact.abs().double()
        odd = None
        if floating and not measures.peak(size) < (top := torch.finfo(result.dtype).max * (1 - 4 * self._share)):
            # Infinity must be matched. An overflow, a gradient that is not finite, and mostly NaN, are left open.
            odd = ~(size < top)
            strict = (size.isinf() | (size.isnan() & self._nan)) & (index < self._truth.count)
            odd, size = torch.where(strict, 0.0, math.inf).double().masked_fill(~odd, -1), size.masked_fill(odd, 0)
        for stage, limit in enumerate(self._limits(index, exact, size, result.dtype)):
            if odd is not None:
                limit = torch.where((odd < 0) | limit.isinf(), limit, odd)
            shares = (error / limit).nan_to_num(nan=0.0, posinf=math.inf)
            if floating and shares.numel() >= 4 * _FEW and measures.peak(shares) <= 1 and measures.rms(shares) > _DRIFT:
                limit, shares = limit * _DRIFT, shares / _DRIFT
            strain = measures.peak(shares)
            if strain <= 1 or (stage and (error.isinf() & (shares > 1)).any()):
                break
        seen = (
            limit.isfinite() if not floating else (limit < size / 2) if size.any() else limit.isfinite() & (exact == 0)
        )
        return Judgement(shares > 1, limit, int(seen.sum()), strain)

    def _limits(self, index: int, exact: Tensor, size: Tensor, dtype: torch.dtype) -> Iterator[Tensor]:
        floating = measures.is_float(dtype)
        # A backward often recomputes what it needs, as flash attention does, and then errors no longer cancel.
        share = self._share * (_RECOMPUTED if index >= self._truth.count and not self._half else 1)
        share += measures.eps(dtype) / 2 if floating and dtype.itemsize == 1 else 0.0
        margin = 2.5 if self._half or (self._tight and index < self._truth.count) else 8.0
        level, noise = typical(size), torch.zeros_like(size)
        underflow = self._underflow(dtype) if floating else 0.0
        yield share * (size + _floor(size, level)) + underflow if floating else noise

        own = self._truth.own()[index]
        lost = noise if own is None else _distance(_numbers(own), exact)
        overflow, lost = lost.isinf(), measures.finite(lost)  # where the reference fails, the kernel may too
        pooled = _rows(lost, lambda rows: rows.square().mean(-1, keepdim=True).sqrt()).clamp(min=typical(lost))
        if floating and (size.numel() < _FEW or not level):
            level = max(level, self._usual(index))

        def limit() -> Tensor:
            if not floating:
                return noise * margin + lost
            # Where terms cancel, their size shows in the noise, and another order of work may lose a share of it.
            terms = max(level, 2 * typical(noise) / self._eps)
            sizes = size + noise / self._eps
            if index >= self._truth.count and self._truth.opaque:
                # Terms that cancel in there make no noise. All that is left of them is float64's own rounding.
                sizes = sizes.masked_fill(size + noise < _CANCELLED * level, 0)
            rounding = share * (size + _floor(sizes, terms)) + margin * noise
            return (rounding + 2 * lost + _floor(noise + lost, 4 * pooled) + underflow).masked_fill(overflow, math.inf)

        done = 0
        for count in _DRAWS:
            for draw in range(done, count):
                noise = torch.maximum(noise, self._moved(index, self._eps, draw).abs())
            done = count
            yield limit()
        # Opposite errors cancel wherever the result is smooth, so what remains is a jump that rounding may cross.
        loud = self._eps * (12 if self._half else 64) * (1 if floating else 4)
        jumps = torch.zeros_like(size)
        for draw in range(done, done + _KINK_DRAWS):
            up, down = self._moved(index, loud, draw), self._moved(index, -loud, draw)
            # Whole numbers move in steps, which may cancel too. One step is all that a boundary explains.
            jumps = torch.maximum(jumps, (up + down).abs() if floating else ((up != 0) | (down != 0)) / 2)
        if index >= self._truth.count:
            # Tied elements may share a gradient in any way. Only they move when the inputs move by next to nothing.
            moves = torch.maximum(*(self._moved(index, eps, 0).abs() for eps in (TIE, -TIE)))
            jumps = torch.where(moves > 1e-6 * (size + level), 2 * (measures.peak(moves) + level) + size, jumps)
        yield limit() + 2 * jumps

    def _underflow(self, dtype: torch.dtype) -> float:
        """What may be lost at the bottom of the range, where a flushed value may still be scaled up a little."""
        if dtype == torch.float16:
            return 4 * measures.eps(dtype) * torch.finfo(dtype).tiny
        return (
            64 * torch.finfo(torch.float32 if self._tight else dtype).tiny
            if dtype.itemsize > 1
            else torch.finfo(dtype).tiny
        )

    def _moved(self, index: int, eps: float, draw: int) -> Tensor:
        key = eps, draw, index >= self._truth.count
        results = self._draws.get(key) or self._truth.rough(*key)
        if self._truth.elements < 2**18:
            self._draws[key] = results
        exact, rough = self._truth.exact[index], results[index]
        assert exact is not None
        exact = _numbers(exact)
        if rough is None or rough.shape != exact.shape:
            return torch.zeros_like(exact)
        return measures.finite(_numbers(rough) - exact)


def typical(sizes: Tensor) -> float:
    """The usual size among the elements that are not zero, unmoved by a few huge ones."""
    some = sizes.reshape(-1)[:: 1 + 2 * (sizes.numel() // 4096)]
    some = some[some > 0]
    some = some if len(some) >= _FEW else sizes[sizes > 0]
    if not len(some):
        return 0.0
    return min(measures.rms(some), 2 * float(some.kthvalue(math.ceil(0.75 * len(some))).values))


def _floor(size: Tensor, level: Tensor | float) -> Tensor:
    """The tensor's typical size, below which an error need not shrink with its element; less in a row far below it."""
    tops = _rows(size, lambda rows: rows.amax(-1, keepdim=True)) * _QUIET_ROW
    full = torch.zeros_like(tops) + level
    return torch.where(tops > 0, torch.minimum(tops, full), full)


def _rows(values: Tensor, reduce: Callable[[Tensor], Tensor]) -> Tensor:
    """One figure for each row, or 0 where rows are too short to tell."""
    return reduce(values) if values.ndim > 1 and values.shape[-1] >= _ROW else values.new_zeros(())


def _numbers(tensor: Tensor) -> Tensor:
    tensor = measures.wide(tensor)
    return tensor if measures.is_float(tensor.dtype) else tensor.long()


def _distance(a: Tensor, b: Tensor) -> Tensor:
    """Zero for equal infinities and for two NaNs; infinite where only one is finite."""
    gap = (a - b).abs().double()
    if measures.all_finite(gap):
        return gap
    return gap.nan_to_num(nan=math.inf, posinf=math.inf).masked_fill((a == b) | ((a != a) & (b != b)), 0)
