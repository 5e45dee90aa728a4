"""Which of the places where values leave the graph really change the gradient."""

from collections.abc import Sequence

import torch

from gradproof._gradients import verdict
from gradproof._gradients.shadow import Shadow
from gradproof._gradients.step_search import Probe
from gradproof._numerics import measures
from gradproof._report import Finding, Kind
from gradproof._shadow.tape import StopGradient

_WAY_OUT = "If that is deliberate, name the call site or the line in allow=."
_MESSAGES = {
    "saved": "The backward uses a tensor that the forward saved as a constant, so its own derivative is lost. Save the "
    "inputs or outputs, and compute the tensor from them in the backward.",
    "captured": "A Function's forward uses a tensor that is not one of its arguments, so no gradient reaches it. Pass "
    "it to apply().",
    "non-differentiable": "A Function's result depends on its inputs but carries no gradient, and is used further on. "
    + _WAY_OUT,
    "unknown": "This line uses a value that has left the graph, though the result depends on it. " + _WAY_OUT,
}
_DETAILED = 3


def guilty(shadow: Shadow, probe: Probe, candidates: Sequence[StopGradient]) -> list[list[StopGradient]]:
    """The lines whose cuts change the derivative, each with all its call sites. `shadow` holds every cut."""
    lines: dict[object, list[StopGradient]] = {}
    first_use: dict[object, object] = {}
    for cut in candidates:
        key: object = cut.how, cut.place.line
        if cut.how == "saved":  # one tensor is one cause, however many lines read it
            op, index = cut.reads[0]
            key = first_use.setdefault(op.reads[index].buffer, key)
        lines.setdefault(key, []).append(cut)

    def slope(released: list[list[StopGradient]]) -> float:
        held = [cut for cut in shadow.cuts if not any(cut in group for group in released)]
        return shadow.holding(held).measure(probe.point, probe.direction, probe.best.step, 0.0).expected

    held, effects = slope([]), []
    todo = [list(lines.values())]
    while todo:
        groups = todo.pop()
        effect = slope(groups) - held
        if not abs(effect) > probe.threshold():
            continue
        if len(groups) == 1:
            effects.append((groups[0], effect))
        else:
            todo += [groups[len(groups) // 2 :], groups[: len(groups) // 2]]
    return [group for group, a in effects if not any(abs(a + b) < 1e-4 * abs(a) for _, b in effects)]


def findings(shadow: Shadow, probe: Probe, groups: list[list[StopGradient]]) -> list[Finding]:
    """One finding for each line."""
    point, recording = probe.point, shadow.recording
    held = verdict.reference(shadow, point) if groups else {}
    found = []
    for number, group in enumerate(groups):
        cut = group[0]
        reads = [(op.reads[index].buffer, op.position) for each in group for op, index in each.reads]
        leaves = recording.feeding([buffer for buffer, _ in reads], max(position for _, position in reads))
        evidence: dict[str, object] = {"how": cut.how, "sites": list(dict.fromkeys(c.place.site for c in group))}
        if number < _DETAILED and held:
            free = verdict.reference(shadow.holding([c for c in shadow.cuts if c not in group]), point)
            lost = {
                source: measures.distance(held[source], right) / measures.norm(right)
                for source, right in free.items()
                if source in held and measures.norm(right) > 1e-11 * max(point.norms.values())
            }
            changed = [source for source in lost if lost[source] > 1e-9]
            if changed and not shadow.injected:
                leaves = [leaf for leaf in leaves if any(source.node is leaf.node for source in changed)] or leaves
            if changed:
                worst = max(changed, key=lost.__getitem__)
                got = point.gradient(worst)
                got = torch.zeros_like(free[worst]) if got is None else got
                evidence |= {"tensor": worst.name, **measures.worst_element(got, free[worst])}
        plain = f"{cut.how} cuts the gradient here, though the result depends on the value. {_WAY_OUT}"
        found.append(
            Finding(
                kind=Kind.WRONG_GRADIENT if cut.how == "saved" and "index" in evidence else Kind.CUT_GRADIENT,
                message=_MESSAGES.get(cut.how, plain),
                site=cut.place.site,
                names=tuple(leaf.name for leaf in leaves),
                phase="backward" if cut.how == "saved" else "forward",
                source=str(cut.place.line) if cut.place.line else None,
                evidence=evidence,
            )
        )
    return found
