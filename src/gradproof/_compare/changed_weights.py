"""The discrepancy of weights that differ."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor

from gradproof._compare import settings, weight_changes
from gradproof._compare.alignment import Alignment, CallPair, Layout, WeightPair, nearest_layout, possible_layouts
from gradproof._compare.discrepancy import Cause, Describable, Discrepancy
from gradproof._compare.roles import Both
from gradproof._compare.weight_changes import Change, WeightChange
from gradproof._numerics.tolerances.comparison import FAR_LARGER
from gradproof._numerics.tolerances.drift import OTHER_TENSOR
from gradproof._report import Kind
from gradproof._run import evidence
from gradproof._run.distance import distance, rough_distance
from gradproof._run.rank_errors import ranks_at_fault


@dataclass(frozen=True)
class OtherWeights(Cause):
    """A weight differs by more than a cast. `change` says how."""

    kind = Kind.DIFFERENT_WEIGHTS
    says_it_all = True
    next_step = "Check the code that initialises, converts or loads it."
    name: str
    change: Describable

    def describe(self) -> str:
        return f"{self.name} {self.change.describe()}."

    def signature(self) -> Hashable:
        return self.change.change.label if isinstance(self.change, WeightChange) else None


@dataclass(frozen=True)
class OtherRotaryBase:
    """A hint that a buffer holds the frequencies of a rotary embedding, for another base on each side."""

    bases: Both[float]

    def describe(self) -> str:
        """The sentence."""
        ours, theirs = self.bases.map(lambda base: float(f"{base:.2g}"))
        return f"These are rotary frequencies for a rope_theta of about {theirs:.0f}, and the reference's {ours:.0f}."


def weights_at_fault(
    alignment: Alignment, site: CallPair, changed: Sequence[WeightPair], error: float
) -> list[WeightPair]:
    """The weights that may explain a site's `error`: those that a search found `changed`, but for one case.

    A square matrix that is equal when transposed may be a slip in loading, or else how another class stores it.
    """
    transposed = list(filter(_is_transposed_square, alignment.site_weights[site].pairs))
    if not transposed:
        return list(changed)
    # A slip would make the result another tensor altogether.
    if alignment.same_class(site) or (error > OTHER_TENSOR and not stores_transposed(alignment, site)):
        return list(dict.fromkeys([*changed, *transposed]))
    return [each for each in changed if each not in transposed]


def _is_transposed_square(weight: WeightPair) -> bool:
    reference, candidate = weight.values
    if reference.form != candidate.form or not (reference.whole and candidate.whole):
        return False
    return weight_changes.equal_layout(reference.tensor(), candidate.tensor()) is Layout.TRANSPOSED


def stores_transposed(alignment: Alignment, site: CallPair) -> bool:
    """Whether another site of the same two classes has a matrix that fits only when transposed."""

    def classes(pair: CallPair) -> Both[str]:
        return alignment.modules(pair).map(lambda module: module.type)

    alike = [each for each in alignment.weights if each.home is not None and classes(each.home) == classes(site)]
    return any(possible_layouts(*(value.shape for value in each.values)) == [Layout.TRANSPOSED] for each in alike)


def blame_weights(
    alignment: Alignment, weights: Sequence[WeightPair], site: CallPair | None, classify: bool = True
) -> Discrepancy:
    """One discrepancy for some weights, which describes one. To `classify` it, both must be whole."""
    first = _first_or_worst(weights)
    facts: dict[str, object] = {"tensor": first.name}
    comparable = first.reference.value.shape == first.candidate.value.shape
    change: Describable
    if comparable:
        change = distance(*first.values)
        facts |= {"error": change.relative, **evidence.worst_element(*first.values)}
    if first.candidate.value.non_finite > first.reference.value.non_finite:
        change = WeightChange(Change.NON_FINITE)
    if not comparable or (classify and all(value.whole for value in first.values)):
        change = weight_changes.classify(*first.values.map(lambda v: v.tensor()), _lookalikes(alignment, first))
        facts["cause"] = change.change.label
    return Discrepancy(
        cause=OtherWeights(first.name, change),
        phase="forward",
        pair=site,
        names=tuple(weight.name for weight in weights),
        source=None if site is None else alignment.modules(site).candidate.source,
        hints=_origin_of_buffer(alignment, first, site) if first.candidate.buffer else (),
        ranks=ranks_at_fault(*first.values),
        evidence=facts,
    )


def _first_or_worst(weights: Sequence[WeightPair]) -> WeightPair:
    """A slight change of the first must not hide a gross one of another."""

    def apart(each: WeightPair) -> float:
        return rough_distance(*each.values) if each.reference.value.form == each.candidate.value.form else 0.0

    worst = max(weights, key=apart)
    return worst if apart(worst) > FAR_LARGER * apart(weights[0]) > 0 else weights[0]


def _origin_of_buffer(alignment: Alignment, weight: WeightPair, site: CallPair | None) -> tuple[Describable, ...]:
    """A buffer is often computed from settings, and not loaded."""
    found: list[Describable] = [] if site is None else [*settings.hints(alignment, site)]
    ours, theirs = (weight_changes.rotary_base(value.tensor()) if value.whole else None for value in weight.values)
    if ours is not None and theirs is not None and f"{ours:.2g}" != f"{theirs:.2g}":
        found.append(OtherRotaryBase(Both(ours, theirs)))
    return tuple(found)


def _lookalikes(alignment: Alignment, pair: WeightPair) -> Iterator[tuple[str, Tensor]]:
    """The reference's other weights that the candidate's may have been loaded from."""
    got = pair.candidate.value
    for weight in alignment.runs.reference.weights:
        value = weight.value
        if weight.name != pair.reference.name and value.whole and nearest_layout(value, got) is not None:
            yield weight.name, value.tensor()
