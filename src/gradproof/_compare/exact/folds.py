"""Which sites with other weights may be the halves of a fold. The search then tries if the second half is right."""

from itertools import pairwise

from gradproof._compare.alignment import CallPair
from gradproof._compare.exact import own_code
from gradproof._compare.exact.shadows import Shadows


def likely(shadows: Shadows, faulty: list[CallPair]) -> dict[CallPair, CallPair]:
    """For the first half of each likely fold, the second. `faulty` is in the order of execution."""
    sites = shadows.weights.sites
    following = {first: second for first, second in pairwise(faulty) if first.parent is second.parent}
    found: dict[CallPair, CallPair] = {}
    # A norm went into the layer before it. It is now the identity, or gone and so a part of the parent's own code.
    for first in filter(lambda pair: sites[pair].changed, faulty):
        for second in (following.get(first), first.parent):
            if second is not None and second in faulty and any(sites[second].spare):
                found.setdefault(first, second)
    # A norm's scale and shift went into the layer after it.
    for first, second in following.items():
        if (
            first not in found.values()
            and second not in found
            and _has_other_vectors(shadows, first)
            and sites[second].changed
        ):
            found.setdefault(first, second)
    return found


def broken_by(folds: dict[CallPair, CallPair], faulty: CallPair, position: int) -> CallPair | None:
    """The fold that a fault at some tape position disproves. A parent may end several, and then it is the last."""
    before = [first for first, second in folds.items() if second is faulty and own_code.end(first) <= position]
    return max(before, key=own_code.end, default=None)


def _has_other_vectors(shadows: Shadows, pair: CallPair) -> bool:
    site = shadows.weights.sites[pair]
    weights = [*site.unexplained, *(each.reference for each in site.changed)]
    return bool(weights) and all(len(weight.value.shape) <= 1 for weight in weights)
