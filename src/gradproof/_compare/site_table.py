"""`report.sites` for a comparison: a row for each call site of the candidate, with its status and its errors."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from gradproof._compare.alignment import Alignment
from gradproof._run.model import Call, Run

Row = dict[str, Any]

_LARGEST = 1e30
"""Stands for an infinite error, which a plot cannot show."""


class SiteError(NamedTuple):
    """The error that was measured at a site's output, and what rounding explains of it."""

    site: str
    error: float
    honest: float


def rows(run: Run, calls: Iterable[Call], depth: int = 0) -> Iterator[Row]:
    """A row for each of some calls and all within them."""
    for call in calls:
        yield {"site": call.site, "type": run.module(call.path).type, "depth": depth}
        yield from rows(run, call.children, depth + 1)


def table(alignment: Alignment, errors: Iterable[SiteError] = ()) -> dict[str, Row]:
    """By site. Each is "same" or "unmatched" so far, and has the largest of its errors."""
    matched = {pair.site for pair in alignment.walk() if not pair.outside}
    found = {}
    for top in alignment.tops:
        for row in rows(alignment.runs.candidate, top.candidate.children if top.outside else [top.candidate]):
            found[row["site"]] = row | {"status": "same" if row["site"] in matched else "unmatched"}
    for site, error, honest in sorted(errors, key=lambda each: each.error):
        found[site] |= {"error": finite(error), "honest": finite(honest)}
    return found


def finite(error: float) -> float:
    """An error as a row holds it."""
    return min(error, _LARGEST)
