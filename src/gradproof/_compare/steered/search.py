"""Settles which value answers to which point, and so which points are wrong.

Matching by value is enough for a right candidate. A fault upsets it in three ways, each with a repair that is kept
only if it makes the next points agree:

- A point has no counterpart, and took a value that merely looks like it. It is released.
- A point is so wrong that nothing looks like it, and all after it is lost. Its value is guessed from its place.
- A point is right, but the candidate changes the value further before it uses it. The later value is taken.
"""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from gradproof._compare.steered import limits
from gradproof._compare.steered.limits import Judgement
from gradproof._compare.steered.matching import Finder
from gradproof._compare.steered.sides import Match, Matches, Sides
from gradproof._numerics import layouts, measures
from gradproof._numerics.tolerances import shipped as rules
from gradproof._run.graph import Does

_MOST_ROUNDS = 6
_MOST_TRIALS = 150
"""Each trial runs the reference up to the point in question. What is lost after these is reported as not checked."""

_NEAR = 8
"""How many points before a wrong one are tried, how many values for each, and how many later points vouch for it."""

_MOST_MOVES = 4
"""Faults beyond the first few keep the site that their own point has."""


@dataclass(frozen=True)
class State:
    """Matches, and what the reference computes when it is steered by them.

    Attributes:
        pinned: The matches that a repair has proved, and None for a released point.
        named: Matches that the candidate's names suggest, for points that no value is near to.
    """

    matches: Matches
    values: Mapping[str, Tensor]
    judgements: Mapping[str, Judgement] = field(default_factory=dict)
    pinned: Mapping[str, Match | None] = field(default_factory=dict)
    named: Matches = field(default_factory=dict)

    @property
    def wrong(self) -> list[str]:
        """The points beyond their limits, in order."""
        return [point for point, each in self.judgements.items() if each.is_wrong]

    def is_right(self, point: str) -> bool:
        """Whether a point is matched and within its limit."""
        return point in self.judgements and not self.judgements[point].is_wrong

    def unmatched_before(self, point: str) -> list[str]:
        """The points that lead to a matched one and have no value, in order."""
        return [node.outputs[0] for node in self.judgements[point].segments.reference.nodes[:-1]]


class Search:
    """One search. `outputs` are the matches of the model's outputs, which are never in doubt."""

    def __init__(self, sides: Sides, outputs: Matches) -> None:
        self.finder = Finder(sides)
        self._sides = sides
        self._outputs = outputs
        self._points = set(sides.points)
        self._trials = 0

    def settled(self) -> State:
        """The state that no repair improves."""
        state = self._rematched(State({}, self._sides.reference.values))
        tried: set[str] = set()
        while state.wrong and self._trials < _MOST_TRIALS:
            better = self._with_names(state) or self._released(state, tried) or self._repaired(state, tried)
            if better is None:
                break
            state = better
        return state

    def _rematched(self, state: State) -> State:
        """Steering takes out the errors that have added up, so each round may match more points, and more surely."""
        for _ in range(_MOST_ROUNDS):
            found = {**state.named, **self.finder.match(state.values, state.matches), **state.pinned, **self._outputs}
            matches = {point: match for point, match in found.items() if match is not None}
            if matches == state.matches:
                break
            state = replace(state, matches=matches, values=self._sides.steer(self._sides.fed(matches)))
        return replace(state, judgements=limits.judge(self._sides, state.matches, state.values))

    def _next_points(self, point: str, state: State) -> list[str]:
        """Those that read it, up to the first matched ones. One that only rearranges it can vouch for nothing."""
        ends = {each for each in state.matches if not self._sides.only_moves(each)}
        later = (each for each in self._sides.reference.following([point], ends) if each in self._points)
        return [each for each in later if each in self._outputs or not self._sides.only_moves(each)]

    # Names

    def _with_names(self, state: State) -> State | None:
        """Give each lost point the value that leaves the module of its name."""
        sides, taken = self._sides, {match.value for match in state.matches.values()}
        lost = {each for point in state.wrong for each in state.unmatched_before(point)} & self._points
        leaving = _last_values(sides)
        named = {}
        for point in lost - state.named.keys() - state.pinned.keys():
            shape, node = tuple(sides.reference.values[point].shape), sides.node(point)
            value = leaving.get((sides.site(point), shape))
            if value is not None and value not in taken and node.child is None and not self._may_be_folded(point):
                named[point] = Match(value, layouts.Layout(shape))
        return self._rematched(replace(state, named={**state.named, **named})) if named else None

    def _may_be_folded(self, point: str) -> bool:
        """A layer keeps its name when the norm after it is folded into it."""
        readers = self._sides.reference.consumers.get(point, ())
        return any(name.endswith("running_var") for node in readers for name in node.inputs)

    # Releasing

    def _released(self, state: State, tried: set[str]) -> State | None:
        """A wrong point whose readers are wrong too may be no counterpart. All such are tried at once."""
        suspects: dict[str, list[str]] = {}
        for point in state.wrong:
            readers = [each for each in self._next_points(point, state) if each in state.judgements]
            follows_one = any(point in each for each in suspects.values())
            is_new = point not in self._outputs and f"without {point}" not in tried and not state.pinned.get(point)
            if is_new and not follows_one and not all(map(state.is_right, readers)):
                suspects[point] = readers
        if not suspects:
            return None
        tried.update(f"without {point}" for point in suspects)
        self._trials += 1
        matches = {point: match for point, match in state.matches.items() if point not in suspects}
        values = self._sides.steer(self._sides.fed(matches))
        after = State(matches, values, limits.judge(self._sides, matches, values))
        cleared = {point: None for point, readers in suspects.items() if self._is_cleared(readers, state, after)}
        return self._rematched(replace(state, pinned={**state.pinned, **cleared})) if cleared else state

    def _is_cleared(self, readers: list[str], before: State, after: State) -> bool:
        """The readers must have come nearer, and not merely have got a wider limit."""
        wrong = [each for each in readers if not before.is_right(each)]
        return all(map(after.is_right, readers)) and all(
            after.judgements[each].error < rules.IMPROVED * before.judgements[each].error for each in wrong
        )

    # Guessing

    def _repaired(self, state: State, tried: set[str]) -> State | None:
        """The first guess that is borne out, for the first wrong point that has one."""
        for rank, point in enumerate(state.wrong):
            for doubted, options in self._guesses(point, state, may_move=rank < _MOST_MOVES):
                if f"{doubted} for {point}" in tried or self._trials >= _MOST_TRIALS:
                    continue
                tried.add(f"{doubted} for {point}")
                if (best := self._best(doubted, options, state)) is not None:
                    return self._rematched(replace(state, pinned={**state.pinned, doubted: best}))
        return None

    def _guesses(self, point: str, state: State, may_move: bool) -> Iterator[tuple[str, list[Match]]]:
        """The points that may be to blame for a wrong one, in order, each with the values that it may have."""
        reference = self._sides.reference
        unmatched = [each for each in state.unmatched_before(point) if each in self._points]
        near = [each for each in unmatched if each in reference.live][:_NEAR]
        near += [each for each in unmatched if each not in reference.live][:_NEAR]
        starts = reference.segment(near[0] if near else point, state.matches).starts
        for each in filter(self._sides.only_moves, near[:1]):  # a flatten in another order looks like a later form
            yield each, self._by_place(each, state)
        for start in starts if may_move else ():
            if start in state.matches and start not in self._outputs and start not in state.pinned:
                yield start, self._later_forms(start, point, state)
        for each in near:
            yield each, self._by_place(each, state)
        if point not in self._outputs and not all(map(state.is_right, self._next_points(point, state))):
            yield point, self._by_place(point, state)

    def _later_forms(self, start: str, wrong: str, state: State) -> list[Match]:
        """What the candidate makes of a right value on the way to a wrong point, short of a layer or a quantiser."""
        graph, reached = self._sides.candidate, {state.matches[start].value}
        for node in state.judgements[wrong].segments.candidate.nodes:
            has_layer = any(name in graph.stored and graph.stored[name].squeeze().ndim > 1 for name in node.inputs)
            others = [name for name in node.inputs if name in graph.live and name not in reached]
            if not (has_layer or node.roundings or reached.isdisjoint(node.inputs) or (others and _mixes(node.op))):
                reached.update(node.outputs)
        options = [each for each in self.finder.options(start).matches if each.value in reached]
        return self._distinct(self._in_usual_layouts(options, state), [state.matches[start]])[: _NEAR // 2]

    def _by_place(self, point: str, state: State) -> list[Match]:
        """The values of its size that come soonest after those which it is computed from, and the nearest ones."""
        sides = self._sides
        starts = [state.matches[each] for each in sides.reference.segment(point, state.matches).starts if each in state.matches]
        options: dict[str, list[Match]] = {}
        for each in self._in_usual_layouts(self.finder.options(point).matches, state):
            options.setdefault(each.value, []).append(each)
        ends = {match.value for key, match in state.matches.items() if state.is_right(key) and key != point}
        later = sides.candidate.following([each.value for each in starts] or sides.candidate.inputs, ends)
        soonest = list(itertools.islice((each for name in later for each in options.get(name, ())), 4 * _NEAR))
        nearest = list(self.finder.distances(point, state.values[point]))[:2] if point in state.values else []
        taken = [match for key, match in state.matches.items() if key not in self._outputs and state.is_right(key)]
        if sides.only_moves(point):  # it may well have the elements of the point before it, in another order
            taken = []
        return list(dict.fromkeys(self._distinct(soonest, taken)[:_NEAR] + self._distinct(nearest, taken)))

    def _in_usual_layouts(self, options: list[Match], state: State) -> list[Match]:
        """A port keeps to its layouts, so only the permutations of right points are tried."""
        usual = {match.layout.permutation for point, match in state.matches.items() if state.is_right(point)}
        has_plain = {each.value for each in options if self._sides.candidate.tensor(each.value).shape == each.layout.shape}
        return [each for each in options if each.layout.permutation in usual | {None} or each.value not in has_plain]

    def _distinct(self, options: list[Match], taken: list[Match]) -> list[Match]:
        """Without those that have the elements of an earlier option, or of a taken one."""

        def key(match: Match) -> bytes:
            return layouts.samples(self._sides.candidate.tensor(match.value), match.layout).numpy().tobytes()

        shapes = {each.layout.shape for each in options}
        seen, found = {key(each) for each in taken if each.layout.shape in shapes}, []
        for option in options:
            if key(option) not in seen:
                seen.add(key(option))
                found.append(option)
        return found

    def _best(self, point: str, options: list[Match], state: State) -> Match | None:
        """The option that brings one of the next points nearest to a value of the candidate, if any is borne out."""
        sides = self._sides
        witnesses = [each for each in self._next_points(point, state) if not state.is_right(each)][:_NEAR]
        before = {each: self._distance(each, state.values) for each in witnesses}
        scores = {}
        for option in options if witnesses else ():
            self._trials += 1
            values = sides.steer(sides.fed({**state.matches, point: option}), witnesses)
            after = {each: self._distance(each, values) for each in witnesses}
            eps = measures.eps(sides.precision)
            borne_out = [
                after[each]
                for each in witnesses
                if rules.is_a_match(after[each], eps, sides.is_quantised) and after[each] < rules.IMPROVED * before[each]
            ]
            if borne_out and not sides.is_quantised:
                return option
            scores |= {option: min(borne_out)} if borne_out else {}
        return min(scores, key=scores.__getitem__, default=None)

    def _distance(self, point: str, values: Mapping[str, Tensor]) -> float:
        if point not in values:
            return torch.inf
        if point in self._outputs:
            return self._sides.error(self._sides.got(point, self._outputs[point]), values[point])
        return self.finder.nearest(point, values[point]) if values[point].is_floating_point() else torch.inf


def _mixes(op: str) -> bool:
    """Whether an operator of two activations contracts them, and so is no mere change to one of them."""
    return any(word in op.lower() for word in ("mm", "matmul", "dot_general", "einsum", "attention"))


def _last_values(sides: Sides) -> dict[tuple[str, tuple[int, ...]], str]:
    """By site and shape, the last value that the candidate computes in that module before it goes on to another."""
    graph, found = sides.candidate, {}
    for node in graph.nodes:
        site = sides.site_of(node)
        if site is None or node.child is not None or Does.DRAWS in node.does:
            continue
        for name in node.outputs:
            readers = graph.consumers.get(name, ())
            leaves = not readers or any(not _is_within(sides.site_of(each), site) for each in readers)
            if leaves and name in graph.values and graph.values[name].is_floating_point():
                found[site, tuple(graph.values[name].shape)] = name
    return found


def _is_within(inner: str | None, site: str) -> bool:
    return inner is not None and (inner == site or inner.startswith(f"{site}.") or not site)
