"""Makes a small model take the paths of a large one: parked tensors, folded gradients and the shortcut."""

import pytest

from gradproof._numerics import folding
from gradproof._run import scratch
from gradproof._shadow import schedule


def treat_all_as_large(monkeypatch: pytest.MonkeyPatch, bins: int = 61) -> None:
    monkeypatch.setattr(scratch, "ROOM", 0)
    monkeypatch.setattr(scratch, "LEAST_PARKED", 64)
    monkeypatch.setattr(folding, "BINS", bins)
    monkeypatch.setattr(schedule, "_LONG_WAIT", 10)
