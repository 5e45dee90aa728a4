"""Pairs the call sites of two models: by name, by the user's map, and then by weights and structure."""

import functools
from collections import Counter
from collections.abc import Callable, Iterable

from torch import Tensor

from gradproof._compare.correspondence import calls_by_name
from gradproof._compare.names import NameMap
from gradproof._compare.pairs import Pair, distance, form, links
from gradproof._shadow.calls import Call

_MOST_ALIGNED = 250_000

Signature = tuple[int, int]
Match = tuple[Call, Call]


class Matcher:
    """Builds the tree of pairs.

    Attributes:
        by_structure: The pairs that no name led to.
        misshapen: Calls of one name that take alike tensors and return unlike ones, innermost first.
    """

    def __init__(self, reference: Call, candidate: Call, names: NameMap) -> None:
        self.by_structure: list[Match] = []
        self._roots = reference, candidate
        self._named = _by_name(reference, candidate, names)
        unlike = [(a, b) for a, b in self._named.items() if a.outputs and not _alike(a, b) and _fed_alike(a, b)]
        self.misshapen = sorted(unlike, key=lambda match: match[1].span.stop)
        self._weights: Callable[[Call], frozenset[Signature]] = functools.cache(self._unique_weights)
        self.root = Pair(reference, candidate, None)
        todo = [self.root]
        while todo:
            pair = todo.pop()
            matches = sorted(self._children(pair), key=lambda match: match[1].span.start)
            pair.children = [Pair(*match, pair) for match in matches]
            todo += pair.children

    def _children(self, pair: Pair) -> list[Match]:
        left, right = list(pair.reference.children), list(pair.candidate.children)
        found: list[Match] = []

        def take(matches: Iterable[Match], structural: bool = False) -> None:
            free = {*left, *right}
            for a, b in matches:
                if a in free and b in free and _alike(a, b):
                    free -= {a, b}
                    found.append((a, b))
                    self.by_structure += [(a, b)] * structural
            left[:], right[:] = ([call for call in side if call in free] for side in (left, right))

        def open_up(calls: set[Call]) -> None:
            left[:], right[:] = (
                [c for call in s for c in (call.children if call in calls else [call])] for s in (left, right)
            )

        while left and right:
            take((a, self._named[a]) for a in list(left) if a in self._named)
            take(_by_local_name(pair, left, right))
            if not (left and right):
                break
            overlaps = self._overlaps(left, right)
            take((match for match, share in overlaps if share >= 0.6 and _fed_alike(*match)), structural=True)
            wrappers = self._wrappers(left, right)
            if not wrappers:
                take(_align(left, right, dict(overlaps)), structural=True)
                wrappers = {call for call in left + right if call.children}
            if not wrappers:
                break
            open_up(wrappers)
        return found

    def _overlaps(self, left: list[Call], right: list[Call]) -> list[tuple[Match, float]]:
        """Calls that hold some of the same weights, the most alike first."""
        holders: dict[Signature, list[Call]] = {}
        for b in right:
            for signature in self._weights(b):
                holders.setdefault(signature, []).append(b)
        shares = {
            (a, b): len(self._weights(a) & self._weights(b)) / len(self._weights(a) | self._weights(b))
            for a in left
            for signature in sorted(self._weights(a))
            for b in holders.get(signature, ())
        }
        return sorted(shares.items(), key=lambda item: -item[1])

    def _wrappers(self, left: list[Call], right: list[Call]) -> set[Call]:
        """Calls that only one side has, around calls that both have."""
        counts = Counter(call for match, _ in self._overlaps(left, right) for call in match)
        found = {call for call, count in counts.items() if count > 1 and len(self._weights(call)) > 1}
        targets, others = {self._named[a] for a in left if a in self._named}, set(right)
        found |= {b for b in right if any(inner in targets for inner in b.walk() if inner is not b)}
        found |= {a for a in left if any(self._named.get(inner) in others for inner in a.walk() if inner is not a)}
        return {call for call in found if call.children}

    @functools.cached_property
    def _signatures(self) -> dict[Tensor, Signature]:
        """For each weight, figures that survive a cast and a transpose, where they tell it from all the others."""
        found: dict[Tensor, Signature] = {}
        for root in self._roots:
            weights = {p for call in root.walk() if call.module is not None for p in call.module.parameters()}
            signatures = {p: (p.numel(), int((p.detach().real > 0).sum())) for p in weights}
            counts = Counter(signatures.values())
            found |= {p: s for p, s in signatures.items() if counts[s] == 1 and 0 < s[1] < s[0] and s[0] >= 64}
        return found

    def _unique_weights(self, call: Call) -> frozenset[Signature]:
        weights = () if call.module is None else call.module.parameters()
        return frozenset(self._signatures[p] for p in weights if p in self._signatures)


def _by_name(reference: Call, candidate: Call, names: NameMap) -> dict[Call, Call]:
    def targets(path: str) -> list[str]:
        return [*(target for _, target in names.targets(path)), path]

    result: dict[Call, Call] = {}
    inner = list(reference.walk())[1:], list(candidate.walk())[1:]
    for mine, theirs, mapped in calls_by_name(*inner, names, targets):
        if mapped or not _renumbered(mine[0], theirs[0]):
            result.update(zip(mine, theirs, strict=True))
    shifted = {a for a, b in result.items() if a.parent in result and result[a.parent] is not b.parent}
    for call in inner[0]:  # within a layer whose number means another layer, names mean nothing
        if call not in result and call.path.rpartition(".")[2].isdigit():
            shifted |= {each for each in call.walk() if each in result and result[each].path == each.path}
    return {a: b for a, b in result.items() if a not in shifted or a.path != b.path}


def _renumbered(a: Call, b: Call) -> bool:
    """A number in a `Sequential` means another layer once one has been added or taken out."""
    if not a.path.rpartition(".")[2].isdigit() or a.parent is None or b.parent is None:
        return False
    if len(a.parent.children) == len(b.parent.children):
        return False
    prefixes = [call.path.rpartition(".")[0] for call in (a, b)]
    rows = [
        [c for c in p.children if c.path.rpartition(".")[0] == x]
        for p, x in zip((a.parent, b.parent), prefixes, strict=True)
    ]
    return len(rows[0]) != len(rows[1]) and len({call.type for call in rows[0] + rows[1]}) > 1


def _by_local_name(pair: Pair, left: list[Call], right: list[Call]) -> list[Match]:
    """Children that have the same name within parents of different names."""
    if pair.reference.path == pair.candidate.path:
        return []
    theirs = {b.site.removeprefix(pair.candidate.path): b for b in right}
    matches = [(a, theirs.get(a.site.removeprefix(pair.reference.path))) for a in left]
    return [(a, b) for a, b in matches if b is not None and not a.path[-1].isdigit()]


def _alike(a: Call, b: Call) -> bool:
    return bool({form(port) for port in a.outputs.values()} & {form(port) for port in b.outputs.values()})


def _fed_alike(a: Call, b: Call) -> bool:
    mine, theirs = ({form(port) for port in call.inputs.values()} for call in (a, b))
    return bool(mine & theirs) or not (mine or theirs)


def _size(call: Call) -> int:
    return 0 if call.module is None else sum(p.numel() for p in call.module.parameters())


def _align(left: list[Call], right: list[Call], overlaps: dict[Match, float]) -> list[Match]:
    """The best matching that keeps the order of the calls."""
    sizes = {call: _size(call) for call in left + right}

    def score(a: Call, b: Call) -> float:
        if not (_alike(a, b) and _fed_alike(a, b)) or bool(sizes[a]) != bool(sizes[b]):
            return 0.0
        link = links(a.outputs, b.outputs)[0]
        near = 1 - distance(link.reference, link.candidate)
        clues = 2 * overlaps.get((a, b), 0.0) + (a.type == b.type) + (0 < sizes[a] == sizes[b])
        return clues + 2 * near if clues or near > 0.6 or len(left) == len(right) else 0.0

    if len(left) * len(right) > _MOST_ALIGNED:
        return [(a, b) for a, b in zip(left, right, strict=False) if len(left) == len(right) and score(a, b)]
    best = [[0.0] * (len(right) + 1) for _ in range(len(left) + 1)]
    for i in reversed(range(len(left))):
        for j in reversed(range(len(right))):
            best[i][j] = max(best[i + 1][j], best[i][j + 1], score(left[i], right[j]) + best[i + 1][j + 1])
    found, i, j = [], 0, 0
    while i < len(left) and j < len(right):
        gain = score(left[i], right[j])
        if gain and best[i][j] == gain + best[i + 1][j + 1]:
            found.append((left[i], right[j]))
            i, j = i + 1, j + 1
        elif best[i][j] == best[i + 1][j]:
            i += 1
        else:
            j += 1
    return found
