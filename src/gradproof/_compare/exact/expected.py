"""What the reference's shadow computes, which each pass of the candidate is held against."""

from dataclasses import dataclass
from functools import partial

from torch import Tensor

from gradproof._compare.alignment import TensorPair
from gradproof._compare.exact import gradient_flow
from gradproof._compare.exact.gradient_flow import Flow, GradInput
from gradproof._compare.exact.leaf_gradients import LeafGradients
from gradproof._compare.exact.shadows import Shadows, ShadowValues, keep, new_watch, watch_routing
from gradproof._compare.roles import REFERENCE, Both
from gradproof._numerics import folding, measures
from gradproof._run.scratch import ShelvedDict
from gradproof._shadow.calls import mark_of
from gradproof._shadow.tape import Mark


@dataclass(frozen=True)
class Expected:
    """The reference's tensors and gradients at every boundary.

    Attributes:
        folds: In the place of `values`, for what the sites send to large weights.
        sizes: The root mean square of each gradient among both.
    """

    values: ShelvedDict[Mark]
    folds: dict[Mark, Tensor]
    sizes: dict[Mark, float]
    leaves: LeafGradients

    @classmethod
    def of(cls, shadows: Shadows, tensors: list[TensorPair], flow: Flow, rerouted: set[Mark]) -> "Expected":
        """Replay the reference. `rerouted` gets the places where it would route otherwise than its real run."""
        watch, model = new_watch(), shadows.models.reference
        watch_routing(model.tape, rerouted, watch)
        whole, folded = (gradient_flow.reference_marks(flow, folded=each) for each in (False, True))
        marks = [*(mark_of(each.reference) for each in tensors), *(each.value for each in model.recording.outputs)]
        found = cls(keep(marks + whole, watch), {}, {}, LeafGradients.listening(shadows, REFERENCE, watch))
        for mark in {*whole, *folded}:
            watch[mark].append(partial(found._note_size, mark))
        for mark in set(folded):
            watch[mark].append(partial(found._fold, mark))
        shadows.replay(REFERENCE, watch, backward=True)
        return found

    def _note_size(self, mark: Mark, gradient: Tensor) -> None:
        self.sizes[mark] = measures.rms(measures.dense(gradient))

    def _fold(self, mark: Mark, gradient: Tensor) -> None:
        self.folds[mark] = folding.fold(gradient)

    def sums(self, gradient: GradInput, candidate: ShadowValues) -> Both[Tensor] | None:
        """Both sides of a gradient, from the candidate's parts."""
        if gradient.is_folded:
            return gradient.folded_sums(self.folds, candidate)
        return gradient.sums(self.values, candidate)

    def fetch(self, shadows: Shadows, gradients: list[GradInput]) -> None:
        """Add every element of some folded gradients to the `values`, in another pass."""
        watch = new_watch()
        keep((mark for each in gradients for mark in each.reference), watch, self.values)
        shadows.replay(REFERENCE, watch, backward=True)
