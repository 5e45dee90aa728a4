"""Finds out when a failure happens, by changing one thing at a time in a case that fails."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

from gradproof._conformance import conditions, dimensions, layouts, size_rules
from gradproof._conformance.cases import Case, eps_of
from gradproof._conformance.conditions import FailureCondition
from gradproof._conformance.reproducer import FailureReproducer
from gradproof._conformance.runner import CaseRunner
from gradproof._conformance.size_rules import MUCH_SMALLER, SizeRule, SizeRuleKind, is_power_of_two
from gradproof._conformance.sweep import SIZES
from gradproof._numerics.tolerances import kernels as tolerances

_Setting = TypeVar("_Setting")

_SIZES_TO_TRY = (*(size for size in SIZES if size < 200), 6, 12, 24, 48, 96)
"""The sweep's smaller sizes, and some that tell a multiple of a width from a power of two."""

_FAR_SIZES = [256, 512, 1025, 2048]

_SIZE_PAIRS = [(first, second) for first in (2, 4, 8, 16) for second in (2, 3, 4, 8)]
"""Sizes for two axes at once. Many have the same product, so they show whether only the product matters."""


class ConditionSearch:
    """Looks into one failure.

    Args:
        found: The case in which the sweep met it.
        shrunk: The simplest case that fails likewise.
        tried: The cases of the sweep, which say what dtypes, devices and samples there are.
    """

    def __init__(self, runner: CaseRunner, found: Case, shrunk: Case, tried: Sequence[Case]) -> None:
        self._runner = runner
        self._shrunk = shrunk
        self._tried = tried
        self._space = runner.space_of(shrunk)
        self._reproducer = FailureReproducer(runner, shrunk)
        self._gradual = self._reproducer.gradual
        # A tiny case may pass in another dtype or layout by luck, so each change is also tried at larger sizes.
        self._failing_cases = [shrunk]
        larger = replace(shrunk, sizes=found.sizes, starts=found.starts)
        if self._reproducer.fails(larger):
            self._failing_cases.append(larger)

    def run(self) -> list[FailureCondition]:
        """Everything that the failure needs."""
        needs = [*self._samples(), *self._dtypes(), *self._devices(), *self._layouts(), *self._special_value()]
        if not self._gradual and self._passes_on_other_values():
            # Other sizes bring other values, so they would pass or fail by chance.
            return [*needs, *self._options(), conditions.ForSomeValues()]
        sizes = self._sizes()  # before the options, in case the budget runs out
        return [*needs, *self._options(), *sizes]

    def _passes_on_other_values(self) -> bool:
        others = [case.redrawn(by) for case in self._failing_cases for by in (1, 2)]
        return all(not self._runner.fatal and self._runner.run(other).passed for other in others)

    def _failing_among(
        self, values: Iterable[_Setting], change: Callable[[Case, _Setting], Case], narrow_pass_counts: bool
    ) -> list[_Setting]:
        """The values with which the failure stays, if it goes away with some other. Otherwise they say nothing."""
        verdicts = {}
        for value in values:
            changed = [change(case, value) for case in self._failing_cases]
            verdicts[value] = self._any_reproduces(changed, narrow_pass_counts)
        if False not in verdicts.values():
            return []
        return [value for value, verdict in verdicts.items() if verdict]

    def _any_reproduces(self, cases: list[Case], narrow_pass_counts: bool) -> bool | None:
        """True if one fails. Otherwise False if one passes, and None if all are unclear."""
        some_pass = False
        for case in cases:
            verdict = self._reproducer.reproduces(case, narrow_pass_counts)
            if verdict:
                return True
            some_pass |= verdict is False
        return False if some_pass else None

    # Each of these gives no condition where its subject does not matter.

    def _samples(self) -> Iterator[FailureCondition]:
        if len(self._runner.spaces) < 2:
            return
        failing, passing = set(), set()
        for case in self._tried:
            verdict = self._reproducer.reproduces(case)
            if verdict:
                failing.add(case.space)
            elif verdict is False:
                passing.add(case.space)
        passing -= failing
        if passing:
            yield conditions.ForSamples(sorted(failing), self._arguments_that_differ(failing, passing))

    def _arguments_that_differ(self, failing: set[int], passing: set[int]) -> dict[str, list[str]]:
        """The arguments that have no value in common between two sets of samples, with their values in the first."""

        def values_of(name: str, samples: set[int]) -> list[str]:
            values = [self._runner.spaces[number].constants.get(name, "a tensor") for number in sorted(samples)]
            return list(dict.fromkeys(map(repr, values)))

        return {
            name: values_of(name, failing)
            for name in self._space.constants
            if set(values_of(name, failing)).isdisjoint(values_of(name, passing))
        }

    def _dtypes(self) -> Iterator[FailureCondition]:
        error_ratio = self._runner.run(self._shrunk).error_ratio
        eps = eps_of(self._shrunk.dtype)
        swept = dict.fromkeys(case.dtype for case in self._tried if case.space == self._shrunk.space)
        # A dtype whose rounding would hide so small an error says nothing by passing.
        telling = [dtype for dtype in swept if tolerances.could_show_at(eps_of(dtype), error_ratio, eps)]
        failing = self._failing_among(telling, lambda case, name: replace(case, dtype=name), narrow_pass_counts=True)
        if failing:
            yield conditions.InDtypes(failing)

    def _devices(self) -> Iterator[FailureCondition]:
        swept = dict.fromkeys(case.device for case in self._tried if case.space == self._shrunk.space)
        failing = self._failing_among(swept, lambda case, name: replace(case, device=name), narrow_pass_counts=True)
        if failing:
            yield conditions.OnDevices(failing)

    def _layouts(self) -> Iterator[FailureCondition]:
        if self._shrunk.layout == layouts.CONTIGUOUS:
            return
        failing = [
            layout
            for layout in layouts.UNUSUAL
            if any(self._reproducer.fails(replace(case, layout=layout)) for case in self._failing_cases)
        ]
        yield conditions.InLayouts(self._shrunk.target, failing)

    def _special_value(self) -> Iterator[FailureCondition]:
        number = self._shrunk.special  # shrinking would have dropped it if the failure did not need it
        if number is not None:
            yield conditions.WithSpecialValue(number, self._space.specials[number])

    def _options(self) -> Iterator[FailureCondition]:
        for option, (name, values) in enumerate(self._space.options.items()):
            if choices := self._failing_choices(option, len(values)):
                failing = {choice: values[choice] for choice in choices}
                yield conditions.ForOptionValues(option, name, failing, sharp=not self._gradual)

    def _failing_choices(self, option: int, count: int) -> list[int]:
        return self._failing_among(
            range(count), lambda case, choice: case.with_choice(option, choice), narrow_pass_counts=False
        )

    def _sizes(self) -> list[FailureCondition]:
        rules = {axis: rule for axis in range(len(self._shrunk.sizes)) if (rule := self._rule_for_axis(axis))}
        space = self._shrunk.space
        if len(rules) > 1 and not self._gradual and (rule := self._rule_for_product(list(rules))):
            return [conditions.AtSizes(space, list(rules), "the number of elements", rule)]
        found: list[FailureCondition] = []
        for axis, rule in rules.items():
            name = dimensions.axis_name(self._space, self._shrunk, axis)
            found.append(conditions.AtSizes(space, [axis], name, rule, sharp=not self._gradual))
        return found

    def _rule_for_axis(self, axis: int) -> SizeRule | None:
        size = self._shrunk.sizes[axis]
        if size == 0:
            return SizeRule(SizeRuleKind.EXACTLY, 0)
        if self._gradual:
            return SizeRule(SizeRuleKind.LARGE, size) if self._passes_much_smaller(axis) else None

        next_power_of_two = 2 ** size.bit_length()
        around = {size - 1, size, size + 1, 2 * size, 2 * size + 1, next_power_of_two} - {0}
        sizes = sorted(around.union(_SIZES_TO_TRY))
        rule = self._rule_from_sizes(axis, sizes)
        if rule is not None and rule.has_edge:  # "or more" needs evidence from further on
            return self._rule_from_sizes(axis, sizes + _FAR_SIZES)
        return rule

    def _rule_from_sizes(self, axis: int, sizes: list[int]) -> SizeRule | None:
        cases = {size: self._shrunk.with_size(axis, size) for size in sizes}
        verdicts = {size: self._reproducer.reproduces(case) for size, case in cases.items()}
        failed_at = {size: verdict for size, verdict in verdicts.items() if verdict is not None}
        rule = size_rules.fit(failed_at, lambda size: self._reproducer.fails(self._shrunk.with_size(axis, size)))
        results = self._runner.results
        refused = [size for size, case in cases.items() if case in results and not results[case].accepted]
        return rule and size_rules.within_evidence(rule, failed_at, refused)

    def _passes_much_smaller(self, axis: int) -> bool:
        smaller = self._shrunk.sizes[axis] // MUCH_SMALLER
        if smaller < 2:
            return False
        return self._reproducer.reproduces(self._shrunk.with_size(axis, smaller), narrow_pass_counts=True) is False

    def _rule_for_product(self, axes: list[int]) -> SizeRule | None:
        """A rule about the product of several sizes, if one explains all the cases around the shrunk one."""
        failed_at = self._verdicts_by_product(axes)
        rule = size_rules.fit(failed_at)
        if rule is None or rule.kind in (SizeRuleKind.EXAMPLES, SizeRuleKind.BETWEEN):
            return None
        # An edge that is not at a power of two is more likely that of one size, or of a value.
        first = min(product for product, failed in failed_at.items() if failed)
        if rule.has_edge and not (is_power_of_two(first) or is_power_of_two(first - 1)):
            return None
        return rule

    def _verdicts_by_product(self, axes: list[int]) -> dict[int, bool]:
        """Whether each product of the sizes fails. Empty if two cases with the same product disagree."""
        shrunk = self._shrunk
        cases = [case for case in self._runner.results if replace(case, sizes=shrunk.sizes) == shrunk]
        cases += [shrunk.with_size(axes[0], first).with_size(axes[1], second) for first, second in _SIZE_PAIRS]
        failed_at: dict[int, bool] = {}
        for case in cases:
            verdict = self._reproducer.reproduces(case)
            product = math.prod(case.sizes[axis] for axis in axes)
            if verdict is not None and failed_at.setdefault(product, verdict) != verdict:
                return {}
        return failed_at
