"""Causes of a wrong gradient that lie elsewhere than where it first shows."""

from collections.abc import Callable, Iterator

from gradproof._compare.pairs import ROLES
from gradproof._report import Finding, Kind
from gradproof._traces.judge.pairing import Couple, Link, Pair
from gradproof._traces.judge.scene import Scene


def behind(
    scene: Scene,
    owner: Pair,
    found: Finding,
    effect: str,
    ran: Callable[[Pair], bool] = lambda _: True,
    scaled: bool = False,
) -> Finding:
    """The cause of a gradient that differs in `owner`'s own code.

    `ran` tells whose backward came before. A gradient that is only `scaled` was not cut.
    """
    for pair in reversed([pair for pair in owner.walk() if pair is not owner and ran(pair)]):
        marks = [any(call.overwrites for call in own) for own in pair.own]
        if marks[0] != marks[1]:
            message = (
                f"In the {ROLES[marks[1]]} its backward writes into its incoming gradient, which other parts of the "
                f"graph still need: in {owner.site or 'the root'}, {effect}. Write to a copy."
            )
            return scene.finding(Kind.BACKWARD_OVERWRITES, message, "backward", pair, evidence=found.evidence)
    return found if scaled else cut(scene, owner, ran) or found


def cut(scene: Scene, within: Pair, ran: Callable[[Pair], bool] = lambda _: True) -> Finding | None:
    """The first tensor that has left the graph in one run, and carries a gradient in the other.

    By itself that is no fault, since a constant may require a gradient for no reason.
    """
    for owner, at, link in _boundaries(within):
        a, b = link.ports
        carried = a.gradient if a.tracked else b.gradient
        inherited = any(each.reference.tracked != each.candidate.tracked for each in owner.inputs)
        if a.tracked != b.tracked and carried is not None and carried.norm and not inherited and ran(at):
            what = f"its {link.name}" if at is owner else f"the {link.name} of {at.site}"
            message = (
                f"The forward agrees, but in the {ROLES[a.tracked]} {what} has left the graph, so no gradient flows "
                "through it. Look for detach, .data or no_grad."
            )
            return scene.finding(Kind.CUT_GRADIENT, message, "backward", owner)
    return None


def frozen(scene: Scene) -> Finding | None:
    """Parameters that only one run trains."""
    couples = [
        c for c in scene.couples if c.reference.trainable != c.candidate.trainable and any(w.gradient for w in c)
    ]
    if not couples or not all(any(weight.gradient for weight in step.weights) for step in scene.steps):
        return None
    message = f"{couples[0].candidate.name} is frozen only in the {ROLES[couples[0].reference.trainable]}."
    home, names = next(iter(scene.homes[couples[0]]), None), tuple(couple.candidate.name for couple in couples)
    return scene.finding(Kind.DIFFERENT_GRADIENT, message, "backward", home, names=names)


def stale(scene: Scene, differing: list[Couple]) -> Finding | None:
    """Among weights whose gradients differ, those that only one run did not clear. Else it cleared them later."""
    couples = [couple for couple in differing if couple.reference.stale != couple.candidate.stale]
    if not couples:
        return None
    message = (
        f"The {ROLES[couples[0].candidate.stale]} adds this step's gradients to old ones. Call "
        "zero_grad() before the backward."
    )
    return scene.finding(Kind.DIFFERENT_GRADIENT, message, "backward", names=tuple(c.candidate.name for c in couples))


def _boundaries(pair: Pair) -> Iterator[tuple[Pair, Pair, Link]]:
    """In the order of the forward: the pair whose code made a tensor, the pair at which it is seen, and the tensor."""
    for child in pair.visible:
        yield from ((pair, child, link) for link in child.inputs)
        if child.reference.mode == child.candidate.mode:
            yield from _boundaries(child)
        else:  # the code around it switched gradients off
            yield from ((pair, child, link) for link in child.outputs)
    if not pair.hides:  # each result of a reentrant checkpoint requires a gradient, even a constant
        yield from ((pair, pair, link) for link in pair.outputs)
