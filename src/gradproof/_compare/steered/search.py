"""Settles which value answers to which point, and so which points are wrong.

Matching by value is enough for a right candidate. A fault upsets it in three ways, each with a repair that is kept
only if it makes the next points agree:

- A point has no counterpart, and took a value that merely looks like it. It is released.
- A point is so wrong that nothing looks like it, and all after it is lost. Its value is guessed from its place.
- A point is right, but the candidate changes the value further before it uses it. The later value is taken.
"""

import itertools
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from gradproof._compare.steered import limits, names
from gradproof._compare.steered.limits import Judgement
from gradproof._compare.steered.matching import Finder
from gradproof._compare.steered.sides import Match, Matches, Sides
from gradproof._numerics import layouts, measures
from gradproof._numerics.tolerances import is_half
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
        self.finder = Finder(sides, outputs)
        self._sides = sides
        self._outputs = outputs
        self._points = set(sides.points)
        self._trials = 0

    def settled(self) -> State:
        """The state that no repair improves."""
        state = self._rematched(State({}, self._sides.reference.values))
        tried: set[str] = set()
        while self._trials < _MOST_TRIALS:
            better = (
                self._with_names(state)
                or self._released(state, tried)
                or self._repaired(state, tried)
                or self._with_skipped_layers(state, tried)
            )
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
        """Those that read it, up to the first matched ones. One that only rearranges it follows any guess."""
        ends = {each for each in state.matches if not self._sides.only_moves(each)}
        later = (each for each in self._sides.reference.following([point], ends) if each in self._points)
        return [each for each in later if self._is_known(each, state) or not self._sides.only_moves(each)]

    def _is_known(self, point: str, state: State) -> bool:
        """Whether a point's value is beyond doubt: it is an output, or a rearrangement that has found its own."""
        is_matched_alone = (
            point in state.judgements and state.judgements[point].is_wrong and self._sides.only_moves(point)
        )
        return point in self._outputs or is_matched_alone

    # Names

    def _with_names(self, state: State) -> State | None:
        """Give each point that no value is near to the one that leaves the module of its name."""
        taken = {match.value for match in state.matches.values()}
        lost = {each for point in state.judgements for each in state.unmatched_before(point)}
        fresh = lost - state.named.keys() - state.pinned.keys()
        named = {
            point: match for point, match in self.finder.named.items() if point in fresh and match.value not in taken
        }
        return self._rematched(replace(state, named={**state.named, **named})) if named else None

    # Releasing

    def _released(self, state: State, tried: set[str]) -> State | None:
        """A wrong point is no counterpart if its readers do better without it. All are tried at once."""
        suspects: dict[str, list[str]] = {}
        for point in state.wrong:
            follows_one = any(point in each for each in suspects.values())
            is_new = point not in self._outputs and f"without {point}" not in tried and not state.pinned.get(point)
            if is_new and not follows_one:
                suspects[point] = self._readers(point, state)
        if not suspects:
            return None
        tried.update(f"without {point}" for point in suspects)
        self._trials += 1
        matches = {point: match for point, match in state.matches.items() if point not in suspects}
        values = self._sides.steer(self._sides.fed(matches))
        after = State(matches, values, limits.judge(self._sides, matches, values))
        cleared = {
            point: None
            for point, readers in suspects.items()
            if all(map(after.is_right, readers)) and self._are_nearer(readers, state, values)
        }
        return self._rematched(replace(state, pinned={**state.pinned, **cleared})) if cleared else state

    def _readers(self, point: str, state: State) -> list[str]:
        return [each for each in self._next_points(point, state) if each in state.judgements]

    def _are_nearer(self, readers: list[str], state: State, values: Mapping[str, Tensor]) -> bool:
        """Whether some matched points are clearly nearer to the candidate's values than they were."""
        if not set(readers) <= values.keys():
            return False
        after = (self._sides.error(self._sides.got(each, state.matches[each]), values[each]) for each in readers)
        return measures.total(after) < rules.NEARER * measures.total(state.judgements[each].error for each in readers)

    def _with_skipped_layers(self, state: State, tried: set[str]) -> State | None:
        """In a coarse format a layer may be far off, and yet move the next point by less than rounding does."""
        sides = self._sides
        if not (sides.is_quantised or is_half(measures.eps(sides.precision))):
            return None
        unmatched = {
            each for point in filter(state.is_right, state.judgements) for each in state.unmatched_before(point)
        }
        layers = [each for each in sides.points if each in unmatched and _is_plain_layer(sides, each)]
        for point in (each for each in layers[:_NEAR] if f"skipped {each}" not in tried and each not in state.pinned):
            tried.add(f"skipped {point}")
            readers = self._readers(point, state)
            for option in self._by_place(point, state):
                self._trials += 1
                if self._are_nearer(readers, state, sides.steer(sides.fed({**state.matches, point: option}), readers)):
                    return self._rematched(replace(state, pinned={**state.pinned, point: option}))
        return None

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
            yield each, [option for option in self._by_place(each, state) if self._is_moved(option, state)]
        for start in starts if may_move and not self._sides.only_moves(point) else ():
            if start in state.matches and start not in self._outputs and start not in state.pinned:
                yield start, self._later_forms(start, point, state)
        for each in near:
            yield each, self._by_place(each, state)
        if point not in self._outputs and not all(map(state.is_right, self._next_points(point, state))):
            yield point, self._by_place(point, state)

    def _is_moved(self, option: Match, state: State) -> bool:
        """Whether a value only has the elements of a matched one."""
        segment = self._sides.candidate.segment(option.value, {match.value for match in state.matches.values()})
        return all(node.does is Does.MOVES for node in segment.nodes if node.outputs[0] in self._sides.candidate.live)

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
        starts = [
            state.matches[each]
            for each in sides.reference.segment(point, state.matches).starts
            if each in state.matches
        ]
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
        """A port keeps to its layouts. So a value that fits a permutation of the right points is tried in no other."""
        wrong = set(state.wrong)
        usual = {match.layout.permutation for point, match in state.matches.items() if point not in wrong} - {None}

        def is_usual(option: Match) -> bool:
            is_as_it_is = option.layout.permutation is None and self._shape(option.value) == option.layout.shape
            return is_as_it_is or option.layout.permutation in usual

        fitting = {each.value for each in options if is_usual(each)}
        kept = [each for each in options if is_usual(each) or each.value not in fitting]
        order = self._sides.candidate.order
        return sorted(kept, key=lambda each: (order[each.value], each.layout.permutation not in usual))

    def _shape(self, value: str) -> tuple[int, ...]:
        return tuple(self._sides.candidate.tensor(value).shape)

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
        before = {each: self._distance(each, state, state.values) for each in witnesses}
        scores = {}
        for option in options if witnesses else ():
            self._trials += 1
            values = sides.steer(sides.fed({**state.matches, point: option}), witnesses)
            later = set(sides.candidate.following([option.value]))
            after = {each: self._distance(each, state, values, later, sides.got(point, option)) for each in witnesses}
            eps = measures.eps(sides.precision)
            borne_out = [
                after[each]
                for each in witnesses
                if rules.is_a_match(after[each], eps, sides.is_quantised)
                and after[each] < rules.IMPROVED * before[each]
            ]
            if borne_out and not sides.is_quantised:
                return option
            scores |= {option: min(borne_out)} if borne_out else {}
        return min(scores, key=scores.__getitem__, default=None)

    def _distance(
        self,
        point: str,
        state: State,
        values: Mapping[str, Tensor],
        among: Container[str] | None = None,
        fed: Tensor | None = None,
    ) -> float:
        """From the nearest value `among` some. One that only hands on what was `fed`, as a ReLU may, proves nothing."""
        if point not in values or not values[point].is_floating_point():
            return torch.inf
        if self._is_known(point, state):
            return self._sides.error(self._sides.got(point, state.matches[point]), values[point])
        distances = self.finder.distances(point, values[point]).items()
        nearest = next((each for match, each in distances if among is None or match.value in among), torch.inf)
        if fed is not None and fed.shape == values[point].shape:
            return nearest if nearest < rules.IMPROVED * self._sides.error(fed, values[point]) else torch.inf
        return nearest


def _is_plain_layer(sides: Sides, point: str) -> bool:
    """Whether it comes from a matrix and an input, and no norm that could be folded follows it."""
    stored = [sides.reference.stored[name] for name in sides.node(point).inputs if name in sides.reference.stored]
    has_matrix = any(each.is_floating_point() and each.ndim > 1 for each in stored)
    return has_matrix and point in sides.reference.live and not names.may_be_folded(sides, point)


def _mixes(op: str) -> bool:
    """Whether an operator of two activations contracts them, and so is no mere change to one of them."""
    return any(word in op.lower() for word in ("mm", "matmul", "dot_general", "einsum", "attention"))
