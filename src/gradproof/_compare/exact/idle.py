"""Differences that change nothing, such as those at padded positions which a later mask hides.

To tell, the candidate's values are put into the reference's shadow. If its results stay the same, they do not matter.
"""

from collections.abc import Hashable, Mapping
from functools import partial

from torch import Tensor

from gradproof._compare.alignment import CallPair, TensorPair
from gradproof._compare.exact.shadows import Shadows, ShadowValues, keep, new_watch
from gradproof._compare.roles import REFERENCE
from gradproof._numerics.masks import relative_error
from gradproof._numerics.tolerances.comparison import VISIBLE
from gradproof._shadow.calls import mark_of
from gradproof._shadow.replay import overwrite


def find(
    shadows: Shadows,
    wrong: Mapping[CallPair, list[TensorPair]],
    values: Mapping[TensorPair, Tensor],
    results: list[TensorPair],
    expected: ShadowValues,
) -> set[CallPair]:
    """The pairs whose `wrong` tensors do not reach the `results`. Those of one class share a pass."""
    by_class: dict[Hashable, list[CallPair]] = {}
    for pair in wrong:
        by_class.setdefault(shadows.alignment.modules(pair).candidate.type, []).append(pair)
    found = set()
    for pairs in by_class.values():
        changes = {tensor: values[tensor] for pair in pairs for tensor in wrong[pair]}
        if _changes_nothing(shadows, changes, results, expected):
            found.update(pairs)
    return found


def _changes_nothing(
    shadows: Shadows, changes: dict[TensorPair, Tensor], results: list[TensorPair], expected: ShadowValues
) -> bool:
    watch = new_watch()
    for tensor, value in changes.items():
        watch[mark_of(tensor.reference)].append(partial(overwrite, value=value))
    found = keep((mark_of(tensor.reference) for tensor in results), watch)
    shadows.replay(REFERENCE, watch, backward=False)
    return all(relative_error(value, expected[mark]) <= VISIBLE for mark, value in found.items())
