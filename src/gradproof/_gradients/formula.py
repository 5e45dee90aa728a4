"""The formula check from end to end: judge, and on a failure tell cuts from wrong backwards and locate each.

Locating a gap may show that it is no fault: the user allows the code, or the shadow cannot follow it, or a huge value
on the way swallowed the step. The check then starts again with that in mind.
"""

from dataclasses import dataclass

import torch

from gradproof._gradients import cuts, diagnose, localize, nodes, opaque
from gradproof._gradients.balance import Balance, Term
from gradproof._gradients.localize import Blame, Suspect
from gradproof._gradients.point import BasePoint
from gradproof._gradients.step_search import Agreement
from gradproof._gradients.verdict import FormulaVerdict, judge
from gradproof._gradients.waivers import Waivers, describe_place
from gradproof._numerics.tolerances import gradients as tolerances
from gradproof._overrides import announce
from gradproof._report import Finding, ReportBuilder
from gradproof._run.subject import Subject
from gradproof._shadow.recording import Recording
from gradproof._shadow.tape import Node


@dataclass(frozen=True)
class CheckedFormula:
    """The shadow's point at the user's own inputs, the nodes that were found wrong, and the last verdict."""

    point: BasePoint
    blamed: set[Node]
    verdict: FormulaVerdict

    @property
    def is_on_kink(self) -> bool:
        """Whether the formula had to be judged beside the point."""
        return self.verdict.probe.point is not self.point


@dataclass(frozen=True)
class _LocatedGap:
    """A gap, divided between cuts and nodes. `balance` and `verdict` are what is left once the cuts are held."""

    cut_findings: list[Finding]
    balance: Balance
    verdict: FormulaVerdict
    blame: Blame

    @property
    def is_unexplained(self) -> bool:
        return not self.cut_findings and not self.blame.suspects


def check(
    subject: Subject, recording: Recording, waivers: Waivers, builder: ReportBuilder, *, saved_values_spoiled: bool
) -> CheckedFormula:
    """Report on the formula.

    With `saved_values_spoiled`, an earlier finding says that a backward overwrites values of the forward. That
    explains the errors of torch's own nodes, so they are not reported again.
    """
    waived: list[Term] = []
    inner_magnitude = 0.0
    # It is judged again once with a larger step, and after each node that is waived or made opaque. Nodes run out.
    while True:
        cut_out = [node for node in recording.tape.nodes if node.opaque or waivers.covers(node)]
        balance = Balance(recording, cut_out, waivers.held_cuts, waived)
        point = balance.base_point(least_magnitude=inner_magnitude)
        verdict = judge(balance, point, subject.generator)
        if not verdict.fails:
            _report_no_fault(verdict, builder)
            return CheckedFormula(point, set(), verdict)

        announce("locating the fault")
        gap = _locate(balance, point, verdict, subject.generator)
        swallowed = tolerances.swallows_step(gap.blame.inner_magnitude, point.magnitude)
        if gap.is_unexplained and swallowed and not inner_magnitude:
            inner_magnitude = gap.blame.inner_magnitude
            continue

        any_made_opaque = _mark_unfollowable_nodes(subject, gap)
        newly_waived = _waive_allowed(gap.blame.suspects, recording, waivers, builder)
        if any_made_opaque or newly_waived:
            waived += newly_waived
            continue

        builder.findings += gap.cut_findings + _node_findings(subject, gap, saved_values_spoiled)
        return CheckedFormula(point, {suspect.node for suspect in gap.blame.suspects}, verdict)


def _locate(balance: Balance, point: BasePoint, verdict: FormulaVerdict, generator: torch.Generator) -> _LocatedGap:
    """Cuts come first, since a node that reads a cut value would seem to break the balance."""
    open_cuts = [cut for cut in balance.tape.cuts if cut.reads and cut not in balance.held_cuts]
    all_held = balance.holding(balance.held_cuts + open_cuts)
    lines = cuts.lines_that_matter(all_held, verdict.probe, open_cuts)
    cut_findings = cuts.findings(all_held, verdict.probe.point, lines)
    if lines:
        balance = all_held
        verdict = judge(all_held, point, generator)
    blame = localize.blame(balance, verdict.probe) if verdict.fails else Blame([], 0.0)
    return _LocatedGap(cut_findings, balance, verdict, blame)


def _mark_unfollowable_nodes(subject: Subject, gap: _LocatedGap) -> bool:
    """Make opaque the suspects whose forward a tiny step in float64 misrepresents. Returns whether there were any."""
    reasons = {}
    for suspect in gap.blame.suspects:
        node = suspect.node
        if suspect.is_hook or not node.custom or node.opaque:
            continue
        searches = nodes.iterates(gap.balance.tape, node)
        if searches and opaque.agrees_at_large_steps(subject, node, suspect.relative_error):
            reasons[node] = "a search that is flat for a small step"
        elif node in gap.verdict.probe.point.strayed:
            reasons[node] = "a Python branch or a shape that depends on rounding"
    for node, reason in reasons.items():
        node.opaque = reason
    return bool(reasons)


def _waive_allowed(
    suspects: list[Suspect], recording: Recording, waivers: Waivers, builder: ReportBuilder
) -> list[Term]:
    """Accept the suspects that `allow=` names. Returns the terms that cancel their imbalances."""
    terms = []
    for suspect in suspects:
        where = _where_allowed(suspect.node, recording, waivers)
        if where is not None:
            builder.accept(f"{'a hook' if suspect.is_hook else suspect.node.name} {where}")
            if not suspect.node.leaf:
                waivers.allowed_sites.append(suspect.node.place.site)
            terms += [term._replace(sign=-term.sign) for term in suspect.terms]
    return terms


def _where_allowed(node: Node, recording: Recording, waivers: Waivers) -> str | None:
    """Words for the place of a node, if `allow=` names it."""
    if node.leaf:
        name = next(leaf.name for leaf in recording.leaves if leaf.node is node)
        return f"on {name}" if waivers.allows_tensor(name) else None
    return describe_place(node.place) if waivers.allows(node.place, node) else None


def _node_findings(subject: Subject, gap: _LocatedGap, saved_values_spoiled: bool) -> list[Finding]:
    if not gap.verdict.fails:  # the cuts were the whole gap
        return []
    suspects = gap.blame.suspects
    if saved_values_spoiled:
        suspects = [suspect for suspect in suspects if suspect.node.custom]
    if gap.cut_findings:
        suspects = [suspect for suspect in suspects if not _reads_new_data(suspect)]
    if gap.blame.suspects and not suspects:
        return []
    shapes = [(name, tuple(tensor.shape)) for name, tensor in subject.arguments]
    return diagnose.findings(gap.balance, gap.verdict, suspects, shapes)


def _reads_new_data(suspect: Suspect) -> bool:
    """After `weight.data = f(...)` a node reads other memory than its leaf had. The cut says all about that."""
    node = suspect.node
    if suspect.is_hook or node.custom:
        return False
    refs = node.op.reads if node.op is not None else [mark.ref for mark in node.outputs.values()]
    values = [edge.value for edge in node.inputs if edge is not None and edge.node.leaf]
    return any(mark is not None and all(mark.ref.buffer is not ref.buffer for ref in refs) for mark in values)


def _report_no_fault(verdict: FormulaVerdict, builder: ReportBuilder) -> None:
    """Add the notes of a pass, or say why finite differences cannot tell."""
    if verdict.holds:
        for note in verdict.notes:
            builder.note(note)
    elif verdict.probe.agreement is Agreement.UNDEFINED:
        builder.doubt(
            "The function is NaN or infinite right beside these inputs. Move them off the edge of its domain."
        )
    else:
        builder.doubt(
            f"Finite differences cannot resolve the gradient to {tolerances.COARSEST_RESOLUTION:.0e} at these inputs: "
            "the function jumps, is flat beside a kink, or loses its changes to rounding even in float64. "
            "Try other inputs."
        )
