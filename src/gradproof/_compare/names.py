"""`names=`: patterns that turn the reference's module paths into the candidate's."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from gradproof._report import GradproofError

_MOST_STARS = 4


class NameMap:
    """A validated mapping. Each `*` of a pattern is carried over, in order.

    Attributes:
        unused: The patterns that have not yet led to a module of the candidate.
    """

    def __init__(self, names: Any) -> None:
        if names is not None and not isinstance(names, Mapping):
            raise GradproofError(
                f"names= must be a dict such as {{'layers.*': 'blocks.*'}}, not {type(names).__name__}."
            )
        self._rules = dict(names or {})
        for source, target in self._rules.items():
            if not (isinstance(source, str) and isinstance(target, str)):
                raise GradproofError(f"names= maps module paths to module paths, not {source!r:.60} to {target!r:.60}.")
            if source.count("*") != target.count("*") or source.count("*") > _MOST_STARS:
                raise GradproofError(
                    f"names= maps {source!r} to {target!r}. Give both the same number of *, at most {_MOST_STARS}."
                )
        self.unused = list(self._rules)

    def targets(self, path: str) -> Iterator[tuple[str, str]]:
        """Each pattern that matches a path, with the path that it gives."""
        for source, target in self._rules.items():
            found = re.fullmatch("(.*?)".join(map(re.escape, source.split("*"))), path)
            if found:
                parts = zip(target.split("*"), (*found.groups(), ""), strict=True)
                yield source, "".join(fixed + carried for fixed, carried in parts)

    def used(self, pattern: str) -> None:
        """A pattern led to a module."""
        if pattern in self.unused:
            self.unused.remove(pattern)
