"""Finds the rows and the positions in each output, by seeing which dims grow with those of the input.

Sizes alone would not tell: the batch, the length and the width may all be 8.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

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
    """Runs small `inputs` as they are, with a row more, and with fewer positions."""
    shapes = _shapes(runner, inputs)
    more_rows = inputs.take_rows([*range(inputs.rows), 0])
    other_length = inputs.length - max(inputs.length // 4, 1) or 2
    with_rows, rows_error = _try_shapes(runner, more_rows)
    with_length, length_error = {}, "the input has no dim for positions"
    if inputs.length:
        positions = [position % inputs.length for position in range(other_length)]
        with_length, length_error = _try_shapes(runner, inputs.take_positions(positions))  # type: ignore[assignment]
    declared, axes = inputs.axes[inputs.main], {}
    for name, shape in shapes.items():
        by_rows = _growing(shape, with_rows.get(name)) if rows_error is None else _sized(shape, declared.batch, inputs.rows)
        if length_error is None:
            by_length = _growing(shape, with_length.get(name))
        else:
            by_length = _sized(shape, next(iter(declared.sequence), None), inputs.length)
        axes[name] = _axes(shape, by_rows, by_length, inputs)
    return Layout(axes, rows_error, length_error)


def _shapes(runner: Runner, inputs: Inputs) -> dict[str, Size]:
    return {name: tensor.shape for name, tensor in runner.run(Job(inputs)).outputs.items()}


def _try_shapes(runner: Runner, inputs: Inputs) -> tuple[dict[str, Size], str | None]:
    try:
        return _shapes(runner, inputs), None
    except SubjectError as error:
        return {}, error.brief


def _growing(shape: Size, other: Size | None) -> list[int]:
    if other is None or len(other) != len(shape):
        return []
    return [dim for dim, (size, changed) in enumerate(zip(shape, other, strict=True)) if size != changed]


def _sized(shape: Size, dim: int | None, size: int) -> list[int]:
    return [dim] if dim is not None and dim < len(shape) and shape[dim] == size else []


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
    return tensor.unflatten(axes.flat, (inputs.rows, -1) if _has_rows_first(inputs) else (-1, inputs.rows))
