"""What a sweep covered: the grid of its cases, and notes on what the kernel refused."""

from collections import Counter
from collections.abc import Iterable, Mapping

from gradproof._conformance import layouts
from gradproof._conformance.bench import Bench
from gradproof._conformance.cases import PLAIN, Case
from gradproof._report import ReportBuilder
from gradproof._report.words import listing

_COUNTED = ("passed", "failed", "unsupported", "known")
_ROWS = (
    PLAIN,
    "as given",
    *layouts.LAYOUTS,
    "sizes",
    "options",
    "special values",
    "second call",
    "all at once",
    "gradients",
)


def describe(bench: Bench, tried: Mapping[Case, str], builder: ReportBuilder) -> None:
    """Add the grid and the notes."""
    cells: dict[tuple[str, str, str], Counter[str]] = {}
    for case, varied in tried.items():
        outcome = bench.outcomes[case]
        for row, status in ((varied, outcome.status), ("gradients", outcome.gradients)):
            if status in _COUNTED:
                cells.setdefault((case.dtype, case.device, row), Counter())[status] += 1
    builder.grid = [
        {"dtype": dtype, "device": device, "varied": row, **{status: counts[status] for status in _COUNTED}}
        for (dtype, device, row), counts in sorted(cells.items(), key=lambda cell: _ROWS.index(cell[0][2]))
    ]
    _refusals(bench, tried, builder)
    builder.notes += known_notes(known_among(bench, tried))
    if bench.narrow:
        builder.note(
            "In float64 it is only as accurate as in float32. To make that a finding, name float64 in dtypes=."
        )
    finest: dict[str, float] = {}
    for case, varied in tried.items():
        if varied == PLAIN and bench.outcomes[case].resolution:
            finest[case.dtype] = max(finest.get(case.dtype, 0.0), bench.outcomes[case].resolution)
    if finest:
        limits = ", ".join(f"{share:.0e} in {dtype}" for dtype, share in finest.items())
        builder.note(f"At the usual sizes, outputs may be off by {limits}.")


def known_among(bench: Bench, tried: Iterable[Case]) -> Counter[str]:
    """How many cases each known failure excused."""
    return Counter(outcome.reason for case in tried if (outcome := bench.outcomes[case]).status == "known")


def known_notes(known: Counter[str]) -> list[str]:
    """Those counts in words."""
    return [f"Known to fail, in {count} case{'s' * (count > 1)}: {reason}" for reason, count in known.items()]


def _refusals(bench: Bench, tried: Mapping[Case, str], builder: ReportBuilder) -> None:
    """One note for each sort of thing that the kernel refuses, with its first error."""
    taken = {
        (case.dtype, case.device) for case in tried if bench.outcomes[case].status in ("passed", "failed", "known")
    }
    homes = {(case.space, case.dtype, case.device): case for case, varied in tried.items() if varied == PLAIN}
    sorts: dict[str, tuple[dict[str, None], str]] = {}
    for case, varied in tried.items():
        outcome, space = bench.outcomes[case], bench.spaces[case.space]
        home = homes[case.space, case.dtype, case.device]
        if outcome.gradients == "unsupported" and (varied == PLAIN or bench.outcomes[home].gradients != "unsupported"):
            sort, names = "gradients", [f"in {case.dtype}" if varied == PLAIN else f"for some {varied} cases"]
        elif outcome.status != "unsupported" or varied in ("all at once", "second call"):
            continue
        elif (case.dtype, case.device) not in taken:
            sort, names = "dtypes", [case.dtype + f" on {case.device}" * (case.device != "cpu")]
        elif varied in layouts.LAYOUTS:
            sort, names = "layouts", [varied]
        elif varied == "special values":
            sort, names = varied, [str(space.facts(case)["special"])]
        else:
            usual, facts = space.facts(home), space.facts(case)
            changed = [
                key
                for key in (space.sizes if varied == "sizes" else facts)
                if facts[key] is not usual[key] and repr(facts[key]) != repr(usual[key])
            ]
            sort, names = (
                ("inputs" if varied in (PLAIN, "as given") else varied),
                [f"{key}={facts[key]!r}" for key in changed] or [f"samples[{case.space}]"],
            )
        sorts.setdefault(sort, ({}, outcome.reason))[0].update(dict.fromkeys(names))
    for sort, (found, reason) in sorts.items():
        builder.note(f"Unsupported {sort}: {listing(list(found), 8)} ({reason}).")
