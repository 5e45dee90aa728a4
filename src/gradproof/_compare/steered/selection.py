"""Which sites count: those that `include=` names, but for those that `allow=` does."""

from collections.abc import Collection
from fnmatch import fnmatchcase
from typing import NamedTuple

from gradproof._report import GradproofError
from gradproof._report.errors import closest


class Selection(NamedTuple):
    """The user's globs. One for a module covers all that is inside it."""

    allow: tuple[str, ...] = ()
    include: tuple[str, ...] | None = None

    def allows(self, site: str) -> bool:
        """Whether `allow=` accepts a difference there."""
        return _is_named(site, self.allow)

    def leaves_out(self, site: str) -> bool:
        """Whether `include=` does not cover it."""
        return self.include is not None and not _is_named(site, self.include)

    def require_known(self, sites: Collection[str]) -> None:
        """A glob of `include=` that names nothing would check nothing."""
        for glob in self.include or ():
            if not any(_is_named(site, (glob,)) for site in sites):
                raise GradproofError(f"include={glob!r} matches no call site that ran.{closest(glob, sites)}")


def _is_named(site: str, globs: tuple[str, ...]) -> bool:
    parts = site.partition("#")[0].split(".")
    names = [site, *(".".join(parts[:length]) for length in range(1, len(parts) + 1))]
    return any(glob == name or fnmatchcase(name, glob) for glob in globs for name in names)
