"""Which cases are tried: each axis by itself around a case that the kernel accepts, then all of them at random."""

import itertools
import math
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from gradproof._conformance import layouts
from gradproof._conformance.bench import Bench
from gradproof._conformance.cases import PLAIN, SEEDS, Case, Space
from gradproof._conformance.truth import ReferenceResult
from gradproof._numerics import measures

SIZES = (
    1,
    2,
    3,
    4,
    5,
    7,
    8,
    9,
    15,
    16,
    17,
    31,
    32,
    33,
    63,
    64,
    65,
    127,
    128,
    129,
    255,
    256,
    257,
    513,
    1024,
    1025,
    2048,
    2049,
    4099,
)
"""Around each vector and block width, more thinly as they grow. Zero is tried too."""

_MIXED_SIZES = tuple(size for size in SIZES if size < 512)
_LONGEST = 65_539
BUDGET = 2**14
_MOST_ELEMENTS = 2**21
_MIXED = 24
_MOST_FAILURES = 3
_MOST_TARGETS = 6


class Sweep:
    """Runs the cases of one space on one device.

    Attributes:
        tried: Each case, and what was varied in it.

    Args:
        share: Only every `share`-th size is tried, since the next samples in the list try the rest.
    """

    def __init__(self, bench: Bench, space: Space, device: str, share: int) -> None:
        self._bench, self._space, self._device, self._share = bench, space, device, share
        self._random = random.Random(space.seed + space.number)
        self._failures: Counter[tuple[str, str]] = Counter()
        self.tried: dict[Case, str] = {}

    def run(self, dtypes: Sequence[torch.dtype]) -> None:
        """Sweep each dtype. The first gets the most cases."""
        for number, dtype in enumerate(dtypes):
            home = self.accepted(self._space.home(dtype, self._device))
            if home is None:
                continue
            if self._bench.run(home).status == "passed":
                self._try(replace(home, draw=1, again=True), "second call")
                self._try(replace(home, draw=1), "second call")
            if self._space.is_sample(home) and not self._is_plain(home):
                self._try(replace(home, layout=layouts.GIVEN), "as given")
            home = self._smaller(home)
            usable = self._layouts(home, every_target=True)
            variants = [home, *self._options(home)]
            self._specials(home, variants)
            for axis in range(len(home.sizes)):
                self._sizes(variants, axis, first=number == 0)
            for _ in range(_MIXED * (2 if number == 0 else 1) // self._share):
                self._try(self._mixed(variants, usable), "all at once")

    def _try(self, case: Case, varied: str) -> bool:
        """Run a case, unless its like have failed enough. Returns whether the kernel took it."""
        if self._bench.broken or self._failures[case.dtype, varied] >= _MOST_FAILURES:
            return False
        status = self._bench.run(case).status
        if case not in self.tried:
            self.tried[case] = varied
            self._failures[case.dtype, varied] += status == "failed"
        return status not in ("unsupported", "skipped")

    def accepted(self, home: Case) -> Case | None:
        """The nearest case that the kernel takes: it may need other options, or sizes that are powers of two."""
        if self._try(home, PLAIN):
            return home
        rounded = [
            replace(home, sizes=tuple(max(least, 2 ** (size - 1).bit_length()) for size in home.sizes))
            for least in (2, 16, 64)
        ]
        centres = [home, *(case for case in rounded if self._space.cost(case.sizes) <= 64 * BUDGET)]
        near = [case for centre in centres for case in [centre, *self._neighbours(centre)]]
        pairs = [other for case in self._neighbours(home) for other in self._neighbours(case)]
        for case in dict.fromkeys(near + pairs[:64]):
            if not self._bench.broken and self._bench.run(case).status not in ("unsupported", "skipped"):
                self._try(case, PLAIN)
                return case
        return None

    def _neighbours(self, case: Case) -> Iterator[Case]:
        for option, values in enumerate(self._space.options.values()):
            yield from (case.choosing(option, i) for i in range(len(values)) if i != case.choices[option])

    def _is_plain(self, case: Case) -> bool:
        truth = self._bench.truth(case)
        return not isinstance(truth, ReferenceResult) or all(
            layouts.is_plain(tensor) for _, tensor in truth.inputs.tensors()
        )

    def _smaller(self, home: Case) -> Case:
        """A large sample is varied at a part of its size."""
        case = self._fitted(home)
        return case if self._try(case, "sizes") else home

    def _fitted(self, case: Case, keep: int | None = None) -> Case:
        """Halve the largest of the other sizes until the case is quick."""
        while self._space.cost(case.sizes) > BUDGET:
            others = [axis for axis, size in enumerate(case.sizes) if axis != keep and size > 3]
            if not others:
                break
            axis = max(others, key=lambda other: case.sizes[other])
            case = case.sized(axis, (case.sizes[axis] + 1) // 2)
        return case

    def _layouts(self, home: Case, every_target: bool) -> list[tuple[str, str | None]]:
        """Try each layout on all tensors, and on each alone. Returns those that the kernel takes."""
        truth = self._bench.truth(home)
        names = (
            [name for name, _ in truth.inputs.tensors()][:_MOST_TARGETS] if isinstance(truth, ReferenceResult) else []
        )
        graph = self._bench.run(home).gradients in ("passed", "failed")
        targets = [None, *(names + [SEEDS] * graph if every_target and len(names) + graph > 1 else [])]
        # An expanded tensor has other values, so it comes last and the others share one truth.
        order = sorted(layouts.LAYOUTS, key=lambda layout: layout == layouts.EXPANDED)
        pairs = itertools.product(order if every_target else order[:-1], targets)
        return [pair for pair in pairs if self._try(replace(home, layout=pair[0], target=pair[1]), pair[0])]

    def _options(self, home: Case) -> list[Case]:
        """Try each value of each option, in each layout. Returns the cases that the kernel takes."""
        found = []
        for case in self._neighbours(home):
            if self._try(case, "options"):
                found.append(case)
                if self._bench.run(case).status == "passed":
                    self._layouts(case, every_target=False)
        return found

    def _specials(self, home: Case, variants: list[Case]) -> None:
        for special in range(len(self._space.specials)):
            wide = [self._fitted(home.sized(axis, 300), axis) for axis in range(len(home.sizes))]
            for case in variants + wide:
                self._try(replace(case, special=special), "special values")

    def _sizes(self, variants: list[Case], axis: int, first: bool) -> None:
        last = is_last(self._bench, variants[0], axis)
        # Vector widths depend on the dtype, so the last dimension gets every size in each; the others take turns.
        turns = 1 if first or last else max(len(variants[0].sizes) - 1, 1)
        start = (self._space.seed + self._space.number) % self._share + self._share * self._random.randrange(turns)
        sizes = [
            *SIZES[:-1][start :: self._share * turns],
            SIZES[-1],
            *[_LONGEST] * (last and (first or variants[0].dtype == "float16")),
        ]
        history: list[tuple[int, int]] = []
        for size in [0, *sizes]:
            # The first dtype keeps the usual options, and the others spread over all that the kernel takes.
            case = self._fitted((variants[0] if first else self._random.choice(variants)).sized(axis, size), axis)
            if self._space.cost(case.sizes) > _MOST_ELEMENTS / 4 or _predicted(history, size) > _MOST_ELEMENTS:
                break
            self._try(case, "sizes")
            if size and case in self._bench.elements:
                history.append((size, self._bench.elements[case]))
        for variant in variants[1:] if first else ():
            for size in (1, 67) if len(variants) * len(variant.sizes) < 32 else (self._random.choice((1, 67)),):
                self._try(self._fitted(variant.sized(axis, size), axis), "sizes")

    def _mixed(self, variants: list[Case], usable: list[tuple[str, str | None]]) -> Case:
        pick = self._random.choice
        choices = tuple(pick(sorted({case.choices[i] for case in variants})) for i in range(len(variants[0].choices)))
        sizes = tuple(pick((size, pick(_MIXED_SIZES))) for size in variants[0].sizes)
        layout, target = pick(usable) if usable and self._random.random() < 0.5 else (PLAIN, None)
        special = pick([None, None, pick([*range(len(self._space.specials))] or [None])])
        return self._fitted(
            replace(variants[0], sizes=sizes, choices=choices, layout=layout, target=target, special=special)
        )


def dims_of(bench: Bench, case: Case, axis: int) -> list[tuple[str, int, int]]:
    """The dimensions that equal one size, as (tensor, dim, number of dims)."""
    size = max(case.sizes[axis], 2)
    step = 2 if size > 2 else 1  # an even size may have to stay even
    small, large = (bench.spaces[case.space].build(case.sized(axis, n)) for n in (size, size - step))
    if small is None or large is None:
        return []
    pairs = zip(small.tensors(), large.tensors(), strict=False)
    return [
        (name, d, a.ndim)
        for (name, a), (_, b) in pairs
        if a.ndim == b.ndim
        for d in range(a.ndim)
        if (a.shape[d], b.shape[d]) == (size, size - step)
    ]


def is_last(bench: Bench, case: Case, axis: int) -> bool:
    """Whether a size is the last dimension of the first floating-point argument."""
    inputs, dims = bench.spaces[case.space].build(case), dims_of(bench, case, axis)
    named = sorted(inputs.tensors() if inputs else [], key=lambda pair: not measures.is_float(pair[1].dtype))
    return any((name, dim + 1) == (named[0][0], ndim) for name, dim, ndim in dims)


def _predicted(history: list[tuple[int, int]], size: int) -> float:
    """The reference's memory at a size, from how it has grown: an attention's grows with the square."""
    earlier = [entry for entry in history if 2 * entry[0] <= history[-1][0]]
    if not earlier:
        return 0.0
    (a, at_a), (b, at_b) = earlier[-1], history[-1]
    power = max(1.0, math.log(max(at_b, 1) / max(at_a, 1), b / a))
    return float(at_b * (size / b) ** power) / (2 if power < 1.2 else 1)
