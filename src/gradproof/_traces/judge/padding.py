"""Padded positions, whose values two right models may compute differently since nothing reads them."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from gradproof._compare.roles import Both
from gradproof._numerics.tolerances.masks import MILD_MASK_LEVEL
from gradproof._run import sketch
from gradproof._run.model import Call, MicroBatch, Port, Run
from gradproof._run.values import Kept, Value

NOTE = "The runs differ at padded positions, first in {}. Those were left out."
LIVE_NOTE = "The trace differs from the reference at padded positions. Those were left out."


def real_positions(name: str, value: Value) -> Tensor | None:
    """For an input that is a padding mask, booleans of shape [rows, length] that are false at the padding."""
    is_named = "mask" in name.lower()
    if not (is_named or name.startswith("args")) or not _has_shape_of_mask(value):
        return None
    mask = value.tensor().reshape(value.shape[0], -1).double()
    if not ((mask == 0) | (mask == 1)).all():  # then it must be added to the scores
        return _if_padding(mask == 0) if ((mask == 0) | (mask <= MILD_MASK_LEVEL)).all() else None
    # Ones may mark either the tokens or the padding. The longest row usually has no padding, and so tells.
    for real in (mask == 1, mask == 0):
        if real.all(1).any():
            return _if_padding(real, may_be_square=is_named and "causal" not in name)
    return _if_padding(mask == ("padding" not in name)) if is_named else None


def _has_shape_of_mask(value: Value) -> bool:
    is_table = len(value.shape) > 1 and sum(size > 1 for size in value.shape[1:]) <= 1
    return is_table and value.whole and value.count > 0 and not value.dtype.is_complex


def _if_padding(real: Tensor, may_be_square: bool = False) -> Tensor | None:
    """Padding lies at the ends of a row. A causal mask looks like that too, but is a triangle."""
    runs_of_tokens = real[:, 0] + (real[:, 1:] & ~real[:, :-1]).sum(1)
    is_causal = len(real) > 1 and len(real) == real.shape[1] and torch.equal(real, torch.ones_like(real).tril())
    return real if (runs_of_tokens <= 1).all() and (may_be_square or not is_causal) else None


def mask_of(batch: MicroBatch) -> Tensor | None:
    """The `real_positions` of a micro-batch that has padding. The model may also make its mask by itself."""
    for ports in [batch.inputs, *(call.inputs for call in batch.walk())]:
        for name, port in ports.items():
            real = real_positions(name, port.value)
            if real is not None and not real.all():
                return real
    return None


def spread(real: Tensor, shape: list[int]) -> Tensor | None:
    """The mask, shaped to broadcast over a tensor of `shape`. None if that has no dims for the positions."""
    (rows, length), ones = real.shape, [1] * len(shape)
    if len(shape) > 1 and shape[0] == rows and length in shape[1:]:
        dim = shape.index(length, 1)
        return real.view(rows, *ones[1:dim], length, *ones[dim + 1 :])
    if shape[:2] == [length, rows]:
        return real.T.reshape(length, rows, *ones[2:])
    return real.reshape(-1, *ones[1:]) if shape[:1] == [rows * length] else None


def is_read(port: Port, real: Tensor) -> bool:
    """Whether a gradient reaches a tensor's padded positions, so that they do matter."""
    mask, gradient = spread(real, port.value.shape), port.gradient
    if mask is None or gradient is None or not gradient.has_data or gradient.dtype.is_complex:
        return False
    if gradient.whole:
        return bool(torch.where(mask, 0, gradient.tensor() != 0).any())
    return bool((gradient.samples != 0)[~_sampled(mask, gradient)].any())


def blanked(runs: Both[Run]) -> Both[Run] | None:
    """The runs with zeros at their padded positions. None unless they are padded alike, and no loss reads that."""
    masks = runs.map(lambda run: {batch: real for batch in run.micro_batches if (real := mask_of(batch)) is not None})
    ours, theirs = ([real.tolist() for real in side.values()] for side in masks)
    if not ours or ours != theirs:
        return None
    both = masks.reference | masks.candidate
    # A tensor of two dims may as well hold features, as many as there are positions.
    if any(is_read(port, both[batch]) for batch in both for port in _ports(batch) if len(port.value.shape) > 2):
        return None
    sampled = any(port.value.kept is Kept.SKETCH for batch in both for port in _ports(batch))

    def of_batch(batch: MicroBatch) -> MicroBatch:
        return replace(batch, calls=_Blanker(both[batch], sampled).calls(batch.calls)) if batch in both else batch

    return runs.map(lambda run: replace(run, micro_batches=list(map(of_batch, run.micro_batches))))


def _ports(batch: MicroBatch) -> Iterator[Port]:
    return (port for call in batch.walk() for port in call.ports)


def _sampled(mask: Tensor, value: Value) -> Tensor:
    """The mask at the places of a large tensor's samples."""
    places = torch.unravel_index(torch.from_numpy(sketch.places(value.count)), value.shape)
    return mask.expand(value.shape)[places]


class _Blanker:
    """For one micro-batch. With `sampled` one run is a sketch, so large tensors are compared by their samples."""

    def __init__(self, real: Tensor, sampled: bool) -> None:
        self._real, self._sampled = real, sampled
        self._done: dict[Value, Value] = {}

    def calls(self, calls: list[Call]) -> list[Call]:
        return [
            replace(
                call,
                inputs=self._ports(call.inputs),
                outputs=self._ports(call.outputs),
                children=self.calls(call.children),
            )
            for call in calls
        ]

    def _ports(self, ports: Mapping[str, Port]) -> dict[str, Port]:
        return {name: self._port(port) for name, port in ports.items()}

    def _port(self, port: Port) -> Port:
        value, mask = port.value, spread(self._real, port.value.shape)
        if mask is None or not value.has_data or value.dtype.is_complex or is_read(port, self._real):
            return port
        if value not in self._done:
            self._done[value] = self._value(value, mask)
        return replace(port, value=self._done[value])

    def _value(self, value: Value, mask: Tensor) -> Value:
        if not self._sampled or value.count <= sketch.SMALL:
            return Value(value.dtype, value.shape, lambda: value.tensor().masked_fill(~mask, 0))
        # A projection mixes all positions. The samples, scaled to the whole, measure a distance in its place.
        samples = value.samples * _sampled(mask, value)
        scaled = samples * math.sqrt(value.count / len(samples))
        data = torch.cat([scaled, scaled.new_zeros(sketch.PROJECTED - len(scaled)), samples])
        return Value(value.dtype, value.shape, lambda: data, Value.of(scaled).statistics, Kept.SKETCH)
