"""Causes of a wrong gradient that lie elsewhere than where it first shows."""

from collections.abc import Container, Iterator
from dataclasses import dataclass, replace

from gradproof._compare.alignment import CallPair, TensorPair, WeightPair
from gradproof._compare.common_causes import OverwritesGradient
from gradproof._compare.diagnosis import blame_stop
from gradproof._compare.discrepancy import Cause, Discrepancy, FixedWords, TensorName
from gradproof._compare.drift.step import MadeTensor, StepComparison
from gradproof._compare.mismatch import Mismatch
from gradproof._compare.roles import Role, only_side
from gradproof._report import Kind


@dataclass(frozen=True)
class FrozenWeight(Cause):
    """Only one run trains a parameter."""

    kind = Kind.DIFFERENT_GRADIENT
    name: str
    frozen_in: Role

    def describe(self) -> str:
        return f"{self.name} is frozen only in the {self.frozen_in}."


@dataclass(frozen=True)
class StaleGradients(Cause):
    """One run did not clear its gradients."""

    kind = Kind.DIFFERENT_GRADIENT
    role: Role

    def describe(self) -> str:
        return f"The {self.role} adds this step's gradients to old ones. Call zero_grad() before the backward."


class _Cut(FixedWords):
    LEFT_GRAPH = "goes no further, since that tensor has left the graph"


def overwritten(mismatch: Mismatch, reached: Container[CallPair] | None = None) -> Discrepancy | None:
    """A backward inside the site that wrote into its incoming gradient. Only those count that were `reached`."""
    for pair in reversed(list(mismatch.pair.descendants())):
        role = only_side(pair.own_code(lambda call: call.overwrites_gradient))
        if role is not None and (reached is None or pair in reached):
            return replace(mismatch.blame(OverwritesGradient(role, mismatch.pair.site, mismatch.symptom)), pair=pair)
    return None


def left_graph(
    step: StepComparison, within: CallPair, reached: Container[CallPair] | None = None
) -> Discrepancy | None:
    """The first tensor that has left the graph in one run, and carries a gradient in the other.

    By itself that is no fault, since a constant may require a gradient for no reason.
    """
    for owner, at, tensor in _boundaries(within):
        role = _outside_graph(tensor)
        if role is None or not tensor.ports[role.other].gets_gradient or (reached is not None and at not in reached):
            continue
        if all(_outside_graph(given) is None for given in owner.inputs):  # or else it only inherits that
            name = TensorName(tensor.name, child=None if at is owner else at.site, gradient=True)
            mismatch = Mismatch(alignment=step.alignment, pair=owner, tensor=name, effect=_Cut.LEFT_GRAPH, error=1.0)
            return blame_stop(mismatch, role)
    return None


def frozen(step: StepComparison) -> Discrepancy | None:
    """The parameters that only one run trains."""
    if not all(run.has_gradients for run in step.runs):
        return None
    trained = [each for each in step.weights if each.reference.gets_gradient or each.candidate.gets_gradient]
    roles = {each: only_side(each.weights.map(lambda weight: not weight.trainable)) for each in trained}
    found = [(each, role) for each, role in roles.items() if role is not None]
    if not found:
        return None
    first, role = found[0]
    return Discrepancy(FrozenWeight(first.name, role), "backward", first.home, tuple(each.name for each, _ in found))


def stale(differing: list[WeightPair]) -> Discrepancy | None:
    """Among weights whose gradients differ, those that only one run did not clear before the backward."""
    roles = {each.name: only_side(each.weights.map(lambda weight: weight.stale)) for each in differing}
    found = {name: role for name, role in roles.items() if role is not None}
    if not found:
        return None
    return Discrepancy(StaleGradients(next(iter(found.values()))), "backward", names=tuple(found))


def _outside_graph(tensor: TensorPair) -> Role | None:
    return only_side(tensor.ports.map(lambda port: not port.requires_grad))


def _boundaries(pair: CallPair) -> Iterator[MadeTensor]:
    """In the order of the forward."""
    for child in pair.visible_children:
        yield from (MadeTensor(pair, child, tensor) for tensor in child.inputs)
        if child.reference.grad_mode == child.candidate.grad_mode:
            yield from _boundaries(child)
        else:  # the code around it switched gradients off
            yield from (MadeTensor(pair, child, tensor) for tensor in child.outputs)
    if not pair.hides_children:  # each result of a reentrant checkpoint requires a gradient, even a constant
        yield from (MadeTensor(pair, pair, tensor) for tensor in pair.outputs)
