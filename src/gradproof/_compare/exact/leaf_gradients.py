"""The whole gradient of each weight and input in one pass of a shadow, reduced as it appears."""

import math
from dataclasses import dataclass, field
from functools import partial

from torch import Tensor

from gradproof._compare.exact.models import TapedWeight
from gradproof._compare.exact.shadows import Shadows
from gradproof._compare.exact.weights import CheckedWeights
from gradproof._compare.roles import CANDIDATE, Both, Role
from gradproof._numerics import folding, measures
from gradproof._numerics.folding import Summary
from gradproof._numerics.masks import relative_error
from gradproof._shadow.replay import Watch
from gradproof._shadow.tape import Mark


@dataclass
class LeafGradients:
    """Those of one model. A weight that gets no gradient is left out.

    Attributes:
        sizes: The root mean square of each.
        of_pairs: That of each paired weight, in the reference's layout.
        moments: The norm and the sum of cubes of each weight that was fused or split.
    """

    sizes: dict[Mark, float] = field(default_factory=dict)
    of_pairs: dict[CheckedWeights, Summary] = field(default_factory=dict)
    moments: dict[TapedWeight, tuple[float, float]] = field(default_factory=dict)

    @classmethod
    def listening(cls, shadows: Shadows, role: Role, watch: Watch) -> "LeafGradients":
        """Add listeners to `watch` that will fill the result."""
        found = cls()
        for leaf in shadows.models[role].recording.leaves:
            if leaf.gradient is not None:
                watch[leaf.gradient].append(partial(found._note_size, leaf.gradient))
        for each in shadows.weights.pairs:
            if mark := mark_of_gradient(shadows, role, Both(each.reference, each.candidate)[role]):
                watch[mark].append(partial(found._keep, each, role, shadows.folds))
        for weight in (each for site in shadows.weights.sites.values() if site.regrouped for each in site.spare[role]):
            if mark := mark_of_gradient(shadows, role, weight):
                watch[mark].append(partial(found._note_moments, weight))
        return found

    def _note_size(self, mark: Mark, gradient: Tensor) -> None:
        self.sizes[mark] = measures.rms(measures.dense(gradient))

    def _keep(self, weights: CheckedWeights, role: Role, may_fold: bool, gradient: Tensor) -> None:
        gradient = measures.dense(gradient)
        self.of_pairs[weights] = Summary.of(
            weights.as_reference(gradient) if role is CANDIDATE else gradient, may_fold=may_fold
        )

    def _note_moments(self, weight: TapedWeight, gradient: Tensor) -> None:
        values = measures.real(measures.dense(gradient))
        cubes = math.fsum(float(part.pow(3).sum()) for (part,) in measures.pieces(values))
        self.moments[weight] = measures.norm(values), cubes


def mark_of_gradient(shadows: Shadows, role: Role, weight: TapedWeight) -> Mark | None:
    """Where a weight's whole gradient is on its tape, if it gets one."""
    leaf = shadows.graphs[role].leaf(weight)
    return None if leaf is None else leaf.gradient


def error_between(gradients: Both[Summary | None], least_rms: float) -> float:
    """The relative error of the candidate's. A missing one stands for zeros."""
    present = next((each for each in gradients if each is not None), None)
    if present is None:
        return 0.0
    expected, got = (
        present.values.new_zeros(present.values.shape) if each is None else each.values for each in gradients
    )
    least_rms = folding.rms_of_fold(present.shape, least_rms) if present.is_folded else least_rms
    return relative_error(got.reshape(expected.shape), expected, least_rms)
