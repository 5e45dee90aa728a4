"""The stages of a comparison with a graph: the formulas, the real run, the runtime, other sizes, and the backward."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from gradproof._compare.exact import padding
from gradproof._compare.roles import Both
from gradproof._compare.steered import backward, findings, forward, names, outputs, ranking, runtime, sizes
from gradproof._compare.steered.forward import Searched
from gradproof._compare.steered.selection import Selection
from gradproof._compare.steered.sides import Sides
from gradproof._compare.steered.sizes import Resized
from gradproof._numerics import measures
from gradproof._numerics.tolerances import is_half
from gradproof._numerics.tolerances import shipped as rules
from gradproof._numerics.tolerances.comparison import FAR_OFF, LOST_GRADIENT
from gradproof._overrides import announce
from gradproof._report import Finding, GradproofError, Kind, ReportBuilder
from gradproof._report.coverage import Item, Part, Status
from gradproof._report.words import amount, listing
from gradproof._run import user_code
from gradproof._run.graph import Does, Graph
from gradproof._sources.source import CannotRunError, Inputs, NoExactRunError, Source


class Request(NamedTuple):
    """What the user asked for. `signature` is the function whose parameters name the inputs."""

    sources: Both[Source]
    inputs: Inputs
    signature: Any
    selection: Selection
    backward: bool
    loss: Callable[[Any], Any] | None
    seed: int


def compare(request: Request) -> ReportBuilder:
    """All that there is to say about one pair of models."""
    announce("running both models")
    shipped = request.sources.candidate.outputs(request.inputs)
    sides = _traced(request, request.inputs)
    if reason := _why_no_reference(sides):
        builder = ReportBuilder()
        builder.doubt(reason)
        return builder
    exact = _exact_search(request, sides)
    if exact is not None and exact.builder.findings:
        return exact.builder
    announce("comparing each site on the candidate's own values")
    real = _without_padding(request, sides, formulas_agree=exact is not None)
    builder = real.builder
    if real.errors:
        real = real._replace(errors=runtime.judge(real, shipped, request.selection))
    if not builder.findings:
        _tell_cost(real, builder)
        _try_other_sizes(request, real, builder)
    if exact is not None and not builder.findings:
        _sharpen(builder, exact)
    if not (builder.findings or builder.accepted):
        _compare_backward(request, exact or real, builder)
    return builder if sides.candidate.run is None else names.renamed(builder, names.shown(sides, real.state.matches))


def _traced(request: Request, inputs: Inputs, exact: bool = False) -> Sides:
    return Sides(request.sources, request.sources.map(lambda source: source.trace(inputs, exact)), inputs, exact)


def _why_no_reference(sides: Sides) -> str | None:
    """A graph cannot be given the reference's random numbers, and NaN is no value to hold anything to."""
    graph = sides.reference
    if not graph.outputs:
        raise GradproofError("The reference returns no tensor with elements to compare.")
    if drawing := [node.site or node.name for node in graph.nodes if Does.DRAWS in node.does]:
        advice = sides.sources.reference.advice_for_training
        return f"The reference draws random numbers in {listing(drawing)}, which no graph can repeat. {advice}"
    if bad := [port for port, name in graph.outputs.items() if bool(graph.values[name].isnan().any())]:
        return f"The reference's {listing(bad)} has NaN, so there is nothing to compare with. Use other inputs."
    return None


def _exact_search(request: Request, real: Sides) -> Searched | None:
    """In float64, where both can run so and neither has rounded its weights. None if that is not possible."""
    if (
        real.is_quantised
        or any(map(_has_half_weights, real.graphs))
        or not all(each.has_exact for each in real.sources)
    ):
        return None
    announce("comparing the formulas in float64")
    try:
        return _without_padding(request, _traced(request, real.inputs, exact=True))
    except (NoExactRunError, user_code.SubjectError):
        return None


def _has_half_weights(graph: Graph) -> bool:
    return any(
        each.is_floating_point() and each.ndim and is_half(measures.eps(each.dtype)) for each in graph.stored.values()
    )


def _sharpen(builder: ReportBuilder, exact: Searched) -> None:
    """The formulas were verified more finely than the real run could show."""
    if exact.builder.coverage.resolution is not None:
        builder.note(f"In float64 the formulas agree to {exact.builder.coverage.resolution:.0e}.")


def _without_padding(request: Request, sides: Sides, formulas_agree: bool = False) -> Searched:
    """Two right models may differ at padded positions, short of NaN, if that is gone where the mask marks none."""
    first = forward.search(sides, request.selection, formulas_agree)
    if not first.builder.findings or not all(map(math.isfinite, first.errors.values())):
        return first
    positions = padding.real_positions(request.signature, *sides.inputs)
    if positions is None:
        return first
    masked = forward.search(replace(sides, real_positions=positions), request.selection, formulas_agree)
    if masked.builder.findings:
        return masked
    unpadded = _traced(request, padding.removed(request.signature, *sides.inputs), sides.exact)
    if forward.search(unpadded, request.selection, formulas_agree).builder.findings:
        return first
    masked.builder.note("The values were compared only at the positions that the mask does not mark as padding.")
    return masked


def _tell_cost(real: Searched, builder: ReportBuilder) -> None:
    """Each site may be as good as its format allows, and the whole still be far off."""
    sides, (port, error) = real.sides, max(real.errors.items(), key=lambda item: item[1])
    if sides.is_coarse:
        announce("ranking the layers")
        ranked = ranking.costs(sides, real.state, real.pairs)
        chosen = ranking.best_left_in_float(ranked)
        for row in filter(lambda row: row["site"] in ranked, builder.sites):
            row |= {"cost": ranked[row["site"]], "keep_in_float": row["site"] in chosen}
        builder.note(f"In all, {outputs.label(port)} is {amount(error)} from the reference's.")
        shown = names.shown(sides, real.state.matches)
        ranked = {shown.get(site, site): cost for site, cost in ranked.items()}
        builder.notes += ranking.notes(ranked, "float" if sides.is_quantised else "float32")
    if error <= FAR_OFF or builder.coverage.having(Status.EXCLUDED):
        return
    words = f"No site loses more than its format must, but together they move {outputs.label(port)} by {amount(error)}."
    if sides.is_quantised and error < LOST_GRADIENT:
        advice = "Leave the costliest layers in float, or use more bits."
        builder.warn(
            Finding(kind=Kind.LOST_PRECISION, message=f"{words} {advice}", phase="forward", evidence={"error": error})
        )
    else:
        builder.coverage.miss([Item(Part.OUTPUT, port, "forward")], f"{words} Use a wider format.")


def _try_other_sizes(request: Request, real: Searched, builder: ReportBuilder) -> None:
    axes = request.sources.candidate.dynamic_axes(request.inputs)
    tried: dict[str, list[str]] = {}
    for first in sizes.trials(request.inputs, axes, real.sides.reference):
        trial, expected = _that_the_reference_takes(request, first)
        tried.setdefault(first.axis.name, [])
        if trial is None:
            continue
        announce(f"trying {trial.axis.name} = {trial.size}")
        tried[trial.axis.name].append(str(trial.size))
        if found := _at_other_size(request, real, trial, expected):
            builder.findings += found
            return
    if done := [f"{name} = {' and '.join(each)}" for name, each in tried.items() if each]:
        builder.note(f"They also agree at {'; '.join(done)}.")
    if left := [name for name, each in tried.items() if not each]:
        builder.note(f"The reference takes no other size of {listing(left)}, so none was tried.")


def _that_the_reference_takes(
    request: Request, trial: Resized | None
) -> tuple[Resized | None, dict[str, torch.Tensor]]:
    while trial is not None:
        try:
            return trial, request.sources.reference.outputs(trial.inputs)
        except (user_code.SubjectError, CannotRunError):
            trial = trial.fallback
    return None, {}


def _at_other_size(
    request: Request, real: Searched, trial: Resized, expected: dict[str, torch.Tensor]
) -> list[Finding]:
    """Only outputs that are further off than at the given size are worth a search."""
    where = f"with {trial.axis.name} = {trial.size}"
    advice = "A size or a branch was fixed when the model was traced: look for int(), len() or an `if` on a size."
    try:
        got = request.sources.candidate.outputs(trial.inputs)
        errors = outputs.errors(replace(real.sides, real_positions=None), real.pairs, expected, got)
        eps = max(measures.eps(real.sides.precision), request.sources.candidate.runtime_eps())
        if all(error <= rules.output_limit(eps, [real.errors[port]]) for port, error in errors.items()):
            return []
        sides = _traced(request, trial.inputs)
        if _why_no_reference(sides):
            return []
        searched = _without_padding(request, sides)
    except CannotRunError as error:
        return [_refused(real.sides, trial, error)]
    if searched.errors:
        runtime.judge(searched, got, request.selection)
    evidence = {"axis": trial.axis.name, "size": trial.size}
    return [
        replace(each, message=f"{each.message} This shows only {where}. {advice}", evidence=each.evidence | evidence)
        for each in searched.builder.findings
    ]


def _refused(sides: Sides, trial: Resized, error: CannotRunError) -> Finding:
    message = (
        f"The axis {trial.axis.name} is declared dynamic, but at a size of {trial.size} only the reference runs. "
        f"A size was fixed when the model was traced, as by int(), len() or a cache. The error: {error.reason}"
    )
    finding = Finding(
        kind=Kind.CRASH, message=message, phase="forward", evidence={"axis": trial.axis.name, "size": trial.size}
    )
    site = None if error.node is None else sides.site_of(error.node)
    return findings.placed(sides, finding, site, [] if error.node is None else [error.node], [])


def _compare_backward(request: Request, searched: Searched, builder: ReportBuilder) -> None:
    sides = searched.sides
    if (
        request.selection.include is not None
        or not request.backward
        or not all(each.has_backward for each in request.sources)
    ):
        return
    if sides.is_quantised:
        builder.note("A quantised model is compared on its forward alone.")
        return
    if not any(sides.reference.values[pair.point].is_floating_point() for pair in searched.pairs):
        return
    announce("comparing the gradients")
    cotangents = backward.cotangents_for(sides, searched.pairs, request.loss, request.seed)
    if not cotangents:
        builder.doubt("No gradient comes back from the outputs, so there is no backward to compare. Use another loss=.")
    elif (finding := backward.compare(searched, cotangents, builder)) is None:
        return
    elif request.selection.allows(finding.site or ""):
        builder.accept(f"the gradient of {finding.site or '(root)'}")
        behind = builder.coverage.having(Status.NOT_CHECKED, phase="backward")
        builder.coverage.exclude(behind, "allow= accepts a difference in the gradient that reaches it.")
    else:
        builder.findings.append(finding)
