"""Finds the rows and the positions in each output, by seeing which dims grow with those of the input.

Sizes alone would not tell: the batch, the length and the width may all be 8.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Size, Tensor

from gradproof._invariants.inputs import Inputs
from gradproof._invariants.runner import Runner
from gradproof._invariants.trials import Job
from gradproof._run.user_code import SubjectError


class OutputAxes(NamedTuple):
    """Where one output has its rows and positions.

    Attributes:
        flat: A dim that holds both, as after `flatten(0, 1)`. The other attributes count it as two.
        resampled: A dim that grows with the length without being as long, like the frames of a sound.
    """

    batch: int | None = None
    sequence: tuple[int, ...] = ()
    flat: int | None = None
    resampled: int | None = None


@dataclass(frozen=True)
class Layout:
    """The axes of all outputs, by name. The errors say why the model takes no other number of rows, or of positions."""

    axes: dict[str, OutputAxes]
    rows_error: str | None
    length_error: str | None

    @property
    def has_positions(self) -> bool:
        """Whether some output has an entry for each position."""
        return any(each.sequence for each in self.axes.values())

    def first_with(self, wanted: Callable[[OutputAxes], object]) -> str | None:
        """The name of the first output whose axes are as wanted."""
        return next((name for name, axes in self.axes.items() if wanted(axes)), None)


def probe(runner: Runner, inputs: Inputs) -> Layout:
    """Runs small `inputs` as they are, with a row more, and at another length."""
    length, declared = inputs.length, inputs.axes[inputs.main]
    with_rows = _first_shapes(runner, [inputs.take_rows([*range(inputs.rows), 0])])
    lengths = [each for each in (length - max(length // 4, 1), 2 * length) if each > 0]
    others = [inputs.take_positions([position % length for position in range(each)]) for each in lengths]
    with_length = _first_shapes(runner, others) if length else _Probe({}, "the input has no dim for positions")
    axes = {}
    for name, tensor in runner.run(Job(inputs)).outputs.items():
        by_rows = with_rows.dims(name, tensor.shape, declared.batch, inputs.rows)
        by_length = with_length.dims(name, tensor.shape, next(iter(declared.sequence), None), length)
        axes[name] = _axes(tensor.shape, by_rows, by_length, inputs)
    return Layout(axes, with_rows.error, with_length.error)


class _Probe(NamedTuple):
    """The shapes of the outputs for an input of another size, or why the model takes none."""

    shapes: dict[str, Size]
    error: str | None = None

    def dims(self, name: str, shape: Size, declared: int | None, size: int) -> list[int]:
        """Those of an output that follow the input's. If that is fixed, the same dim counts if it has the same size."""
        if self.error is not None:
            return [declared] if declared is not None and shape[declared : declared + 1] == (size,) else []
        other = self.shapes.get(name, shape)
        return [dim for dim in range(len(shape)) if len(other) == len(shape) and other[dim] != shape[dim]]


def _first_shapes(runner: Runner, candidates: list[Inputs]) -> _Probe:
    errors = []
    for inputs in candidates:
        try:
            return _Probe({name: tensor.shape for name, tensor in runner.run(Job(inputs)).outputs.items()})
        except SubjectError as error:
            errors.append(error.brief)
    return _Probe({}, errors[0])


def _axes(shape: Size, by_rows: list[int], by_length: list[int], inputs: Inputs) -> OutputAxes:
    """An output that pairs the rows, or whose positions are folded in some other way, gets no axes."""
    if len(by_rows) != 1:
        return OutputAxes()
    (batch,) = by_rows
    if by_length == by_rows and shape[batch] == inputs.rows * inputs.length:
        rows_first = _has_rows_first(inputs)
        return OutputAxes(batch + (not rows_first), (batch + rows_first,), flat=batch)
    if shape[batch] != inputs.rows:
        return OutputAxes()
    if all(shape[dim] == inputs.length for dim in by_length):
        return OutputAxes(batch, tuple(by_length))
    return OutputAxes(batch, resampled=by_length[0])


def _has_rows_first(inputs: Inputs) -> bool:
    axes = inputs.axes[inputs.main]
    return (axes.batch or 0) < axes.sequence[0]


def unflattened(tensor: Tensor, axes: OutputAxes, inputs: Inputs) -> Tensor:
    """An output with its rows and its positions on dims of their own."""
    if axes.flat is None:
        return tensor
    return torch.unflatten(tensor, axes.flat, (inputs.rows, -1) if _has_rows_first(inputs) else (-1, inputs.rows))
