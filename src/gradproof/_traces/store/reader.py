"""Reads the steps of a trace, and checks every byte that it hands on."""

import functools
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor

from gradproof._run import shards, sketch, tree
from gradproof._run.model import DTYPES, Call, Rank, Step, Value
from gradproof._traces.store import codec, folder


class Stored:
    """The steps that one process wrote."""

    def __init__(self, root: Path, detail: str) -> None:
        self._root, self.detail = root, detail
        self.steps = folder.step_numbers(root)

    def read(self, number: int) -> Step:
        """One step, without the data of its tensors."""
        place = folder.step_folder(self._root, number)
        data = folder.read_index(self._root, place / folder.INDEX)
        try:
            table = data.get("tensors")
            if not isinstance(table, list):
                raise codec.MalformedError("it lists no tensors")
            values = [codec.decode(Value, entry) for entry in table]
            step = codec.decode(Step, data, values)
            _validate(step, number, values)
        except (codec.MalformedError, RecursionError) as error:
            raise folder.damaged(place / folder.INDEX, error) from error
        files = _Files(self._root, place, values, step)
        for index, value in enumerate(values):
            value.read = functools.partial(files.read, index)
        step.verify = files.verify
        return step


class _Files:
    def __init__(self, root: Path, place: Path, values: list[Value], step: Step) -> None:
        self._root, self._place, self._rank = root, place, step.rank
        self._expected = [replace(value) for value in values]  # copies, whose `read` does not lead back here
        self._unread = set(range(len(values)))
        self._open: dict[int, Any] = {}

    def read(self, index: int) -> Tensor:
        value = self._expected[index]
        shard, digest = value.shard, value.check or value.digest
        path = folder.shard_file(self._place, shard)
        try:
            if shard not in self._open:
                folder.require_inside(self._root, path)
            file = self._open.pop(shard, None) or safetensors.safe_open(path, framework="pt")
            data: Tensor = file.get_tensor(str(index))
        except (safetensors.SafetensorError, OSError, RuntimeError, ValueError) as error:
            raise folder.damaged(path, f"it is cut short, or is not this trace's file ({error})") from error
        self._open = dict([*self._open.items(), (shard, file)][-3:])
        if index in self._unread and (
            (data.dtype, list(data.shape)) != _stored_form(value, self._rank) or sketch.digest(data) != digest
        ):
            raise folder.damaged(path, "a tensor in it does not match its checksum")
        self._unread.discard(index)
        return data

    def verify(self) -> None:
        for index in sorted(self._unread):
            self.read(index)
        self._open.clear()


def _stored_form(value: Value, rank: Rank | None) -> tuple[torch.dtype, list[int]]:
    dtype = DTYPES[value.dtype]
    if value.whole:
        return (dtype.to_real(), [*value.shape, 2]) if dtype.is_complex else (dtype, value.shape)
    return torch.float64 if dtype in (torch.float64, torch.complex128) else torch.float32, [
        shards.sketch_length(value, rank)
    ]


def _validate(step: Step, number: int, values: list[Value]) -> None:
    if step.number != number:
        raise codec.MalformedError(f"it belongs to step {step.number}")
    for value in values:
        if value.dtype not in DTYPES or len(value.shape) > 64 or math.prod(value.shape) >= 2**63:
            raise codec.MalformedError(f"it describes an impossible tensor of dtype {value.dtype!r:.30}")
        if not value.whole and value.count * (1 + DTYPES[value.dtype].is_complex) <= sketch.SMALL:
            raise codec.MalformedError("it has a sketch of a small tensor")
        if not shards.is_possible(value, step.rank):
            raise codec.MalformedError("it has a shard that lies outside its tensor")
    if not step.scale or not all(weight.applied_scale for weight in step.weights):
        raise codec.MalformedError("a gradient's scale is 0")
    for weight in step.weights:
        related = [v for v in (weight.after, weight.gradient, weight.applied) if v is not None]
        if (weight.group or 0) >= max(len(step.groups), weight.group is None) or not weight.names:
            raise codec.MalformedError("a weight has no name, or no group")
        if any(value.full_shape != weight.value.full_shape for value in related):
            raise codec.MalformedError(f"the shapes for {weight.name!r:.60} differ")
    for batch in step.micro_batches:
        _validate_calls(batch.calls, 0)


def _validate_calls(calls: list[Call], depth: int) -> None:
    if calls and depth > tree.MAX_DEPTH:
        raise codec.MalformedError(f"its calls are nested more than {tree.MAX_DEPTH} deep")
    for call in calls:
        ports = [*call.inputs.values(), *call.outputs.values()]
        if call.autocast not in (None, "float16", "bfloat16", "float32", "float64"):
            raise codec.MalformedError(f"'autocast' holds {call.autocast!r:.30}")
        if any(port.gradient and port.gradient.full_shape != port.value.full_shape for port in ports):
            raise codec.MalformedError(f"a gradient at {call.site!r:.60} has another shape than its tensor")
        _validate_calls(call.children, depth + 1)
