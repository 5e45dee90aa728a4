"""Which cuts really change the gradient.

A cut is a place where a value leaves the graph and is used all the same, as after `detach()`. Many do no harm, such as
that of the maximum in a softmax. One matters if the finite difference changes when it is no longer held.
"""

from collections.abc import Sequence
from typing import Any

import torch

from gradproof._gradients import nodes, second_opinion
from gradproof._gradients.balance import Balance
from gradproof._gradients.point import BasePoint, Variable
from gradproof._gradients.second_opinion import SecondOpinion
from gradproof._gradients.step_search import DirectionalProbe
from gradproof._numerics import measures
from gradproof._numerics.folding import Summary
from gradproof._numerics.tolerances import gradients as tolerances
from gradproof._report import Finding, Kind
from gradproof._run.frames import Line
from gradproof._shadow.recording import Leaf, Recording
from gradproof._shadow.tape import Buffer, StopGradient

CutLine = list[StopGradient]
"""The cuts that one line of code makes, one for each of its call sites."""

_LINES_WITH_DETAIL = 3
"""Showing an element of the lost gradient takes a pass for each line."""

_SAVED = "saved"
_WAY_OUT = "If that is deliberate, pass the site or the source shown here to allow=."
_MESSAGES = {
    _SAVED: "The backward uses a tensor that the forward saved as a constant, so its own derivative is lost. Save the "
    "inputs or outputs, and compute the tensor from them in the backward.",
    "captured": "A Function's forward uses a tensor that is not one of its arguments, so no gradient reaches it. Pass "
    "it to apply().",
    "non-differentiable": "A Function's result depends on its inputs but carries no gradient, and is used further on. "
    + _WAY_OUT,
    "create_graph": "This line takes a gradient without create_graph=True, so nothing learns from what is computed "
    "from it, such as a gradient penalty. Pass create_graph=True. " + _WAY_OUT,
    "unknown": "This line uses a value that has left the graph, though the result depends on it. " + _WAY_OUT,
}


def lines_that_matter(balance: Balance, probe: DirectionalProbe, candidates: Sequence[StopGradient]) -> list[CutLine]:
    """The lines among the candidates whose cuts change the derivative. `balance` must hold them all."""
    if not candidates:
        return []
    effects = _effects(balance, probe, _by_line(candidates))
    # Two lines may undo each other, when one puts back just the gradient that the other loses.
    return [line for line, effect in effects if not any(tolerances.cancel_out(effect, other) for _, other in effects)]


def findings(balance: Balance, point: BasePoint, lines: list[CutLine]) -> list[Finding]:
    """One finding for each line. `balance` must hold them all."""
    if not lines:
        return []
    with_cuts = second_opinion.on_all(balance, point).expected
    found = []
    for number, line in enumerate(lines):
        leaves = _leaves_feeding(balance.recording, line)
        element: dict[str, Any] = {}
        if with_cuts and number < _LINES_WITH_DETAIL:
            without = SecondOpinion(_releasing(balance, line), point)
            changed = _shares_lost(point, with_cuts, without.expected)
            leaves = _narrowed(leaves, balance, list(changed))
            element = _worst_element(point, without, changed)
        found.append(_finding(line, leaves, element))
    return found


def _by_line(cuts: Sequence[StopGradient]) -> list[CutLine]:
    lines: dict[tuple[str, Line | None], CutLine] = {}
    first_readers: dict[Buffer, tuple[str, Line | None]] = {}
    for cut in cuts:
        key = cut.how, cut.place.line
        if cut.how == _SAVED:  # one saved tensor is one cause, however many lines read it
            op, index = cut.reads[0]
            key = first_readers.setdefault(op.reads[index].buffer, key)
        lines.setdefault(key, []).append(cut)
    return list(lines.values())


def _effects(balance: Balance, probe: DirectionalProbe, lines: list[CutLine]) -> list[tuple[CutLine, float]]:
    """The lines that change the slope when they are released, and by how much. Halving clears many at a time."""

    def slope_without(released: list[CutLine]) -> float:
        partly_held = _releasing(balance, [cut for line in released for cut in line])
        return partly_held.measure(probe.point, probe.direction, probe.best.step).expected

    slope_with_all = slope_without([])
    effects = []
    pending = [lines]
    while pending:
        batch = pending.pop()
        effect = slope_without(batch) - slope_with_all
        if not abs(effect) > probe.threshold:
            continue
        if len(batch) == 1:
            effects.append((batch[0], effect))
        else:
            middle = len(batch) // 2
            pending += [batch[middle:], batch[:middle]]  # the earlier half is taken first
    return effects


def _releasing(balance: Balance, cuts: list[StopGradient]) -> Balance:
    return balance.holding([cut for cut in balance.held_cuts if cut not in cuts])


def _leaves_feeding(recording: Recording, line: CutLine) -> list[Leaf]:
    reads = [read for cut in line for read in cut.reads]
    buffers = [op.reads[index].buffer for op, index in reads]
    return recording.feeding(buffers, max(op.position for op, _ in reads))


def _shares_lost(
    point: BasePoint, with_cuts: dict[Variable, Summary], without: dict[Variable, Summary]
) -> dict[Variable, float]:
    """The gradients that would be different without a line's cuts, with the share of each that the cuts lose."""
    negligible = tolerances.NEGLIGIBLE_SHARE * max(point.norms.values())
    shares = {
        variable: whole.distance(with_cuts[variable]) / whole.norm
        for variable, whole in without.items()
        if variable in with_cuts and whole.norm > negligible
    }
    return {variable: share for variable, share in shares.items() if share > tolerances.REAL_SHARE}


def _narrowed(leaves: list[Leaf], balance: Balance, changed: list[Variable]) -> list[Leaf]:
    """Of the leaves that feed a cut, those whose gradient it is known to change."""
    if balance.inner_variables:  # the second opinion stops at a node that was cut out, and misses the leaves behind it
        return leaves
    changed_nodes = {variable.node for variable in changed}
    return [leaf for leaf in leaves if leaf.node in changed_nodes] or leaves


def _worst_element(point: BasePoint, without: SecondOpinion, lost: dict[Variable, float]) -> dict[str, Any]:
    """The evidence of the tensor that loses the largest share of its gradient, if any does."""
    if not lost:
        return {}
    worst = max(lost, key=lost.__getitem__)
    got, expected = point.gradient(worst), without.whole(worst)
    return {
        "tensor": worst.name,
        **measures.worst_element(torch.zeros_like(expected) if got is None else got, expected),
    }


def _finding(line: CutLine, leaves: list[Leaf], element: dict[str, Any]) -> Finding:
    first = line[0]
    in_backward = first.how == _SAVED
    general = f"{first.how} cuts the gradient here, though the result depends on the value. {_WAY_OUT}"
    return Finding(
        # A wrong gradient promises an element in its evidence.
        kind=Kind.WRONG_GRADIENT if in_backward and element else Kind.CUT_GRADIENT,
        message=_MESSAGES.get(first.how, general),
        site=first.place.site,
        names=tuple(leaf.name for leaf in leaves),
        phase="backward" if in_backward else "forward",
        source=nodes.as_source(first.place.line),
        evidence={"how": first.how, "sites": list(dict.fromkeys(cut.place.site for cut in line)), **element},
    )
