"""Says where a long check has got to: on the front end's status line, or else now and then on stderr."""

import math
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from gradproof._overrides import OVERRIDES
from gradproof._views.terminal import printable

SECONDS_PER_LINE = 20.0
"""A check that is quicker than this prints nothing."""
_SECONDS_PER_STATUS = 0.2


@dataclass
class _Clock:
    started: float = 0.0
    next_at: float = math.inf


_clock = _Clock()


@contextmanager
def shown() -> Iterator[None]:
    """The time of one check."""
    _clock.started = time.monotonic()
    _clock.next_at = _clock.started + _interval()
    OVERRIDES.stage = "running the model"
    try:
        yield
    finally:
        _clock.next_at = math.inf


def reach(stack: Sequence[str], *, backward: bool = False) -> None:
    """A pass has got to the innermost of these call sites. This is called for each operator, so it must be quick."""
    now = time.monotonic()
    if now < _clock.next_at or not any(stack):
        return
    _clock.next_at = now + _interval()
    text = f"{OVERRIDES.stage}: {'backward' if backward else 'forward'} of {block_of(stack)}"
    if OVERRIDES.progress is not None:
        OVERRIDES.progress(text)
    else:
        print(printable(f"gradproof, after {now - _clock.started:.0f} s, is {text}"), file=sys.stderr)


def block_of(stack: Sequence[str]) -> str:
    """The outermost call site that has a number, as a layer in a list has, or else the innermost."""
    return next((site for site in stack if site.rpartition(".")[2].isdecimal()), stack[-1]) or "(root)"


def _interval() -> float:
    return SECONDS_PER_LINE if OVERRIDES.progress is None else _SECONDS_PER_STATUS
