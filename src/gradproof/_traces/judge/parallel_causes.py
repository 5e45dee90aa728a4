"""What can go wrong between the ranks of a distributed run."""

from dataclasses import dataclass

from gradproof._compare.discrepancy import Cause, FixedWords
from gradproof._compare.roles import Role
from gradproof._report import Kind
from gradproof._report.words import listing
from gradproof._run.distance import Distance
from gradproof._traces.store.ranks import ranks_text


@dataclass(frozen=True)
class LeftOutOfSync(Cause):
    """The replicas of some gradients differ."""

    kind = Kind.DIFFERENT_GRADIENT
    names: tuple[str, ...]

    def describe(self) -> str:
        what = f"{listing(self.names, 2)}, so {'they are' if len(self.names) > 1 else 'it is'}"
        return f"The ranks end the backward with different gradients for {what} left out of their sync."


@dataclass(frozen=True)
class UnreducedOutput(Cause):
    """A site returns terms of a sum, and the site `user` goes on with them."""

    kind = Kind.DIFFERENT_CODE
    what = "output of this site"
    user: str

    def describe(self) -> str:
        return (
            f"Each rank holds only its own term of the {self.what}. The terms add up to the right values, but nothing "
            f"adds them, and {self.user or 'the root'} goes on with them. An all-reduce is missing here."
        )


class UnreducedGradient(UnreducedOutput):
    """The same for a gradient."""

    kind = Kind.DIFFERENT_GRADIENT
    what = "gradient that this site sends back"


@dataclass(frozen=True)
class WrongReduction(Cause):
    """One run's gradients are off by its number of data-parallel `ranks`: too large if `summed`, or else too small."""

    kind = Kind.DIFFERENT_GRADIENT
    name: str
    distance: Distance
    role: Role
    ranks: int
    summed: bool

    def describe(self) -> str:
        how = f"divided by {self.ranks} ranks once too often"
        if self.summed:
            how = f"summed over {self.ranks} ranks where they should be averaged"
        return (
            f"The gradients of the activations agree, but that of {self.name} {self.distance.describe()}. The "
            f"{self.role}'s gradients are {how}."
        )


@dataclass(frozen=True)
class FedAlike:
    """A hint: some data-parallel ranks get the same batch."""

    ranks: list[int]

    def describe(self) -> str:
        """The sentence."""
        return f"{ranks_text(self.ranks).capitalize()} get the same batch: give each its own part of the data."


@dataclass(frozen=True)
class ShowsOn:
    """A hint: the ranks that hold the difference, or None for all."""

    ranks: list[int] | None
    role: Role

    def describe(self) -> str:
        """The sentence."""
        return f"It shows on {'every rank' if self.ranks is None else ranks_text(self.ranks)} of the {self.role}."


class RankAdvice(FixedWords):
    """Further sentences."""

    RANK_ORDER = "A single process's batch must be the data-parallel ranks' batches in rank order."
    SHARDS_SHARE_A_BATCH = "Ranks that share a model's shards must all get the same batch."
    BROADCAST = "Its replicas differ: seed the ranks alike, or broadcast it."
    CLIPPED_APART = "The ranks scale it by different factors, as when each clips by the norm of its own shards."
    ALL_REDUCE = "Ranks that should hold the same values do not, as when an all-reduce is missing."
    PARTLY_SEEN = "The forward was seen only in part, so the cause may lie there. A full trace would tell."
