"""The simplest rule for which sizes fail, such as "is not a multiple of 16", from sizes that were tried."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto

from gradproof._conformance.messages import either

_VECTOR_WIDTHS = (2, 4, 8, 16, 32, 64, 128, 256, 512, 1024)
_EXAMPLES_SHOWN = 3

_BLUR = 4
"""An edge is only blurred if the passes above it are at most 1 to every 4 failures, or all within 4 times its size."""

MUCH_SMALLER = 16
"""An error that piles up is put down to a size if it is gone when that is this many times smaller."""


class SizeRuleKind(Enum):
    """The forms that a rule can take, in terms of its `size` and `width`."""

    EXACTLY = auto()
    AT_LEAST = auto()
    AT_MOST = auto()
    BETWEEN = auto()
    ROUGHLY_AT_LEAST = auto()
    LARGE = auto()
    NOT_POWER_OF_TWO = auto()
    MULTIPLE = auto()
    NOT_MULTIPLE = auto()
    AT_LEAST_AND_NOT_MULTIPLE = auto()
    ONE_PAST_MULTIPLE = auto()
    EXAMPLES = auto()


@dataclass(frozen=True)
class SizeRule:
    """Which sizes fail.

    Attributes:
        size: The size that the rule names.
        width: The number whose multiples it is about.
        last: For `BETWEEN`, the largest size that fails.
        largest_tried: For a rule with an edge, where the evidence ends because no larger size could be judged.
        failing: For `EXAMPLES`, where no rule fits, the sizes that were seen to fail. `passing` has the others.
    """

    kind: SizeRuleKind
    size: int = 0
    width: int = 1
    last: int = 0
    largest_tried: int | None = None
    failing: tuple[int, ...] = ()
    passing: tuple[int, ...] = ()

    @property
    def has_edge(self) -> bool:
        """Whether the failures begin at some size."""
        return self.kind in (
            SizeRuleKind.AT_LEAST,
            SizeRuleKind.ROUGHLY_AT_LEAST,
            SizeRuleKind.LARGE,
            SizeRuleKind.AT_LEAST_AND_NOT_MULTIPLE,
        )

    def holds(self, n: int) -> bool:
        """Whether the rule says that the size `n` fails."""
        answers = {
            SizeRuleKind.EXACTLY: n == self.size,
            SizeRuleKind.AT_LEAST: n >= self.size,
            SizeRuleKind.AT_MOST: n <= self.size,
            SizeRuleKind.BETWEEN: self.size <= n <= self.last,
            SizeRuleKind.ROUGHLY_AT_LEAST: 2 * n >= self.size,
            SizeRuleKind.LARGE: MUCH_SMALLER * n > self.size,
            SizeRuleKind.NOT_POWER_OF_TWO: not is_power_of_two(n),
            SizeRuleKind.MULTIPLE: n % self.width == 0,
            SizeRuleKind.NOT_MULTIPLE: n % self.width != 0,
            SizeRuleKind.AT_LEAST_AND_NOT_MULTIPLE: n >= self.size and n % self.width != 0,
            SizeRuleKind.ONE_PAST_MULTIPLE: n % self.width == 1,
            SizeRuleKind.EXAMPLES: n not in self.passing,
        }
        return answers[self.kind]

    def describe(self) -> str:
        """Finish the sentence "The size ..."."""
        if self.kind is SizeRuleKind.EXAMPLES:
            examples = either([str(n) for n in self.failing[:_EXAMPLES_SHOWN]])
            counterexample = next(n for n in self.passing if n > self.failing[0])
            return f"has certain values, such as {examples} but not {counterexample}"
        if self.largest_tried == self.size:
            return f"is {self.size}, the largest that could be tried"
        upwards = (
            "or more" if self.largest_tried is None else f"to {self.largest_tried} (the largest that could be tried)"
        )
        multiple = "even" if self.width == 2 else f"a multiple of {self.width}"
        not_multiple = "odd" if self.width == 2 else f"not a multiple of {self.width}"
        words = {
            SizeRuleKind.EXACTLY: f"is {self.size}",
            SizeRuleKind.AT_LEAST: f"is {self.size} {upwards}",
            SizeRuleKind.AT_MOST: f"is {self.size} or less",
            SizeRuleKind.BETWEEN: f"is {self.size} to {self.last}",
            SizeRuleKind.ROUGHLY_AT_LEAST: f"is about {self.size} {upwards}",
            SizeRuleKind.LARGE: f"is large ({self.size} here)",
            SizeRuleKind.NOT_POWER_OF_TWO: "is not a power of two",
            SizeRuleKind.MULTIPLE: f"is {multiple}",
            SizeRuleKind.NOT_MULTIPLE: f"is {not_multiple}",
            SizeRuleKind.AT_LEAST_AND_NOT_MULTIPLE: f"is {self.size} {upwards} and {not_multiple}",
            SizeRuleKind.ONE_PAST_MULTIPLE: f"is one more than a multiple of {self.width}",
        }
        return words[self.kind]


def fit(failed_at: Mapping[int, bool], fails: Callable[[int], bool] | None = None) -> SizeRule | None:
    """The simplest rule for whether each size failed. None if the size seems not to matter.

    `fails` can try further sizes, to find exactly where the failures end.
    """
    failing = sorted(size for size, failed in failed_at.items() if failed)
    passing = sorted(failed_at.keys() - failing)
    if not passing or not failing:
        return None
    last = failing[-1]
    beyond = [size for size in passing if size > last]
    is_one_run = not any(failing[0] < size < last for size in passing)
    if fails is not None and beyond and is_one_run:
        last = bisect_sizes(last, beyond[0], lambda size: not fails(size)) - 1
    for rule in _simplest_first(failing[0], last):
        if all(rule.holds(size) == failed for size, failed in failed_at.items()):
            return rule
    return _rough_rule(failing, passing)


def _simplest_first(first: int, last: int) -> Iterator[SizeRule]:
    """The exact rules to try, for failures from the size `first` to `last`."""
    yield SizeRule(SizeRuleKind.AT_LEAST, first)
    yield SizeRule(SizeRuleKind.EXACTLY if first == last else SizeRuleKind.AT_MOST, last)
    yield SizeRule(SizeRuleKind.NOT_POWER_OF_TWO)
    for width in _VECTOR_WIDTHS:
        yield SizeRule(SizeRuleKind.NOT_MULTIPLE, width=width)
        yield SizeRule(SizeRuleKind.MULTIPLE, width=width)
        yield SizeRule(SizeRuleKind.AT_LEAST_AND_NOT_MULTIPLE, first, width)
        yield SizeRule(SizeRuleKind.ONE_PAST_MULTIPLE, width=width)
    yield SizeRule(SizeRuleKind.BETWEEN, first, last=last)


def within_evidence(rule: SizeRule, failed_at: Mapping[int, bool], refused: Collection[int]) -> SizeRule:
    """The rule without its claim about sizes beyond those that were judged. The `refused` ones gave no answer."""
    smallest, largest = min(failed_at), max(failed_at)
    if rule.kind is SizeRuleKind.AT_MOST and smallest > 1:
        return SizeRule(SizeRuleKind.BETWEEN, smallest, last=rule.size)
    goes_on = largest >= 2 * rule.size and not any(size >= 2 * largest for size in refused)
    return replace(rule, largest_tried=largest) if rule.has_edge and not goes_on else rule


def _rough_rule(failing: list[int], passing: list[int]) -> SizeRule | None:
    """Where no exact rule fits: an edge that rounding or the values blur, or else examples."""
    first = failing[0]
    above = [size for size in passing if size > first]
    is_blurred_edge = _BLUR * len(above) <= len(failing) or above[-1] < _BLUR * first
    fails_no_more = bool(above) and above[-1] >= 2 * failing[-1]
    if fails_no_more or not is_blurred_edge:
        return SizeRule(SizeRuleKind.EXAMPLES, failing=tuple(failing), passing=tuple(passing))
    return SizeRule(SizeRuleKind.ROUGHLY_AT_LEAST, first) if passing[0] < first else None


def bisect_sizes(low: int, high: int, holds: Callable[[int], bool]) -> int:
    """The smallest size above `low` for which something holds that does for `high`."""
    while high - low > 1:
        middle = (low + high) // 2
        if holds(middle):
            high = middle
        else:
            low = middle
    return high


def is_power_of_two(n: int) -> bool:
    """Whether at most one bit is set, so 0 counts too."""
    return n & (n - 1) == 0
