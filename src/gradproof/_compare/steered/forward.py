"""One steered search of the forward, from two graphs to findings and coverage."""

import itertools
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from gradproof._compare.discrepancy import Discrepancy
from gradproof._compare.steered import accounting, blame, causes, findings, names, outputs
from gradproof._compare.steered.blame import Fault
from gradproof._compare.steered.outputs import OutputPair
from gradproof._compare.steered.search import Search
from gradproof._compare.steered.selection import Selection
from gradproof._compare.steered.sides import Sides
from gradproof._compare.steered.state import State
from gradproof._numerics.tolerances.comparison import has_vanished
from gradproof._report import Finding, ReportBuilder
from gradproof._report.words import listing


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


def search(sides: Sides, selection: Selection, formulas_agree: bool = False) -> Searched:
    """`formulas_agree` if an exact search has found nothing, so that any fault is one of precision."""
    builder, pairs = ReportBuilder(), outputs.paired(sides)
    if misshapen := _other_shapes(sides, pairs):
        builder.findings.append(misshapen)
        return Searched(sides, State({}, {}), pairs, {}, builder)
    searcher = Search(sides, outputs.as_matches(pairs))
    traced = sides.graphs.map(lambda graph: outputs.of_graph(graph.outputs, graph.stored | graph.values))
    searched = Searched(sides, searcher.settled(), pairs, outputs.errors(sides, pairs, *traced), builder)
    faults = _with_effect(list(blame.faults(sides, searcher, searched.state)), searched)
    _report(searched, faults, selection, formulas_agree)
    _note_unpaired(sides, searched.state, pairs, is_whole=not any(each.is_lost for each in faults), builder=builder)
    return searched


def _with_effect(faults: list[Fault], searched: Searched) -> list[Fault]:
    """A large difference that is all but gone at the outputs is a convention, such as a bias that a softmax cancels."""
    idle = {
        each.point: each.site for each in faults if has_vanished(each.judgement.error, max(searched.errors.values()))
    }
    if idle:
        searched.builder.note(f"These sites differ in ways that change no output: {_listed(idle.values())}.")
    return [each for each in faults if each.point not in idle]


def _report(searched: Searched, faults: list[Fault], selection: Selection, formulas_agree: bool) -> None:
    sides, state, builder = searched.sides, searched.state, searched.builder
    rows, shown = accounting.rows(sides, state), names.shown(sides, state.matches)
    selection.require_known([shown.get(site, site) for site in rows])
    left_out = {site for site in rows if selection.leaves_out(shown.get(site, site))}
    faults = [each for each in faults if each.site not in left_out]
    allowed = [each.site for each in faults if selection.allows(shown.get(each.site, each.site))]
    counting = [each for each in faults if each.site not in allowed]
    builder.findings += findings.of_faults(sides, state, counting, formulas_agree)

    accounting.enter_sites(sides, state, faults, allowed, builder.coverage)
    accounting.enter_outputs(state, searched.pairs, bool(builder.findings), builder.coverage)
    if selection.include is not None:
        accounting.enter_left_out(left_out, builder.coverage)
        builder.note(f"Only the call sites {list(selection.include)} were compared, each on the candidate's inputs.")
    for fault in faults:
        for site in rows.keys() & fault.sites:
            rows[site]["status"] = "allowed" if fault.site in allowed else "differs"
    builder.sites += rows.values()
    if allowed:
        builder.accept(_listed(allowed))


def _listed(sites: Iterable[str]) -> str:
    return listing([site or "(root)" for site in dict.fromkeys(sites)])


def _other_shapes(sides: Sides, pairs: list[OutputPair]) -> Finding | None:
    """An output that only one model has is a note, unless they share none or two that are left over go together."""
    spare = _spare_outputs(sides, pairs)
    if pairs and not any(outputs.go_together(sides, port, other) for port, other in itertools.product(*spare)):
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
