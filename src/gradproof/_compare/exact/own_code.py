"""Where on a tape a pair's own code lies: all that runs in its call, outside its paired children."""

from gradproof._compare.alignment import CallPair
from gradproof._compare.roles import Role
from gradproof._shadow.calls import span_of


def positions(pair: CallPair, role: Role) -> list[int]:
    """The tape positions of its forward."""
    whole = span_of(pair.calls[role])
    found: list[int] = []
    start = whole.start
    for span in sorted((span_of(child.calls[role]) for child in pair.children), key=lambda span: span.start):
        found += range(start, span.start)
        start = max(start, span.stop)
    return found + list(range(start, whole.stop))


def start(pair: CallPair) -> int:
    """Where the candidate's call begins."""
    return span_of(pair.candidate).start


def end(pair: CallPair) -> int:
    """Where the candidate's call ends. Sites return in this order, and their backwards run in the reverse."""
    return span_of(pair.candidate).stop
