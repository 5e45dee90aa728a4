"""The buffers of one replay. Of a large model it holds only those of the block that it is at.

A weight is widened when an operator reads it, and dropped again. An activation that waits for the backward goes on a
shelf, which parks it once the activations take much more memory than those of the real run did.
"""

from collections.abc import Callable

from torch import Tensor

from gradproof import _torch
from gradproof._run import heap, scratch
from gradproof._shadow.tape import Buffer


class WorkingSet:
    """The float64 data of each buffer.

    Args:
        start: Gives what a buffer holds at first.
        can_restart: Whether `start` would give the same for a buffer again, and no entry writes to it.
        room: The bytes of idle buffers that may stay in memory.
    """

    def __init__(self, start: Callable[[Buffer], Tensor], can_restart: Callable[[Buffer], bool], room: int) -> None:
        self._start, self._can_restart = start, can_restart
        self._data: dict[Buffer, Tensor] = {}
        self._shelved: scratch.ShelvedDict[Buffer] = scratch.ShelvedDict(room)
        self._widened: dict[Buffer, int] = {}  # the oldest first, each with its version as it was started
        self._widened_bytes = 0

    def __contains__(self, buffer: Buffer) -> bool:
        return buffer in self._data or buffer in self._shelved

    def __getitem__(self, buffer: Buffer) -> Tensor:
        if buffer not in self._data:
            self._data[buffer] = self._shelved.pop(buffer) if buffer in self._shelved else self._started(buffer)
        return self._data[buffer]

    def __setitem__(self, buffer: Buffer, data: Tensor) -> None:
        self.discard(buffer)
        self._data[buffer] = data
        heap.note_made(0 if buffer.whole else data.nbytes)

    def is_as_started(self, buffer: Buffer) -> bool:
        """Whether it can be dropped and started again. A listener may have written to it, which its version shows."""
        return buffer in self._widened and _torch.version(self._data[buffer]) == self._widened[buffer]

    def discard(self, buffer: Buffer) -> None:
        """Nothing needs a buffer any more."""
        self._forget_start(buffer)
        self._data.pop(buffer, None)
        self._shelved.kept.pop(buffer, None)

    def shelve(self, buffer: Buffer) -> None:
        """Nothing needs a buffer for a long while."""
        if buffer in self._data and buffer not in self._widened and not buffer.whole:
            self._shelved[buffer] = self._data.pop(buffer)

    def trim(self) -> None:
        """Drop the weights that were widened longest ago. Call it between entries, when no view of them is in use."""
        while self._widened_bytes > scratch.ROOM:
            oldest = next(iter(self._widened))
            if self.is_as_started(oldest):
                self.discard(oldest)
            else:
                self._forget_start(oldest)
                self.shelve(oldest)

    def _started(self, buffer: Buffer) -> Tensor:
        data = self._start(buffer)
        if self._can_restart(buffer) and not data.is_inference():  # such a tensor has no version
            self._widened[buffer] = _torch.version(data)
            self._widened_bytes += data.nbytes
        return data

    def _forget_start(self, buffer: Buffer) -> None:
        if self._widened.pop(buffer, None) is not None:
            self._widened_bytes -= self._data[buffer].nbytes
