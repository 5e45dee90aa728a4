"""One finding for each cause, however many layers share it."""

import re
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

from gradproof._compare import settings
from gradproof._compare.alignment import Alignment
from gradproof._compare.changed_weights import OtherWeights
from gradproof._compare.common_causes import OverwritesGradient
from gradproof._compare.discrepancy import Discrepancy
from gradproof._compare.weight_changes import Change
from gradproof._numerics.tolerances.comparison import FAR_LARGER
from gradproof._report.words import amount

_MOST_KINDS_OF_WEIGHT = 6
"""If more kinds of weight are wrong in one way, then a whole checkpoint did not load, which is one cause."""

_NEVER_LOADED = Change.UNRELATED.label
_FEW_VALUES = 16
"""So few fresh values may look scaled, shifted or merely different by chance."""

_WORTH_MENTIONING = 2.0


@dataclass(frozen=True)
class AlsoAt:
    """A site of the same group that is off by another amount than the one which the finding describes."""

    site: str | None
    error: float
    is_worst: bool

    def describe(self) -> str:
        """The sentence."""
        where = f"{self.site or 'the root'}, with an error of {amount(self.error)}"
        return f"It is worst at {where}." if self.is_worst else f"It shows first at {where}."


@dataclass(frozen=True)
class WholeCheckpoint:
    """Many weights were never loaded."""

    count: int

    def describe(self) -> str:
        """The sentence."""
        return (
            f"In all, {self.count} weights differ in this way: check that the checkpoint is loaded, with strict=True."
        )


def merged(alignment: Alignment, found: Sequence[Discrepancy]) -> list[Discrepancy]:
    """One of each group, with the names and the sites of all."""
    weights = [each for each in found if isinstance(each.cause, OtherWeights)]
    wholesale = _wholesale_changes(alignment, weights)
    groups: dict[Hashable, list[Discrepancy]] = {}
    for each in found:
        is_weight = isinstance(each.cause, OtherWeights)
        key = _weights_key(alignment, each, wholesale) if is_weight else _code_key(alignment, each)
        groups.setdefault(key, []).append(each)
    return [_as_one(group, never_loaded=key == _NEVER_LOADED) for key, group in groups.items()]


def _as_one(group: list[Discrepancy], never_loaded: bool) -> Discrepancy:
    names = dict.fromkeys(name for each in group for name in each.names)
    sites = dict.fromkeys(each.site for each in group)
    if never_loaded:
        lead = next(each for each in group if each.cause.signature() == _NEVER_LOADED)
        lead = lead.with_hint(WholeCheckpoint(len(names))) if len(group) > 1 else lead
    else:
        lead = _first_or_worst(group)
    return replace(lead, names=tuple(names)).with_evidence(sites=list(sites))


def _first_or_worst(group: list[Discrepancy]) -> Discrepancy:
    """The first stands for the group, unless that would hide a far worse one."""
    first, worst = group[0], max(group, key=_size)
    if _size(worst) > FAR_LARGER * _size(first) > 0:
        return worst.with_hint(AlsoAt(first.site, _size(first), is_worst=False))
    if _size(worst) > _WORTH_MENTIONING * _size(first):
        return first.with_hint(AlsoAt(worst.site, _size(worst), is_worst=True))
    return first


def _size(each: Discrepancy) -> float:
    return each.error or float(each.evidence.get("error", 0.0))


def _kind_of_weight(each: Discrepancy) -> str:
    """The same weight of every layer."""
    return re.sub(r"\d+", "", each.names[0])


def _wholesale_changes(alignment: Alignment, found: Sequence[Discrepancy]) -> set[Hashable]:
    """The changes that have one cause wherever they show: those of many kinds of weight, or of nearly every site."""
    kinds = Counter(change for change, _ in {(each.cause.signature(), _kind_of_weight(each)) for each in found})
    sites = Counter(each.cause.signature() for each in found)
    with_weights = sum(bool(site.pairs) for site in alignment.site_weights.values())
    return {
        change
        for change, count in sites.items()
        if change == _NEVER_LOADED or kinds[change] > _MOST_KINDS_OF_WEIGHT or count > max(2, with_weights / 2)
    }


def _weights_key(alignment: Alignment, each: Discrepancy, wholesale: set[Hashable]) -> Hashable:
    change = each.cause.signature()
    if _NEVER_LOADED in wholesale and _may_be_fresh(alignment, each):
        return _NEVER_LOADED
    return change if change in wholesale else (change, _kind_of_weight(each))


def _may_be_fresh(alignment: Alignment, each: Discrepancy) -> bool:
    """Whether a difference has no pattern of its own, so that it belongs with weights that were never loaded."""
    sizes = [weight.candidate.value.count for weight in alignment.weights if weight.name in each.names]
    return each.cause.signature() == Change.OTHER.label or max(sizes, default=0) <= _FEW_VALUES


def _code_key(alignment: Alignment, each: Discrepancy) -> Hashable:
    """The same cause in the same code: the same classes, the same line and the same settings."""
    if each.pair is None or isinstance(each.cause, OverwritesGradient):
        return type(each.cause), each.source
    modules = alignment.modules(each.pair)
    key = type(each.cause), each.cause.signature(), each.phase, modules.map(lambda module: module.type)
    if each.phase == "backward":
        return key, each.source
    # For one of torch's own modules the line is only that of its caller, which says nothing of the fault.
    line = each.source if modules.candidate.source else None
    return key, line, repr(settings.changed_settings(alignment, each.pair))
