"""The verdict is about the model as it will run, and a runtime may rewrite the graph that was searched."""

from collections.abc import Mapping
from dataclasses import replace

from torch import Tensor

from gradproof._compare.steered import forward, outputs
from gradproof._compare.steered.causes import Advice
from gradproof._compare.steered.forward import Searched
from gradproof._compare.steered.selection import Selection
from gradproof._compare.steered.sides import Sides
from gradproof._numerics import measures
from gradproof._numerics.tolerances import shipped as rules
from gradproof._report import Finding, Kind, ReportBuilder
from gradproof._report.coverage import Coverage, Item, Part
from gradproof._report.words import amount
from gradproof._sources.source import CannotRunError

_ADVICE = "Lower graph_optimization_level, or switch off the option or the provider that does it."


def judge(searched: Searched, shipped: Mapping[str, Tensor], selection: Selection) -> dict[str, float]:
    """The errors of the untouched model's outputs. If they are unlike the traced one's, amend the search's builder."""
    sides, builder = searched.sides, searched.builder
    expected = outputs.of_graph(sides.reference.outputs, sides.reference.values)
    errors = outputs.errors(sides, searched.pairs, expected, shipped)
    eps = max(measures.eps(sides.precision), sides.sources.candidate.runtime_eps())
    if builder.findings:
        least = rules.output_limit(eps, ())
        if max(errors.values()) <= least and max(searched.errors.values()) > rules.output_limit(eps, [least]):
            _as_warnings(searched, least)
        return errors
    limits = {pair.reference: rules.output_limit(eps, _errors_near(searched, pair)) for pair in searched.pairs}
    if wrong := [port for port, error in errors.items() if not error <= limits[port]]:
        builder.findings += _of_optimisations(searched, wrong[0], errors[wrong[0]], selection)
    return errors


def _errors_near(searched: Searched, pair: outputs.OutputPair) -> list[float]:
    """A few logits may be near the reference's by chance, so the values that they come from count too."""
    sides, state = searched.sides, searched.state
    judgement = state.judgements.get(pair.point)
    if judgement is None:
        return [searched.errors[pair.reference]]
    starts = [each for each in judgement.segments.reference.starts if each in state.matches]
    before = [sides.error(sides.got(each, state.matches[each]), sides.reference.values[each]) for each in starts]
    return [searched.errors[pair.reference], judgement.honest, *before]


def _as_warnings(searched: Searched, resolution: float) -> None:
    """The runtime has optimised the fault away, as it does a Dropout in train mode."""
    builder = searched.builder
    for finding in builder.findings:
        more = "The session's optimisations take this out, so its outputs are right. Another runtime may not."
        builder.warn(replace(finding, message=f"{finding.message} {more}"))
    builder.findings = []
    verified = {item: builder.coverage.entries[item] for item in builder.coverage.verified()}
    builder.coverage = Coverage(verified)
    builder.coverage.verify([Item(Part.OUTPUT, pair.reference, "forward") for pair in searched.pairs], resolution)


def _of_optimisations(searched: Searched, port: str, error: float, selection: Selection) -> list[Finding]:
    words = (
        f"Only the session's optimisations are at fault: with them {outputs.label(port)} is off by {amount(error)}, "
        f"and without them by {amount(searched.errors[port])}."
    )
    evidence = {"optimisations_only": True}
    located = _in_optimised_graph(searched.sides, selection)
    searched.builder.accepted += located.accepted
    if located.findings or located.accepted:
        return [
            replace(each, message=f"{words} {each.message} {_ADVICE}", evidence=each.evidence | evidence)
            for each in located.findings
        ]
    advice = f"{Advice.SATURATION.describe()} {_ADVICE}" if searched.sides.is_quantised else _ADVICE
    message = f"{words} {advice}"
    return [Finding(kind=Kind.DIFFERENT_CODE, message=message, phase="forward", evidence=evidence | {"error": error})]


def _in_optimised_graph(sides: Sides, selection: Selection) -> ReportBuilder:
    """That is a graph too, so the same search says where. Empty if the runtime cannot hand it out."""
    source = sides.sources.candidate.optimised()
    if source is None:
        return ReportBuilder()
    try:
        graphs = sides.graphs._replace(candidate=source.trace(sides.inputs))
    except CannotRunError:
        return ReportBuilder()
    return forward.search(
        replace(sides, sources=sides.sources._replace(candidate=source), graphs=graphs), selection
    ).builder
