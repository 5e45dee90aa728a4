"""The account of what a check verified. The verdict is derived from it, so that a pass has to be earned.

A check first lists all that it ought to test with `expect`. Each stage then ticks off what it really judged. Whatever
is left over was not checked, and makes the verdict inconclusive.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Literal, NamedTuple

Phase = Literal["input", "forward", "backward", "update"]

BLIND = 1.0
"""A comparison that would miss an error of 100% cannot tell a value from zero, so it verifies nothing."""


class Part(StrEnum):
    """The sorts of things that a check accounts for."""

    OUTPUT = "output"
    ARGUMENT = "argument"
    WEIGHT = "weight"
    BUFFER = "buffer"
    SITE = "site"
    STEP = "step"
    TIE = "tie"
    OPTIMIZER = "optimizer"
    CHECKPOINT = "checkpoint"
    ROW = "row"
    LAW = "law"
    PROPERTY = "property"
    RUN = "run"
    """The run as a whole, for a gap that belongs to no single tensor or site."""


class Status(StrEnum):
    """What became of one item."""

    VERIFIED = "verified"
    FAILED = "failed"
    NOT_CHECKED = "not checked"
    EXCLUDED = "excluded"
    NOT_APPLICABLE = "not applicable"


class Item(NamedTuple):
    """One thing to verify. The value of a tensor is its "forward", and its gradient its "backward"."""

    part: Part
    name: str
    phase: Phase | None = None


@dataclass(frozen=True)
class Entry:
    """What became of an item: how finely it was verified, or in a sentence why it was not."""

    status: Status
    resolution: float | None = None
    reason: str | None = None
    provisional: bool = False
    """It is not checked yet, but a later stage may still verify it."""

    def outranks(self, other: "Entry") -> bool:
        """Whether this is what counts, when two stages or steps speak of one item. Bad news wins."""
        return self._rank() > other._rank()

    def _rank(self) -> tuple[int, float]:
        if self.provisional:
            return 0, self.reason is not None
        return _RISING_RANK.index(self.status) + 1, self.resolution or 0.0


_RISING_RANK = [Status.NOT_APPLICABLE, Status.VERIFIED, Status.EXCLUDED, Status.NOT_CHECKED, Status.FAILED]
_TOO_COARSE = "Rounding or drift could hide an error of 100% there."


@dataclass
class Coverage:
    """The entries of one check, in the order in which their items were first named.

    Example:
        >>> coverage = Coverage()
        >>> weight, bias = Item(Part.WEIGHT, "weight", "backward"), Item(Part.WEIGHT, "bias", "backward")
        >>> coverage.expect([weight, bias])
        >>> coverage.verify([weight], 1e-9)
        >>> [item.name for item in coverage.having(Status.NOT_CHECKED)]
        ['bias']
    """

    entries: dict[Item, Entry] = field(default_factory=dict)

    def expect(self, items: Iterable[Item], reason: str | None = None) -> None:
        """List items that ought to be verified. `reason` says why they were not, should no stage get to them."""
        self._enter(items, Entry(Status.NOT_CHECKED, reason=reason, provisional=True))

    def verify(self, items: Iterable[Item], resolution: float) -> None:
        """Tick off items that held. `resolution` is the smallest relative error that would have been seen."""
        if resolution < BLIND:
            self._enter(items, Entry(Status.VERIFIED, resolution))
        else:
            self.expect(items, _TOO_COARSE)

    def miss(self, items: Iterable[Item], reason: str) -> None:
        """Mark items that could not be tested in full, whatever other stages say of them."""
        self._enter(items, Entry(Status.NOT_CHECKED, reason=reason))

    def exclude(self, items: Iterable[Item], reason: str) -> None:
        """Mark items that the user left out, as with `allow=` or `include=`."""
        self._enter(items, Entry(Status.EXCLUDED, reason=reason))

    def skip(self, items: Iterable[Item], reason: str) -> None:
        """Mark items that have nothing to test, such as the gradient of a frozen weight."""
        self._enter(items, Entry(Status.NOT_APPLICABLE, reason=reason))

    def fail(self, items: Iterable[Item], reason: str | None = None) -> None:
        """Mark items that are wrong. What a finding names is marked without this."""
        self._enter(items, Entry(Status.FAILED, reason=reason))

    def absorb(self, other: "Coverage") -> None:
        """Take over the entries of another stage or step."""
        for item, entry in other.entries.items():
            self._enter([item], entry)

    def _enter(self, items: Iterable[Item], entry: Entry) -> None:
        for item in items:
            if item not in self.entries or entry.outranks(self.entries[item]):
                self.entries[item] = entry

    def having(self, status: Status, part: Part | None = None, phase: Phase | None = None) -> list[Item]:
        """The items with a status, and if given of one part and phase."""
        return [
            item
            for item, entry in self.entries.items()
            if entry.status is status and part in (None, item.part) and phase in (None, item.phase)
        ]

    def verified(self, part: Part | None = None, phase: Phase | None = None) -> list[Item]:
        """What a summary may claim."""
        return self.having(Status.VERIFIED, part, phase)

    @property
    def resolution(self) -> float | None:
        """That of the coarsest verified item, or None if there is none."""
        return max((self.entries[item].resolution or 0.0 for item in self.verified()), default=None)

    def rows(self, default_reason: str) -> Iterator[dict[str, Any]]:
        """The entries as plain data. `default_reason` goes to those that no stage spoke of."""
        for item, entry in self.entries.items():
            is_unexplained = entry.provisional and entry.reason is None
            yield {
                "part": str(item.part),
                "name": item.name,
                "phase": item.phase,
                "status": str(entry.status),
                "resolution": entry.resolution,
                "reason": default_reason if is_unexplained else entry.reason,
            }
