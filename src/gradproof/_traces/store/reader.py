"""Reads the steps of a trace, and checks every byte that it hands on."""

import functools
import math
import os
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor

from gradproof._report import GradproofError
from gradproof._run import shards, sketch, tree
from gradproof._run.model import Call, Rank, Run, Weight
from gradproof._run.values import Kept, Statistics, Value
from gradproof._traces.store import folder, schema
from gradproof._traces.store.codec import ListOf, MalformedError
from gradproof._traces.store.schema import TensorEntry

_MOST_OPEN_FILES = 3
_MOST_DIMS = 64


class TraceReader:
    """The steps that one process wrote."""

    def __init__(self, root: Path, detail: str) -> None:
        self._root, self.detail = root, detail
        self.steps = folder.step_numbers(root)

    def read(self, number: int) -> Run:
        """One step. The data of its tensors stay on disk until they are needed."""
        place = folder.step_folder(self._root, number)
        data = folder.read_index(self._root, place / folder.INDEX)
        try:
            if not isinstance(data.get(schema.TENSORS_KEY), list):
                raise MalformedError("it lists no tensors")
            entries: list[TensorEntry] = ListOf(schema.TENSOR_ENTRY).read(data[schema.TENSORS_KEY], ())
            values = [_value(entry) for entry in entries]
            run: Run = schema.RUN.read(data, values)
            _validate(run, number, values)
            if any(entry.origin is not None and entry.origin.step > number for entry in entries):
                raise MalformedError("it refers to a later step")
        except (MalformedError, RecursionError) as error:
            raise folder.damaged(place / folder.INDEX, error) from error
        files = _TensorFiles(self._root, number, entries, run.rank)
        for index, value in enumerate(values):
            value.load = functools.partial(files.read, index)
        run.verify = files.verify
        return run


class _TensorFiles:
    """The `.safetensors` files that one step uses. Each tensor is held to its checksum when it is first read."""

    def __init__(self, root: Path, number: int, entries: list[TensorEntry], rank: Rank | None) -> None:
        self._root, self._number, self._entries, self._rank = root, number, entries, rank
        self._unread = set(range(len(entries)))
        self._open: dict[Path, Any] = {}

    def read(self, index: int) -> Tensor:
        entry = self._entries[index]
        origin = entry.origin or schema.Origin(self._number, index)
        path = folder.shard_file(folder.step_folder(self._root, origin.step), entry.file)
        try:
            data: Tensor = self._opened(path).get_tensor(str(origin.row))
        except (safetensors.SafetensorError, OSError, RuntimeError, ValueError) as error:
            raise folder.damaged(path, f"it is cut short, or is not this trace's file ({error})") from error
        if index in self._unread and not _is_intact(data, entry, self._rank):
            raise folder.damaged(path, "a tensor in it does not match its checksum")
        self._unread.discard(index)
        return data

    def verify(self) -> None:
        for index in sorted(self._unread):
            self.read(index)
        self._open.clear()

    def _opened(self, path: Path) -> Any:
        """The last few files stay open, since tensors are mostly read in the order in which they were written."""
        file = self._open.pop(path, None)
        if file is None:
            if not os.path.lexists(path.parent):
                raise GradproofError(
                    f"Cannot read step {self._number}: it shares tensors with {path.parent}, which is missing. What "
                    "does not change is stored only once, so copy a trace with all its earlier steps."
                )
            folder.require_inside(self._root, path)
            file = safetensors.safe_open(path, framework="pt")
        self._open[path] = file
        if len(self._open) > _MOST_OPEN_FILES:
            del self._open[next(iter(self._open))]
        return file


def _value(entry: TensorEntry) -> Value:
    return Value(
        entry.dtype,
        entry.shape,
        known=Statistics(entry.digest, entry.norm, entry.non_finite),
        kept=Kept.WHOLE if entry.sketch_digest is None else Kept.SKETCH,
        place=entry.place,
        cuts=entry.cuts,
    )


def _is_intact(data: Tensor, entry: TensorEntry, rank: Rank | None) -> bool:
    if entry.sketch_digest is not None:
        dtype = torch.float64 if entry.dtype in (torch.float64, torch.complex128) else torch.float32
        expected = dtype, [shards.sketch_length(_value(entry), rank)], entry.sketch_digest
    elif entry.dtype.is_complex:
        expected = entry.dtype.to_real(), [*entry.shape, 2], entry.digest
    else:
        expected = entry.dtype, entry.shape, entry.digest
    return (data.dtype, list(data.shape), sketch.digest(data)) == expected


def _validate(run: Run, number: int, values: list[Value]) -> None:
    """What the schema cannot say: the fields must also fit one another."""
    if run.step != number:
        raise MalformedError(f"it belongs to step {run.step}")
    if not run.scale:
        raise MalformedError("a gradient's scale is 0")
    for value in values:
        _validate_value(value, run.rank)
    for weight in run.weights:
        _validate_weight(weight, len(run.groups))
    for batch in run.micro_batches:
        for call in batch.calls:
            _validate_call(call, depth=0)


def _validate_value(value: Value, rank: Rank | None) -> None:
    if len(value.shape) > _MOST_DIMS or math.prod(value.shape) >= 2**63:
        raise MalformedError("it describes a tensor of an impossible shape")
    reals = 2 * value.count if value.dtype.is_complex else value.count
    if not value.whole and reals <= sketch.SMALL:
        raise MalformedError("it has a sketch of a small tensor")
    if not shards.is_possible(value, rank):
        raise MalformedError("it has a shard that lies outside its tensor")


def _validate_weight(weight: Weight, groups: int) -> None:
    if not weight.applied_scale:
        raise MalformedError("a gradient's scale is 0")
    if not weight.names or (weight.group is not None and weight.group >= groups):
        raise MalformedError("a weight has no name, or no group")
    for value in (weight.after, weight.gradient, weight.applied):
        if value is not None and value.full_shape != weight.value.full_shape:
            raise MalformedError(f"the shapes for {weight.name!r:.60} differ")


def _validate_call(call: Call, depth: int) -> None:
    if depth > tree.MAX_DEPTH:
        raise MalformedError(f"its calls are nested more than {tree.MAX_DEPTH} deep")
    if any(dtype is not None and not dtype.is_floating_point for dtype in (call.autocast, call.coarsest_dtype)):
        raise MalformedError(f"{call.site!r:.60} is said to compute in a dtype that is not floating-point")
    if any(port.gradient and port.gradient.full_shape != port.value.full_shape for port in call.ports):
        raise MalformedError(f"a gradient at {call.site!r:.60} has another shape than its tensor")
    for child in call.children:
        _validate_call(child, depth + 1)
