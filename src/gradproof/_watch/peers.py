"""Notes that the ranks of a job leave for each other, in the store through which they first met.

A collective waits for all ranks, and hangs if one has crashed, is not watched, or has taken another path. A note is
only ever read if it is already there.
"""

import itertools
import json
import os
import time
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from gradproof import _torch

_LONGEST_WAIT = 3.0
"""Seconds for which a rank that has ended waits for the last notes of the others."""

_watches = itertools.count()


def rank() -> int:
    """This process's rank, also before it has joined its job or after it has left."""
    return dist.get_rank() if dist.is_available() and dist.is_initialized() else int(os.environ.get("RANK") or 0)


class Peers:
    """The other ranks. If the store fails, as when its host has ended, they simply fall silent."""

    def __init__(self, number: int) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self._store = _torch.default_store()
        # The n-th watch of one rank belongs with the n-th of the others, and a restarted job starts afresh.
        self._prefix = f"gradproof/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{number}"

    @staticmethod
    def next_number() -> int:
        """Counts the watches of this process."""
        return next(_watches)

    @staticmethod
    def exist() -> bool:
        """Whether this process is one of several ranks."""
        return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1

    def leave(self, topic: str, note: Any) -> None:
        """Replace this rank's note on a topic."""
        if self._store is not None:
            try:
                self._store.set(f"{self._prefix}/{self.rank}/{topic}", json.dumps(note))
            except RuntimeError:
                self._store = None

    def read(self, peer: int, topic: str) -> Any:
        """A rank's note on a topic, or None if it has left none."""
        key = f"{self._prefix}/{peer}/{topic}"
        try:
            return json.loads(self._store.get(key)) if self._store is not None and self._store.check([key]) else None
        except RuntimeError:
            self._store = None
            return None

    def wait_briefly(self, is_done: Callable[[], bool]) -> None:
        """Until something has come about, or for a few seconds."""
        deadline = time.monotonic() + _LONGEST_WAIT
        while not is_done() and self._store is not None and time.monotonic() < deadline:
            time.sleep(0.02)
