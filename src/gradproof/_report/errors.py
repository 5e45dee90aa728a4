"""The one exception of the public API."""


class GradproofError(Exception):
    """Misuse or bad input. The message names the cause and the way out."""
