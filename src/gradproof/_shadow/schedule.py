"""The order in which a replay takes a tape's entries, and when it can let go of each buffer."""

import weakref
from collections import defaultdict
from typing import NamedTuple

from gradproof._run import memory, scratch
from gradproof._shadow.tape import Buffer, Entry, Mark, Tape, refs

_LONG_WAIT = 100
"""A buffer is idle if more entries than this come before its next use. That is about a block of a transformer."""
_ROOM_PER_SAVED_BYTE = 1.5
"""Parking takes time, and this much still keeps a check within twice the memory of a training step."""


class Step(NamedTuple):
    """An entry, with the buffers that nothing needs after it, and those that nothing needs for a long while."""

    entry: Entry
    finished: list[Buffer]
    idle: list[Buffer]


_known: "weakref.WeakKeyDictionary[Tape, dict[int, list[Step]]]" = weakref.WeakKeyDictionary()


def steps(tape: Tape, end: int) -> list[Step]:
    """Those for the entries before `end`."""
    by_end = _known.setdefault(tape, {})
    if end not in by_end:
        by_end[end] = of_entries(_with_early_gradients(tape.entries[:end], tape.backward_end))
    return by_end[end]


def of_entries(entries: list[Entry]) -> list[Step]:
    """Those for some entries, in the given order."""
    found = []
    next_use: dict[Buffer, int] = {}
    for index, entry in reversed(list(enumerate(entries))):
        step = Step(entry, [], [])
        for ref in refs(entry):
            if ref.buffer not in next_use:
                step.finished.append(ref.buffer)
            elif next_use[ref.buffer] > index + _LONG_WAIT:
                step.idle.append(ref.buffer)
            next_use[ref.buffer] = index
        found.append(step)
    return found[::-1]


def _with_early_gradients(entries: list[Entry], backward_end: int) -> list[Entry]:
    """The leaves' gradients are marked after the backward. Each mark moves up to where its gradient is complete.

    A listener can then reduce a gradient as it appears, and the replay never holds them all.
    """
    last_use = {ref.buffer: entry.position for entry in entries[:backward_end] for ref in refs(entry)}
    following: defaultdict[int, list[Entry]] = defaultdict(list)
    for entry in entries:
        is_late_mark = entry.position >= backward_end and isinstance(entry, Mark)
        after = last_use.get(refs(entry)[0].buffer, entry.position) if is_late_mark else entry.position
        following[after].append(entry)
    return [entry for position in sorted(following) for entry in following[position]]


def peak_elements(tape: Tape) -> int:
    """The most elements that a replay holds at one time, if it parks nothing."""
    allocated: set[Buffer] = set()
    held = peak = 0
    for entry, finished, _ in steps(tape, len(tape.entries)):
        fresh = {ref.buffer for ref in refs(entry)} - allocated
        allocated |= fresh
        held += sum(buffer.size for buffer in fresh)
        peak = max(peak, held)
        held -= sum(buffer.size for buffer in finished)
    return peak


def busy_elements(tape: Tape) -> int:
    """The most that it holds if it parks all that is idle, and widens a weight only for the operator that reads it."""
    held: set[Buffer] = set()
    peak = 0
    for entry, finished, idle in steps(tape, len(tape.entries)):
        if not isinstance(entry, Mark):
            held.update(ref.buffer for ref in refs(entry))
            peak = max(peak, sum(buffer.size for buffer in held))
            held.difference_update(ref.buffer for ref in refs(entry) if ref.buffer.is_constant)
        held.difference_update(finished, idle)
    return peak


def room_for_idle(tape: Tape) -> int:
    """The bytes of idle buffers that a replay may hold. It goes by what the real run kept for its backward."""
    made = {ref.buffer for op in tape.ops(range(tape.forward_end)) for ref in op.results}
    read = {ref.buffer for op in tape.ops(range(tape.forward_end, len(tape.entries))) for ref in op.reads}
    saved = made & read
    size = int(_ROOM_PER_SAVED_BYTE * sum(buffer.size * buffer.dtype.itemsize for buffer in saved))
    if size <= scratch.ROOM:
        return size
    return min(size, (memory.available(next(iter(saved)).device) or 2 * size) // 2)
