"""Streams one step to disk. The step appears, by a rename, only when it is complete."""

import functools
import shutil
from dataclasses import dataclass, field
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
from gradproof._traces.store.tensor_files import Contents, Stored, TensorFiles


class Known(NamedTuple):
    """A stored tensor, with its sketch as `data`. The weak reference keeps its storage's id from being reused."""

    summary: sketch.Summary
    value: Value | None
    storage: _torch.StorageWeakRef
    data: Tensor | None
    stored: Stored | None = None


@dataclass
class Written:
    """The tensors of one step, by their memory and by their contents. The next step need not store them again."""

    known: dict[Any, Known] = field(default_factory=dict)
    contents: Contents = field(default_factory=dict)


class StepWriter:
    """Takes tensors as they appear, and holds none of the run's own. `earlier` is what the last step has `written`."""

    def __init__(self, root: Path, number: int, full: bool, earlier: Written) -> None:
        self._number, self._full, self._earlier = number, full, earlier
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
        """Store a tensor, unless the same memory was stored with the same contents."""
        values = sketch.packed(tensor)
        whole = self._keeps_whole(values.numel(), full)
        storage = (tensor if _torch.is_dense(tensor) else values).untyped_storage()
        key = _torch.storage_id(storage), _view_of(tensor), whole, repr(split)
        known = self.written.known.get(key) or self._earlier.known.get(key)
        # The version counter misses writes by raw kernels and through `.data`.
        if known is None or not sketch.still_fits(known.summary, values):
            summary, data = _summarised(values, list(tensor.shape), whole, split)
            known = Known(summary, None, _torch.StorageWeakRef(storage), data)
        if known.value is not None and known.value in self._numbers:
            return known.value
        value, entry = _described(tensor, known, split)
        row = self._numbers[value] = len(self._rows)
        data = values if known.data is None else known.data
        stored = self._files.add(row, data, entry.sketch_digest or entry.digest, known.stored)
        self._rows.append((entry, stored))
        self.written.known[key] = known._replace(value=value, stored=stored)
        return value

    def finish(self, step: Run) -> None:
        """Write the index, and publish the step."""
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


def _described(tensor: Tensor, known: Known, split: shards.Split | None) -> tuple[Value, schema.TensorEntry]:
    """A tensor with its row of the table. Its data are on their way to disk, so the value cannot load them."""
    digest, norm, non_finite, _ = known.summary
    value = Value(tensor.dtype, list(tensor.shape), known=Statistics(digest, norm, non_finite))
    sketch_digest = None
    if known.data is not None:
        value.kept, sketch_digest = Kept.SKETCH, sketch.digest(known.data)
    if split is not None:
        value.place, value.cuts = split.place, split.cuts
    return value, schema.TensorEntry(
        value.dtype, value.shape, digest, norm, non_finite, 0, sketch_digest, value.place, value.cuts
    )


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
