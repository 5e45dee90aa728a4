"""Pairs the calls of two runs, one level of the tree at a time."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from gradproof._compare.alignment import CallPair, pair_tensors
from gradproof._compare.matching import by_name, by_order
from gradproof._compare.matching.by_weights import WeightIndex
from gradproof._compare.names import NameMap
from gradproof._compare.roles import CANDIDATE, REFERENCE, Both, Role, for_both, only_side
from gradproof._run.distance import distance, rough_distance
from gradproof._run.model import Call, Port, Run

_MOST_WEIGHTS = 0.6
"""Two calls that share this much of their weights are the same module."""

_RELATED_OUTPUTS = 0.4
"""Outputs within this `rough_distance` are too near for chance."""


@dataclass
class _Level:
    """The calls within one pair that still lack a counterpart."""

    pair: CallPair
    unmatched: Both[list[Call]]

    def take(self, matches: Iterable[Both[Call]], by_name: bool) -> None:
        """Make children of those matches whose calls are both still free and return something comparable."""
        free = {call for side in self.unmatched for call in side}
        for calls in matches:
            if not free.issuperset(calls):
                continue
            self.pair.uneven |= _rows_differ(calls)
            if _returns_alike(calls) or calls.reference.site == calls.candidate.site == "":
                free.difference_update(calls)
                self.pair.children.append(CallPair.of(calls, self.pair))
                self.pair.children[-1].by_name = by_name
            elif all(call.outputs for call in calls) and calls not in self.pair.misshapen:
                self.pair.misshapen.append(calls)
        self.unmatched = self.unmatched.map(lambda side: [call for call in side if call in free])

    def open(self, wrappers: set[Call]) -> None:
        """Put their children in the place of some calls, which thereby become the pair's own code."""
        self.unmatched = self.unmatched.map(
            lambda side: [inner for call in side for inner in (call.children if call in wrappers else [call])]
        )


class CallMatcher:
    """Tries the surest clue first: names, then weights, then order."""

    def __init__(self, runs: Both[Run], names: NameMap) -> None:
        self._runs, self._names = runs, names
        self._weights = WeightIndex(runs)

    def fill(self, top: CallPair) -> None:
        """Give a pair its children, and them theirs."""
        named = by_name.named_calls(self._runs, top, self._names)
        ordered_side = CANDIDATE if self._runs.candidate.ordered else REFERENCE
        order = {call: index for index, call in enumerate(top.calls[ordered_side].walk())}
        todo = [top]
        while todo:
            pair = todo.pop()
            self._match_children(_Level(pair, pair.calls.map(lambda call: list(call.children))), named)
            pair.children.sort(key=lambda child: order[child.calls[ordered_side]])
            todo += pair.children
        if not any(run.ordered for run in self._runs):
            by_order.guess_order(top, lambda tensor: distance(*tensor.values).relative)

    def _match_children(self, level: _Level, named: dict[Call, Call]) -> None:
        while all(level.unmatched):
            level.take([Both(call, named[call]) for call in level.unmatched.reference if call in named], by_name=True)
            level.take(by_name.by_local_name(level.pair, level.unmatched), by_name=True)
            wrappers = self._match_by_structure(level, named) if all(level.unmatched) else set()
            if not wrappers:
                return
            level.open(wrappers)

    def _match_by_structure(self, level: _Level, named: dict[Call, Call]) -> set[Call]:
        """Match by weights, and by order unless something should be opened first. Returns what to open next."""
        overlaps = self._weights.overlaps(level.unmatched)
        same_module = [calls for calls, share in overlaps if share >= _MOST_WEIGHTS and is_fed_alike(calls)]
        level.take(same_module, by_name=False)
        wrappers = self._weights.containers(level.unmatched) | _around_named(level.unmatched, named)
        if wrappers := {call for call in wrappers if call.children}:
            return wrappers
        if self._has_order(level.pair):
            shares, one_for_one = dict(overlaps), len(level.unmatched.reference) == len(level.unmatched.candidate)
            matches = by_order.in_order(level.unmatched, lambda c: self._score(c, shares.get(c, 0.0), one_for_one))
            level.take(matches, by_name=False)
        return _likely_wrappers(level.unmatched)

    def _has_order(self, pair: CallPair) -> bool:
        """Order says nothing where only some calls were recorded, or where other experts ran."""
        return all(run.complete for run in self._runs) and not pair.outside and not pair.uneven

    def _score(self, calls: Both[Call], shared_weights: float, one_for_one: bool) -> float:
        sizes = for_both(lambda role: self._weights.size(calls[role], role))
        if not (_returns_alike(calls) and is_fed_alike(calls)) or bool(sizes.reference) != bool(sizes.candidate):
            return 0.0
        if not shared_weights and all(self._weights.is_recognised(calls[role], role) for role in Role):
            return 0.0  # each has its counterpart elsewhere
        types = for_both(lambda role: self._runs[role].module(calls[role].path).type)
        clues = 2 * shared_weights + (types.reference == types.candidate) + (0 < sizes.reference == sizes.candidate)
        apart = rough_distance(*pair_tensors(calls.reference.outputs, calls.candidate.outputs)[0].values)
        return clues + 2 * (1 - apart) if clues or one_for_one or apart < _RELATED_OUTPUTS else 0.0


def is_fed_alike(calls: Both[Call]) -> bool:
    """Whether two calls take a tensor of one form, or take none."""
    ours, theirs = (_forms(call.inputs) for call in calls)
    return bool(ours & theirs) or not (ours or theirs)


def _returns_alike(calls: Both[Call]) -> bool:
    return bool(_forms(calls.reference.outputs) & _forms(calls.candidate.outputs))


def _forms(ports: Mapping[str, Port]) -> set[object]:
    return {port.value.form for port in ports.values()}


def _rows_differ(calls: Both[Call]) -> bool:
    ours, theirs = calls.reference.outputs, calls.candidate.outputs
    shapes = [(ours[name].value.shape, theirs[name].value.shape) for name in ours if name in theirs]
    return any(a != b and a[1:] == b[1:] for a, b in shapes)


def _likely_wrappers(unmatched: Both[list[Call]]) -> set[Call]:
    """The side with fewer calls has probably grouped them, as a `Sequential` does. So it is opened first."""
    with_children = unmatched.map(lambda side: {call for call in side if call.children})
    fewer = only_side(unmatched.map(lambda side: len(side) < max(map(len, unmatched))))
    if fewer is not None and with_children[fewer]:
        return with_children[fewer]
    return with_children.reference | with_children.candidate


def _around_named(unmatched: Both[list[Call]], named: dict[Call, Call]) -> set[Call]:
    """The calls that only one side has, around a call that the other side has at this level."""
    wanted = {named[call] for call in unmatched.reference if call in named}
    offered = set(unmatched.candidate)
    found = {call for call in unmatched.candidate if any(inner in wanted for inner in _inside(call))}
    return found | {call for call in unmatched.reference if any(named.get(inner) in offered for inner in _inside(call))}


def _inside(call: Call) -> Iterable[Call]:
    return (inner for child in call.children for inner in child.walk())
