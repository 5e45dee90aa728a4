"""Streams one step to disk. The step appears, by a rename, only when it is complete."""

import functools
import shutil
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from gradproof import _torch
from gradproof._run import shards, sketch
from gradproof._run.model import Run
from gradproof._run.values import Kept, Statistics, Value
from gradproof._traces.store import folder, schema

_SHARD_BYTES = 2**24
_ALONE_BYTES = 2**19


class Known(NamedTuple):
    """A stored tensor, with its sketch as `data`. The weak reference keeps its storage's id from being reused."""

    summary: sketch.Summary
    value: Value | None
    storage: _torch.StorageWeakRef
    data: Tensor | None


class StepWriter:
    """Takes tensors as they appear, and holds none of the run's own. `earlier` is the last step's `known`."""

    def __init__(self, root: Path, number: int, full: bool, earlier: dict[Any, Known]) -> None:
        self._full, self._earlier = full, earlier
        self._final = folder.step_folder(root, number)
        self._partial = self._final.with_suffix(".partial")
        self._numbers: dict[Value, int] = {}
        self._entries: list[schema.TensorEntry] = []
        self.known: dict[Any, Known] = {}
        self._waiting: dict[Value, Tensor] = {}
        self._waiting_bytes = self._shards = 0
        self._partial.mkdir(exist_ok=True)

    def can_add(self, tensor: Tensor, full: bool | None = None) -> bool:
        """Whether the tensor's dtype can be measured, and written in the form in which it would be kept."""
        return _can_store(tensor.dtype, self._keeps_whole(tensor.numel() * (1 + tensor.is_complex()), full))

    def add(self, tensor: Tensor, full: bool | None = None, split: shards.Split | None = None) -> Value:
        """Store a tensor, unless the same memory was stored with the same contents."""
        values = sketch.packed(tensor)
        whole = self._keeps_whole(values.numel(), full)
        storage = (tensor if _torch.is_dense(tensor) else values).untyped_storage()
        key = _torch.storage_id(storage), _view_of(tensor), whole, repr(split)
        known = self.known.get(key) or self._earlier.get(key)
        # The version counter misses writes by raw kernels and through `.data`.
        if known is None or not sketch.still_fits(known.summary, values):
            summary, data = _summarised(values, list(tensor.shape), whole, split)
            known = Known(summary, None, _torch.StorageWeakRef(storage), data)
        if known.value is None or known.value not in self._numbers:
            value = self._new_value(tensor, known, split)
            self._store(value, values if known.data is None else known.data)
            self.known[key] = known._replace(value=value)
            return value
        return known.value

    def finish(self, step: Run) -> None:
        """Write the index, and publish the step."""
        self._flush()
        table = [schema.TENSOR_ENTRY.write(entry, {}) for entry in self._entries]
        index = {schema.TENSORS_KEY: table, **schema.RUN.write(step, self._numbers)}
        folder.write_index(self._partial / folder.INDEX, index)
        self._partial.rename(self._final)

    def discard(self) -> None:
        """Remove what has been written."""
        self._waiting.clear()
        shutil.rmtree(self._partial, ignore_errors=True)

    def _new_value(self, tensor: Tensor, known: Known, split: shards.Split | None) -> Value:
        """Give a tensor its row in the table. Its data are on their way to disk, so the value cannot load them."""
        digest, norm, non_finite, _ = known.summary
        value = Value(tensor.dtype, list(tensor.shape), known=Statistics(digest, norm, non_finite))
        sketch_digest = None
        if known.data is not None:
            value.kept, sketch_digest = Kept.SKETCH, sketch.digest(known.data)
        if split is not None:
            value.place, value.cuts = split.place, split.cuts
        self._numbers[value] = len(self._entries)
        self._entries.append(
            schema.TensorEntry(
                value.dtype, value.shape, digest, norm, non_finite, 0, sketch_digest, value.place, value.cuts
            )
        )
        return value

    def _keeps_whole(self, count: int, full: bool | None) -> bool:
        return (self._full if full is None else full) or count <= sketch.SMALL

    def _store(self, value: Value, data: Tensor) -> None:
        if data.nbytes >= _ALONE_BYTES:  # written at once, so that it needs no copy
            self._write({value: data.cpu()})
            return
        self._waiting[value] = data.to("cpu", copy=True)
        self._waiting_bytes += data.nbytes
        if self._waiting_bytes >= _SHARD_BYTES:
            self._flush()

    def _flush(self) -> None:
        if self._waiting:
            self._write(self._waiting)
        self._waiting, self._waiting_bytes = {}, 0

    def _write(self, tensors: dict[Value, Tensor]) -> None:
        named = {str(self._numbers[value]): data for value, data in tensors.items()}
        safetensors.torch.save_file(named, folder.shard_file(self._partial, self._shards))
        for value in tensors:
            self._entries[self._numbers[value]].file = self._shards
        self._shards += 1


def _view_of(tensor: Tensor) -> tuple[object, ...]:
    """What tells two tensors in one storage apart, and one tensor before and after a change in place."""
    dense = _torch.is_dense(tensor)
    place = (tensor.storage_offset(), tensor.stride(), tensor.is_conj(), tensor.is_neg()) if dense else None
    return _torch.version(tensor), place, tensor.dtype, tensor.shape


def _summarised(
    values: Tensor, shape: list[int], whole: bool, split: shards.Split | None
) -> tuple[sketch.Summary, Tensor | None]:
    """A tensor's summary, and its sketch unless it is kept `whole`. A shard gets its part of the whole's sketch."""
    frames = split.frames(shape) if split else []
    is_shard = any(frame.shape != shape for frame in frames)
    summary = sketch.summarise(values, sketched=not (whole or is_shard))
    return summary, shards.sketch_of(values, frames) if is_shard and not whole else summary.sketch


@functools.cache
def _can_store(dtype: torch.dtype, whole: bool) -> bool:
    """Try it on a few zeros, since each release of torch and of safetensors knows other dtypes."""
    try:
        values = sketch.packed(torch.zeros(16, dtype=torch.uint8, device="cpu").view(dtype))
        sketch.summarise(values, sketched=False)
        if whole:
            safetensors.torch.save({"values": values})
    except (KeyError, TypeError, ValueError, RuntimeError, safetensors.SafetensorError):
        return False
    return True
