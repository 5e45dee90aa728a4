"""Which pairs of weights are the same weight, so that their values, gradients and updates must agree."""

from dataclasses import replace
from typing import NamedTuple

from gradproof._compare.alignment import (
    Alignment,
    Layout,
    TensorPair,
    WeightPair,
    nearest_layout,
    possible_layouts,
)
from gradproof._numerics.tolerances.comparison import ALIKE_WEIGHTS
from gradproof._run.distance import rough_distance
from gradproof._run.model import Weight
from gradproof._run.values import Value


class SortedWeights(NamedTuple):
    """The pairs of weights of one step, with the candidate's in the reference's layout.

    Attributes:
        tracked: Those that are surely the same weight.
        suspects: Those that are far apart, but may only follow another convention, such as a norm that stores its
            scale minus one. They are blamed only if their site's result is wrong.
    """

    tracked: list[WeightPair]
    suspects: list[WeightPair]


def sort_weights(alignment: Alignment) -> SortedWeights:
    """Each of the candidate's weights is in one pair at most."""
    found = SortedWeights([], [])
    for pair in _one_for_each_candidate(alignment.weights):
        if (tracked := _as_tracked(alignment, pair)) is not None:
            found.tracked.append(tracked)
        elif (suspect := _as_suspect(pair)) is not None:
            found.suspects.append(suspect)
    return found


def _one_for_each_candidate(pairs: list[WeightPair]) -> list[WeightPair]:
    """A weight that only the candidate ties has several counterparts."""
    chosen: dict[Weight, WeightPair] = {}
    for pair in sorted(pairs, key=lambda pair: not pair.by_name):
        chosen.setdefault(pair.candidate, pair)
    return [pair for pair in pairs if chosen[pair.candidate] is pair]


def _as_tracked(alignment: Alignment, pair: WeightPair) -> WeightPair | None:
    same_class = pair.home is None or alignment.same_class(pair.home)
    if pair.by_name and same_class:
        return pair
    nearest = nearest_layout(*pair.values)
    if nearest is None:
        return pair if pair.by_name and _spoils_its_site(pair) else None
    if not pair.by_name and _has_lookalike(alignment, pair):
        return None
    return _laid_out(pair, nearest[0])


def _as_suspect(pair: WeightPair) -> WeightPair | None:
    reference, candidate = pair.values
    if reference.whole and candidate.whole:
        return None if nearest_layout(reference, candidate) else pair
    # A sketch cannot be transposed, so here only the norms can tell.
    layouts = possible_layouts(reference.shape, candidate.shape)
    return _laid_out(pair, layouts[-1]) if layouts and reference.form[1:] == candidate.form[1:] else None


def _spoils_its_site(pair: WeightPair) -> bool:
    """Whether the site that reads a weight gets alike inputs and returns unlike outputs."""
    assert pair.home is not None
    return all(map(_is_alike, pair.home.inputs)) and not all(map(_is_alike, pair.home.outputs))


def _is_alike(tensor: TensorPair) -> bool:
    return rough_distance(*tensor.values) <= ALIKE_WEIGHTS


def _has_lookalike(alignment: Alignment, pair: WeightPair) -> bool:
    """Two biases of one site may both be zero, and then a pair that was guessed from values may be crossed."""
    beside = [] if pair.home is None else alignment.site_weights[pair.home].pairs
    if _last_name(pair.reference) == _last_name(pair.candidate):
        return False
    return any(other is not pair and nearest_layout(pair.reference.value, other.candidate.value) for other in beside)


def _last_name(weight: Weight) -> str:
    return weight.name.rpartition(".")[2]


def _laid_out(pair: WeightPair, layout: Layout) -> WeightPair:
    """The same pair, with all that is known of the candidate's weight in the reference's layout."""
    if layout is Layout.SAME:
        return pair
    weight, shape = pair.candidate, pair.reference.value.shape

    def undone(value: Value | None) -> Value | None:
        return None if value is None else layout.undone(value, shape)

    candidate = replace(
        weight,
        value=layout.undone(weight.value, shape),
        after=undone(weight.after),
        gradient=undone(weight.gradient),
        applied=undone(weight.applied),
    )
    return replace(pair, candidate=candidate)
