"""One finding for each cause, at its first site, however many layers share it."""

import re
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import replace

from gradproof._compare import settings
from gradproof._compare.alignment import Alignment
from gradproof._compare.changed_weights import OtherWeights
from gradproof._compare.common_causes import OverwritesGradient
from gradproof._compare.discrepancy import Discrepancy

_MOST_KINDS_OF_WEIGHT = 6
"""If more kinds of weight are wrong in one way, then a whole checkpoint did not load, which is one cause."""


def merged(alignment: Alignment, found: Sequence[Discrepancy]) -> list[Discrepancy]:
    """The first of each group, with the names and the sites of all."""
    wholesale = _wholesale_changes(found)
    groups: dict[Hashable, list[Discrepancy]] = {}
    for each in found:
        key = _weights_key(each, wholesale) if isinstance(each.cause, OtherWeights) else _code_key(alignment, each)
        groups.setdefault(key, []).append(each)
    return [_as_one(group) for group in groups.values()]


def _as_one(group: list[Discrepancy]) -> Discrepancy:
    names = dict.fromkeys(name for each in group for name in each.names)
    sites = dict.fromkeys(each.site for each in group)
    return replace(group[0], names=tuple(names)).with_evidence(sites=list(sites))


def _kind_of_weight(each: Discrepancy) -> str:
    """The same weight of every layer."""
    return re.sub(r"\d+", "", each.names[0])


def _wholesale_changes(found: Sequence[Discrepancy]) -> set[Hashable]:
    kinds = {(each.cause.signature(), _kind_of_weight(each)) for each in found if isinstance(each.cause, OtherWeights)}
    counts = Counter(change for change, _ in kinds)
    return {change for change, count in counts.items() if count > _MOST_KINDS_OF_WEIGHT}


def _weights_key(each: Discrepancy, wholesale: set[Hashable]) -> Hashable:
    change = each.cause.signature()
    return change if change in wholesale else (change, _kind_of_weight(each))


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
