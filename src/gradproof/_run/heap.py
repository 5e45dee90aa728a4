"""Keeps the host's heap from holding far more than is in use.

A tape's many small objects settle between torch's tensors. A freed tensor then leaves a hole that the next aligned one
does not fit, and glibc keeps such holes. Left alone, a recording takes three times the memory that it uses.
"""

import ctypes
import mmap
import sys
from dataclasses import dataclass
from pathlib import Path

_BYTES_PER_LOOK = 2**24
_GROWTH = 1.02
"""The holes are given back when the process has grown by this factor, since using them again costs page faults."""

_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


@dataclass
class _State:
    made_since_look: int = 0
    resident_after_trim: int = 0


_state = _State()


def note_made(size: int) -> None:
    """A pass has made so many bytes of tensors."""
    _state.made_since_look += size
    if _trim is not None and _state.made_since_look >= _BYTES_PER_LOOK:
        _state.made_since_look = 0
        resident = _resident()
        _state.resident_after_trim = min(_state.resident_after_trim, resident)
        if resident > _GROWTH * _state.resident_after_trim:
            trim()


def trim() -> None:
    """Give the holes back to the system."""
    if _trim is not None:
        _trim(0)
        _state.resident_after_trim = _resident()


def _resident() -> int:
    try:
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
    except OSError:
        return 0
