"""Recorded training runs: `capture` watches one, `store` writes and reads it, and `judge` finds where two part."""

from gradproof._traces.capture.recorder import record
from gradproof._traces.judge.api import diff
from gradproof._traces.trace import open_trace

__all__ = ["diff", "open_trace", "record"]
