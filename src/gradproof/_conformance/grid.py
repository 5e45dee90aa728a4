"""What a sweep covered: the grid of its cases, and notes on what the kernel refused."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from gradproof._conformance import layouts
from gradproof._conformance.cases import Case, InputSpace
from gradproof._conformance.runner import CaseRunner
from gradproof._conformance.sweep import TriedCases, Variation
from gradproof._report import ReportBuilder
from gradproof._report.words import counted, listing

_STATUSES = ("passed", "failed", "unsupported", "known")
_GRADIENTS_ROW = "gradients"
_ROWS = [*(variation.value for variation in Variation), _GRADIENTS_ROW]
_MOST_LISTED = 8


@dataclass(frozen=True)
class _Refusal:
    """What one refused case shows to be unsupported: a sort of thing, such as "dtypes", and which ones."""

    sort: str
    items: list[str]


def add_grid(runner: CaseRunner, tried: TriedCases, builder: ReportBuilder) -> None:
    """Add the grid and the notes."""
    builder.grid = _cells(runner, tried)
    for note in _refusal_notes(runner, tried):
        builder.note(note)
    builder.notes += known_failure_notes(count_known_failures(runner, tried))
    if runner.float32_inside:
        builder.note(
            "In float64 it is only as accurate as in float32. To make that a finding, name float64 in dtypes=."
        )
    if resolutions := _resolution_by_dtype(runner, tried):
        limits = ", ".join(f"{share:.0e} in {dtype}" for dtype, share in resolutions.items())
        builder.note(f"At the usual sizes, outputs may be off by {limits}, which counts as rounding.")


def count_known_failures(runner: CaseRunner, tried: Iterable[Case]) -> Counter[str]:
    """How many cases each known failure excused."""
    results = (runner.results[case] for case in tried)
    return Counter(result.reason for result in results if result.status == "known")


def known_failure_notes(counts: Counter[str]) -> list[str]:
    """Those counts in words."""
    return [f"Known to fail, in {counted(count, 'case')}: {reason}" for reason, count in counts.items()]


def _cells(runner: CaseRunner, tried: TriedCases) -> list[dict[str, Any]]:
    """For each dtype, device and row, how many cases ended in each way."""
    counts: dict[tuple[str, str, str], Counter[str]] = defaultdict(Counter)
    for case, variation in tried.items():
        result = runner.results[case]
        if result.status in _STATUSES:
            counts[case.dtype, case.device, variation.value][result.status] += 1
        if result.gradients in _STATUSES:
            counts[case.dtype, case.device, _GRADIENTS_ROW][result.gradients] += 1
    cells: list[dict[str, Any]] = [
        {"dtype": dtype, "device": device, "varied": row, **{status: count[status] for status in _STATUSES}}
        for (dtype, device, row), count in counts.items()
    ]
    return sorted(cells, key=lambda cell: _ROWS.index(cell["varied"]))


def _resolution_by_dtype(runner: CaseRunner, tried: TriedCases) -> dict[str, float]:
    widest: dict[str, float] = {}
    for case, variation in tried.items():
        resolution = runner.results[case].resolution
        if variation is Variation.NONE and resolution:
            widest[case.dtype] = max(widest.get(case.dtype, 0.0), resolution)
    return widest


def _refusal_notes(runner: CaseRunner, tried: TriedCases) -> list[str]:
    """One note for each sort of thing that the kernel refuses, with its first error."""
    accepted = {(case.dtype, case.device) for case in tried if runner.results[case].accepted}
    bases = {(case.space, case.dtype, case.device): case for case in tried if tried[case] is Variation.NONE}
    items: dict[str, list[str]] = defaultdict(list)
    first_errors: dict[str, str] = {}
    for case, variation in tried.items():
        base = bases[case.space, case.dtype, case.device]
        refusal = _refusal(runner, case, variation, base, dtype_accepted=(case.dtype, case.device) in accepted)
        if refusal is not None:
            items[refusal.sort] += refusal.items
            first_errors.setdefault(refusal.sort, runner.results[case].reason)
    return [
        f"Unsupported {sort}: {listing(list(dict.fromkeys(items[sort])), _MOST_LISTED)} ({error})."
        for sort, error in first_errors.items()
    ]


def _refusal(runner: CaseRunner, case: Case, variation: Variation, base: Case, dtype_accepted: bool) -> _Refusal | None:
    """What a case shows to be unsupported, if anything."""
    result = runner.results[case]
    if result.gradients == "unsupported":
        if variation is Variation.NONE:
            return _Refusal("gradients", [f"in {case.dtype}"])
        if runner.results[base].gradients != "unsupported":
            return _Refusal("gradients", [f"for some {variation.value} cases"])
    # In these two, no single thing can be blamed.
    if result.status != "unsupported" or variation in (Variation.ALL_AT_ONCE, Variation.SECOND_CALL):
        return None
    if not dtype_accepted:
        return _Refusal("dtypes", [case.dtype if case.device == "cpu" else f"{case.dtype} on {case.device}"])
    return _refused_variation(runner.space_of(case), case, variation, base)


def _refused_variation(space: InputSpace, case: Case, variation: Variation, base: Case) -> _Refusal:
    if variation.value in layouts.UNUSUAL:
        return _Refusal("layouts", [variation.value])
    if variation is Variation.SPECIAL_VALUES:
        return _Refusal(variation.value, [str(space.special_value(case))])

    usual, facts = space.facts(base), space.facts(case)
    keys = space.sizes if variation is Variation.SIZES else facts
    # An option may be a tensor or NaN, for which `!=` gives no answer.
    changed = [key for key in keys if facts[key] is not usual[key] and repr(facts[key]) != repr(usual[key])]
    sort = "inputs" if variation in (Variation.NONE, Variation.AS_GIVEN) else variation.value
    return _Refusal(sort, [f"{key}={facts[key]!r}" for key in changed] or [f"samples[{case.space}]"])
