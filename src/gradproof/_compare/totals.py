"""The whole gradient of each weight and input, which tells whether the backward needs a closer look."""

from typing import Any

import torch
from torch import Tensor

from gradproof._compare import backward, flows, slack
from gradproof._compare.pairs import ROLES, Pair, Role
from gradproof._compare.shadows import Setting, gap
from gradproof._compare.sides import Side
from gradproof._numerics import measures
from gradproof._report import Finding, Kind, ReportBuilder
from gradproof._shadow.tape import Mark

NO_GRADIENT = "No gradient reaches a weight or an input of the reference, so only the forward says anything."


def require_some(reference: Side, builder: ReportBuilder) -> None:
    """A backward that delivers nothing has compared nothing."""
    if torch.is_grad_enabled() and not any(
        g is not None and measures.norm(g) for g in reference.recording.native.gradients
    ):
        if reference.subject.loss is not None:
            builder.doubt(
                "loss= gives the reference no gradient, so there is no backward to compare. Use another loss."
            )
        else:
            builder.note(NO_GRADIENT)


def differing(
    setting: Setting, graphs: dict[Role, flows.Graph], expected: dict[Mark, Tensor], got: dict[Mark, Tensor]
) -> dict[str, float]:
    """The weights and inputs whose gradients differ in the shadow, and by how much."""

    def gradient(role: Role, tensor: Tensor) -> Tensor | None:
        leaf = graphs[role].leaves.get(id(tensor))
        mark = leaf.gradient if leaf else None
        return None if mark is None else (expected if role == "reference" else got)[mark]

    floor = 1e-6 * max((measures.rms(value) for value in got.values()), default=0.0)
    found = {}
    for couple in setting.weights.couples():
        a, b = couple.reference.tensor, couple.candidate.tensor
        if a.requires_grad and b.requires_grad and couple.align is not None:
            departure = flows.Departure("", None, [], [], couple)
            pair = backward.sums(departure, gradient("candidate", b), gradient("reference", a))
            found[couple.candidate.name] = 0.0 if pair is None else gap(*pair, floor)
    for holdings in setting.weights.of.values():
        spare = [weight for role in ROLES for weight in holdings.spare[role]]
        if holdings.regrouped and all(weight.tensor.requires_grad for weight in spare):
            grads = [[gradient(role, weight.tensor) for weight in holdings.spare[role]] for role in ROLES]
            ours, theirs = (measures.total(measures.norm(g) for g in side if g is not None) for side in grads)
            found[spare[-1].name] = abs(ours - theirs) / max(ours, floor, 1e-300)
    return {name: size for name, size in found.items() if size > slack.EXACT}


def beyond_parts(
    setting: Setting, graphs: dict[Role, flows.Graph], expected: dict[Mark, Tensor], located: backward.Located
) -> dict[str, float]:
    """The weights whose gradients differ though every part of them agrees, which no site's difference explains."""

    def agrees(role: Role, tensor: Tensor) -> bool:
        leaf = graphs[role].leaves.get(id(tensor))
        return leaf is not None and located.agreed.issuperset(graphs[role].parts(leaf))

    couples = setting.weights.couples()
    sound = {
        c.candidate.name
        for c in couples
        if agrees("reference", c.reference.tensor) and agrees("candidate", c.candidate.tensor)
    }
    return {name: size for name, size in differing(setting, graphs, expected, located.totals).items() if name in sound}


def unlocated(setting: Setting, differing: dict[str, float]) -> list[Any]:
    """Every site sends on the right gradient, so the difference lies in what happens at the weight itself."""
    if not differing:
        return []
    name = max(differing, key=differing.__getitem__)
    inexact = any(node.custom for side in setting.sides.values() for node in side.tape.nodes)
    opaque = any(node.opaque for side in setting.sides.values() for node in side.tape.nodes)
    if opaque or differing[name] < (1e-4 if inexact else 1e-7):
        return []
    names = tuple(name for name, size in differing.items() if size > differing[name] / 100)

    def holds(pair: Pair) -> bool:
        holdings = setting.weights.of[pair]
        return any(w.name == names[0] for w in holdings.spare["candidate"] + [c.candidate for c in holdings.couples])

    pair = next(filter(holds, setting.root.walk()), setting.root)
    message = (
        f"Each use of {names[0]} agrees, but its gradient differs. Look for a weight that is tied in only one of "
        "the models, for a hook on it, or at the backward that computes it."
    )
    evidence = {"gap": differing[names[0]], "reference_site": pair.reference.site}
    finding = Finding(
        kind=Kind.DIFFERENT_GRADIENT, message=message, site=pair.site, names=names, phase="backward", evidence=evidence
    )
    return [(pair, ((Kind.DIFFERENT_GRADIENT, names), finding))]
