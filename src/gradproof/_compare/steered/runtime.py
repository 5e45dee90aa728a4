"""The verdict is about the model as it will run, and a runtime may rewrite the graph that was searched."""

from collections.abc import Mapping
from dataclasses import replace

from torch import Tensor

from gradproof._compare.steered import forward, outputs
from gradproof._compare.steered.forward import IsAllowed, Searched
from gradproof._numerics import measures
from gradproof._numerics.tolerances import shipped as rules
from gradproof._report import Finding, GradproofError, Kind
from gradproof._report.coverage import Coverage, Item, Part
from gradproof._report.words import amount

_ADVICE = "Lower graph_optimization_level, or switch off the option or the provider that does it."


def judge(searched: Searched, shipped: Mapping[str, Tensor], is_allowed: IsAllowed) -> dict[str, float]:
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
        builder.findings += _of_optimisations(searched, wrong[0], errors[wrong[0]], is_allowed)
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


def _of_optimisations(searched: Searched, port: str, error: float, is_allowed: IsAllowed) -> list[Finding]:
    """The optimised graph is a graph too, so the same search says where."""
    sides = searched.sides
    words = (
        f"Only the session's optimisations are at fault: with them {port} is off by {amount(error)}, and without them "
        f"by {amount(searched.errors[port])}."
    )
    evidence = {"optimisations_only": True}
    found, was_allowed = [], False
    try:
        if (source := sides.sources.candidate.optimised()) is not None:
            sources, graphs = (
                sides.sources._replace(candidate=source),
                sides.graphs._replace(candidate=source.trace(sides.inputs)),
            )
            again = forward.search(replace(sides, sources=sources, graphs=graphs), is_allowed).builder
            found, was_allowed = again.findings, bool(again.accepted)
            searched.builder.accepted += again.accepted
    except GradproofError:
        pass
    if found or was_allowed:
        return [
            replace(each, message=f"{words} {each.message} {_ADVICE}", evidence=each.evidence | evidence)
            for each in found
        ]
    return [
        Finding(
            kind=Kind.DIFFERENT_CODE,
            message=f"{words} {_ADVICE}",
            phase="forward",
            evidence=evidence | {"error": error},
        )
    ]
