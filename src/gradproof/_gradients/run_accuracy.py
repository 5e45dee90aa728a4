"""Are the gradients that the user really gets those of the shadow?

A recording runs compiled code eagerly and reentrant checkpoints as plain code. So last of all the *real* run, which
has no recorder and no hook, is held against the shadow, with emulated rounding as the yardstick.
"""

from collections import defaultdict
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from gradproof._gradients import checkpoints, nodes, rounding_cost
from gradproof._gradients.first_runs import FirstRuns
from gradproof._gradients.formula import CheckedFormula
from gradproof._gradients.point import BasePoint
from gradproof._gradients.rounding_cost import LeafGradient
from gradproof._numerics import measures, patterns
from gradproof._numerics.folding import Summary
from gradproof._numerics.tolerances import FEW_ELEMENTS, is_half
from gradproof._numerics.tolerances import gradients as tolerances
from gradproof._report import Finding, Kind, ReportBuilder
from gradproof._run.subject import Results, Subject
from gradproof._shadow.recording import Leaf, Recording
from gradproof._shadow.replay import Watch
from gradproof._shadow.rounding import RoundedReplay, Rounding, RoundingErrors

_DRAWS_FOR_FEW_ELEMENTS = 4


def check(
    subject: Subject, recording: Recording, formula: CheckedFormula, real: Results, builder: ReportBuilder
) -> bool:
    """Report real gradients that rounding does not explain, or else say what it costs. Returns whether they hold."""
    eps, point = measures.eps(recording.lowest_dtype), formula.point
    gradients = _leaf_gradients(recording, point, real)
    suspicious = [gradient for gradient in gradients if _is_worse_than_eager(gradient, eps)]
    eager_is_right = bool(suspicious)
    if not suspicious:
        suspicious = _grossly_wrong(gradients, recording, point, real)
    wrong = _beyond_rounding(suspicious, recording, subject.seed, eager_is_right)
    if wrong:
        builder.findings.append(_finding(subject, FirstRuns(recording, real), point, wrong, eager_is_right))
        return False
    if recording.tape.softened or subject.one_row:
        return True
    rounding_cost.warn_of_outputs(subject, recording, point, real, builder)
    excuse = _why_far_off_is_right(subject, recording, formula, real, gradients)
    return rounding_cost.report(subject, recording, gradients, excuse, builder)


def _why_far_off_is_right(
    subject: Subject, recording: Recording, formula: CheckedFormula, real: Results, gradients: list[LeafGradient]
) -> str | None:
    """Why real gradients may be far from the shadow's and no worse, if there is a reason."""
    error = measures.total(gradient.error for gradient in gradients)
    incoming = measures.total(map(measures.norm, subject.cotangents or ()))
    eps = measures.eps(recording.lowest_dtype)
    if formula.is_on_kink and _has_real_outputs(recording, formula.point, real):
        return "On a kink, rounding picks one of several gradients that are all right"
    if tolerances.is_saturated(error, incoming, eps) and _has_real_outputs(recording, formula.point, real, eps):
        return "The gradient is smaller than the rounding of the incoming one, as in a saturated softmax"
    return None


def _leaf_gradients(recording: Recording, point: BasePoint, real: Results) -> list[LeafGradient]:
    variables = {variable.node: variable for variable in point.sizes}
    gradients = []
    for number, leaf in enumerate(recording.leaves):
        got, variable = real.gradients[number], variables[leaf.node]
        exact = point.gradients.get(variable)
        if exact is None and got is not None:
            exact = Summary.of(torch.zeros_like(measures.wide(got)), may_fold=point.folds)
        if exact is not None and exact.numel:
            eager = got if real is recording.native else recording.native.gradients[number]
            errors = _errors(got, eager, exact, recording.tape.softened)
            gradients.append(LeafGradient(leaf, variable, got is None, exact, *errors))
    largest = max((gradient.exact.rms for gradient in gradients), default=0.0)
    return [
        replace(gradient, size=tolerances.gradient_size(gradient.exact.norm, gradient.exact.numel, largest))
        for gradient in gradients
    ]


def _errors(real: Tensor | None, eager: Tensor | None, exact: Summary, softened: bool) -> tuple[float, float]:
    """How far off the gradient of the real run is, and that of the eager one."""
    if softened and eager is not None:  # the shadow is another function, so the eager run has to stand in for it
        return measures.norm(eager) if real is None else measures.distance(real, eager), 0.0
    error = exact.norm if real is None else exact.distance(real)
    if eager is None:
        return error, 0.0
    if real is eager or (
        real is not None and real.layout == eager.layout == torch.strided and torch.equal(real, eager)
    ):
        return error, error  # the usual case, which spares a pass in float64
    return error, exact.distance(eager)


def _is_worse_than_eager(gradient: LeafGradient, eps: float) -> bool:
    matters = gradient.error > tolerances.rounding_limit(eps) * gradient.size
    return matters and tolerances.exceeds_rounding(gradient.error, gradient.eager_error)


def _grossly_wrong(
    gradients: list[LeafGradient], recording: Recording, point: BasePoint, real: Results
) -> list[LeafGradient]:
    """The gradients that are far off in the eager run too, where only a faulty kernel can be the reason."""
    # Half precision may honestly lose that much, and with a gentler mask the shadow is another function.
    if is_half(measures.eps(recording.lowest_dtype)) or recording.tape.softened:
        return []
    far_off = [gradient for gradient in gradients if gradient.error > tolerances.GROSS_ERROR * gradient.size]
    return far_off if far_off and _has_real_outputs(recording, point, real) else []


def _has_real_outputs(recording: Recording, point: BasePoint, real: Results, eps: float = 0.0) -> bool:
    for output, real_value in zip(recording.outputs, real.outputs, strict=True):
        exact = point.tensors[output.value]
        if not tolerances.follows_real_run(
            measures.distance(exact, real_value), measures.norm(measures.finite(exact)), eps
        ):
            return False
    return True


def _beyond_rounding(
    suspicious: list[LeafGradient], recording: Recording, seed: int, eager_is_right: bool
) -> list[LeafGradient]:
    """The gradients that are much further off than they get when every operator of the shadow rounds."""
    if not suspicious:
        return []
    few = any(gradient.exact.numel < FEW_ELEMENTS for gradient in suspicious)
    draws = [
        _moved_by_rounding(suspicious, recording, seed + draw) for draw in range(_DRAWS_FOR_FEW_ELEMENTS if few else 1)
    ]
    return [
        gradient
        for gradient in suspicious
        if gradient.is_missing  # rounding may shrink a gradient, but does not make it None
        or tolerances.exceeds_rounding(gradient.error, _explained_error(gradient, draws, eager_is_right))
    ]


def _moved_by_rounding(gradients: list[LeafGradient], recording: Recording, seed: int) -> dict[Leaf, float]:
    """How far each gradient moves in one draw of rounding errors."""
    moved: dict[Leaf, float] = {}

    def measure(gradient: LeafGradient, rounded: Tensor) -> None:
        moved[gradient.leaf] = gradient.exact.distance(rounded)

    watch: Watch = defaultdict(list)
    for gradient in gradients:
        if gradient.leaf.gradient is not None:
            watch[gradient.leaf.gradient].append(partial(measure, gradient))
    add_errors = RoundingErrors(tolerances.SPACINGS_PER_OPERATOR * measures.eps(recording.lowest_dtype), seed)
    plan = dict.fromkeys(recording.tape.ops(), Rounding.NEW_TENSORS)
    RoundedReplay(recording.tape, watch, add_errors, plan, set()).run()
    return moved


def _explained_error(gradient: LeafGradient, draws: list[dict[Leaf, float]], eager_is_right: bool) -> float:
    moved = max(draw.get(gradient.leaf, 0.0) for draw in draws)
    # In a sum that cancels in full, equal terms round alike. An eager run that is right shows that they do not here.
    if not eager_is_right and gradient.exact.norm < moved:
        return tolerances.ALIKE_ROUNDING * moved
    return moved


def _finding(
    subject: Subject, runs: FirstRuns, point: BasePoint, wrong: list[LeafGradient], eager_is_right: bool
) -> Finding:
    recording = runs.recording
    worst = max(wrong, key=lambda gradient: gradient.error / (gradient.exact.norm or gradient.error))
    name = worst.leaf.name
    zeros = torch.zeros(worst.exact.shape, dtype=worst.exact.values.dtype, device=worst.exact.values.device)
    given = runs.real.gradients[recording.leaves.index(worst.leaf)], point.gradient(worst.variable)
    got, exact = (zeros if each is None else each for each in given)
    cause = patterns.find(got, exact, [(name, tuple(exact.shape))]).describe()
    if eager_is_right and recording.tape.reentrant:
        advice, place = checkpoints.advise(subject, recording)
    else:
        advice, place = _where_to_look(recording, eager_is_right), None
    return Finding(
        kind=Kind.WRONG_GRADIENT,
        message=f"In the real run the gradient of {name} {cause}: {advice}.",
        site=place.site if place else None,
        source=nodes.as_source(place.line) if place else None,
        names=tuple(gradient.leaf.name for gradient in wrong),
        phase="backward",
        evidence={"tensor": name, **measures.worst_element(got, exact), "cause": cause},
    )


def _where_to_look(recording: Recording, eager_is_right: bool) -> str:
    if not eager_is_right:
        dtype = measures.dtype_name(recording.lowest_dtype)
        return f"the same operators are right in float64, and rounding does not explain it, so a {dtype} kernel errs"
    return (
        "it is right when the same code runs eagerly, so look at torch.compile, at torch.cond and torch.while_loop, "
        "which torch compiles by itself, or at what differs between calls"
    )
