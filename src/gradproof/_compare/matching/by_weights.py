"""Recognises modules by the weights that they hold, through casts, transposes and a little drift."""

import functools
from collections import Counter
from typing import NamedTuple

import torch
from torch import Tensor

from gradproof._compare.alignment import Layout
from gradproof._compare.roles import CANDIDATE, REFERENCE, Both, Role
from gradproof._numerics.tolerances.comparison import ALIKE_WEIGHTS
from gradproof._run.model import Call, Run, Weight
from gradproof._run.values import Value

_LEAST_ELEMENTS = 8
"""Smaller weights may be alike by chance."""

_CLEAR_LEAD = 2.0
"""A weight's counterpart must be this much nearer than any other."""


class Overlap(NamedTuple):
    """Two calls, and the share of their weights that both hold."""

    calls: Both[Call]
    share: float


class WeightIndex:
    """The parameters within each module of two runs. Their values are read only when names do not suffice."""

    def __init__(self, runs: Both[Run]) -> None:
        self._runs = runs
        self._keys: dict[Call, frozenset[Weight]] = {}

    def size(self, call: Call, role: Role) -> int:
        """The number of elements in a call's parameters."""
        return sum(weight.value.count for weight in self._within[role].get(call.path, ()))

    def overlaps(self, calls: Both[list[Call]]) -> list[Overlap]:
        """The calls that hold some of the same weights, the most alike first."""
        holders: dict[Weight, list[Call]] = {}
        for call in calls.candidate:
            for key in self._held(call, CANDIDATE):
                holders.setdefault(key, []).append(call)
        order = {call: index for index, call in enumerate(calls.candidate)}
        found = []
        for call in calls.reference:
            ours = self._held(call, REFERENCE)
            for other in sorted({other for key in ours for other in holders.get(key, ())}, key=order.__getitem__):
                theirs = self._held(other, CANDIDATE)
                found.append(Overlap(Both(call, other), len(ours & theirs) / len(ours | theirs)))
        return sorted(found, key=lambda overlap: -overlap.share)

    def containers(self, calls: Both[list[Call]]) -> set[Call]:
        """The calls whose weights are spread over several calls of the other side."""
        counts = Counter((role, overlap.calls[role]) for overlap in self.overlaps(calls) for role in Role)
        return {call for (role, call), count in counts.items() if count > 1 and len(self._held(call, role)) > 1}

    def is_recognised(self, call: Call, role: Role) -> bool:
        """Whether the other run has one of its weights, anywhere."""
        return not self._held(call, role).isdisjoint(self._shared)

    def _held(self, call: Call, role: Role) -> frozenset[Weight]:
        if call not in self._keys:
            weights = self._within[role].get(call.path, ())
            self._keys[call] = frozenset(self._identities[w] for w in weights if w in self._identities)
        return self._keys[call]

    @functools.cached_property
    def _within(self) -> Both[dict[str, list[Weight]]]:
        return self._runs.map(_parameters_by_module)

    @functools.cached_property
    def _shared(self) -> set[Weight]:
        return {key for weight, key in self._identities.items() if key is not weight}

    @functools.cached_property
    def _identities(self) -> dict[Weight, Weight]:
        """For each weight that can be told from the others, a key that it shares with its counterpart if it has one."""
        groups: dict[tuple[int, bool], Both[list[Weight]]] = {}
        for role in Role:
            for weight in filter(_is_distinctive, self._runs[role].weights):
                key = weight.value.count, weight.value.dtype.is_complex
                groups.setdefault(key, Both([], []))[role].append(weight)
        return {weight: key for group in groups.values() for weight, key in _identify(group).items()}


def _parameters_by_module(run: Run) -> dict[str, list[Weight]]:
    found: dict[str, list[Weight]] = {}
    for weight in run.weights:
        if not weight.buffer:
            names = [name.split(".") for name in weight.names]
            for path in {".".join(parts[:length]) for parts in names for length in range(len(parts))}:
                found.setdefault(path, []).append(weight)
    return found


def _is_distinctive(weight: Weight) -> bool:
    """A constant, such as a fresh norm's ones, could be anyone's."""
    value = weight.value
    if weight.buffer or not value.is_float or value.count < _LEAST_ELEMENTS:
        return False
    return bool((value.samples != value.samples[0]).any())


def _identify(weights: Both[list[Weight]]) -> dict[Weight, Weight]:
    """Among weights of one size. One that is alike to several, as copies of a layer are, is left out."""
    if not all(weights):
        return {weight: weight for side in weights for weight in side}
    apart = _distances(weights)
    found: dict[Weight, Weight] = {}
    for role, rows in zip(Role, (apart, apart.T), strict=True):
        found |= {weight: weight for weight, row in zip(weights[role], rows, strict=True) if row.min() > ALIKE_WEIGHTS}
    for row, weight in enumerate(weights.reference):
        column = int(apart[row].argmin())
        if _stands_alone(apart[row], column) and _stands_alone(apart[:, column], row):
            found[weight] = found[weights.candidate[column]] = weight
    return found


def _stands_alone(distances: Tensor, index: int) -> bool:
    nearest = float(distances[index])
    return nearest <= ALIKE_WEIGHTS and int((distances <= _CLEAR_LEAD * nearest).sum()) == 1


def _distances(weights: Both[list[Weight]]) -> Tensor:
    """The rough distance from each of the reference's weights to each of the candidate's, as it is or transposed."""
    ours = torch.stack([weight.value.samples for weight in weights.reference])
    apart = _rough_distances(ours, [weight.value for weight in weights.candidate])
    for column, weight in enumerate(weights.candidate):
        value = weight.value
        if apart[:, column].min() > ALIKE_WEIGHTS and value.whole and len(value.shape) > 1:
            shape = [*value.shape[:-2], value.shape[-1], value.shape[-2]]
            apart[:, column] = _rough_distances(ours, [Layout.TRANSPOSED.undone(value, shape)])[:, 0]
    return apart


def _rough_distances(ours: Tensor, values: list[Value]) -> Tensor:
    theirs = torch.stack([value.samples for value in values])
    # By way of a matrix product, equal rows would not be exactly 0 apart.
    apart = torch.cdist(ours, theirs, compute_mode="donot_use_mm_for_euclid_dist")
    sizes: Tensor = ours.norm(dim=1)[:, None] + theirs.norm(dim=1)
    return apart / sizes
