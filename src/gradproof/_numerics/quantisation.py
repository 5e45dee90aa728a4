"""What a quantised format must cost: the rounding of activations as it was seen, and that of weights as simulated."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from gradproof._numerics import measures

_NOISE_PER_STEP = 1 / math.sqrt(12)
"""The root mean square of an error that is spread evenly over one step."""

BYTE_LEVELS = 255
FEWEST_BITS = 2
_UNSIGNED_ZERO = 128
_SPREADS_IN_A_RANGE = 8


@dataclass(frozen=True, eq=False)
class Rounding:
    """One tensor that a model quantises while it runs. Errors are relative to the tensor's size.

    Attributes:
        count: Its number of elements.
        error: What rounding to the nearest step costs.
        noise: The same as an absolute error, where the step is known.
        headroom: How many times wider the range is than the values need. None if no range was seen.
        clipped: The share of the elements that lie beyond the range.
        clip_error: What that costs. Infinite where only the clipped values were seen.
    """

    count: int
    error: float
    noise: float = 0.0
    headroom: float | None = None
    clipped: float = 0.0
    clip_error: float = 0.0


def to_steps(
    steps: Tensor, bounds: tuple[float, float] | None = None, step: float = 0.0, zero: Tensor | float | None = None
) -> Rounding:
    """The rounding of values that are given in units of the `step`, and may be clamped to `bounds`.

    Where the `zero` point is not known, their mean stands in for it.
    """
    steps = measures.finite(steps.detach().float())
    kept = steps if bounds is None else steps.clamp(bounds[0] - 0.5, bounds[1] + 0.5)
    centred = kept - (kept.mean() if zero is None else zero)
    size = max(measures.rms(centred), _NOISE_PER_STEP)
    error, noise = _NOISE_PER_STEP / size, _NOISE_PER_STEP * step
    if bounds is None:
        return Rounding(steps.numel(), error, noise)
    low, high = centred.aminmax()
    headroom = (bounds[1] - bounds[0]) / max(max(float(high), 0.0) - min(float(low), 0.0), 1.0)
    clipped = int(torch.count_nonzero(kept != steps)) / steps.numel()
    return Rounding(
        steps.numel(), error, noise, headroom, clipped, measures.rms(steps - kept) / size if clipped else 0.0
    )


def headroom_in_a_byte(rounding: Rounding) -> float:
    """The headroom of a rounding whose range was not seen, if its codes are bytes."""
    return BYTE_LEVELS / (_SPREADS_IN_A_RANGE * _NOISE_PER_STEP / rounding.error)


def to_grid(values: Tensor, scale: Tensor, zero: Tensor, bounds: tuple[float, float]) -> Rounding:
    """The rounding of `values / scale + zero`. A range that starts at 0 stands for a ReLU, and does not clip there."""
    if bool((zero == bounds[0]).all()):
        values = values.clamp(min=0)
    found = to_steps(values / scale + zero, bounds, float(scale.max()), zero)
    is_unit_range = math.isclose(float(scale.max()) * (bounds[1] - float(zero.max())), 1.0, rel_tol=0.01)
    return with_fixed_range(found) if is_unit_range and not found.clipped else found


def with_fixed_range(rounding: Rounding) -> Rounding:
    """For a range that is part of the format, as that from 0 to 1 of a softmax is."""
    return Rounding(rounding.count, rounding.error, rounding.noise, headroom=1.0)


def of_codes(codes: Tensor, zero: float, step: float, bounds: tuple[float, float]) -> Rounding:
    """The rounding that gave these codes, where the values before it were not seen."""
    codes = codes.float()
    seen = to_steps(codes, bounds, step, zero)
    at_an_end = (codes >= bounds[1]) | ((codes <= bounds[0]) & (zero != bounds[0]))
    clipped = float(at_an_end.float().mean())
    return Rounding(seen.count, seen.error, seen.noise, seen.headroom, clipped, math.inf if clipped else 0.0)


def dynamic(values: Tensor, levels: int = BYTE_LEVELS) -> Rounding:
    """The rounding of a tensor whose range is taken from its own extremes."""
    values = measures.finite(values.detach().float())
    low, high = (float(each) for each in values.aminmax())
    step = (max(high, 0.0) - min(low, 0.0)) / levels or 1.0
    return Rounding(
        values.numel(), _NOISE_PER_STEP / max(measures.rms(values) / step, _NOISE_PER_STEP), _NOISE_PER_STEP * step, 1.0
    )


def to_float8(values: Tensor, dtype: torch.dtype) -> Rounding:
    """The rounding of a cast to a dtype of one byte. Its steps grow with the values, so the range costs nothing."""
    return Rounding(values.numel(), measures.eps(dtype) * _NOISE_PER_STEP, headroom=1.0)


def is_code(tensor: Tensor) -> bool:
    """Whether a stored tensor may hold quantised weights."""
    is_integer = not measures.is_float(tensor.dtype) and tensor.dtype not in (torch.bool, torch.int64)
    return is_integer or (tensor.is_floating_point() and tensor.itemsize == 1)


class Format(NamedTuple):
    """How a weight is stored: in `bits` or in a `float8` dtype, with some number of `scales`."""

    bits: int
    scales: int
    float8: torch.dtype | None = None

    def describe(self, weight: Tensor) -> str:
        """Such as "int4 in groups of 32"."""
        name = f"int{self.bits}" if self.float8 is None else measures.dtype_name(self.float8)
        if self.scales == 1:
            return f"{name} with one scale"
        if self.scales in weight.shape:
            return f"{name} with a scale for each channel"
        return f"{name} in groups of {round(weight.numel() / self.scales)}"


def bits_for_each(codes: Tensor, count: int) -> float:
    """The bits that some codes have for each of `count` weights."""
    return 8 * codes.itemsize * codes.numel() / max(count, 1)


def bits_in_use(codes: Tensor) -> int:
    """The width of unpacked codes. Narrower ones are known by reaching exactly the end of a narrower range."""
    low, high = (float(each) for each in codes.aminmax())
    for bits in range(FEWEST_BITS, 8 * codes.itemsize):
        half = 2 ** (bits - 1)
        for zero in (0, half, _UNSIGNED_ZERO):
            if zero - half <= low and high <= zero + half and max(zero - low, high - zero) >= half - 1:
                return bits
    return 8 * codes.itemsize


def rounded(weight: Tensor, form: Format, shift: float = 0.0) -> Tensor:
    """The weight after plain rounding to a format. Scales may run along either dim, and the costlier way is taken.

    A grid that is moved by a `shift` of part of a step gives another draw of the same errors.
    """
    matrix = weight.detach().float().flatten(1)
    options = [_rounded_rows(matrix, form, shift)] if form.scales == 1 or form.scales % len(matrix) == 0 else []
    if form.scales > 1 and form.scales % matrix.shape[1] == 0:
        options.append(_rounded_rows(matrix.T, form, shift).T)
    options = options or [_rounded_rows(matrix, form._replace(scales=1), shift)]
    worst = options[0] if len(options) == 1 else max(options, key=lambda each: measures.distance(each, matrix))
    return worst.reshape(weight.shape).to(weight.dtype)


def _rounded_rows(matrix: Tensor, form: Format, shift: float) -> Tensor:
    """Symmetric, with the scale of each group from its largest element. A last group may be short."""
    rows = matrix.reshape(1, -1) if form.scales == 1 else matrix
    length, per_row = rows.shape[1], form.scales // len(rows)
    size = math.ceil(length / per_row)
    groups = (
        rows if size * per_row == length else torch.nn.functional.pad(rows, (0, size * per_row - length))
    ).reshape(len(rows), per_row, size)
    top = 2 ** (form.bits - 1) - 1 if form.float8 is None else torch.finfo(form.float8).max
    peak = torch.maximum(groups.amax(-1, keepdim=True), -groups.amin(-1, keepdim=True))
    scale = peak.clamp(min=torch.finfo(peak.dtype).tiny * top) / top
    if form.float8 is None:
        codes = (groups / scale).add_(shift).round_().sub_(shift)
    else:
        scale = scale * (1 + shift)
        codes = (groups / scale).clamp_(-top, top).to(form.float8).float()
    return codes.mul_(scale).flatten(1)[:, :length].reshape(matrix.shape)
