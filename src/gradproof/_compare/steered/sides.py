"""The two models of one search, each with its graph for the same inputs."""

import functools
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple, cast

import torch
from torch import Tensor

from gradproof._compare.exact import padding
from gradproof._compare.roles import Both
from gradproof._numerics import masks, measures
from gradproof._numerics.layouts import Layout
from gradproof._numerics.quantisation import FEWEST_BITS, bits_for_each, is_code
from gradproof._numerics.tolerances import is_half
from gradproof._numerics.tolerances.comparison import rows_that_may_flip
from gradproof._run.graph import Does, Graph, Node, Segment
from gradproof._sources.source import Inputs, Source, Tensors


class Match(NamedTuple):
    """The candidate's value for a point, and how to rearrange it."""

    value: str
    layout: Layout


Matches = Mapping[str, Match]
"""By point."""


@dataclass(eq=False)
class Sides:
    """What every stage of a search works on.

    Attributes:
        exact: Both graphs were computed in float64.
        real_positions: If set, errors count only at these positions of each row, and not at the padding.
    """

    sources: Both[Source]
    graphs: Both[Graph]
    inputs: Inputs
    exact: bool = False
    real_positions: Tensor | None = None

    @property
    def reference(self) -> Graph:
        """The graph that is steered."""
        return self.graphs.reference

    @property
    def candidate(self) -> Graph:
        """The graph that is only read."""
        return self.graphs.candidate

    @functools.cached_property
    def points(self) -> list[str]:
        """The reference's values that can be known by their elements. Two right masks may hold any large numbers."""
        outputs = set(self.reference.outputs.values())
        return self.reference.in_order(
            name
            for name, each in self.reference.values.items()
            if name in outputs or (each.is_floating_point() and each.numel() > 1 and not masks.has_mask(each))
        )

    @functools.cached_property
    def precision(self) -> torch.dtype:
        """The coarsest that either declares."""
        return torch.float64 if self.exact else measures.coarsest([graph.precision for graph in self.graphs])

    @functools.cached_property
    def is_quantised(self) -> bool:
        """Whether the candidate rounds values to a range, or has codes for a matrix that it lacks as floats."""
        if self.candidate.run is not None:  # no other torch module is compared as a graph
            return True
        if any(each.headroom is not None for node in self.candidate.nodes for each in node.roundings):
            return True
        ours, theirs = self.graphs.map(_sizes_of_floats)
        codes = [each for each in self.candidate.stored.values() if is_code(each)]
        return any(bits_for_each(each, size) >= FEWEST_BITS for size in ours - theirs for each in codes)

    @property
    def is_coarse(self) -> bool:
        """Whether the candidate is quantised, or either is in half precision."""
        return self.is_quantised or is_half(measures.eps(self.precision))

    def got(self, point: str, match: Match) -> Tensor:
        """The candidate's value, as the reference would hold it."""
        return match.layout.apply(self.candidate.tensor(match.value)).to(self.reference.values[point].device)

    def fed(self, matches: Matches) -> dict[str, Tensor]:
        """The candidate's values for all points that can take them."""
        floats = (point for point in matches if self.reference.values[point].is_floating_point())
        return {point: self.got(point, matches[point]) for point in floats}

    def steer(self, fed: Tensors, wanted: Collection[str] | None = None) -> dict[str, Tensor]:
        """The reference's points, each computed from what it was fed before. By default all of them."""
        wanted = set(self.points if wanted is None else wanted)
        found = self.sources.reference.steer(self.inputs, fed, wanted, self.exact)
        # A model that routes by its values may have called a module on other rows, or not at all.
        return {name: each for name, each in found.items() if each.shape == self.reference.values[name].shape}

    def without_padding(self, tensor: Tensor) -> Tensor:
        """With zeros at the padded positions, if those do not count."""
        return tensor if self.real_positions is None else cast(Tensor, padding.zeroed(tensor, self.real_positions))

    def error(self, got: Tensor, expected: Tensor, may_flip: bool = False) -> float:
        """The relative error. Where a near tie `may_flip`, the worst rows are left out."""
        got, expected = self.without_padding(got), self.without_padding(expected)
        error = masks.relative_error(got.to(expected.device), expected)
        if may_flip and measures.all_finite(got):
            return min(error, masks.error_without_worst_rows(got, expected, rows_that_may_flip))
        return error

    def segments(self, point: str, matches: Matches, values: Collection[str]) -> Both[Segment]:
        """The code of each side that leads to a point from the matched ones before it. `values` are the matches'."""
        ours, value = self.reference.segment(point, matches), matches[point].value
        if any(matches[start].value == value for start in ours.starts if start in matches):
            return Both(ours, Segment([], [value], []))
        return Both(ours, self.candidate.segment(value, values))

    def node(self, point: str) -> Node:
        """The reference's node for a point that is no input."""
        return self.reference.producers[point]

    def site(self, point: str) -> str:
        """The reference's name for what computes a point."""
        node = self.node(point)
        return node.name if node.site is None else node.site

    def only_moves(self, point: str) -> bool:
        """Whether a point has the elements of an earlier one, as the result of a flatten has."""
        node = self.reference.producers.get(point)
        return (
            node is not None and node.does is Does.MOVES and any(each in self.reference.values for each in node.inputs)
        )

    def site_of(self, node: Node) -> str | None:
        """The reference's module that a node of the candidate names, if it has one of that name."""
        return None if node.site is None else self.resolved(node.site)

    @functools.cached_property
    def _sites(self) -> set[str]:
        run = self.reference.run
        if run is None:
            return {node.site for node in self.reference.nodes if node.site is not None}
        return {call.site for call in run.micro_batches[0].walk()}

    @functools.cached_property
    def _prefixes(self) -> tuple[str, str]:
        """What to take from the candidate's paths, and to put before them, if one model wraps the other."""
        paths = {node.site for node in self.candidate.nodes if node.site}
        options = [("", "")]
        options += [(f"{first}.", "") for first in sorted({path.partition(".")[0] for path in paths})]
        options += [("", f"{first}.") for first in sorted({site.partition(".")[0] for site in self._sites})]
        return max(
            options, key=lambda each: len({each[1] + path.removeprefix(each[0]) for path in paths} & self._sites)
        )

    def resolved(self, path: str) -> str | None:
        """The reference's site for a path of the candidate. TorchScript calls the second use of `act` `act_1`."""
        removed, added = self._prefixes
        path = (added + f"{path}.".removeprefix(removed)).rstrip(".")
        stem, _, number = path.rpartition("_")
        return next((each for each in (path, f"{stem}#{number}") if each in self._sites), None)


def _sizes_of_floats(graph: Graph) -> Counter[int]:
    """How often a graph reads a float matrix of each number of elements. A tied one may be quantised for one reader."""
    read = [graph.stored[name] for node in graph.nodes for name in node.inputs if name in graph.stored]
    return Counter(each.numel() for each in read if each.is_floating_point() and each.ndim > 1 and not is_code(each))
