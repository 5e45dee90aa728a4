"""How far apart two values are, from their elements or else from their sketches."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gradproof._numerics import masks, measures, patterns
from gradproof._numerics.tolerances.masks import MILD_MASK_LEVEL
from gradproof._report.words import amount, percent
from gradproof._run import sketch
from gradproof._run.values import Value

Scales = tuple[float, float]
"""What to divide the reference's and the candidate's tensor by: the factors of their gradient scalers."""

UNSCALED: Scales = (1.0, 1.0)

_SKETCH_ROUNDING = 1e-6
"""A projection rounds differently from one machine to the next, so equal tensors' sketches may differ by this."""

_PURE_SCALING = 0.999
_VISIBLE_FACTOR = 5e-6
_COMMON_FACTOR = 6
"""Some size is nearly always 2 or 4, so a smaller factor is not traced back to one."""


@dataclass(frozen=True)
class Distance:
    """The difference between the reference's tensor and the candidate's.

    Attributes:
        error: The norm of the difference.
        size: The larger of the two norms.
        along: The part of the difference that is a change of scale, as a signed length.
        ratio: The multiple of the reference's tensor that comes closest to the candidate's.
        changed: For integers, the share of the elements that differ.
    """

    error: float = 0.0
    size: float = 0.0
    along: float = 0.0
    ratio: float = 1.0
    same_bits: bool = False
    changed: float = 0.0
    shape: tuple[int, ...] = ()

    @property
    def relative(self) -> float:
        """The error as a share of the size. Each index that differs picks other values altogether."""
        if self.changed:
            return min(1.0, 2 * math.sqrt(self.changed))
        return self.error / self.size if self.size else 0.0

    def is_scaling(self, share: float = _PURE_SCALING) -> bool:
        """Whether a change of scale makes up this share of the difference."""
        return self.error > 0 and abs(self.along) >= share * self.error

    def is_factor(self) -> bool:
        """Whether one factor, other than 0 and 1, describes the difference. A lone element always has one."""
        visible = self.ratio != 0 and abs(self.ratio - 1) > _VISIBLE_FACTOR
        return self.is_scaling() and visible and math.prod(self.shape) > 1

    def describe(self) -> str:
        """Finish the sentence "The tensor ..."."""
        if self.changed:
            return f"differs in {percent(self.changed)} of its elements"
        if not self.error:
            return "differs in its last bits or its dtype"
        if self.is_scaling() and not self.ratio:
            return "is zero"
        if not self.is_factor():
            return f"differs by {amount(self.relative)}"
        common = 1 / _COMMON_FACTOR < abs(self.ratio) < _COMMON_FACTOR
        return patterns.scaled(self.ratio, [] if common else [("it", self.shape)]).describe()


class Meter:
    """Measures each pair of values once."""

    def __init__(self) -> None:
        self._known: dict[tuple[Value | None, Value | None, Scales], Distance] = {}

    def distance(self, a: Value | None, b: Value | None, scales: Scales = UNSCALED) -> Distance:
        """As the function `distance`."""
        if (a, b, scales) not in self._known:
            self._known[a, b, scales] = distance(a, b, scales)
        return self._known[a, b, scales]

    @property
    def all_same_bits(self) -> bool:
        """Whether every pair so far was equal."""
        return all(found.same_bits for found in self._known.values())


def distance(a: Value | None, b: Value | None, scales: Scales = UNSCALED) -> Distance:
    """From the reference's value `a` to the candidate's `b`. A missing gradient counts as zero."""
    norms = [0.0 if value is None else value.norm / scale for value, scale in zip((a, b), scales, strict=True)]
    size = max(norms)
    if a is None or b is None:
        return Distance(size, size, along=-norms[0], ratio=0.0, same_bits=not size)
    if not (a.has_data and b.has_data):  # the norms give the least that they can differ by
        found = Distance(abs(norms[0] - norms[1]), size)
    elif a.whole and b.whole:
        found = _between_elements(a, b, scales, size)
    else:
        found = _between_sketches(a, b, scales, size)
    return replace(found, shape=tuple(b.shape))


def rough_distance(a: Value, b: Value) -> float:
    """From 0 for equal values to 1 for opposite ones, by their samples alone. Unrelated ones give about 0.7."""
    if not (a.has_data and b.has_data):
        return abs(a.norm - b.norm) / (a.norm + b.norm or 1.0)
    return measures.distance(a.samples, b.samples) / (measures.norm(a.samples) + measures.norm(b.samples) or 1.0)


def share_beyond(a: Value, b: Value, limit: float, scales: Scales = UNSCALED) -> float:
    """The share of the sampled elements that differ by more than `limit` times their usual size."""
    if not (a.has_data and b.has_data):
        return 1.0
    x, y = a.samples / scales[0], b.samples / scales[1]
    return float(((x - y).abs() > limit * (x.abs() + a.rms / scales[0])).double().mean())


def _same_digest(a: Value, b: Value, scales: Scales) -> bool:
    return a.digest == b.digest and a.dtype == b.dtype and scales[0] == scales[1]


def _between_elements(a: Value, b: Value, scales: Scales, size: float) -> Distance:
    x, y = a.read().view(-1), b.read().view(-1)
    if _same_digest(a, b, scales) and torch.equal(x.view(torch.uint8), y.view(torch.uint8)):
        return Distance(size=size, same_bits=True)
    if not (a.is_float or b.is_float):
        changed = float((x != y).double().mean()) if len(x) else 0.0
        return Distance(size if changed else 0.0, size, same_bits=not changed, changed=changed)
    comparable = min(x.dtype.itemsize, y.dtype.itemsize) > 1  # torch has no comparisons for float8
    if scales == UNSCALED and masks.may_hold_mask(size) and comparable and masks.has_mask(x):
        y, x = masks.without_masks(y, x)
        size = max(measures.norm(sketch.cleaned(x)), measures.norm(sketch.cleaned(y)))
    return _between_vectors(x, y, scales, size, clean=True)


def _between_sketches(a: Value, b: Value, scales: Scales, size: float) -> Distance:
    if masks.may_hold_mask(size) and (by_samples := _between_unlike_masks(a, b)):
        return by_samples
    found = _between_vectors(_projection(a), _projection(b), scales, size, clean=False)
    if _same_digest(a, b, scales) and found.error <= _SKETCH_ROUNDING * size:
        return Distance(size=size, same_bits=True)
    if a.is_float or b.is_float:
        return found
    if a.dtype != b.dtype and not found.error:
        return Distance(same_bits=True)
    return Distance(size, size, changed=max(float((a.samples != b.samples).double().mean()), 1 / a.count))


def _between_unlike_masks(a: Value, b: Value) -> Distance | None:
    """A sketch turns a huge mask into -1 and keeps a mild one. If each side has one kind, only the samples can tell."""
    x, y = a.samples, b.samples
    hidden = (torch.minimum(x, y) <= MILD_MASK_LEVEL) & (torch.maximum(x, y) == -1)
    if not hidden.any():
        return None
    to_whole = math.sqrt(a.count / len(x))
    x, y = x.masked_fill(hidden, 0) * to_whole, y.masked_fill(hidden, 0) * to_whole
    return _between_vectors(x, y, UNSCALED, max(measures.norm(x), measures.norm(y)), clean=False)


def _projection(value: Value) -> Tensor:
    data = sketch.summarise(value.read(), sketched=True).sketch if value.whole else value.read()
    assert data is not None
    return data[: sketch.PROJECTED]


def _between_vectors(x: Tensor, y: Tensor, scales: Scales, size: float, clean: bool) -> Distance:
    """With `clean`, masks and NaN are taken out first, as they have been from a sketch."""
    errors, overlap, power = [], 0.0, 0.0
    for ours, theirs in measures.pieces(x, y):
        if clean:
            ours, theirs = sketch.cleaned(ours), sketch.cleaned(theirs)
        ours = ours.double() / scales[0]
        difference = theirs.double() / scales[1] - ours
        errors.append(measures.norm(difference))
        overlap += float(difference @ ours)
        power += float(ours @ ours)
    if not power:
        return Distance(measures.total(errors), size, ratio=math.inf)
    if not math.isfinite(power):
        return Distance(measures.total(errors), size)
    return Distance(measures.total(errors), size, along=overlap / math.sqrt(power), ratio=1 + overlap / power)
