"""What the candidate may call one of the reference's modules or weights: the user's `names=`, or the same name."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from gradproof._report import GradproofError, ReportBuilder
from gradproof._report.words import listing

_MOST_STARS = 4


def plain(path: str) -> str:
    """A path without the `module.` of a wrapper that the user wrote."""
    return ".".join(part for part in path.split(".") if part != "module")


class NameMap:
    """A validated `names=`. Each `*` of a pattern is carried over, in order."""

    def __init__(self, names: Any) -> None:
        if names is not None and not isinstance(names, Mapping):
            raise GradproofError(
                f"names= must be a dict such as {{'layers.*': 'blocks.*'}}, not {type(names).__name__}."
            )
        self._rules = dict(names or {})
        for source, target in self._rules.items():
            _validate(source, target)
        self._unused = list(self._rules)

    def targets(self, name: str, paired: Mapping[str, str] | None = None) -> Iterator[str]:
        """The candidate's possible names for a module or a weight, the most specific first and its own name last.

        What is inside a module follows that module, whether a rule renames it or it is among the `paired` paths.
        """
        yield from self._mapped(name).values()
        parts = name.split(".")
        for length in reversed(range(1, len(parts))):
            outer = ".".join(parts[:length])
            prefixes = list(self._mapped(outer).values())
            if paired and outer in paired:
                prefixes.insert(0, paired[outer])
            yield from (".".join([prefix, *parts[length:]]).lstrip(".") for prefix in prefixes)
        yield name

    def use(self, path: str, target: str) -> bool:
        """A module was found under `target`. Tells whether a rule led there, and marks that rule as used."""
        parts, used = path.split("."), []
        for length in range(1, len(parts) + 1):
            for rule, mapped in self._mapped(".".join(parts[:length])).items():
                if plain(".".join([mapped, *parts[length:]]).lstrip(".")) == plain(target):
                    used.append(rule)
        self._unused = [rule for rule in self._unused if rule not in used]
        return bool(used)

    def note_unused(self, builder: ReportBuilder) -> None:
        """A rule that led nowhere is probably a typo."""
        if self._unused:
            builder.note(f"These patterns of names= led to no call site of the candidate: {listing(self._unused)}.")

    def _mapped(self, path: str) -> dict[str, str]:
        """For each pattern that matches a path, the path that it gives."""
        found = {}
        for source, target in self._rules.items():
            if match := re.fullmatch("(.*?)".join(map(re.escape, source.split("*"))), path):
                parts = zip(target.split("*"), (*match.groups(), ""), strict=True)
                found[source] = "".join(fixed + carried for fixed, carried in parts)
        return found


def _validate(source: Any, target: Any) -> None:
    if not (isinstance(source, str) and isinstance(target, str)):
        raise GradproofError(f"names= maps module paths to module paths, not {source!r:.60} to {target!r:.60}.")
    if source.count("*") != target.count("*") or source.count("*") > _MOST_STARS:
        raise GradproofError(
            f"names= maps {source!r} to {target!r}. Give both the same number of *, at most {_MOST_STARS}."
        )
