"""Which cases are tried: one variation at a time around a case that the kernel accepts, then all of them at random.

That first case is the *base*. Its *variants* are the base itself, and the base with one option changed.
"""

import itertools
import math
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from enum import Enum
from typing import NamedTuple

import torch

from gradproof._conformance import dimensions, layouts
from gradproof._conformance.cases import GRAD_OUTPUT, Case, InputSpace
from gradproof._conformance.runner import CaseRunner
from gradproof._numerics.tolerances import kernels as tolerances


class Variation(Enum):
    """What sets a case apart from the base. These are the rows of a report's grid, in order."""

    NONE = layouts.CONTIGUOUS
    AS_GIVEN = "as given"
    TRANSPOSED = layouts.TRANSPOSED
    PERMUTED = layouts.PERMUTED
    SLICED = layouts.SLICED
    STRIDED = layouts.STRIDED
    EXPANDED = layouts.EXPANDED
    OFFSET = layouts.OFFSET
    CHANNELS_LAST = layouts.CHANNELS_LAST
    SIZES = "sizes"
    OPTIONS = "options"
    SPECIAL_VALUES = "special values"
    SECOND_CALL = "second call"
    ALL_AT_ONCE = "all at once"


TriedCases = dict[Case, Variation]
"""The cases of a sweep, in the order in which they ran."""

SIZES = (
    *(1, 2, 3, 4, 5),
    *(width + step for width in (8, 16, 32, 64, 128, 256) for step in (-1, 0, 1)),
    *(513, 1024, 1025, 2048, 2049, 4099),
)
"""Around each vector and block width, more thinly as they grow. Zero is tried too."""

QUICK_COST = 2**14
"""While one size is varied, the others are cut until the case costs no more than this many elements."""

_MOST_COST = 2**19
"""A size stops growing where the case would cost more than this, even with the others cut."""

_MOST_REFERENCE_ELEMENTS = 2**21
"""It also stops where the reference would need more memory than this."""

_BEYOND_16_BITS = 65_539
"""More than a 16-bit counter holds, and more than a sum of ones reaches in float16."""

_SEVERAL_BLOCKS = 300
"""A size at which special values fill some blocks of a row and not others."""

_SIZES_FOR_VARIANTS = (1, 67)
"""Each option also meets a single element, and a size with several vectors and a remainder."""

_MANY_VARIANT_AXES = 32
"""From this many pairs of a variant and an axis on, each gets only one of those two sizes."""

_ROUND_SIZES_FROM = (2, 16, 64)
"""A kernel that refuses the usual sizes is offered powers of two, from each of these on."""

_MOST_ROUNDED_COST = 64 * QUICK_COST
_MOST_OPTION_PAIRS = 64
_MIXED_SIZES = tuple(size for size in SIZES if size < 512)
_MIXED_CASES = 24
_MOST_FAILURES_IN_A_ROW_OF_THE_GRID = 3
_SIZES_DESPITE_FAILURES = (67, 1025)
"""A mild fault at every size ends that row early. These are tried even so, since a far worse one may lie behind it."""

_MOST_LAYOUT_TARGETS = 6
_SHORTEST_TO_HALVE = 4
_NEARLY_LINEAR = 1.2


class _LayoutChoice(NamedTuple):
    layout: str
    target: str | None


class _MemoryUse(NamedTuple):
    size: int
    elements: int


class Sweep:
    """Runs the cases of one space on one device.

    Args:
        shared_by: So many samples share out the sizes, so each tries only a part of them.
    """

    def __init__(self, runner: CaseRunner, space: InputSpace, device: str, shared_by: int = 1) -> None:
        self._runner = runner
        self._space = space
        self._device = device
        self._shared_by = shared_by
        self._random = random.Random(space.seed + space.number)
        self._failures: Counter[tuple[str, Variation]] = Counter()
        self._tried: TriedCases = {}

    def run(self, dtypes: Sequence[torch.dtype]) -> TriedCases:
        """Sweep each dtype. The first gets the most cases."""
        for number, dtype in enumerate(dtypes):
            base = self.find_base(dtype)
            if base is not None:
                self._sweep_around(base, first_dtype=number == 0)
        return self._tried

    def find_base(self, dtype: torch.dtype) -> Case | None:
        """The usual case, or else the nearest one that the kernel takes."""
        usual = self._space.usual_case(dtype, self._device)
        if self._try(usual, Variation.NONE):
            return usual
        for case in self._substitutes_for(usual):
            if not self._runner.fatal and self._runner.run(case).accepted:
                self._try(case, Variation.NONE)
                return case
        return None

    def _substitutes_for(self, usual: Case) -> list[Case]:
        """A kernel may need other options, or sizes that are powers of two."""
        resized = [usual]
        for least in _ROUND_SIZES_FROM:
            sizes = tuple(max(least, _next_power_of_two(size)) for size in usual.sizes)
            if self._space.cost(sizes) <= _MOST_ROUNDED_COST:
                resized.append(replace(usual, sizes=sizes))
        cases = []
        for case in resized:
            cases += [case, *self._with_one_option_changed(case)]
        two_changed = [
            second for first in self._with_one_option_changed(usual) for second in self._with_one_option_changed(first)
        ]
        return list(dict.fromkeys(cases + two_changed[:_MOST_OPTION_PAIRS]))

    def _sweep_around(self, base: Case, first_dtype: bool) -> None:
        if self._runner.run(base).passed:
            self._try(replace(base, draw=1, second_call=True), Variation.SECOND_CALL)
            self._try(replace(base, draw=1), Variation.SECOND_CALL)
        if self._space.keeps_strides(base) and self._has_own_strides(base):
            self._try(replace(base, layout=layouts.GIVEN), Variation.AS_GIVEN)

        # A large sample is varied at a part of its size.
        quick = self._made_quick(base)
        if self._try(quick, Variation.SIZES):
            base = quick

        accepted_layouts = self._sweep_layouts(base)
        variants = [base, *self._sweep_options(base)]
        self._sweep_special_values(variants)
        for axis in range(len(base.sizes)):
            self._sweep_sizes(variants, axis, first_dtype)
            if first_dtype:
                self._sweep_sizes_of_variants(variants, axis)
                self._look_behind_failures(base, axis)
        mixed_cases = 2 * _MIXED_CASES if first_dtype else _MIXED_CASES
        for _ in range(mixed_cases // self._shared_by):
            self._try(self._random_mixture(variants, accepted_layouts), Variation.ALL_AT_ONCE)

    def _try(self, case: Case, variation: Variation) -> bool:
        """Run a case, unless its like have failed enough. Returns whether the kernel took it."""
        row = case.dtype, variation
        if self._runner.fatal or self._failures[row] >= _MOST_FAILURES_IN_A_ROW_OF_THE_GRID:
            return False
        result = self._runner.run(case)
        if case not in self._tried:
            self._tried[case] = variation
            if result.status == "failed":
                self._failures[row] += 1
        return result.accepted

    def _has_own_strides(self, case: Case) -> bool:
        reference = self._runner.reference_result(case)
        return reference is not None and not all(map(layouts.is_contiguous_from_start, reference.inputs.tensors))

    def _made_quick(self, case: Case, keep: int | None = None) -> Case:
        """Halve the largest size, apart from that of the axis `keep`, until the case is quick."""
        while self._space.cost(case.sizes) > QUICK_COST:
            others = [axis for axis, size in enumerate(case.sizes) if axis != keep and size >= _SHORTEST_TO_HALVE]
            if not others:
                break
            case = case.halved(max(others, key=case.sizes.__getitem__))
        return case

    # Layouts, options and special values

    def _sweep_layouts(self, base: Case) -> list[_LayoutChoice]:
        """Try each layout on all tensors, and on each alone. Returns those that the kernel takes."""
        reference = self._runner.reference_result(base)
        names = [] if reference is None else reference.inputs.names[:_MOST_LAYOUT_TARGETS]
        if self._runner.run(base).gradients in ("passed", "failed"):
            names.append(GRAD_OUTPUT)
        targets = [None, *names] if len(names) > 1 else [None]

        accepted = []
        # An expanded tensor has other values. It comes last, so that the others share one run of the reference.
        for layout, target in itertools.product([*_layouts_with_same_values(), layouts.EXPANDED], targets):
            if self._try(replace(base, layout=layout, target=target), Variation(layout)):
                accepted.append(_LayoutChoice(layout, target))
        return accepted

    def _sweep_options(self, base: Case) -> list[Case]:
        """Try each value of each option, in each layout. Returns the cases that the kernel takes."""
        accepted = []
        for case in self._with_one_option_changed(base):
            if not self._try(case, Variation.OPTIONS):
                continue
            accepted.append(case)
            if self._runner.run(case).passed:
                for layout in _layouts_with_same_values():
                    self._try(replace(case, layout=layout), Variation(layout))
        return accepted

    def _with_one_option_changed(self, case: Case) -> Iterator[Case]:
        for option, values in enumerate(self._space.options.values()):
            for choice in range(len(values)):
                if choice != case.choices[option]:
                    yield case.with_choice(option, choice)

    def _sweep_special_values(self, variants: list[Case]) -> None:
        base = variants[0]
        long = [self._made_quick(base.with_size(axis, _SEVERAL_BLOCKS), axis) for axis in range(len(base.sizes))]
        for special in range(len(self._space.specials)):
            for case in variants + long:
                self._try(replace(case, special=special), Variation.SPECIAL_VALUES)

    # Sizes

    def _sweep_sizes(self, variants: list[Case], axis: int, first_dtype: bool) -> None:
        """Let one axis grow from 0, for as long as the cases stay affordable."""
        history: list[_MemoryUse] = []
        for size in self._sizes_for(variants[0], axis, first_dtype):
            # The first dtype keeps the usual options, and the others spread over all that the kernel takes.
            variant = variants[0] if first_dtype else self._random.choice(variants)
            case = self._made_quick(variant.with_size(axis, size), axis)
            if self._space.cost(case.sizes) > _MOST_COST or _predict_elements(history, size) > _MOST_REFERENCE_ELEMENTS:
                break
            self._try(case, Variation.SIZES)
            if size and case in self._runner.elements:
                history.append(_MemoryUse(size, self._runner.elements[case]))

    def _sizes_for(self, base: Case, axis: int, first_dtype: bool) -> list[int]:
        """The sizes that fall to this sample, dtype and axis."""
        is_last = dimensions.is_last_dim(self._space, base, axis)
        # Vector widths depend on the dtype, so the last dimension gets every size in each; the others take turns.
        turns = 1 if first_dtype or is_last else max(len(base.sizes) - 1, 1)
        own_part = (self._space.seed + self._space.number) % self._shared_by
        start = own_part + self._shared_by * self._random.randrange(turns)
        *shared, largest = SIZES
        sizes = [0, *shared[start :: self._shared_by * turns], largest]
        if is_last and (first_dtype or base.dtype == "float16"):
            sizes.append(_BEYOND_16_BITS)
        return sizes

    def _sweep_sizes_of_variants(self, variants: list[Case], axis: int) -> None:
        for variant in variants[1:]:
            sizes: Sequence[int] = _SIZES_FOR_VARIANTS
            if len(variants) * len(variant.sizes) >= _MANY_VARIANT_AXES:
                sizes = [self._random.choice(sizes)]
            for size in sizes:
                self._try(self._made_quick(variant.with_size(axis, size), axis), Variation.SIZES)

    def _look_behind_failures(self, base: Case, axis: int) -> None:
        failure = self._runner.run(base).failure
        if failure is None or not tolerances.is_much_worse(1.0, failure.severity):
            return
        for size in _SIZES_DESPITE_FAILURES:
            case = self._made_quick(base.with_size(axis, size), axis)
            if not self._runner.fatal and self._space.cost(case.sizes) <= QUICK_COST:
                self._runner.run(case)
                self._tried.setdefault(case, Variation.SIZES)

    def _random_mixture(self, variants: list[Case], accepted_layouts: list[_LayoutChoice]) -> Case:
        """Half of the sizes change, half of the cases get a layout, and a third get a special value."""
        pick = self._random.choice
        base = variants[0]
        accepted_choices = [sorted({case.choices[option] for case in variants}) for option in range(len(base.choices))]
        choices = tuple(pick(accepted) for accepted in accepted_choices)
        sizes = tuple(pick((size, pick(_MIXED_SIZES))) for size in base.sizes)
        case = replace(base, sizes=sizes, choices=choices)
        if accepted_layouts and self._random.random() < 0.5:
            layout, target = pick(accepted_layouts)
            case = replace(case, layout=layout, target=target)
        specials: Sequence[int | None] = range(len(self._space.specials)) or [None]
        return self._made_quick(replace(case, special=pick([None, None, pick(specials)])))


def _layouts_with_same_values() -> list[str]:
    return [layout for layout in layouts.UNUSUAL if layout != layouts.EXPANDED]


def _next_power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def _predict_elements(history: list[_MemoryUse], size: int) -> float:
    """The reference's memory at a size, from how it has grown so far: an attention's grows with the square."""
    if not history:
        return 0.0
    last = history[-1]
    much_smaller = [use for use in history if 2 * use.size <= last.size]
    if not much_smaller:
        return 0.0
    earlier = much_smaller[-1]
    growth = max(last.elements, 1) / max(earlier.elements, 1)
    power = max(1.0, math.log(growth, last.size / earlier.size))
    predicted = float(last.elements * (size / last.size) ** power)
    # Linear growth holds no surprises, so it may go twice as far.
    return predicted / 2 if power < _NEARLY_LINEAR else predicted
