"""Finds the elements of a kernel's result that rounding does not explain.

The rules are in `_numerics/tolerances/kernels.py`. This file makes the measurements that they need, and only as many
as it must: most results pass the first limit, which needs no further run of the reference.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from gradproof._conformance.calling import OpResults
from gradproof._conformance.reference import ReferenceResult
from gradproof._numerics import measures
from gradproof._numerics.tolerances import kernels as tolerances

_MOST_CACHED_ELEMENTS = 2**18
"""The replays of a larger reference are run again for each result, and not kept."""


@dataclass(frozen=True)
class ElementErrors:
    """How one result of a kernel compares with the exact one.

    Attributes:
        wrong: The elements that are beyond their limit.
        limit: For each element; infinite where it is not judged.
        judged: How many elements could have failed.
        error_ratio: The largest error, in units of its limit.
    """

    wrong: Tensor
    limit: Tensor
    judged: int
    error_ratio: float


@dataclass(frozen=True)
class _ExactResult:
    """The result number `index`, which the kernel gave in `dtype`.

    Attributes:
        size: The magnitude of each element; 0 where it is out of range.
        out_of_range: The elements that are NaN or too large for the dtype; None if there are none.
        out_of_range_limit: The limits that those get instead of the usual ones.
    """

    index: int
    dtype: torch.dtype
    values: Tensor
    size: Tensor
    rounding: tolerances.KernelRounding
    out_of_range: Tensor | None = None
    out_of_range_limit: Tensor | None = None

    @property
    def is_float(self) -> bool:
        return measures.is_float(self.dtype)

    def except_out_of_range(self, limit: Tensor) -> Tensor:
        """The limit, with that of the elements out of range put in. What is not judged stays so."""
        if self.out_of_range is None or self.out_of_range_limit is None:
            return limit
        return torch.where(self.out_of_range & ~limit.isinf(), self.out_of_range_limit, limit)

    def count_judged(self, limit: Tensor) -> int:
        """How many elements could have failed."""
        if not self.is_float:
            return int(limit.isfinite().sum())
        if not self.size.any():  # zeros have no size to measure the limit by
            return int((limit.isfinite() & (self.values == 0)).sum())
        return int(tolerances.could_have_failed(limit, self.size).sum())


class ElementLimits:
    """The limits for all results of one case.

    Args:
        usual_size: Gives the typical size of a result at the usual sizes, for one too small to have its own.
        match_nan: NaN in an exact output must be matched. Otherwise it marks inputs outside the operator's domain.
        float32_inside: Allow a float64 kernel the rounding of float32.
    """

    def __init__(
        self,
        reference: ReferenceResult,
        usual_size: Callable[[int], float],
        match_nan: bool,
        float32_inside: bool = False,
    ) -> None:
        self._reference = reference
        self._usual_size = usual_size
        self._match_nan = match_nan
        self._float32_inside = float32_inside
        self._coarse_reference = reference.coarse
        self._replays: dict[tuple[float, int, bool], OpResults] = {}

    def judge(self, index: int, result: Tensor) -> ElementErrors:
        """Hold one of the kernel's results to the exact one."""
        exact = self._exact_result(index, result.dtype)
        error = _absolute_error(_as_numbers(result).to(exact.values.device), exact.values)
        for stage, limit in enumerate(self._widening_limits(exact)):
            limit = exact.except_out_of_range(limit)
            ratios = (error / limit).nan_to_num(nan=0.0, posinf=math.inf)
            if exact.is_float and tolerances.drifts(ratios):
                limit = limit * tolerances.DRIFT_SHARE
                ratios = ratios / tolerances.DRIFT_SHARE
            error_ratio = measures.peak(ratios)
            if error_ratio <= 1:
                break
            # Only the reference's own overflow excuses a stray NaN or infinity, and the second stage has seen to that.
            if stage > 0 and (error.isinf() & (ratios > 1)).any():
                break
        return ElementErrors(ratios > 1, limit, exact.count_judged(limit), error_ratio)

    def _exact_result(self, index: int, dtype: torch.dtype) -> _ExactResult:
        is_gradient = self._reference.is_gradient(index)
        rounding = tolerances.kernel_rounding(
            self._reference.eps,
            dtype,
            self._reference.longest_dim,
            is_gradient=is_gradient,
            float32_inside=self._float32_inside,
            coarse_reference=self._coarse_reference,
        )
        values = self._exact_values(index)
        size = values.abs().double()
        if not measures.is_float(dtype) or measures.peak(size) < rounding.overflow:
            return _ExactResult(index, dtype, values, size, rounding)

        # An infinite output must be matched. An overflow, a gradient that is not finite, and mostly NaN, are left open.
        out_of_range = ~(size < rounding.overflow)
        limit = torch.full_like(size, math.inf)
        if not is_gradient:
            limit = limit.masked_fill(size.isinf() | (size.isnan() & self._match_nan), 0)
        return _ExactResult(index, dtype, values, size.masked_fill(out_of_range, 0), rounding, out_of_range, limit)

    def _exact_values(self, index: int) -> Tensor:
        exact = self._reference.exact[index]
        assert exact is not None
        return _as_numbers(exact)

    def _widening_limits(self, exact: _ExactResult) -> Iterator[Tensor]:
        """Ever wider limits, each of which costs more runs of the reference."""
        typical = tolerances.typical_size(exact.size)
        noise = torch.zeros_like(exact.size)
        yield tolerances.spacing_limit(exact.rounding, exact.size, typical) if exact.is_float else noise

        own = self._reference_rounding(exact)
        if exact.is_float and tolerances.lacks_typical_size(exact.size, typical):
            typical = max(typical, self._usual_size(exact.index))
        drawn = 0
        for draws in tolerances.NOISE_DRAWS:
            for draw in range(drawn, draws):
                noise = torch.maximum(noise, self._change_under_rounding(exact.index, exact.rounding.eps, draw).abs())
            drawn = draws
            limit = self._measured_limit(exact, typical, noise, own)
            yield limit

        yield tolerances.limit_with_jumps(limit, self._jumps(exact, typical, first_seed=drawn))

    def _reference_rounding(self, exact: _ExactResult) -> tolerances.ReferenceRounding:
        native = self._reference.native()[exact.index]
        if native is None:
            return tolerances.reference_rounding(torch.zeros_like(exact.size))
        return tolerances.reference_rounding(_absolute_error(_as_numbers(native), exact.values))

    def _measured_limit(
        self, exact: _ExactResult, typical: float, noise: Tensor, own: tolerances.ReferenceRounding
    ) -> Tensor:
        if not exact.is_float:
            return tolerances.measured_integer_limit(exact.rounding, noise, own)
        opaque = self._reference.is_gradient(exact.index) and self._reference.is_opaque()
        return tolerances.measured_limit(exact.rounding, exact.size, typical, noise, own, opaque_gradient=opaque)

    def _jumps(self, exact: _ExactResult, typical: float, first_seed: int) -> Tensor:
        """How far each element may jump when rounding crosses a kink or breaks a tie."""
        eps = tolerances.kink_eps(exact.rounding.eps, exact.dtype)
        jumps = torch.zeros_like(exact.size)
        for draw in range(first_seed, first_seed + tolerances.KINK_DRAWS):
            up = self._change_under_rounding(exact.index, eps, draw)
            down = self._change_under_rounding(exact.index, -eps, draw)
            jumps = torch.maximum(jumps, tolerances.jumps_at_kinks(up, down, exact.dtype))
        if not self._reference.is_gradient(exact.index):
            return jumps

        up = self._change_under_rounding(exact.index, tolerances.TIE_BREAKING_EPS, 0)
        down = self._change_under_rounding(exact.index, -tolerances.TIE_BREAKING_EPS, 0)
        return tolerances.jumps_with_ties(jumps, torch.maximum(up.abs(), down.abs()), exact.size, typical)

    def _change_under_rounding(self, index: int, eps: float, draw: int) -> Tensor:
        """How far each element of a result moves under one draw of rounding errors of size `eps`."""
        nudge_inputs = self._reference.is_gradient(index)  # on a kink, a gradient may take either side
        key = eps, draw, nudge_inputs
        results = self._replays.get(key) or self._reference.with_rounding(eps, draw, nudge_inputs)
        if self._reference.elements < _MOST_CACHED_ELEMENTS:
            self._replays[key] = results
        exact = self._exact_values(index)
        rounded = results[index]
        if rounded is None or rounded.shape != exact.shape:
            return torch.zeros_like(exact)
        return measures.finite(_as_numbers(rounded) - exact)


def _as_numbers(tensor: Tensor) -> Tensor:
    """The values in a dtype in which they can be subtracted without loss."""
    tensor = measures.wide(tensor)
    return tensor if measures.is_float(tensor.dtype) else tensor.long()


def _absolute_error(a: Tensor, b: Tensor) -> Tensor:
    """Zero for equal infinities and for two NaNs; infinite where only one is finite."""
    error = (a - b).abs().double()
    if measures.all_finite(error):
        return error
    matching = (a == b) | ((a != a) & (b != b))
    return error.nan_to_num(nan=math.inf, posinf=math.inf).masked_fill(matching, 0)
