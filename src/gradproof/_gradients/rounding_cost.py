"""What honest rounding does to the real run. A little is a note, and so much that it is useless is no pass."""

import math
from dataclasses import dataclass

from torch import nn

from gradproof import _torch
from gradproof._gradients.point import BasePoint, Variable
from gradproof._numerics import measures
from gradproof._numerics.folding import Summary
from gradproof._numerics.tolerances import EXACT, is_half
from gradproof._numerics.tolerances import gradients as tolerances
from gradproof._numerics.tolerances.masks import MASK_LEVEL
from gradproof._report import Finding, Kind, ReportBuilder
from gradproof._report.words import listing, percent
from gradproof._run.subject import Results, Subject
from gradproof._shadow.recording import Leaf, Recording
from gradproof._shadow.tape import Edge

_NOTED_SPACINGS = 2
"""Rounding that costs more than this many spacings of the dtype is worth a note."""

_ADVICE = "Look for an overflow or a difference of large numbers: gp.compare against a wider copy names the place."

_FACTORISATIONS = ("eig", "svd", "_qr", "lu_factor", "linalg_lu", "lstsq")
"""Parts of the names of operators with several right results, such as an eigenvector and its opposite."""

_CHOICES = ("topk", "sort", "argmax", "argmin", "max", "min", "kthvalue", "median", "mode")
"""Operators that pick among values, so that rounding may send a token to another expert."""


@dataclass(frozen=True)
class LeafGradient:
    """One leaf's gradient in the real run, beside the shadow's.

    Attributes:
        is_missing: The real run gave it none.
        error: The norm of their difference.
        eager_error: The same for the recorded run, which was eager.
        size: What both errors are relative to.
    """

    leaf: Leaf
    variable: Variable
    is_missing: bool
    exact: Summary
    error: float
    eager_error: float
    size: float = math.nan

    @property
    def relative_error(self) -> float:
        """0 where every gradient of the run is zero."""
        return self.error / self.size if self.size else 0.0


def report(
    subject: Subject,
    recording: Recording,
    gradients: list[LeafGradient],
    excuse: str | None,
    builder: ReportBuilder,
) -> bool:
    """Say what rounding costs. Returns whether the real gradients are still the ones that were checked.

    `excuse` says why they may be far from those and just as right.
    """
    cancelled = _cancelled(gradients, recording)
    if subject.first_order is None:
        _report_cancelled(cancelled, recording, builder)
    others = [gradient for gradient in gradients if not any(gradient is each for each in cancelled)]
    size = measures.total(gradient.size for gradient in others)
    if size <= EXACT:  # there is only the shadow's own rounding to compare with
        return True
    share = measures.total(gradient.error for gradient in others) / size
    worst = max(others, key=lambda gradient: gradient.relative_error)
    cost = (
        f"Rounding in {measures.dtype_name(recording.lowest_dtype)} moves the real gradients by {percent(share)} "
        f"from the exact ones; most for {worst.leaf.name}, by {percent(worst.relative_error)}."
    )
    if not _is_useless(share, worst, recording):
        if share > tolerances.rounding_limit(measures.eps(recording.lowest_dtype), _NOTED_SPACINGS):
            builder.note(cost)
        return True
    if excuse is None and _has_factorisation(recording):
        excuse = "A factorisation has other signs or pivots in float64"
    if excuse is not None:
        builder.note(f"{excuse}. So the formula was checked, but the real gradients could not be held against it.")
        return True
    builder.doubt(f"The formula is right, but the real run is far from it. {cost} {_ADVICE}")
    return False


def warn_of_outputs(
    subject: Subject, recording: Recording, point: BasePoint, real: Results, builder: ReportBuilder
) -> None:
    """Half precision can ruin an output and leave its gradient right, as in `x + 1000 - 1000`."""
    if subject.first_order or not is_half(measures.eps(recording.lowest_dtype)):
        return
    errors, sizes = [], []
    for output, value in zip(recording.outputs, real.outputs, strict=True):
        exact = point.tensors[output.value]
        if measures.peak(value) < -MASK_LEVEL:  # the shadow's masks are gentler
            errors.append(measures.distance(value, exact))
            sizes.append(measures.norm(exact))
    size = measures.total(sizes)
    if size > EXACT and (share := measures.total(errors) / size) >= tolerances.USELESS_ERROR:
        message = f"Rounding in {measures.dtype_name(recording.lowest_dtype)} moves the outputs by {percent(share)}."
        builder.warn(Finding(kind=Kind.LOST_PRECISION, message=f"{message} {_ADVICE}", phase="forward"))


def _has_factorisation(recording: Recording) -> bool:
    return any(part in name for name in _operators(recording) for part in _FACTORISATIONS)


def _is_useless(share: float, worst: LeafGradient, recording: Recording) -> bool:
    if share >= tolerances.USELESS_ERROR:
        return True
    return worst.relative_error >= tolerances.LOST_ERROR and _operators(recording).isdisjoint(_CHOICES)


def _operators(recording: Recording) -> set[str]:
    return {_torch.schema(op.func).name for op in recording.tape.ops(range(recording.tape.forward_end))}


def _cancelled(gradients: list[LeafGradient], recording: Recording) -> list[LeafGradient]:
    eps = measures.eps(recording.lowest_dtype)
    sizes = [gradient.exact.rms for gradient in gradients]
    largest = max(sizes, default=0.0)
    return [
        gradient
        for gradient, size in zip(gradients, sizes, strict=True)
        if tolerances.cancels_to_noise(size, gradient.error / math.sqrt(gradient.exact.numel), largest, eps)
    ]


def _report_cancelled(cancelled: list[LeafGradient], recording: Recording, builder: ReportBuilder) -> None:
    """A bias before a softmax or a norm has no effect, and is common. A whole matrix with none is hardly meant."""
    # One that is exactly zero in the shadow has its own note.
    weights = [each.leaf for each in cancelled if isinstance(each.leaf.tensor, nn.Parameter) and each.exact.norm]
    if not weights:
        return
    names = [leaf.name for leaf in weights]
    fact = f"The gradient of {listing(names)} cancels at these inputs, so what is left of it is rounding noise."
    matrices = [leaf for leaf in weights if sum(size > 1 for size in leaf.tensor.shape) > 1]
    if not matrices:
        builder.note(f"{fact} That is usual for a bias before a softmax or a norm.")
        return
    users = (node.place.site for node in recording.tape.nodes if Edge(matrices[0].node, 0) in node.inputs)
    warning = Finding(
        kind=Kind.CUT_GRADIENT,
        message=f"{fact} The outputs do not change with it. If it should learn, look for a norm or a softmax that "
        "takes its effect out again, or for a value that is divided by itself, as when a router "
        "normalises its one choice.",
        site=next(users, None),
        names=tuple(names),
        phase="backward",
        evidence={"how": "cancels"},
    )
    builder.warn(warning)
