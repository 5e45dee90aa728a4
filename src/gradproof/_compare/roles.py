"""The two sides of a comparison."""

from collections.abc import Callable
from enum import IntEnum
from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T", covariant=True)
U = TypeVar("U")


class Role(IntEnum):
    """One side. It indexes a `Both`, and reads as "reference" or "candidate" in a message."""

    REFERENCE = 0
    CANDIDATE = 1

    @property
    def other(self) -> "Role":
        """The opposite side."""
        return Role(1 - self)

    def __str__(self) -> str:
        return self.name.lower()

    def __format__(self, spec: str) -> str:
        return format(str(self), spec)


REFERENCE, CANDIDATE = Role


class Both(NamedTuple, Generic[T]):
    """Something that each side has."""

    reference: T
    candidate: T

    def map(self, function: Callable[[T], U]) -> "Both[U]":
        """The function of each."""
        return Both(function(self.reference), function(self.candidate))


def for_both(function: Callable[[Role], U]) -> Both[U]:
    """The function of each role."""
    return Both(function(REFERENCE), function(CANDIDATE))


def only_side(flags: Both[bool]) -> Role | None:
    """The side for which something holds, if it holds for just one."""
    if flags.reference == flags.candidate:
        return None
    return CANDIDATE if flags.candidate else REFERENCE
