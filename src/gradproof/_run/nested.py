"""Walking a tree of calls, or of pairs of calls."""

from collections.abc import Iterator
from typing import Any, Self


class Nested:
    """A base for the nodes of a tree. `walk` needs them to have `children`, and `lineage` a `parent`."""

    def walk(self) -> Iterator[Self]:
        """This one and all within it, in the order in which they begin."""
        node: Any = self
        yield self
        for child in node.children:
            yield from child.walk()

    def lineage(self) -> Iterator[Self]:
        """This one, then those around it."""
        node: Any = self
        while node is not None:
            yield node
            node = node.parent
