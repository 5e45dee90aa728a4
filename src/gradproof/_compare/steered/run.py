"""The stages of a comparison with a graph: the formulas, the real run, the runtime, other sizes, and the backward."""

from gradproof._compare.steered import backward, names, other_sizes, outputs, ranking, runtime
from gradproof._compare.steered.forward import Searched
from gradproof._compare.steered.request import Request
from gradproof._compare.steered.selection import Selection
from gradproof._compare.steered.sides import Sides
from gradproof._numerics import measures
from gradproof._numerics.tolerances import is_half
from gradproof._numerics.tolerances.comparison import FAR_OFF, LOST_GRADIENT
from gradproof._overrides import announce
from gradproof._report import Finding, GradproofError, Kind, ReportBuilder
from gradproof._report.coverage import Item, Part, Status
from gradproof._report.words import amount, listing
from gradproof._run import user_code
from gradproof._run.graph import Does, Graph
from gradproof._sources.source import NoExactRunError


def compare(request: Request) -> ReportBuilder:
    """All that there is to say about one pair of models."""
    announce("running both models")
    shipped = request.sources.candidate.outputs(request.inputs)
    sides = request.traced(request.inputs)
    if reason := _why_no_reference(sides):
        builder = ReportBuilder()
        builder.doubt(reason)
        return builder
    exact = _exact_search(request, sides)
    if exact is not None and exact.builder.findings:
        return exact.builder
    announce("comparing each site on the candidate's own values")
    real = request.search(sides, formulas_agree=exact is not None)
    builder = real.builder
    if real.errors:
        real = real._replace(errors=runtime.judge(real, shipped, request.selection))
    if not builder.findings:
        _tell_cost(real, builder)
        other_sizes.compare(request, real, builder)
    if exact is not None and not builder.findings:
        _sharpen(builder, exact)
    if not builder.findings:
        _compare_backward(request, exact or real, builder)
    return builder if sides.candidate.run is None else names.renamed(builder, names.shown(sides, real.state.matches))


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
        return request.search(request.traced(real.inputs, exact=True))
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
    if builder.accepted:
        builder.note("The backward was not compared, since allow= accepts a difference in the forward.")
        return
    if not any(sides.reference.values[pair.point].is_floating_point() for pair in searched.pairs):
        return
    announce("comparing the gradients")
    cotangents = backward.cotangents_for(sides, searched.pairs, request.loss, request.seed)
    if not cotangents:
        builder.doubt("No gradient comes back from the outputs, so there is no backward to compare. Use another loss=.")
        return
    try:
        finding = backward.compare(searched, cotangents, builder)
    except user_code.SubjectError as error:
        builder.doubt(f"The forward agrees, but a backward raises {error.brief.rstrip('.')}. Pass backward=False.")
        return
    if finding is not None:
        _report_gradient(finding, request.selection, builder)
    elif not builder.coverage.verified(phase="backward"):
        builder.note("No gradient reaches a weight or an input of the reference, so only the forward says anything.")


def _report_gradient(finding: Finding, selection: Selection, builder: ReportBuilder) -> None:
    if selection.allows(finding.site or ""):
        builder.accept(f"the gradient of {finding.site or '(root)'}")
        behind = builder.coverage.having(Status.NOT_CHECKED, phase="backward")
        builder.coverage.exclude(behind, "allow= accepts a difference in the gradient that reaches it.")
    else:
        builder.findings.append(finding)
