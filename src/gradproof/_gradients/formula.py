"""The formula check from end to end: judge, and on a failure tell cuts from wrong backwards and locate each."""

from collections.abc import Callable
from typing import NamedTuple

from gradproof._gradients import cuts, diagnose, localize, opaque, step_search
from gradproof._gradients.shadow import Point, Shadow, Term
from gradproof._gradients.verdict import Verdict, judge
from gradproof._gradients.waivers import Waivers, at
from gradproof._overrides import announce
from gradproof._report import ReportBuilder
from gradproof._run.subject import Subject
from gradproof._shadow.recording import Recording
from gradproof._shadow.tape import Node

_STRAYED = "a Python branch or a shape that depends on rounding"


class Checked(NamedTuple):
    """The shadow's point at the user's own inputs, and the nodes that were found wrong."""

    point: Point
    blamed: set[Node]


def check(
    subject: Subject,
    recording: Recording,
    waivers: Waivers,
    builder: ReportBuilder,
    explained: Callable[[localize.Suspect], bool],
) -> Checked:
    """Report on the formula. Suspects that an earlier finding has `explained` are not repeated."""
    tape = recording.tape
    terms: list[Term] = []
    magnitude = 0.0
    while True:
        excised = [node for node in tape.nodes if node.opaque or node in waivers.nodes or node in waivers.stock]
        shadow = Shadow(recording, excised, dict.fromkeys(waivers.cuts + waivers.documented), terms)
        point = shadow.settle()
        point.magnitude = max(point.magnitude, magnitude)
        decided = judge(shadow, point, subject.generator)
        if not decided.fails:
            _conclude(decided, builder)
            return Checked(point, set())

        announce("locating the fault")
        open_cuts = [cut for cut in tape.cuts if cut.reads and cut not in shadow.cuts]
        held = shadow.holding(shadow.cuts + open_cuts)
        lines = cuts.guilty(held, decided.probe, open_cuts) if open_cuts else []
        found = cuts.findings(held, decided.probe, lines)
        if lines:
            shadow, decided = held, judge(held, point, subject.generator)
        suspects, inner = localize.blame(shadow, decided.probe) if decided.fails else ([], 0.0)
        if not suspects and not found and inner > 2 * point.magnitude and not magnitude:
            magnitude = inner
            continue

        visible = [s for s in suspects if s.node.custom and s.edge is None and not s.node.opaque]
        strayed = {s.node: _STRAYED for s in visible if s.node in decided.probe.point.strayed}
        for suspect in visible:
            if diagnose.iterates(tape, suspect.node) and opaque.agrees_at_large(subject, suspect.node, suspect.share):
                strayed[suspect.node] = "a search that is flat for a small step"
        accepted = [s for s in suspects if _accepted(s, recording, waivers, builder)]
        if strayed or accepted:
            for node, why in strayed.items():
                node.opaque = why
            terms += [term._replace(sign=-term.sign) for suspect in accepted for term in suspect.terms]
            continue
        fresh = [suspect for suspect in suspects if not explained(suspect)]
        if fresh or (decided.fails and not suspects):
            shapes = [(name, tuple(tensor.shape)) for name, tensor in subject.arguments]
            found += diagnose.findings(shadow, decided, fresh, shapes)
        builder.findings += found
        return Checked(point, {suspect.node for suspect in suspects})


def _accepted(suspect: localize.Suspect, recording: Recording, waivers: Waivers, builder: ReportBuilder) -> bool:
    node = suspect.node
    if node.leaf:
        leaf = next(leaf for leaf in recording.leaves if leaf.node is node)
        allowed, where = waivers.allows_tensor(leaf.name), f"on {leaf.name}"
    else:
        allowed, where = waivers.allows(node.place, node), at(node.place)
    if allowed:
        builder.accept(f"{'a hook' if suspect.edge else node.name} {where}")
    return allowed


def _conclude(decided: Verdict, builder: ReportBuilder) -> None:
    if decided.holds:
        builder.compared(decided.resolution)
        for note in decided.notes:
            builder.note(note)
    elif decided.probe.outcome == "undefined":
        builder.doubt(
            "The function is NaN or infinite right beside these inputs. Move them off the edge of its domain."
        )
    else:
        builder.doubt(
            f"Finite differences cannot resolve the gradient to {step_search.COARSEST:.0e} at these inputs: the "
            "function jumps, is flat beside a kink, or loses its changes to rounding even in float64. "
            "Try other inputs."
        )
