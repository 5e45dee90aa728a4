"""Whether two weights are equal up to a cast, and if not, what happened to the candidate's."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum

import torch
from torch import Tensor

from gradproof._compare.alignment import Layout, possible_layouts
from gradproof._numerics import measures, patterns
from gradproof._numerics.tolerances.comparison import equal_up_to_cast, is_uncorrelated
from gradproof._report.words import percent


class Change(Enum):
    """What happened to a weight: a label for a finding's evidence, and words that finish "The weight ..."."""

    TRANSPOSED = "transposed", "is transposed"
    RESHAPED = "transposed", "was reshaped where it had to be transposed"
    PERMUTED = "permuted", "has the right values in another order"
    SCALED = "scaled", "is scaled by {0:.4g}"
    SHIFTED = "shifted", "is shifted by {0:+.4g}"
    ROUNDED = "rounded", "was rounded to {0} at some point"
    MISPLACED = "misplaced", "holds the values of the reference's {0}"
    NON_FINITE = "non-finite", "holds NaN or infinity, as memory that was never loaded may"
    CONSTANT = "never loaded", "was never loaded: every element is {0:g}"
    UNRELATED = "never loaded", "was probably never loaded: its values are unrelated to the reference's"
    PARTLY = "partly", "differs in {0:,} of its {1:,} elements"
    OTHER_INTEGERS = "different", "has other values"
    OTHER = "different", "differs by {0}"

    def __init__(self, label: str, words: str) -> None:
        self.label, self.words = label, words


CONVENTIONS = (Change.TRANSPOSED, Change.RESHAPED, Change.PERMUTED, Change.SCALED, Change.SHIFTED)
"""The changes that other code can make up for."""


@dataclass(frozen=True)
class WeightChange:
    """A change, with the figures that its words need."""

    change: Change
    figures: tuple[object, ...] = ()

    def describe(self) -> str:
        """Finish the sentence "The weight ..."."""
        return self.change.words.format(*self.figures)


def equal_layout(reference: Tensor, candidate: Tensor) -> Layout | None:
    """The layout in which the candidate's weight equals the reference's up to a cast, if there is one."""
    candidate, shape = candidate.to(reference.device), list(reference.shape)
    layouts = possible_layouts(shape, list(candidate.shape))
    return next((layout for layout in layouts if equal_up_to_cast(reference, layout.undo(candidate, shape))), None)


def classify(reference: Tensor, candidate: Tensor, others: Iterable[tuple[str, Tensor]]) -> WeightChange:
    """How two weights with as many elements differ. `others` are the rest of the reference's, by name."""
    candidate = candidate.to(reference.device)
    if equal_layout(reference, candidate) not in (None, Layout.SAME):
        return WeightChange(Change.TRANSPOSED)
    if reference.shape != candidate.shape:
        if equal_up_to_cast(reference.reshape(-1), candidate.reshape(-1)):
            return WeightChange(Change.RESHAPED)
        transposes = candidate.ndim > 1 and candidate.mT.shape == reference.shape
        candidate = candidate.mT if transposes else candidate.reshape(reference.shape)
    if not measures.is_float(reference.dtype):
        return WeightChange(Change.OTHER_INTEGERS)
    if is_nearer_transposed(reference, candidate):
        candidate = candidate.mT
    return _slip_in_loading(reference, candidate, others) or _change_of_values(reference, candidate)


def is_nearer_transposed(reference: Tensor, candidate: Tensor) -> bool:
    """Whether a square matrix is stored transposed, though it may have changed as well."""
    if candidate.ndim < 2 or candidate.mT.shape != reference.shape:
        return False
    return 2 * measures.distance(candidate.mT, reference) < measures.distance(candidate, reference)


def _is_constant(tensor: Tensor) -> bool:
    return bool((tensor == tensor.reshape(-1)[0]).all())


def _slip_in_loading(reference: Tensor, candidate: Tensor, others: Iterable[tuple[str, Tensor]]) -> WeightChange | None:
    if not measures.all_finite(candidate):
        return WeightChange(Change.NON_FINITE)
    for dtype in (torch.bfloat16, torch.float16):
        if not reference.is_complex() and torch.equal(measures.wide(reference.to(dtype)), measures.wide(candidate)):
            return WeightChange(Change.ROUNDED, (measures.dtype_name(dtype),))
    if _is_constant(candidate):  # it equals any other constant by chance
        return None
    name = next((name for name, other in others if equal_layout(other, candidate) is Layout.SAME), None)
    return None if name is None else WeightChange(Change.MISPLACED, (name,))


def _change_of_values(reference: Tensor, candidate: Tensor) -> WeightChange:
    a, b = measures.wide(reference), measures.wide(candidate)
    rounding = 2 * max(measures.eps(reference.dtype), measures.eps(candidate.dtype))
    error = measures.distance(a, b)
    good_fit = min(rounding * measures.norm(b), error / 2)
    factor, shift = patterns.best_factor(b, a), (b - a).mean()
    if factor and measures.distance(factor * a, b) <= good_fit:
        return WeightChange(Change.SCALED, (factor,))
    if _is_constant(b):
        return WeightChange(Change.CONSTANT, (b.reshape(-1)[0].item(),))
    if measures.distance(a + shift, b) <= good_fit:
        return WeightChange(Change.SHIFTED, (shift.item(),))
    if equal_up_to_cast(_sorted(reference), _sorted(candidate)):
        return WeightChange(Change.PERMUTED)
    wrong = int(((a - b).abs() > rounding * a.abs()).sum())
    if 0 < wrong < a.numel() / 2:
        return WeightChange(Change.PARTLY, (wrong, a.numel()))
    if is_uncorrelated(a, b):
        return WeightChange(Change.UNRELATED)
    return WeightChange(Change.OTHER, (percent(error / (measures.norm(a) or error)),))


def rotary_base(frequencies: Tensor) -> float | None:
    """The `base` for which a vector of `n` elements is `base ** (-i / n)`, if there is one."""
    if (
        frequencies.ndim != 1
        or len(frequencies) < 2
        or not frequencies.is_floating_point()
        or not frequencies.min() > 0
    ):
        return None
    logs, count = measures.wide(frequencies).log(), len(frequencies)
    log_base = -float(logs[-1]) * count / (count - 1)
    fitted = -log_base * torch.arange(count, device=logs.device) / count
    fits = measures.peak(logs - fitted) <= 2 * measures.eps(torch.bfloat16)
    return math.exp(log_base) if fits and 1 < log_base < math.log(torch.finfo(torch.float32).max) else None


def _sorted(tensor: Tensor) -> Tensor:
    return measures.real(tensor).reshape(-1).sort().values
