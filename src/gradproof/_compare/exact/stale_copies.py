"""Trainable weights that the candidate never reads, because it computes with a copy that was made before the run.

A cast that was cached under `no_grad` is such a copy. It has the right values, so nothing else shows the fault.
"""

from dataclasses import dataclass

from torch import nn

from gradproof._compare import weight_changes
from gradproof._compare.alignment import CallPair, SiteWeights
from gradproof._compare.discrepancy import Cause, Discrepancy
from gradproof._compare.exact.forward import ForwardResult
from gradproof._compare.exact.models import TapedWeight, taped
from gradproof._compare.exact.shadows import Shadows
from gradproof._report import Kind


@dataclass(frozen=True)
class StaleCopy(Cause):
    """A weight gets no gradient, since a copy of it does its job."""

    kind = Kind.CUT_GRADIENT
    name: str

    def describe(self) -> str:
        return (
            f"The forward agrees, but {self.name} gets no gradient, and the reference's does. This site computes with "
            "a copy of it that is outside the graph, such as a cast that was cached under no_grad. Make the copy in "
            "each forward."
        )


def find(shadows: Shadows, forward: ForwardResult) -> list[Discrepancy]:
    """One for each site that is right without reading the weights which the reference trains there."""
    unread = _unread(shadows)
    # A fold leaves weights unread on purpose, and a site that is wrong may have left out a layer.
    otherwise = {outer for pair in forward.conventions for outer in [*pair.lineage(), *pair.walk()]}
    otherwise |= {fault.pair for fault in forward.faults}
    found = []
    for pair, site in shadows.alignment.site_weights.items():
        orphans = [] if pair in otherwise else _without_stand_in(site)
        twins = [_twin(weight, unread, pair) for weight in orphans if weight.gets_gradient]
        if names := tuple(dict.fromkeys(twin.name for twin in twins if twin is not None)):
            source = shadows.alignment.modules(pair).candidate.source
            found.append(Discrepancy(StaleCopy(names[0]), "backward", pair, names, source, error=1.0))
    return found


def _unread(shadows: Shadows) -> list[TapedWeight]:
    sites = shadows.alignment.site_weights.values()
    read = {weight for site in sites for weight in [*site.spare.candidate, *(each.candidate for each in site.pairs)]}
    weights = map(taped, shadows.models.candidate.run.weights)
    return [each for each in weights if each.trainable and each.kept_gradient is None and each not in read]


def _without_stand_in(site: SiteWeights) -> list[TapedWeight]:
    """The reference's weights whose job no parameter of the candidate does, whether frozen or fused."""
    copied = [each.reference for each in site.pairs if not _stands_in(taped(each.candidate), each.by_name)]
    is_fused = any(weight.trainable for weight in site.spare.candidate)
    return list(map(taped, copied if is_fused else copied + site.spare.reference))


def _stands_in(weight: TapedWeight, by_name: bool) -> bool:
    return weight.trainable or (by_name and isinstance(weight.tensor, nn.Parameter))


def _twin(weight: TapedWeight, unread: list[TapedWeight], pair: CallPair) -> TapedWeight | None:
    """The candidate's weight with the same values. Fresh norms are all alike, so it needs the name or the place too."""
    path = pair.candidate.path
    options = [each for each in unread if each.name == weight.name]
    options = options or [each for each in unread if not path or each.name.startswith(f"{path}.")]
    same_size = (each for each in options if each.value.count == weight.value.count)
    values = weight.value.tensor()
    return next((each for each in same_size if weight_changes.equal_layout(values, each.value.tensor())), None)
