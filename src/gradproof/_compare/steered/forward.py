"""One steered search of the forward, from two graphs to findings and coverage."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from gradproof._compare.discrepancy import Discrepancy
from gradproof._compare.steered import accounting, blame, causes, findings, names, outputs
from gradproof._compare.steered.outputs import OutputPair
from gradproof._compare.steered.search import Search
from gradproof._compare.steered.sides import Sides
from gradproof._compare.steered.state import State
from gradproof._numerics.tolerances.comparison import has_vanished
from gradproof._report import Finding, ReportBuilder
from gradproof._report.words import listing

IsAllowed = Callable[[str], bool]
"""Whether `allow=` names a site."""


class Searched(NamedTuple):
    """The outcome of a search.

    Attributes:
        errors: How far each output of the candidate's traced run ends up from the reference's.
    """

    sides: Sides
    state: State
    pairs: list[OutputPair]
    errors: dict[str, float]
    builder: ReportBuilder


def search(sides: Sides, is_allowed: IsAllowed, formulas_agree: bool = False) -> Searched:
    """`formulas_agree` if an exact search has found nothing, so that any fault is one of precision."""
    builder, pairs = ReportBuilder(), outputs.paired(sides)
    if misshapen := _other_shapes(sides, pairs):
        builder.findings.append(misshapen)
        return Searched(sides, State({}, {}), pairs, {}, builder)
    searcher = Search(sides, outputs.as_matches(pairs))
    state = searcher.settled()
    traced = sides.graphs.map(lambda graph: outputs.of_graph(graph.outputs, graph.stored | graph.values))
    errors = outputs.errors(sides, pairs, *traced)

    every = list(blame.faults(sides, searcher, state))
    idle = [fault for fault in every if has_vanished(fault.judgement.error, max(errors.values()))]
    faults = [fault for fault in every if not any(fault is each for each in idle)]
    shown = names.shown(sides, state.matches)
    allowed = list(dict.fromkeys(each.site for each in faults if is_allowed(shown.get(each.site, each.site))))
    builder.findings += findings.of_faults(
        sides, state, [each for each in faults if each.site not in allowed], formulas_agree
    )
    accounting.enter_sites(sides, state, faults, allowed, builder.coverage)
    accounting.enter_outputs(state, pairs, bool(builder.findings), builder.coverage)
    statuses = {
        site: "allowed" if fault.site in allowed else "differs"
        for fault in faults
        for site in fault.folded or (fault.site,)
    }
    builder.sites += accounting.rows(sides, state, statuses).values()
    if allowed:
        builder.accept(listing([site or "(root)" for site in allowed]))
    if idle:
        builder.note(
            f"These sites differ in ways that change no output: {listing([each.site or '(root)' for each in idle])}."
        )
    _note_unpaired(sides, state, pairs, is_whole=not any(fault.is_lost for fault in faults), builder=builder)
    return Searched(sides, state, pairs, errors, builder)


def _other_shapes(sides: Sides, pairs: list[OutputPair]) -> Finding | None:
    """An output that only one model has is a note, unless both have one left over or they share none."""
    spare = _spare_outputs(sides, pairs)
    if pairs and not (all(spare) and len(sides.reference.outputs) == len(sides.candidate.outputs)):
        return None
    ours, theirs = (
        listing([f"{port} {list(graph.tensor(graph.outputs[port]).shape)}" for port in ports]) or "no tensor"
        for graph, ports in zip(sides.graphs, spare, strict=True)
    )
    cause = causes.OtherOutputs(sides.sources.candidate.noun, ours, theirs)
    return replace(Discrepancy(cause, "forward").finding(), site="")


def _spare_outputs(sides: Sides, pairs: list[OutputPair]) -> tuple[list[str], list[str]]:
    return (
        [port for port in sides.reference.outputs if all(port != pair.reference for pair in pairs)],
        [port for port in sides.candidate.outputs if all(port != pair.candidate for pair in pairs)],
    )


def _note_unpaired(sides: Sides, state: State, pairs: list[OutputPair], is_whole: bool, builder: ReportBuilder) -> None:
    noun = sides.sources.candidate.noun
    for owner, ports in zip(("the reference", noun), _spare_outputs(sides, pairs), strict=True):
        if ports:
            builder.note(f"Only {owner} returns {listing(ports, 2)}, so that was not compared.")
    leading = {
        node.site
        for each in state.judgements.values()
        for node in each.segments.reference.nodes
        if node.name in sides.reference.live
    }
    unmatched = accounting.unmatched(sides, state)
    if is_whole and (fused := [site for site in unmatched if site in leading]):
        builder.note(f"Folded or fused in {noun}, so judged by what follows them: {listing(fused)}.")
