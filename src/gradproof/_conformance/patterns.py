"""When a failure happens, found by moving a failing case along each axis."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from gradproof._conformance import layouts
from gradproof._conformance.bench import Bench
from gradproof._conformance.cases import PLAIN, Case, eps_of
from gradproof._conformance.probe import Probe
from gradproof._conformance.shrink import boundary
from gradproof._conformance.sweep import SIZES, dims_of, is_last

_PROBES = (*(size for size in SIZES if size < 200), 6, 12, 24, 48, 96)
_WIDTHS = (2, 4, 8, 16, 32, 64, 128, 256, 512, 1024)


class Condition(NamedTuple):
    """Words that follow "only", the axis that they are about, and whether a case meets them.

    It is not `sharp` if the failure sets in gradually, as an error that piles up does. `number` says which size or
    option it is about.
    """

    words: str
    axis: Literal["sample", "dtype", "device", "layout", "special", "option", "values", "size", "elements"]
    holds: Callable[[Case], bool]
    sharp: bool = True
    number: int = 0


class _Rule(NamedTuple):
    """Which sizes fail. It has an `edge` if they begin at some size, and only lists `examples` if no rule fits."""

    words: str
    holds: Callable[[int], bool]
    edge: bool = False
    examples: bool = False


class Search:
    """Describes one failure, given the case in which it was `found` and the `small` one that this shrank to.

    Args:
        tried: The cases of the sweep, which say what dtypes, devices and samples there are.
    """

    def __init__(self, bench: Bench, found: Case, small: Case, probe: Probe, tried: Sequence[Case]) -> None:
        self._bench, self._small, self._tried = bench, small, tried
        self._fails, self._verdict = probe.fails, probe.verdict
        self._gradual = probe.gradual
        self._space = bench.spaces[small.space]
        # A tiny case may pass in another dtype or layout by luck, so each is also tried at larger sizes.
        self._centres = [small, *filter(probe.fails, [replace(small, sizes=found.sizes, starts=found.starts)])]

    def conditions(self) -> list[Condition]:
        """Everything that the failure needs."""
        found = [*self._samples(), *self._places(), *self._layout()]
        if (special := self._small.special) is not None:
            words = f"when the input holds {self._space.specials[special]}"
            found.append(Condition(words, "special", lambda case: case.special == special))
        others = [replace(centre, draw=centre.draw + more) for centre in self._centres for more in (1, 2)]
        passes = (not self._bench.broken and self._bench.run(other).status == "passed" for other in others)
        if not self._gradual and all(passes):
            # Other sizes bring other values, so they would pass or fail by chance.
            return [*found, *self._options(), Condition("for some values", "values", lambda case: True)]
        sizes = list(self._sizes())  # first, in case the budget runs out
        return [*found, *self._options(), *sizes]

    def _among(self, values: Sequence[Any], change: Callable[[Case, Any], Case], room: bool) -> list[Any] | None:
        """The values that fail, or None if none passes."""
        verdicts = {}
        for value in values:
            seen = []
            for centre in self._centres:
                seen.append(self._verdict(change(centre, value), room))
                if seen[-1]:
                    break
            verdicts[value] = True if True in seen else False if False in seen else None
        return [value for value in values if verdicts[value]] if False in verdicts.values() else None

    def _places(self) -> Iterator[Condition]:
        own = [case for case in self._tried if case.space == self._small.space]
        # A dtype whose rounding would hide so small an error says nothing by passing.
        size = 4 * self._bench.run(self._small).strain * eps_of(self._small.dtype)
        names = [name for name in dict.fromkeys(case.dtype for case in own) if eps_of(name) <= size]
        if dtypes := self._among(names, lambda case, name: replace(case, dtype=name), room=False):
            yield Condition(f"in {_either(dtypes)}", "dtype", lambda case: case.dtype in dtypes)
        names = list(dict.fromkeys(case.device for case in own))
        if devices := self._among(names, lambda case, name: replace(case, device=name), room=False):
            yield Condition(f"on {_either(devices)}", "device", lambda case: case.device in devices)

    def _options(self) -> list[Condition]:
        return [found for option in range(len(self._small.choices)) if (found := self._option(option))]

    def _option(self, option: int) -> Condition | None:
        name, values = list(self._space.options.items())[option]
        failing = self._among(range(len(values)), lambda case, i: case.choosing(option, i), room=True)
        if not failing:
            return None
        words = f"for {name}={_either([repr(values[i]) for i in failing])}"
        return Condition(words, "option", lambda case: case.choices[option] in failing, not self._gradual, option)

    def _layout(self) -> Iterator[Condition]:
        small = self._small
        if small.layout == PLAIN:
            return
        failing = [
            name
            for name in layouts.LAYOUTS
            if any(self._fails(replace(centre, layout=name)) for centre in self._centres)
        ]
        what = small.target or "each tensor"
        if not failing:
            words = f"when {what} has the sample's own strides"
        elif failing == [layouts.EXPANDED]:
            words = f"when {what} is expanded, or perhaps whenever its slices are equal"
        elif len(failing) > 2:
            words = f"when {what} is not contiguous ({', '.join(failing)})"
        else:
            words = f"when {what} is {_either([layouts.LAYOUTS[name] for name in failing])}"
        yield Condition(words, "layout", lambda case: case.layout != PLAIN)

    def _samples(self) -> Iterator[Condition]:
        """What sets the samples that fail apart from those that do not."""
        if len(self._bench.spaces) < 2:
            return
        verdicts = [(case.space, self._verdict(case)) for case in self._tried]
        failing = {space for space, verdict in verdicts if verdict}
        passing = {space for space, verdict in verdicts if verdict is False} - failing
        if not passing:
            return
        spaces = self._bench.spaces
        telling = []
        for name in self._space.fixed:
            bad, good = (
                [repr(spaces[n].fixed.get(name, "a tensor")) for n in sorted(group)] for group in (failing, passing)
            )
            telling += [f"{name}={_either(list(dict.fromkeys(bad)))}"] * (not set(bad) & set(good))
        words = f"for {_either([f'samples[{number}]' for number in sorted(failing)])}"
        words = f"for {telling[0]}" if len(telling) == 1 else words + f" ({', '.join(telling)})" * bool(telling)
        yield Condition(words, "sample", lambda case: case.space in failing)

    def _sizes(self) -> Iterator[Condition]:
        small = self._small
        rules = {axis: rule for axis in range(len(small.sizes)) if (rule := self._rule(axis)) is not None}
        if len(rules) > 1 and not self._gradual and (total := self._total(list(rules))) is not None:
            yield total
            return
        for axis, rule in rules.items():

            def meets(case: Case, axis: int = axis, holds: Callable[[int], bool] = rule.holds) -> bool:
                return case.space != small.space or holds(case.sizes[axis])

            yield Condition(f"when {self._name(axis)} {rule.words}", "size", meets, not self._gradual, axis)

    def _rule(self, axis: int) -> _Rule | None:
        small, size = self._small, self._small.sizes[axis]
        if size == 0:
            return _Rule("is 0", lambda n: n == 0)
        if self._gradual:
            clean = size >= 32 and self._verdict(small.sized(axis, size // 16), False) is False
            return _Rule(f"is large ({size} here)", lambda n: 16 * n > size, edge=True) if clean else None
        sizes = {*_PROBES, size - 1, size, size + 1, 2 * size, 2 * size + 1, 2 ** size.bit_length()} - {0}
        verdicts = {n: self._verdict(small.sized(axis, n)) for n in sorted(sizes)}
        return _fit({n: v for n, v in verdicts.items() if v is not None}, lambda n: self._fails(small.sized(axis, n)))

    def _total(self, axes: list[int]) -> Condition | None:
        """A rule about the product of several sizes, if one explains all the probes around the small case."""
        small, seen = self._small, dict[int, bool]()
        mixed = [small.sized(axes[0], a).sized(axes[1], b) for a in (2, 4, 8, 16) for b in (2, 3, 4, 8)]
        near = [case for case in list(self._bench.outcomes) if replace(case, sizes=small.sizes) == small]
        for case in near + mixed:
            verdict, count = self._verdict(case), math.prod(case.sizes[axis] for axis in axes)
            if verdict is not None and seen.setdefault(count, verdict) != verdict:
                return None
        rule = _fit(seen, None)
        if rule is None or rule.examples:
            return None
        low = min(count for count, verdict in seen.items() if verdict)
        # An edge that is no power of two is more likely that of one size, or of a value.
        if rule.edge and low & (low - 1) and (low - 1) & (low - 2):
            return None
        holds = rule.holds
        return Condition(
            f"when the number of elements {rule.words}",
            "elements",
            lambda case: case.space != small.space or holds(math.prod(case.sizes[axis] for axis in axes)),
        )

    def _name(self, axis: int) -> str:
        name, home = list(self._space.sizes)[axis], replace(self._small, sizes=tuple(self._space.sizes.values()))
        if is_last(self._bench, home, axis):
            return "the last dimension"
        dims = dims_of(self._bench, home, axis)
        return f"{name} (dim {dims[0][1]} of {dims[0][0]})" if dims and name.isidentifier() else name


def sentence(conditions: Sequence[Condition], also: str | None) -> str | None:
    """Such as "only in float16 and for mode='mean'". `also` is a failing input that does not meet the conditions."""
    words = [condition.words for condition in conditions]
    if not words:
        return None
    text = words[0] if len(words) == 1 else f"{', '.join(words[:-1])}{',' * (len(words) > 2)} and {words[-1]}"
    return f"only {text}" if also is None else f"{text}, and for other inputs too, such as {also}"


def _fit(seen: dict[int, bool], fails: Callable[[int], bool] | None) -> _Rule | None:
    """The simplest rule for which sizes fail. `fails` can try further sizes, to find an upper end exactly."""
    failing, passing = (sorted(n for n, verdict in seen.items() if verdict is wanted) for wanted in (True, False))
    if not passing or not failing:
        return None
    low, high = failing[0], failing[-1]
    if fails is not None and passing[0] > high:
        high = boundary(high, passing[0], lambda n: not fails(n)) - 1
    rules = [
        _Rule(f"is {low} or more", lambda n: n >= low, edge=True),
        _Rule(f"is {low}" if low == high else f"is {high} or less", lambda n: n == low if low == high else n <= high),
        _Rule("is not a power of two", lambda n: n & (n - 1) != 0),
    ]
    rules += [rule for width in _WIDTHS for rule in _multiples(width, low)]
    for rule in rules:
        if all(rule.holds(n) == verdict for n, verdict in seen.items()):
            return rule
    above = [n for n in passing if n > low]
    if not above or 4 * len(above) <= len(failing) or 4 * low > above[-1]:  # rounding or the values blur the edge
        return _Rule(f"is about {low} or more", lambda n: 2 * n >= low, edge=True) if passing[0] < low else None
    return _Rule(
        f"has certain values, such as {_either([str(n) for n in failing[:3]])} but not {above[0]}",
        lambda n: seen.get(n, True),
        examples=True,
    )


def _multiples(m: int, low: int) -> list[_Rule]:
    uneven = "odd" if m == 2 else f"not a multiple of {m}"
    return [
        _Rule(f"is {uneven}", lambda n: n % m != 0),
        _Rule("is even" if m == 2 else f"is a multiple of {m}", lambda n: n % m == 0),
        _Rule(f"is {low} or more and {uneven}", lambda n: n >= low and n % m != 0, edge=True),
        _Rule(f"is one more than a multiple of {m}", lambda n: n % m == 1),
    ]


def _either(words: Sequence[str]) -> str:
    return words[0] if len(words) == 1 else f"{', '.join(words[:-1])} or {words[-1]}"
