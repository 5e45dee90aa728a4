"""What a failure needs in order to show, such as a dtype or a size. A finding calls these its "pattern"."""

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gradproof._conformance import layouts
from gradproof._conformance.cases import Case
from gradproof._conformance.messages import either
from gradproof._conformance.size_rules import SizeRule


@dataclass(frozen=True, kw_only=True)
class FailureCondition(ABC):
    """One thing that a failure needs.

    Attributes:
        sharp: False if the failure sets in gradually, as an error that piles up does. It then rules no case out.
    """

    sharp: bool = True

    @abstractmethod
    def holds(self, case: Case) -> bool:
        """Whether a case meets it."""

    @abstractmethod
    def describe(self) -> str:
        """Words that follow "only"."""

    def distinguishing_mark(self) -> Hashable | None:
        """Failures whose conditions have other marks are other bugs. None if one bug may need it or not by chance."""
        return None


@dataclass(frozen=True)
class InDtypes(FailureCondition):
    """It fails in these dtypes."""

    dtypes: Sequence[str]

    def holds(self, case: Case) -> bool:
        return case.dtype in self.dtypes

    def describe(self) -> str:
        return f"in {either(self.dtypes)}"


@dataclass(frozen=True)
class OnDevices(FailureCondition):
    """It fails on these devices."""

    devices: Sequence[str]

    def holds(self, case: Case) -> bool:
        return case.device in self.devices

    def describe(self) -> str:
        return f"on {either(self.devices)}"

    def distinguishing_mark(self) -> Hashable:
        return OnDevices


@dataclass(frozen=True)
class ForSamples(FailureCondition):
    """It fails for the samples with these numbers.

    Attributes:
        arguments: For each argument that sets them apart from the samples that pass, the reprs of its values in them.
    """

    numbers: Sequence[int]
    arguments: Mapping[str, Sequence[str]]

    def holds(self, case: Case) -> bool:
        return case.space in self.numbers

    def describe(self) -> str:
        arguments = [f"{name}={either(values)}" for name, values in self.arguments.items()]
        if len(arguments) == 1:
            return f"for {arguments[0]}"
        samples = either([f"samples[{number}]" for number in self.numbers])
        return f"for {samples} ({', '.join(arguments)})" if arguments else f"for {samples}"

    def distinguishing_mark(self) -> Hashable:
        return ForSamples


@dataclass(frozen=True)
class InLayouts(FailureCondition):
    """It fails when `target`, or each tensor, has one of the `failing` layouts, or else the sample's own."""

    target: str | None
    failing: Sequence[str]

    def holds(self, case: Case) -> bool:
        return case.layout != layouts.CONTIGUOUS

    def describe(self) -> str:
        what = self.target or "each tensor"
        if not self.failing:
            return f"when {what} has the sample's own strides"
        if list(self.failing) == [layouts.EXPANDED]:
            return f"when {what} is expanded, or perhaps whenever its slices are equal"
        if len(self.failing) > 2:
            return f"when {what} is not contiguous ({', '.join(self.failing)})"
        return f"when {what} is {either([layouts.UNUSUAL[layout] for layout in self.failing])}"

    def distinguishing_mark(self) -> Hashable:
        return InLayouts


@dataclass(frozen=True)
class WithSpecialValue(FailureCondition):
    """It fails when the input holds the special value with this number."""

    number: int
    value: float

    def holds(self, case: Case) -> bool:
        return case.special == self.number

    def describe(self) -> str:
        return f"when the input holds {self.value}"

    def distinguishing_mark(self) -> Hashable:
        return WithSpecialValue


@dataclass(frozen=True)
class ForOptionValues(FailureCondition):
    """It fails for some values of the option with this number. `failing` has them, under their numbers."""

    option: int
    name: str
    failing: Mapping[int, Any]

    def holds(self, case: Case) -> bool:
        return case.choices[self.option] in self.failing

    def describe(self) -> str:
        return f"for {self.name}={either([repr(value) for value in self.failing.values()])}"

    def distinguishing_mark(self) -> Hashable:
        return ForOptionValues, self.option


@dataclass(frozen=True)
class ForSomeValues(FailureCondition):
    """It passes on other random values."""

    def holds(self, case: Case) -> bool:
        return True

    def describe(self) -> str:
        return "for some values"


@dataclass(frozen=True)
class OnFirstCall(FailureCondition):
    """It fails once more whenever one of the `keys`, such as "dtype", has a value that the kernel has not seen."""

    keys: Sequence[str]

    def holds(self, case: Case) -> bool:
        return True

    def describe(self) -> str:
        return f"on the first call with a new {either(self.keys)}"


@dataclass(frozen=True)
class AtSizes(FailureCondition):
    """It fails when the product of some axes of one space, or the size of a single one, meets a rule."""

    space: int
    axes: Sequence[int]
    name: str
    rule: SizeRule

    def holds(self, case: Case) -> bool:
        if case.space != self.space:  # another sample has other axes, so it cannot be ruled out
            return True
        return self.rule.holds(math.prod(case.sizes[axis] for axis in self.axes))

    def describe(self) -> str:
        return f"when {self.name} {self.rule.describe()}"


def all_hold(conditions: Sequence[FailureCondition], case: Case) -> bool:
    """Whether no condition rules the case out."""
    return all(condition.holds(case) for condition in conditions if condition.sharp)


def describe_all(conditions: Sequence[FailureCondition], exception: str | None) -> str | None:
    """Such as "only in float16 and for mode='mean'". `exception` is a failing input that does not meet them."""
    if not conditions:
        return None
    *others, last = [condition.describe() for condition in conditions]
    if not others:
        text = last
    elif len(others) == 1:
        text = f"{others[0]} and {last}"
    else:
        text = f"{', '.join(others)}, and {last}"
    return f"only {text}" if exception is None else f"{text}, and for other inputs too, such as {exception}"
