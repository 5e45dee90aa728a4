"""Pairs what names and weights have left, by the best matching that keeps the order of the calls."""

from collections.abc import Callable

from gradproof._compare.alignment import CallPair, TensorPair
from gradproof._compare.roles import Both
from gradproof._run import sites
from gradproof._run.model import Call

_MOST_CELLS = 250_000
"""The table of scores is quadratic. Beyond this size, calls are paired only one for one."""

Score = Callable[[Both[Call]], float]
"""How well two calls fit. 0 rules them out."""


def in_order(calls: Both[list[Call]], score: Score) -> list[Both[Call]]:
    """The pairs with the highest total score among those that do not cross, as in a longest common subsequence."""
    left, right = calls
    if len(left) * len(right) > _MOST_CELLS:
        pairs = map(Both, left, right) if len(left) == len(right) else ()
        return [pair for pair in pairs if score(pair)]
    scores = [[score(Both(a, b)) for b in right] for a in left]
    best = _best_totals(scores, len(left), len(right))
    found, i, j = [], 0, 0
    while i < len(left) and j < len(right):
        if scores[i][j] and best[i][j] == scores[i][j] + best[i + 1][j + 1]:
            found.append(Both(left[i], right[j]))
            i, j = i + 1, j + 1
        elif best[i][j] == best[i + 1][j]:
            i += 1
        else:
            j += 1
    return found


def _best_totals(scores: list[list[float]], rows: int, columns: int) -> list[list[float]]:
    """`best[i][j]` is the highest total for the calls from `i` and from `j` on."""
    best = [[0.0] * (columns + 1) for _ in range(rows + 1)]
    for i in reversed(range(rows)):
        for j in reversed(range(columns)):
            best[i][j] = max(best[i + 1][j], best[i][j + 1], scores[i][j] + best[i + 1][j + 1])
    return best


def guess_order(top: CallPair, error: Callable[[TensorPair], float]) -> None:
    """For two dumps that have no order: what agrees comes first, since a difference spreads from where it begins."""

    def place(pair: CallPair) -> tuple[float, list[object]]:
        least = min((error(tensor) for inner in pair.walk() for tensor in inner.outputs), default=0.0)
        if pair.children:  # if all of it differs, then probably its input does
            least *= 2
        return max(map(error, pair.inputs), default=least), sites.natural(pair.site)

    for pair in list(top.walk()):
        pair.children.sort(key=place)
