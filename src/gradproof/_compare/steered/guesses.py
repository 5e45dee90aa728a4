"""Which of the candidate's values a point may have, when none looks like it. They are guessed from their place."""

import itertools

from gradproof._compare.steered.matching import Finder
from gradproof._compare.steered.sides import Match, Sides
from gradproof._compare.steered.state import State
from gradproof._numerics import layouts
from gradproof._run.graph import Does, Graph, Node

_MOST_OPTIONS = 8
_MOST_LATER_FORMS = 4
_MOST_LOOKED_AT = 64
_NEAREST = 2
_PRODUCTS = ("mm", "matmul", "dot_general", "einsum", "attention")


class Guesses:
    """Those for one state of a search."""

    def __init__(self, sides: Sides, finder: Finder, state: State) -> None:
        self._sides = sides
        self._finder = finder
        self._state = state

    def by_place(self, point: str) -> list[Match]:
        """The values of its size that come soonest after those which it is computed from, and the nearest ones."""
        sides, state = self._sides, self._state
        options: dict[str, list[Match]] = {}
        for each in self._in_usual_layouts(self._finder.options(point).matches):
            options.setdefault(each.value, []).append(each)
        right = {key: match for key, match in state.matches.items() if state.is_right(key)}
        starts = sides.reference.segment(point, state.matches).starts
        given = [state.matches[each].value for each in starts if each in state.matches] or sides.candidate.inputs
        later = sides.candidate.following(given, {match.value for match in right.values()})
        soonest = list(itertools.islice((each for name in later for each in options.get(name, ())), _MOST_LOOKED_AT))
        # Between two layers, attention has many values of the right size, and few of the right shape.
        soonest.sort(key=lambda each: sorted(sides.candidate.tensor(each.value).shape) != sorted(each.layout.shape))
        nearest = list(self._finder.distances(point, state.values[point]))[:_NEAREST] if point in state.values else []
        # A flatten may well have the elements of the point before it.
        taken = [] if sides.only_moves(point) else list(right.values())
        return list(dict.fromkeys(self._distinct(soonest, taken)[:_MOST_OPTIONS] + self._distinct(nearest, taken)))

    def last_before(self, point: str, wrong: str) -> list[Match]:
        """The last values of its size on the candidate's way to a later point."""
        on_the_way = {
            name for node in self._state.judgements[wrong].segments.candidate.nodes[:-1] for name in node.outputs
        }
        options = [each for each in self._finder.options(point).matches if each.value in on_the_way]
        return self._distinct(self._in_usual_layouts(options), [])[::-1][:_MOST_LATER_FORMS]

    def unchanged(self, point: str) -> list[Match]:
        """The values of its own inputs, for a candidate that leaves the step out."""
        starts = self._sides.reference.segment(point, self._state.matches).starts
        shape = tuple(self._sides.reference.values[point].shape)
        given = [self._state.matches[each] for each in starts if each in self._state.matches]
        return [each for each in given if each.layout.shape == shape]

    def rearranged(self, point: str) -> list[Match]:
        """Those of `by_place` that only have the elements of a matched value, in another order."""
        graph, given = self._sides.candidate, {match.value for match in self._state.matches.values()}

        def is_moved(option: Match) -> bool:
            nodes = graph.segment(option.value, given).nodes
            return all(node.does is Does.MOVES for node in nodes if node.outputs[0] in graph.live)

        return list(filter(is_moved, self.by_place(point)))

    def later_forms(self, start: str, wrong: str) -> list[Match]:
        """What the candidate makes of a right value on the way to a wrong point, short of a layer or a quantiser."""
        graph, match = self._sides.candidate, self._state.matches[start]
        reached = {match.value}
        for node in self._state.judgements[wrong].segments.candidate.nodes:
            if not reached.isdisjoint(node.inputs) and not node.roundings and not _is_product(graph, node):
                reached.update(node.outputs)
        options = [each for each in self._finder.options(start).matches if each.value in reached]
        return self._distinct(self._in_usual_layouts(options), [match])[:_MOST_LATER_FORMS]

    def _in_usual_layouts(self, options: list[Match]) -> list[Match]:
        """A port keeps to its layouts. So a value that fits a permutation of the right points is tried in no other."""
        graph, state = self._sides.candidate, self._state
        usual = {match.layout.permutation for point, match in state.matches.items() if not state.is_wrong(point)}
        usual.discard(None)

        def is_usual(option: Match) -> bool:
            is_as_it_is = option.layout.permutation is None and graph.tensor(option.value).shape == option.layout.shape
            return is_as_it_is or option.layout.permutation in usual

        fitting = {each.value for each in options if is_usual(each)}
        kept = [each for each in options if is_usual(each) or each.value not in fitting]
        return sorted(kept, key=lambda each: (graph.order[each.value], each.layout.permutation not in usual))

    def _distinct(self, options: list[Match], taken: list[Match]) -> list[Match]:
        """Without those that have the elements of an earlier option, or of a taken one."""
        shapes = {each.layout.shape for each in options}
        seen = {self._fingerprint(each) for each in taken if each.layout.shape in shapes}
        first = {self._fingerprint(each): each for each in reversed(options)}
        fresh = {match for fingerprint, match in first.items() if fingerprint not in seen}
        return [each for each in options if each in fresh]

    def _fingerprint(self, match: Match) -> bytes:
        return layouts.samples(self._sides.candidate.tensor(match.value), match.layout).numpy().tobytes()


def _is_product(graph: Graph, node: Node) -> bool:
    """Whether a node reads a matrix of weights, or multiplies matrices."""
    has_matrix = any(name in graph.stored and graph.stored[name].squeeze().ndim > 1 for name in node.inputs)
    return has_matrix or any(word in node.op.lower() for word in _PRODUCTS)
