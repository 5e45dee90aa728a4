"""The one exception of the public API, and a hint that many of its messages end with."""

import difflib
from collections.abc import Iterable


class GradproofError(Exception):
    """Misuse or bad input. The message names the cause and the way out.

    Example:
        >>> import gradproof as gp
        >>> from torch import nn
        >>> try:
        ...     gp.find_ties(nn.Linear(2, 2, bias=False)).owner("wieght")
        ... except gp.GradproofError as error:
        ...     print(error)
        The model has no parameter or buffer 'wieght'. The closest: weight.
    """


def closest(name: object, known: Iterable[str], cutoff: float = 0.0) -> str:
    """A sentence, with a space before it, that lists the known names most like a wrong one. Empty if none is."""
    found = difflib.get_close_matches(str(name), [each for each in known if each], cutoff=cutoff)
    return f" The closest: {', '.join(found)}." if found else ""
