"""Sets the real errors of the candidate beside those of the reference in the same precision."""

import math
from typing import Any

from gradproof._compare import accuracy, backward, flows, sides, wording
from gradproof._compare.accuracy import Loss
from gradproof._compare.draws import Draws
from gradproof._compare.forward import Search
from gradproof._compare.pairs import Pair, Role
from gradproof._compare.shadows import Setting
from gradproof._numerics import measures
from gradproof._report import ReportBuilder


def measure(
    setting: Setting,
    graphs: dict[Role, flows.Graph],
    usable: set[Any],
    flow: dict[Pair, flows.Flow],
    unseen: set[Pair],
    draws: Draws,
    builder: ReportBuilder,
) -> list[Loss]:
    """The error that each site adds, with the honest one. The gradients of `unseen` pairs are measured too."""
    reference, candidate = setting.sides["reference"], setting.sides["candidate"]
    judged = {p for p in flow if any(n.custom or n.opaque for n in backward.own_nodes(graphs, p, "candidate"))}
    judged |= unseen & flow.keys()
    floats = [
        c
        for c in setting.weights.couples()
        if c.reference.ref.dtype.is_floating_point and c.candidate.ref.dtype.is_floating_point
    ]
    dtypes = {
        id(c.reference.tensor): max(c.reference.ref.dtype, c.candidate.ref.dtype, key=measures.eps) for c in floats
    }
    side = sides.honest(reference, candidate.main_dtype, candidate.autocast, dtypes, draws, gradients=bool(judged))
    return beside_honest(setting, graphs["reference"], side, usable, flow, judged, builder)


def beside_honest(
    setting: Setting,
    graph: flows.Graph,
    side: sides.Side | None,
    usable: set[Any],
    flow: dict[Pair, flows.Flow],
    judged: set[Pair],
    builder: ReportBuilder,
    thorough: bool = False,
) -> list[Loss]:
    """The candidate's errors, each with that of `side`: the reference, whose graph is given, in the same precision."""
    honest: dict[Any, Loss] = {}
    if side is None:
        builder.note("The reference does not run in the candidate's precision, so honest rounding was estimated.")
    else:
        root = setting.root.mirrored(side.root)
        marks = {link.reference.mark for link in usable}
        links = {link for pair in root.walk() for link in pair.inputs + pair.outputs if link.reference.mark in marks}
        own = {pair.reference: [c.mirrored() for c in setting.weights.of[pair].couples] for pair in judged}
        twins = flows.flows(root, graph, flows.Graph(side), links, {p: own.get(p.reference, []) for p in root.walk()})
        honest = accuracy.measure(
            setting, root, links, twins, {pair for pair in twins if pair.reference in own}, None, thorough
        )
    return list(accuracy.measure(setting, setting.root, usable, flow, judged, honest, thorough).values())


def faults(
    setting: Setting, graphs: dict[Role, flows.Graph], search: Search, losses: list[Loss], faulty: set[Pair]
) -> list[tuple[Pair, wording.Keyed]]:
    """The sites whose error is beyond its limit, and that are not `faulty` already."""
    inherited = search.inherited()
    spoiled = {link.reference.mark for link in inherited}
    worst: dict[Pair, Loss] = {}
    for loss in sorted(losses, key=lambda loss: (not loss.backward, loss.error / loss.honest)):
        beyond = loss.error > loss.limit and loss.error > 2 * _finite(search.excused.get(loss.pair))
        if beyond and loss.pair not in faulty and loss.key not in spoiled:
            worst[loss.pair] = loss
    around = {outer for pair in [*faulty, *worst] for outer in list(pair.lineage())[1:]}
    found = []
    for pair, loss in worst.items():
        if not (loss.backward and pair in around):
            nodes = backward.own_nodes(graphs, pair, "candidate") if loss.backward else []
            opaque = search.excused.get(pair) == math.inf or any(node.opaque for node in nodes)
            found.append((pair, wording.of_loss(setting, loss, opaque)))
    return found


def _finite(allowed: float | None) -> float:
    return allowed if allowed is not None and math.isfinite(allowed) else 0.0
