"""What a front end (pytest, the command) sets for every check in the process."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass
class Overrides:
    """Process-wide settings.

    Attributes:
        seed: Replaces the `seed` argument of every check.
        exhaustive: Check the whole Jacobian wherever it is small enough.
        progress: Called with a few words as each stage of a check begins.
        stage: Those words, for the stage that is running.
        trying: Called before a sweep hands a case to a kernel, with the case as plain data and in words.
    """

    seed: int | None = None
    exhaustive: bool = False
    progress: Callable[[str], None] | None = None
    stage: str = ""
    trying: Callable[[dict[str, Any], str], None] | None = None


OVERRIDES = Overrides()


def announce(stage: str) -> None:
    """Tell the front end, if it listens, which stage begins."""
    OVERRIDES.stage = stage
    if OVERRIDES.progress is not None:
        OVERRIDES.progress(stage)
