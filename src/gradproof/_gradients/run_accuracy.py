"""Are the gradients that the user really gets those of the shadow?

A recording runs compiled code eagerly and reentrant checkpoints as plain code. So last of all the *real* run, which
has no recorder and no hook, is held against the shadow, with emulated rounding as the yardstick.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gradproof._gradients.balance import BasePoint, storing
from gradproof._numerics import measures, patterns
from gradproof._numerics.tolerances import FEW_ELEMENTS, is_half
from gradproof._numerics.tolerances import gradients as tolerances
from gradproof._report import Finding, Kind, ReportBuilder
from gradproof._report.words import percent
from gradproof._run.subject import Results
from gradproof._shadow.recording import Leaf, Recording
from gradproof._shadow.rounding import RoundedReplay, Rounding, RoundingErrors
from gradproof._shadow.tape import Mark

_DRAWS_FOR_FEW_ELEMENTS = 4

_NOTED_SPACINGS = 2
"""Rounding that costs more than this many spacings of the dtype is worth a note."""


@dataclass(frozen=True)
class _LeafGradient:
    """One leaf's gradient in the real run, beside the shadow's.

    Attributes:
        error: The norm of their difference.
        eager_error: The same for the recorded run, which was eager.
        size: What both errors are relative to.
    """

    leaf: Leaf
    real: Tensor | None
    exact: Tensor
    error: float
    eager_error: float
    size: float = math.nan


def check(recording: Recording, point: BasePoint, real: Results, seed: int, builder: ReportBuilder) -> None:
    """Report real gradients that rounding does not explain, or else note how much it costs."""
    eps = measures.eps(recording.lowest_dtype)
    gradients = _leaf_gradients(recording, point, real)
    suspicious = [gradient for gradient in gradients if _is_worse_than_eager(gradient, eps)]
    eager_is_right = bool(suspicious)
    if not suspicious:
        suspicious = _grossly_wrong(gradients, recording, point, real)
    wrong = _beyond_rounding(suspicious, recording, seed, eager_is_right)
    if wrong:
        builder.findings.append(_finding(recording, wrong, eager_is_right))
    elif not recording.tape.softened:
        _note_rounding(gradients, recording, builder)


def _leaf_gradients(recording: Recording, point: BasePoint, real: Results) -> list[_LeafGradient]:
    gradients = []
    for leaf, eager, got in zip(recording.leaves, recording.native.gradients, real.gradients, strict=True):
        if leaf.gradient is not None:
            exact = point.tensors[leaf.gradient]
        elif got is not None:
            exact = torch.zeros_like(measures.wide(got))
        else:
            continue
        if exact.numel():
            gradients.append(_measured(leaf, got, eager, exact))
    largest = max((measures.rms(gradient.exact) for gradient in gradients), default=0.0)
    return [
        replace(gradient, size=tolerances.gradient_size(measures.norm(gradient.exact), gradient.exact.numel(), largest))
        for gradient in gradients
    ]


def _measured(leaf: Leaf, real: Tensor | None, eager: Tensor | None, exact: Tensor) -> _LeafGradient:
    error = measures.norm(exact) if real is None else measures.distance(real, exact)
    if eager is None:
        eager_error = 0.0
    elif real is not None and real.layout == eager.layout == torch.strided and torch.equal(real, eager):
        eager_error = error  # the usual case, which spares a pass in float64
    else:
        eager_error = measures.distance(eager, exact)
    return _LeafGradient(leaf, real, exact, error, eager_error)


def _is_worse_than_eager(gradient: _LeafGradient, eps: float) -> bool:
    matters = gradient.error > tolerances.rounding_limit(eps) * gradient.size
    return matters and tolerances.exceeds_rounding(gradient.error, gradient.eager_error)


def _grossly_wrong(
    gradients: list[_LeafGradient], recording: Recording, point: BasePoint, real: Results
) -> list[_LeafGradient]:
    """The gradients that are far off in the eager run too, where only a faulty kernel can be the reason."""
    # Half precision may honestly lose that much, and with a gentler mask the shadow is another function.
    if is_half(measures.eps(recording.lowest_dtype)) or recording.tape.softened:
        return []
    far_off = [gradient for gradient in gradients if gradient.error > tolerances.GROSS_ERROR * gradient.size]
    return far_off if far_off and _has_real_outputs(recording, point, real) else []


def _has_real_outputs(recording: Recording, point: BasePoint, real: Results) -> bool:
    for output, real_value in zip(recording.outputs, real.outputs, strict=True):
        exact = point.tensors[output.value]
        if not tolerances.follows_real_run(measures.distance(exact, real_value), measures.norm(measures.finite(exact))):
            return False
    return True


def _beyond_rounding(
    suspicious: list[_LeafGradient], recording: Recording, seed: int, eager_is_right: bool
) -> list[_LeafGradient]:
    """The gradients that are much further off than they get when every operator of the shadow rounds."""
    if not suspicious:
        return []
    few = any(gradient.exact.numel() < FEW_ELEMENTS for gradient in suspicious)
    draws = [_rounded_gradients(recording, seed + draw) for draw in range(_DRAWS_FOR_FEW_ELEMENTS if few else 1)]
    return [
        gradient
        for gradient in suspicious
        if tolerances.exceeds_rounding(gradient.error, _explained_error(gradient, draws, eager_is_right))
    ]


def _rounded_gradients(recording: Recording, seed: int) -> dict[Mark, Tensor]:
    gradients: dict[Mark, Tensor] = {}
    watch = storing(gradients, [leaf.gradient for leaf in recording.leaves if leaf.gradient is not None])
    add_errors = RoundingErrors(tolerances.SPACINGS_PER_OPERATOR * measures.eps(recording.lowest_dtype), seed)
    plan = dict.fromkeys(recording.tape.ops(), Rounding.NEW_TENSORS)
    RoundedReplay(recording.tape, watch, add_errors, plan, set()).run()
    return gradients


def _explained_error(gradient: _LeafGradient, draws: list[dict[Mark, Tensor]], eager_is_right: bool) -> float:
    mark = gradient.leaf.gradient
    if mark is None:
        return 0.0
    moved = max(measures.distance(draw[mark], gradient.exact) for draw in draws)
    # In a sum that cancels in full, equal terms round alike. An eager run that is right shows that they do not here.
    if not eager_is_right and measures.norm(gradient.exact) < moved:
        return tolerances.ALIKE_ROUNDING * moved
    return moved


def _note_rounding(gradients: list[_LeafGradient], recording: Recording, builder: ReportBuilder) -> None:
    size = measures.total(gradient.size for gradient in gradients)
    share = measures.total(gradient.error for gradient in gradients) / size if size else 0.0
    if share > tolerances.rounding_limit(measures.eps(recording.lowest_dtype), _NOTED_SPACINGS):
        worst = max(gradients, key=lambda gradient: gradient.error / gradient.size)
        builder.note(
            f"Rounding in {measures.dtype_name(recording.lowest_dtype)} moves the real gradients by {percent(share)} "
            f"from the exact ones; most for {worst.leaf.name}, by {percent(worst.error / worst.size)}."
        )


def _finding(recording: Recording, wrong: list[_LeafGradient], eager_is_right: bool) -> Finding:
    worst = max(wrong, key=lambda gradient: gradient.error / (measures.norm(gradient.exact) or gradient.error))
    name = worst.leaf.name
    got = torch.zeros_like(worst.exact) if worst.real is None else worst.real
    cause = patterns.find(got, worst.exact, [(name, tuple(worst.exact.shape))]).describe()
    return Finding(
        kind=Kind.WRONG_GRADIENT,
        message=f"In the real run the gradient of {name} {cause}: {_where_to_look(recording, eager_is_right)}.",
        names=tuple(gradient.leaf.name for gradient in wrong),
        phase="backward",
        evidence={"tensor": name, **measures.worst_element(got, worst.exact), "cause": cause},
    )


def _where_to_look(recording: Recording, eager_is_right: bool) -> str:
    if not eager_is_right:
        dtype = measures.dtype_name(recording.lowest_dtype)
        return f"the same operators are right in float64, and rounding does not explain it, so a {dtype} kernel errs"
    if recording.tape.reentrant:
        return (
            "it is right without reentrant checkpointing, which needs an argument that requires a gradient and "
            "the same random draws twice. Use use_reentrant=False"
        )
    return (
        "it is right when the same code runs eagerly, so look at torch.compile, at torch.cond and torch.while_loop, "
        "which torch compiles by itself, or at what differs between calls"
    )
