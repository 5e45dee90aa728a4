"""Settles which value answers to which point, and so which points are wrong.

Matching by value is enough for most right candidates. A fault upsets it in three ways, each with a repair that is kept
only if it makes the next points agree:

- A point has no counterpart, and took a value that merely looks like it. It is released.
- A point is so wrong that nothing looks like it, and all after it is lost. Its value is guessed from its place.
- A point is right, but the candidate changes the value further before it uses it. The later value is taken.
"""

import math
from collections.abc import Container, Iterator, Mapping
from dataclasses import replace

from torch import Tensor

from gradproof._compare.steered import limits, names
from gradproof._compare.steered.guesses import Guesses
from gradproof._compare.steered.matching import Finder
from gradproof._compare.steered.sides import Match, Matches, Sides
from gradproof._compare.steered.state import State
from gradproof._numerics import measures
from gradproof._numerics.tolerances import shipped as rules

_MOST_ROUNDS = 6
_MOST_TRIALS = 150
"""Each trial runs the reference up to the point in question. What is lost after these is reported as not checked."""

_NEAR = 8
"""How many points before a wrong one are doubted, and how many later points may vouch for a guess."""

_MOST_MOVES = 4
"""Faults beyond the first few keep the site that their own point has."""


class Search:
    """One search. `outputs` are the matches of the model's outputs, which are never in doubt."""

    def __init__(self, sides: Sides, outputs: Matches) -> None:
        self.finder = Finder(sides, outputs)
        self._sides = sides
        self._outputs = outputs
        self._points = set(sides.points)
        self._trials = 0
        self._tried_without: set[str] = set()
        self._tried_for: set[tuple[str, str | None]] = set()  # a doubted point, and the wrong one that it may explain

    def settled(self) -> State:
        """The state that no repair improves."""
        state = self._rematched(State({}, self._sides.reference.values))
        repairs = (self._with_names, self._released, self._guessed, self._with_skipped_layers)
        while self._trials < _MOST_TRIALS:
            better = next(filter(None, (repair(state) for repair in repairs)), None)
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

    def _pinned(self, state: State, matches: Mapping[str, Match | None]) -> State:
        return self._rematched(replace(state, pinned={**state.pinned, **matches}))

    def _trial(self, matches: Matches, wanted: list[str] | None = None) -> dict[str, Tensor]:
        self._trials += 1
        return self._sides.steer(self._sides.fed(matches), wanted)

    # The repairs

    def _with_names(self, state: State) -> State | None:
        """Give each point that no value is near to the one that leaves the module of its name."""
        unmatched = {each for point in state.judgements for each in state.unmatched_before(point)}
        fresh = (unmatched & self.finder.named.keys()) - state.named.keys() - state.pinned.keys()
        named = {point: self.finder.named[point] for point in fresh if self._is_free(point, state)}
        return self._rematched(replace(state, named={**state.named, **named})) if named else None

    def _is_free(self, point: str, state: State) -> bool:
        """Whether the value of its name has no other point, but for one that it is computed from within its module.

        That is so when the candidate lacks the rest of the module, such as an adapter.
        """
        sides, value = self._sides, self.finder.named[point].value
        owners = [key for key, match in state.matches.items() if match.value == value]
        starts = sides.reference.segment(point, state.matches).starts if owners else []
        inner = [
            each
            for each in starts
            if each in sides.reference.producers and sides.site(each).startswith(f"{sides.site(point)}.")
        ]
        return set(owners) <= set(inner)

    def _released(self, state: State) -> State | None:
        """A wrong point is no counterpart if its readers do better without it. All are tried at once."""
        suspects: dict[str, list[str]] = {}
        for point in state.wrong:
            is_settled = point in self._outputs or point in self._tried_without or point in state.pinned
            if not is_settled and not any(point in readers for readers in suspects.values()):
                suspects[point] = self._readers(point, state)
        if not suspects:
            return None
        self._tried_without.update(suspects)
        matches = {point: match for point, match in state.matches.items() if point not in suspects}
        values = self._trial(matches)
        after = State(matches, values, limits.judge(self._sides, matches, values))
        cleared = [
            point
            for point, readers in suspects.items()
            if all(map(after.is_right, readers)) and self._are_nearer(readers, state, values)
        ]
        return self._pinned(state, dict.fromkeys(cleared)) if cleared else state

    def _guessed(self, state: State) -> State | None:
        """The first guess that is borne out, for the first wrong point that has one."""
        for rank, point in enumerate(state.wrong):
            for doubted, options in self._doubted(point, state, may_move=rank < _MOST_MOVES):
                if (doubted, point) in self._tried_for or self._trials >= _MOST_TRIALS or not options:
                    continue
                self._tried_for.add((doubted, point))
                if (best := self._best(doubted, options, state)) is not None:
                    return self._pinned(state, {doubted: best})
        return None

    def _with_skipped_layers(self, state: State) -> State | None:
        """In a coarse format a layer may be far off, and yet move the next point by less than rounding does."""
        if not self._sides.is_coarse:
            return None
        right = filter(state.is_right, state.judgements)
        unmatched = {each for point in right for each in state.unmatched_before(point)} - state.pinned.keys()
        layers = [each for each in self._sides.points if each in unmatched and _is_plain_layer(self._sides, each)]
        for point in (each for each in layers[:_NEAR] if (each, None) not in self._tried_for):
            self._tried_for.add((point, None))
            readers = self._readers(point, state)
            guesses = Guesses(self._sides, self.finder, state)
            for option in guesses.unchanged(point) + guesses.by_place(point):
                if self._are_nearer(readers, state, self._trial({**state.matches, point: option}, readers)):
                    return self._pinned(state, {point: option})
        return None

    def _doubted(self, wrong: str, state: State, may_move: bool) -> Iterator[tuple[str, list[Match]]]:
        """The points that may be to blame for a wrong one, in order, each with the values that it may have."""
        sides, guesses = self._sides, Guesses(self._sides, self.finder, state)
        unmatched = [each for each in state.unmatched_before(wrong) if each in self._points]
        near = [each for each in unmatched if each in sides.reference.live][:_NEAR]
        near += [each for each in unmatched if each not in sides.reference.live][:_NEAR]
        first = near[0] if near else wrong
        if near and sides.only_moves(first):  # a flatten in another order would pass for a later form
            yield first, guesses.rearranged(first)
        if may_move and not sides.only_moves(wrong):
            starts = set(sides.reference.segment(first, state.matches).starts) & state.matches.keys()
            for start in sides.reference.in_order(starts - self._outputs.keys() - state.pinned.keys()):
                yield start, guesses.later_forms(start, wrong)
        for point in near:
            options = guesses.unchanged(point) + guesses.by_place(point)
            yield point, options + (guesses.last_before(point, wrong) if point == unmatched[-1] else [])
        if wrong not in self._outputs and not all(map(state.is_right, self._next_points(wrong, state))):
            yield wrong, guesses.unchanged(wrong) + guesses.by_place(wrong)

    # What vouches for a repair

    def _next_points(self, point: str, state: State) -> list[str]:
        """Those that read it, up to the first matched ones. One that only rearranges it follows any guess."""
        ends = {each for each in state.matches if not self._sides.only_moves(each)}
        later = (each for each in self._sides.reference.following([point], ends) if each in self._points)
        return [each for each in later if self._is_known(each, state) or not self._sides.only_moves(each)]

    def _is_known(self, point: str, state: State) -> bool:
        """Whether a point's value is beyond doubt: it is an output, or a rearrangement that has found its own."""
        return point in self._outputs or (state.is_wrong(point) and self._sides.only_moves(point))

    def _readers(self, point: str, state: State) -> list[str]:
        return [each for each in self._next_points(point, state) if each in state.judgements]

    def _are_nearer(self, readers: list[str], state: State, values: Mapping[str, Tensor]) -> bool:
        """Whether some matched points are clearly nearer to the candidate's values than they were."""
        if not set(readers) <= values.keys():
            return False
        after = (self._sides.error(self._sides.got(each, state.matches[each]), values[each]) for each in readers)
        return measures.total(after) < rules.NEARER * measures.total(state.judgements[each].error for each in readers)

    def _best(self, point: str, options: list[Match], state: State) -> Match | None:
        """The first option that makes one of the next points agree. Under quantisation several may, so the best."""
        witnesses = [each for each in self._next_points(point, state) if not state.is_right(each)][:_NEAR]
        before = {each: self._distance(each, state, state.values, self._sides.candidate.order) for each in witnesses}
        scores: dict[Match, float] = {}
        for option in options if witnesses else ():
            if (score := self._score(point, option, before, state)) < math.inf:
                scores[option] = score
            if scores and not self._sides.is_quantised:
                break
        return min(scores, key=scores.__getitem__, default=None)

    def _score(self, point: str, option: Match, before: dict[str, float], state: State) -> float:
        """How near a guess brings a witness to a later value of the candidate. Infinite if that is no proof."""
        sides, best = self._sides, math.inf
        values = self._trial({**state.matches, point: option}, list(before))
        later, fed = set(sides.candidate.following([option.value])), sides.got(point, option)
        for witness, value in values.items():
            distance = self._distance(witness, state, values, later)
            # One that only hands on what it was fed, as a ReLU does with squares, agrees whatever the guess.
            change = math.inf if self._is_known(witness, state) or value.shape != fed.shape else sides.error(fed, value)
            is_a_match = rules.is_a_match(distance, measures.eps(sides.precision), sides.is_quantised)
            if is_a_match and distance < rules.IMPROVED * min(before[witness], change):
                best = min(best, distance)
        return best

    def _distance(self, point: str, state: State, values: Mapping[str, Tensor], among: Container[str]) -> float:
        """From its known value, or else from the nearest one `among` some of the candidate's."""
        if point not in values or not values[point].is_floating_point():
            return math.inf
        if self._is_known(point, state):
            return self._sides.error(self._sides.got(point, state.matches[point]), values[point])
        distances = self.finder.distances(point, values[point]).items()
        return next((each for match, each in distances if match.value in among), math.inf)


def _is_plain_layer(sides: Sides, point: str) -> bool:
    """Whether it comes from a matrix and an input, and no norm that could be folded follows it."""
    stored = [sides.reference.stored[name] for name in sides.node(point).inputs if name in sides.reference.stored]
    has_matrix = any(each.is_floating_point() and each.ndim > 1 for each in stored)
    return has_matrix and point in sides.reference.live and not names.may_be_folded(sides, point)
