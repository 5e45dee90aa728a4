"""Where a search stands: which value answers to which point, and what the reference computes when it is fed those."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from torch import Tensor

from gradproof._compare.steered.limits import Judgement
from gradproof._compare.steered.sides import Match, Matches


@dataclass(frozen=True)
class State:
    """One set of matches, judged.

    Attributes:
        values: The reference's points, steered by the matches.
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

    def is_wrong(self, point: str) -> bool:
        """Whether a point is matched and beyond its limit."""
        return point in self.judgements and self.judgements[point].is_wrong

    def unmatched_before(self, point: str) -> list[str]:
        """The reference's values that lead to a matched point and have no match, in order."""
        return [node.outputs[0] for node in self.judgements[point].segments.reference.nodes[:-1]]
