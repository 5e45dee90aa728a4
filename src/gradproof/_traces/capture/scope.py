"""What one recording covers, and where it goes."""

from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gradproof._report import GradproofError
from gradproof._run import arguments
from gradproof._run.sites import Sites
from gradproof._traces.capture import placement
from gradproof._traces.store import folder
from gradproof._traces.store.writer import Written


@dataclass
class Scope:
    """The validated arguments of `record`. `steps` and `include` are None for all.

    `written` has the tensors of the last recorded step.
    """

    sites: Sites
    path: Path
    steps: Container[int] | None
    detail: str
    include: tuple[str, ...] | None
    exclude: tuple[str, ...]
    overwrite: bool
    seat: folder.Seat
    written: Written = field(default_factory=Written)

    @classmethod
    def of(cls, path: Any, steps: Any, detail: Any, include: Any, exclude: Any, overwrite: bool) -> "Scope":
        """Check what the user gave. The scope has no model yet."""
        if detail not in ("full", "sketch"):
            raise GradproofError(f'detail must be "full" or "sketch", not {detail!r:.40}.')
        included = None if include is None else arguments.globs("include", include)
        excluded = () if exclude is None else arguments.globs("exclude", exclude)
        root = folder.as_path(path, "The trace's folder").absolute()
        scope = cls(
            Sites({}), root, _validated_steps(steps), detail, included, excluded, bool(overwrite), placement.seat()
        )
        folder.require_free(root, scope.overwrite, scope.seat)
        return scope

    def covers(self, site: str) -> bool:
        """Whether a call site is recorded."""
        included = self.include is None or self.sites.matches(site, self.include)
        return included and not (self.exclude and self.sites.matches(site, self.exclude))


class Ranges:
    """Steps given as ranges, which may be too long to list."""

    def __init__(self, ranges: Iterable[range]) -> None:
        self._ranges = list(ranges)

    def __contains__(self, step: object) -> bool:
        return any(step in each for each in self._ranges)


def _validated_steps(steps: Any) -> Container[int] | None:
    """None stands for all. A range stays a range, since it may be huge."""
    if steps is None or isinstance(steps, Ranges):
        return steps
    if isinstance(steps, range) and steps and min(steps[0], steps[-1]) >= 0:
        return steps
    # An empty or negative range, like any text, counts as one item that is no number.
    listed = list(steps) if isinstance(steps, Iterable) and not isinstance(steps, str | range) else [steps]
    if not listed or not all(hasattr(s, "__index__") and not isinstance(s, bool) and s >= 0 for s in listed):
        raise GradproofError(
            f"steps= takes step numbers from 0, such as [0, 10] or range(0, 1000, 50), not {steps!r:.60}."
        )
    return frozenset(map(int, listed))
