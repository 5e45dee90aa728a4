"""A report's coverage, arranged for the terminal and the page."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

Row = Mapping[str, Any]

_WORST_FIRST = ["failed", "not checked", "excluded", "not applicable", "verified"]
_UNCOUNTED = {"run": "a part of the run", "backward": "the backward"}


def one_line(rows: Sequence[Row]) -> str:
    """Such as "1 output, 4 weights and 3 sites verified; 2 weights not applicable"."""
    counts = _counts(rows)
    order = ["verified", *_WORST_FIRST[:-1]]
    return "; ".join(f"{_parts(counts[status])} {status}" for status in order if counts[status])


class Group(NamedTuple):
    """The names that share all else. `detail` is their resolution, or the reason why they have none."""

    status: str
    part: str
    phase: str
    detail: str
    names: list[str]


def groups(rows: Sequence[Row]) -> list[Group]:
    """The rows in a few groups, however large the model. Those that a reader has to act on come first."""
    names: dict[tuple[str, str, str, str], list[str]] = {}
    for row in sorted(rows, key=lambda row: _WORST_FIRST.index(row["status"])):
        name = row["name"] or ("(root)" if row["part"] == "site" else "")
        names.setdefault((row["status"], row["part"], row["phase"] or "", _detail(row)), []).append(name)
    return [Group(*key, members) for key, members in names.items()]


def _detail(row: Row) -> str:
    if row["resolution"] is None:
        return row["reason"] or ""
    return f"{row['resolution']:.0e}" if row["resolution"] else "exact"


def _counts(rows: Sequence[Row]) -> dict[str, Counter[str]]:
    """How many of each part have each status. A site or tensor counts once, though it has a row for each phase."""
    # A frozen weight whose value was verified counts as verified, and one with any gap does not.
    precedence = ["failed", "not checked", "excluded", "verified", "not applicable"]
    statuses: dict[tuple[str, str], list[str]] = {}
    for row in rows:
        part = "backward" if (row["part"], row["phase"]) == ("run", "backward") else row["part"]
        statuses.setdefault((part, row["name"]), []).append(row["status"])
    counts: dict[str, Counter[str]] = {status: Counter() for status in precedence}
    for (part, _), found in statuses.items():
        counts[min(found, key=precedence.index)][part] += 1
    return counts


def _parts(counts: Counter[str]) -> str:
    *others, last = [_counted(part, count) for part, count in counts.items()]
    return f"{', '.join(others)} and {last}" if others else last


def _counted(part: str, count: int) -> str:
    if part in _UNCOUNTED:
        return _UNCOUNTED[part]
    plural = "properties" if part == "property" else f"{part}s"
    return f"{count} {part if count == 1 else plural}"
