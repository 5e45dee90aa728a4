"""Makes both shadows start from the same numbers, wherever their weights differ only by a cast."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from gradproof._compare import matching, weight_changes
from gradproof._compare.alignment import Alignment, CallPair, Layout, SiteWeights, WeightPair
from gradproof._compare.exact import own_code
from gradproof._compare.exact.models import RecordedModel, TapedWeight, taped
from gradproof._compare.roles import CANDIDATE, REFERENCE, Both, Role, for_both
from gradproof._numerics import measures
from gradproof._numerics.tolerances.comparison import VISIBLE
from gradproof._run.model import Weight
from gradproof._shadow.calls import mark_of
from gradproof._shadow.tape import Buffer, Ref


class Edit(NamedTuple):
    """A weight on the tape, and either values to replace it with or a dtype to round it to."""

    ref: Ref
    change: Tensor | torch.dtype


@dataclass(frozen=True, eq=False)
class CheckedWeights:
    """A pair of weights whose values have been compared. `layout` is the one in which they are equal, if any.

    A `symmetric` matrix, such as a zero one, is equal in both layouts, and its gradients tell which is meant.
    """

    pair: WeightPair
    layout: Layout | None
    symmetric: bool = False

    @property
    def reference(self) -> TapedWeight:
        """The reference's weight."""
        return taped(self.pair.reference)

    @property
    def candidate(self) -> TapedWeight:
        """The candidate's weight."""
        return taped(self.pair.candidate)

    @property
    def differs(self) -> bool:
        """A square matrix that is equal only when transposed may be a convention or a slip, and so counts too."""
        same_shape = self.reference.value.shape == self.candidate.value.shape
        return self.layout is None or (same_shape and self.layout is not Layout.SAME and not self.symmetric)

    @property
    def is_float(self) -> bool:
        """Whether both are real floating-point tensors."""
        return all(value.dtype.is_floating_point for value in self.pair.values)

    @property
    def coarser_dtype(self) -> torch.dtype:
        """Of two floating-point weights."""
        return measures.coarsest(value.dtype for value in self.pair.values)

    def as_reference(self, tensor: Tensor) -> Tensor:
        """A tensor that is laid out like the candidate's weight, such as its gradient, in the reference's layout."""
        return tensor if self.layout is None else self.layout.undo(tensor, self.reference.value.shape)

    def with_itself(self) -> "CheckedWeights":
        """The reference's weight on both sides."""
        return CheckedWeights(WeightPair(self.reference, self.reference), Layout.SAME)


class CheckedSite(NamedTuple):
    """The weights that one pair's own code reads.

    Attributes:
        spare: Those without a counterpart, on each side.
        regrouped: The spare weights hold the same numbers, as when three projections are fused into one.
    """

    pairs: list[CheckedWeights]
    spare: Both[list[TapedWeight]]
    regrouped: bool

    @property
    def changed(self) -> list[WeightPair]:
        """The pairs that differ."""
        return [each.pair for each in self.pairs if each.differs]

    @property
    def unexplained(self) -> list[TapedWeight]:
        """The spare weights, unless they are only regrouped."""
        return [] if self.regrouped else self.spare.reference + self.spare.candidate


@dataclass(frozen=True)
class SharedWeights:
    """All weights and arguments of a comparison.

    Attributes:
        pairs: Every pair that the run touched, the arguments first.
        edits: What each shadow must do to its weights first.
    """

    pairs: list[CheckedWeights]
    sites: dict[CallPair, CheckedSite]
    edits: Both[list[Edit]]

    def finer(self) -> list[Edit]:
        """Edits that give the reference the candidate's weights where those have more digits."""
        return [
            Edit(_ref(each.reference), each.as_reference(each.candidate.value.tensor()))
            for each in self.pairs
            if each.is_float and not each.differs and each.candidate.value.eps < each.reference.value.eps
        ]


class WeightsRead:
    """Tells the matcher which weights each site's own code reads."""

    def __init__(self, models: Both[RecordedModel]) -> None:
        self._models = models
        self._in_buffer = models.map(lambda model: _by_buffer(map(taped, model.run.weights)))

    def __call__(self, pair: CallPair, role: Role) -> list[Weight]:
        ops = self._models[role].tape.ops(own_code.positions(pair, role))
        reads = [ref for op in ops for ref in op.reads] + [mark_of(out.ports[role]).ref for out in pair.outputs]
        found = (w for read in reads for w in self._in_buffer[role].get(read.buffer, ()) if _starts_in(read, _ref(w)))
        return list(dict.fromkeys(found))


def share(models: Both[RecordedModel], alignment: Alignment) -> SharedWeights:
    """Compare the values of the paired weights, and find the edits that make casts vanish."""
    matches, spare_arguments = matching.pair_up(models.map(lambda model: model.arguments), {})
    arguments = [_checked(WeightPair(*both)) for both in matches]
    checked = {
        pair: _by_gradients(_checked(pair), alignment)
        for pair in alignment.weights
        if all(taped(w).ref for w in pair.weights)
    }
    within_sites = {pair for site in alignment.site_weights.values() for pair in site.pairs}
    # One model may read a weight in another site, as when it casts it further out. That counts only if they are equal.
    across_sites = [each for pair, each in checked.items() if pair not in within_sites and each.layout is Layout.SAME]
    placed = {weight for each in across_sites for weight in each.pair.weights}

    sites = {pair: _checked_site(site, checked, placed) for pair, site in alignment.site_weights.items()}
    spares: list[Both[Sequence[Weight]]] = [spare_arguments, *(site.spare for site in sites.values())]
    pairs = arguments + [each for pair, each in checked.items() if pair in within_sites] + across_sites
    return SharedWeights(pairs, sites, for_both(lambda role: _edits(pairs, spares, role)))


def _checked_site(site: SiteWeights, checked: dict[WeightPair, CheckedWeights], placed: set[Weight]) -> CheckedSite:
    """`placed` are the weights whose counterparts were found in other sites."""
    spare = site.spare.map(lambda weights: [taped(weight) for weight in weights if weight not in placed])
    return CheckedSite([checked[each] for each in site.pairs], spare, _hold_same_numbers(spare))


def _checked(pair: WeightPair) -> CheckedWeights:
    return CheckedWeights(pair, weight_changes.equal_layout(*pair.values.map(lambda value: value.tensor())))


def _by_gradients(each: CheckedWeights, alignment: Alignment) -> CheckedWeights:
    """Another class may store a square matrix transposed, which the values of a symmetric one cannot show."""
    ours, theirs, home = each.reference.kept_gradient, each.candidate.kept_gradient, each.pair.home
    if each.layout is not Layout.SAME or ours is None or theirs is None or home is None or alignment.same_class(home):
        return each
    values = each.candidate.value.tensor()
    if values.ndim < 2 or not torch.equal(values, values.mT):
        return each
    right = measures.wide(ours.tensor())
    if weight_changes.is_nearer_transposed(right, measures.wide(theirs.tensor()).to(right)):
        return CheckedWeights(each.pair, Layout.TRANSPOSED, symmetric=True)
    return each


def _edits(pairs: list[CheckedWeights], spares: Sequence[Both[Sequence[Weight]]], role: Role) -> list[Edit]:
    """Round the finer side of everything. Weights without a counterpart follow the coarsest of their site."""
    found = []
    for spare in spares:
        if (dtype := _common_dtype(spare)) is not None:
            found += [Edit(_ref(w), dtype) for w in _floats(spare[role]) if w.value.dtype != dtype]
    for each in pairs:
        if all(value.is_float for value in each.pair.values):
            found += _pair_edits(each, role)
    return found


def _pair_edits(each: CheckedWeights, role: Role) -> Iterator[Edit]:
    dtype, weight = each.coarser_dtype, each.pair.weights[role]
    if role is CANDIDATE and each.layout is Layout.SAME:
        ours, theirs = each.reference.value.tensor(), each.candidate.value.tensor()
        pieces = measures.pieces(ours, theirs.to(ours.device))
        if not all(torch.equal(a.to(dtype), b.to(dtype)) for a, b in pieces):  # a rare one was rounded the other way
            yield Edit(_ref(weight), ours.to(dtype))
            return
    if weight.value.dtype != dtype:
        yield Edit(_ref(weight), dtype)


def _floats(weights: Iterable[Weight]) -> list[Weight]:
    return [weight for weight in weights if weight.value.dtype.is_floating_point]


def _common_dtype(spare: Both[Sequence[Weight]]) -> torch.dtype | None:
    """The coarsest dtype among spare weights, if both sides have some."""
    floats = spare.map(_floats)
    return measures.coarsest(w.value.dtype for w in floats[REFERENCE] + floats[CANDIDATE]) if all(floats) else None


def _hold_same_numbers(spare: Both[Sequence[Weight]]) -> bool:
    dtype = _common_dtype(spare)
    if dtype is None:
        return False
    norms = [measures.total(measures.norm(w.value.tensor().to(dtype).double()) for w in _floats(s)) for s in spare]
    return math.isclose(*norms, rel_tol=VISIBLE)


def _ref(weight: Weight) -> Ref:
    ref = taped(weight).ref
    assert ref is not None
    return ref


def _by_buffer(weights: Iterable[TapedWeight]) -> dict[Buffer, list[Weight]]:
    found: dict[Buffer, list[Weight]] = {}
    for weight in weights:
        if weight.ref is not None:
            found.setdefault(weight.ref.buffer, []).append(weight)
    return found


def _starts_in(read: Ref, weight: Ref) -> bool:
    """Several weights may lie in one flat buffer."""
    last = sum((size - 1) * stride for size, stride in zip(weight.shape, weight.stride, strict=True))
    return weight.offset <= read.offset <= weight.offset + last
