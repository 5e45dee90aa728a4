"""Streams one step to disk. The step appears, by a rename, only when it is complete."""

import functools
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from gradproof import _torch
from gradproof._run import shards, sketch, staging
from gradproof._run.model import Run
from gradproof._run.staging import Staged, Staging
from gradproof._run.values import Kept, Statistics, Value
from gradproof._traces.store import folder, schema
from gradproof._traces.store.tensor_files import LARGE_BYTES, Contents, Stored, TensorFiles


class _Measured:
    """What is computed from a tensor while it is at hand. A shard gets its part of the whole's sketch."""

    def __init__(self, values: Tensor, value: Value, split: shards.Split | None, results: Staging) -> None:
        frames = split.frames(value.shape) if split and not value.whole else []
        is_shard = any(frame.shape != value.shape for frame in frames)
        self.own = sketch.Measurement(values, not (value.whole or is_shard), results)
        self._shard = shards.ShardSketch(values, frames, results) if is_shard else None

    @functools.cached_property
    def sketched(self) -> tuple[Tensor, str]:
        """The sketch of a tensor that is not kept whole, with the digest of that."""
        data = self.own.summary.sketch if self._shard is None else self._shard.tensor()
        assert data is not None
        return data, sketch.digest(data)


@dataclass
class Known:
    """A tensor that a step has taken.

    Attributes:
        storage: This weak reference keeps its storage's id from being reused.
        stored: Where its data are, once it has a row in the table.
    """

    value: Value
    measured: _Measured
    storage: _torch.StorageWeakRef
    stored: Stored | None = None


@dataclass
class Written:
    """The tensors of one step, by their memory and by their contents. The next step need not store them again."""

    known: dict[Any, Known] = field(default_factory=dict)
    contents: Contents = field(default_factory=dict)


class StepWriter:
    """Takes tensors as they appear, and holds none of the run's own. `earlier` is what the last step has `written`.

    A tensor is measured at once, on its device. It gets its row in the table when the `results` have reached the host.
    """

    def __init__(self, root: Path, number: int, full: bool, earlier: Written, results: Staging) -> None:
        self._number, self._full, self._earlier, self._results = number, full, earlier, results
        self._final = folder.step_folder(root, number)
        self._partial = self._final.with_suffix(".partial")
        self._numbers: dict[Value, int] = {}
        self._rows: list[tuple[schema.TensorEntry, Stored]] = []
        self._files = TensorFiles(root, self._partial, number, earlier.contents)
        self.written = Written(contents=self._files.contents)
        self._partial.mkdir(exist_ok=True)

    def can_add(self, tensor: Tensor, full: bool | None = None) -> bool:
        """Whether the tensor's dtype can be measured, and written in the form in which it would be kept."""
        return _can_store(tensor.dtype, self._keeps_whole(tensor.numel() * (1 + tensor.is_complex()), full))

    def add(self, tensor: Tensor, full: bool | None = None, split: shards.Split | None = None) -> Value:
        """Store a tensor, unless the same memory was stored with the same contents.

        The value has its digest and norm only after the next wait for the `results`, and can never load its data.
        """
        values = sketch.packed(tensor)
        whole = self._keeps_whole(values.numel(), full)
        storage = (tensor if _torch.is_dense(tensor) else values).untyped_storage()
        key = _torch.storage_id(storage), _view_of(tensor), whole, repr(split)
        before = self.written.known.get(key) or self._earlier.known.get(key)
        measured = _measured_if_unchanged(before, values)
        if measured is not None and key in self.written.known:
            return self.written.known[key].value
        value = _described(tensor, whole, split)
        measured = measured or _Measured(values, value, split, self._results)
        known = Known(value, measured, _torch.StorageWeakRef(storage))
        self._enter_soon(known, before, values)
        self.written.known[key] = known
        return value

    def finish(self, step: Run) -> None:
        """Write the index, and publish the step. The `results` must have been waited for."""
        self._files.flush()
        for row, (entry, stored) in enumerate(self._rows):
            entry.file = stored.file or 0
            entry.origin = None if stored.origin == (self._number, row) else stored.origin
        table = [schema.TENSOR_ENTRY.write(entry, {}) for entry, _ in self._rows]
        index = {schema.TENSORS_KEY: table, **schema.RUN.write(step, self._numbers)}
        folder.write_index(self._partial / folder.INDEX, index)
        self._partial.rename(self._final)

    def discard(self) -> None:
        """Remove what has been written."""
        self._files.discard()
        shutil.rmtree(self._partial, ignore_errors=True)

    def _keeps_whole(self, count: int, full: bool | None) -> bool:
        return (self._full if full is None else full) or count <= sketch.SMALL

    def _enter_soon(self, known: Known, before: Known | None, values: Tensor) -> None:
        if not known.value.whole:
            self._results.then(lambda: self._enter(known, before, None))
        elif values.nbytes < LARGE_BYTES:
            copy = self._results.keep(sketch.as_bytes(values).clone())
            dtype, shape = values.dtype, values.shape
            self._results.then(lambda: self._enter(known, before, _from_bytes(copy, dtype, shape)))
        else:  # written before it can change, so that it needs no copy on the device
            self._results.wait()
            self._enter(known, before, values)

    def _enter(self, known: Known, before: Known | None, data: Tensor | None) -> None:
        """Give a tensor its row. `before` is what its memory last held, and `data` are its values if it is whole."""
        if before is not None and before.measured.own.summary.digest == known.measured.own.summary.digest:
            known.measured, known.stored = before.measured, before.stored
        else:
            before = None
        value, (digest, norm, non_finite, _) = known.value, known.measured.own.summary
        value.known = Statistics(digest, norm, non_finite)
        if before is not None and before.value in self._numbers:
            self._numbers[value] = self._numbers[before.value]
            return
        data, sketch_digest = known.measured.sketched if data is None else (data, None)
        entry = schema.TensorEntry(
            value.dtype, value.shape, digest, norm, non_finite, 0, sketch_digest, value.place, value.cuts
        )
        known.stored = self._files.add(len(self._rows), data, sketch_digest or digest, known.stored)
        self._rows.append((entry, known.stored))
        self._numbers[value] = len(self._rows) - 1


def _measured_if_unchanged(before: Known | None, values: Tensor) -> _Measured | None:
    """The version counter misses writes by raw kernels and through `.data`, so the values must tell.

    On an accelerator they cannot without a wait. There a tensor is measured again, and the digests tell later.
    """
    if before is not None and staging.can_peek(values) and before.measured.own.still_fits(values):
        return before.measured
    return None


def _described(tensor: Tensor, whole: bool, split: shards.Split | None) -> Value:
    value = Value(tensor.dtype, list(tensor.shape), kept=Kept.WHOLE if whole else Kept.SKETCH)
    if split is not None:
        value.place, value.cuts = split.place, split.cuts
    return value


def _from_bytes(data: Staged, dtype: torch.dtype, shape: torch.Size) -> Tensor:
    if not data.array.size:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.from_numpy(data.array).view(dtype).view(shape)


def _view_of(tensor: Tensor) -> tuple[object, ...]:
    """What tells two tensors in one storage apart, and one tensor before and after a change in place."""
    dense = _torch.is_dense(tensor)
    place = (tensor.storage_offset(), tensor.stride(), tensor.is_conj(), tensor.is_neg()) if dense else None
    return _torch.version(tensor), place, tensor.dtype, tensor.shape


@functools.cache
def _can_store(dtype: torch.dtype, whole: bool) -> bool:
    """Try it on a few zeros, since each release of torch and of safetensors knows other dtypes."""
    try:
        values = sketch.packed(torch.zeros(16, dtype=torch.uint8, device="cpu").view(dtype))
        sketch.Measurement(values, False, Staging())
        if whole:
            safetensors.torch.save({"values": values})
    except (KeyError, TypeError, ValueError, RuntimeError, safetensors.SafetensorError):
        return False
    return True
