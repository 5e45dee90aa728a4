"""The formula check from end to end: judge, and on a failure tell cuts from wrong backwards and locate each."""

from collections.abc import Callable
from typing import NamedTuple

from gradproof._engine.recording import Recording
from gradproof._engine.subject import Subject
from gradproof._engine.tape import Node
from gradproof._gradients import cuts, diagnose, flux, ladder, opaque
from gradproof._gradients.shadow import Point, Shadow, Term
from gradproof._gradients.verdict import Verdict, judge
from gradproof._gradients.waivers import Waivers, at
from gradproof._overrides import announce
from gradproof._report import Draft

_STRAYED = "a Python branch or a shape that depends on rounding"


class Checked(NamedTuple):
    """The shadow's point at the user's own inputs, and the nodes that were found wrong."""

    point: Point
    blamed: set[Node]


def check(
    subject: Subject, recording: Recording, waivers: Waivers, draft: Draft, explained: Callable[[flux.Suspect], bool]
) -> Checked:
    """Add the verdict on the formula to `draft`. Suspects that an earlier finding has `explained` are not repeated."""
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
            _conclude(decided, draft)
            return Checked(point, set())

        announce("locating the fault")
        open_cuts = [cut for cut in tape.cuts if cut.reads and cut not in shadow.cuts]
        held = shadow.holding(shadow.cuts + open_cuts)
        lines = cuts.guilty(held, decided.probe, open_cuts) if open_cuts else []
        found = cuts.findings(held, decided.probe, lines)
        if lines:
            shadow, decided = held, judge(held, point, subject.generator)
        suspects, inner = flux.blame(shadow, decided.probe) if decided.fails else ([], 0.0)
        if not suspects and not found and inner > 2 * point.magnitude and not magnitude:
            magnitude = inner
            continue

        visible = [s for s in suspects if s.node.custom and s.edge is None and not s.node.opaque]
        strayed = {s.node: _STRAYED for s in visible if s.node in decided.probe.point.strayed}
        for suspect in visible:
            if diagnose.iterates(tape, suspect.node) and opaque.agrees_at_large(subject, suspect.node, suspect.share):
                strayed[suspect.node] = "a search that is flat for a small step"
        accepted = [s for s in suspects if _accepted(s, recording, waivers, draft)]
        if strayed or accepted:
            for node, why in strayed.items():
                node.opaque = why
            terms += [term._replace(sign=-term.sign) for suspect in accepted for term in suspect.terms]
            continue
        fresh = [suspect for suspect in suspects if not explained(suspect)]
        if fresh or (decided.fails and not suspects):
            shapes = [(name, tuple(tensor.shape)) for name, tensor in subject.arguments]
            found += diagnose.findings(shadow, decided, fresh, shapes)
        draft.findings += found
        return Checked(point, {suspect.node for suspect in suspects})


def _accepted(suspect: flux.Suspect, recording: Recording, waivers: Waivers, draft: Draft) -> bool:
    node = suspect.node
    if node.leaf:
        leaf = next(leaf for leaf in recording.leaves if leaf.node is node)
        allowed, where = waivers.allows_tensor(leaf.name), f"on {leaf.name}"
    else:
        allowed, where = waivers.allows(node.place, node), at(node.place)
    if allowed:
        draft.accept(f"{'a hook' if suspect.edge else node.name} {where}")
    return allowed


def _conclude(decided: Verdict, draft: Draft) -> None:
    if decided.holds:
        draft.compared(decided.resolution)
        for note in decided.notes:
            draft.note(note)
    elif decided.probe.outcome == "undefined":
        draft.doubt("The function is NaN or infinite right beside these inputs. Move them off the edge of its domain.")
    else:
        draft.doubt(
            f"Finite differences cannot resolve the gradient to {ladder.COARSEST:.0e} at these inputs: the function "
            "jumps, is flat beside a kink, or loses its changes to rounding even in float64. Try other inputs."
        )
