"""Writes the `.safetensors` files of one step. Data that this step or the last one holds are not written again."""

import contextlib
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from gradproof._traces.store import folder
from gradproof._traces.store.schema import Origin

LARGE_BYTES = 2**19
"""Data of this size are written at once. Smaller ones wait for a shared file, and must be copies on the CPU."""

_SHARD_BYTES = 2**24
_SHARED_FROM_BYTES = 2**10
"""A smaller tensor costs little more than a reference to it."""

_READ_AND_WRITE = 0o666


@dataclass
class Stored:
    """Where some data are. `file` is None while they wait to be written."""

    origin: Origin
    file: int | None = None


Contents = dict[tuple[torch.dtype, torch.Size, str], Stored]
"""The data that a step uses, by their dtype, shape and digest."""


class TensorFiles:
    """Fills `place`, which will become the folder of step `number` under `root`. `earlier` is from the last step."""

    def __init__(self, root: Path, place: Path, number: int, earlier: Contents) -> None:
        self._root, self._place, self._number, self._earlier = root, place, number, earlier
        self.contents: Contents = {}
        self._waiting: dict[int, tuple[Stored, Tensor]] = {}
        self._waiting_bytes = self._files = 0

    def add(self, row: int, data: Tensor, digest: str, unchanged: Stored | None) -> Stored:
        """Store the data of a row of the table. `unchanged` is where they went before, if their memory is the same."""
        key = data.dtype, data.shape, digest
        twin = unchanged or self.contents.get(key) or self._earlier.get(key)
        if twin is None or data.nbytes < _SHARED_FROM_BYTES or not self._holds(twin, data, sure=twin is unchanged):
            twin = self._write_soon(row, data)
        self.contents[key] = twin
        return twin

    def flush(self) -> None:
        """Write what is waiting."""
        if self._waiting:
            self._write(list(self._waiting.values()))
        self.discard()

    def discard(self) -> None:
        """Let go of what is waiting."""
        self._waiting, self._waiting_bytes = {}, 0

    def _holds(self, stored: Stored, data: Tensor, sure: bool) -> bool:
        """A digest misses some changes of order, so other memory is compared bit by bit."""
        if stored.file is None:
            return _same_bits(self._waiting[stored.origin.row][1], data)
        step = stored.origin.step
        path = folder.shard_file(
            self._place if step == self._number else folder.step_folder(self._root, step), stored.file
        )
        if sure:
            return path.exists()  # the user may have removed old steps to make room
        try:
            with safetensors.safe_open(path, framework="pt") as file:
                return _same_bits(file.get_tensor(str(stored.origin.row)), data)
        except (OSError, safetensors.SafetensorError):
            return False

    def _write_soon(self, row: int, data: Tensor) -> Stored:
        stored = Stored(Origin(self._number, row))
        if data.nbytes >= LARGE_BYTES:
            self._write([(stored, data.cpu())])
            return stored
        self._waiting[row] = stored, data
        self._waiting_bytes += data.nbytes
        if self._waiting_bytes >= _SHARD_BYTES:
            self.flush()
        return stored

    def _write(self, tensors: list[tuple[Stored, Tensor]]) -> None:
        path = folder.shard_file(self._place, self._files)
        safetensors.torch.save_file({str(stored.origin.row): data for stored, data in tensors}, path)
        # safetensors lets only the owner read. The folder has the mode that the umask gives.
        with contextlib.suppress(OSError):  # some file systems have no modes
            path.chmod(self._place.stat().st_mode & _READ_AND_WRITE)
        for stored, _ in tensors:
            stored.file = self._files
        self._files += 1


def _same_bits(stored: Tensor, data: Tensor) -> bool:
    return torch.equal(stored.reshape(-1).view(torch.uint8), data.reshape(-1).view(torch.uint8).cpu())
