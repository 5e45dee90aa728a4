"""How the model takes a batch: whether its rows are independent, and where each layer's output holds them.

If the rows are independent, a forward can hold any points of any rows. To find out, the first row is run alone and
then behind its baseline: it must give the same scores, and the dimension of an output that doubles holds the rows.
Otherwise each forward gets the whole batch as it was given, with one point of each row.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from gradproof._explain.lookups import EmbeddingLookup
from gradproof._explain.reasons import PADDING_HINT
from gradproof._explain.runner import LayerRunner, ObservedForward
from gradproof._explain.targets import RowsError
from gradproof._numerics import measures
from gradproof._numerics.tolerances import attributions as tolerances
from gradproof._report import GradproofError
from gradproof._run import user_code

MakeBaselines = Callable[[Mapping[str, EmbeddingLookup]], dict[str, Tensor]]
"""The baseline of tokens depends on the embedding that they feed, which only a first forward shows."""


class RowLayout(NamedTuple):
    """Where a tensor has its rows: along `dim`, with several `entries` each where it is like [rows * tokens, width]."""

    dim: int
    entries: int

    def by_row(self, tensor: Tensor) -> Tensor:
        """With the rows in dim 0."""
        moved = tensor.movedim(self.dim, 0)
        return moved if self.entries == 1 else moved.reshape(-1, self.entries, *moved.shape[1:])

    def as_in_model(self, tensor: Tensor) -> Tensor:
        """Undo `by_row`."""
        flat = tensor if self.entries == 1 else tensor.flatten(0, 1)
        return flat.movedim(0, self.dim)


@dataclass(frozen=True)
class ModelBatching:
    """What the first forwards showed.

    Attributes:
        baselines: By the names of the inputs that have one.
        layouts: Of each output of the chosen layers that has rows.
        at_input: The forward of the first row, or with `whole_batch_only` of all rows.
        at_baseline: A forward that begins with the baselines of those rows. None if two rows do not fit in memory.
        whole_batch_only: The model or the target works only on the very rows that it was given.
    """

    baselines: dict[str, Tensor]
    layouts: dict[str, RowLayout]
    at_input: ObservedForward
    at_baseline: ObservedForward | None
    whole_batch_only: bool = False


@torch.no_grad()
def find_batching(runner: LayerRunner, make_baselines: MakeBaselines) -> ModelBatching:
    """Try the rows as independent ones, and fall back on the whole batch."""
    try:
        return _independent_rows(runner, make_baselines)
    except (user_code.SubjectError, RowsError) as error:
        if is_out_of_memory(error):
            raise GradproofError("The memory runs out with one row. Use a shorter input.") from error
        return _whole_batch(runner, make_baselines)


def _independent_rows(runner: LayerRunner, make_baselines: MakeBaselines) -> ModelBatching:
    inputs = runner.inputs
    first_row = torch.zeros(1, dtype=torch.int64)
    alone = runner.discover(inputs.pick(first_row), 1)
    baselines = make_baselines(runner.lookups)
    real = inputs.pick(first_row)
    both = {
        name: torch.cat([baseline, real[name]]) if inputs.has_rows(name) else baseline
        for name, baseline in inputs.pick(first_row, baselines).items()
    }
    try:
        pair = runner.observe(both, 2)
    except user_code.SubjectError as error:
        if not is_out_of_memory(error):
            raise
        return ModelBatching(baselines, _guessed_layouts(alone, 1), alone, at_baseline=None)
    _require_same_scores(alone.scores, pair.scores)
    return ModelBatching(baselines, _measured_layouts(alone, pair), alone, pair)


def _require_same_scores(alone: Tensor, pair: Tensor) -> None:
    """The second row of `pair` is the one that ran `alone`."""
    if pair.shape[1] != alone.shape[1]:
        raise RowsError
    pair = measures.finite(pair)
    limit = tolerances.batch_dependence_limit(measures.eps(pair.dtype), measures.peak(pair))
    if measures.peak(pair[1] - measures.finite(alone[0])) > limit:
        raise RowsError


def _measured_layouts(alone: ObservedForward, pair: ObservedForward) -> dict[str, RowLayout]:
    layouts = {}
    for name, single in alone.outputs.items():
        double = pair.outputs.get(name, single.new_empty(0))
        if double.shape != single.shape:
            layouts[name] = _doubled_layout(single, double)
        elif measures.distance(double, single):  # an output that all rows share must not depend on them
            raise RowsError
    return layouts


def _doubled_layout(single: Tensor, double: Tensor) -> RowLayout:
    """The layout of an output, from its value for one row and for two, of which that row is the second."""
    if double.ndim != single.ndim:
        raise RowsError
    grown = [dim for dim in range(single.ndim) if double.shape[dim] != single.shape[dim]]
    if len(grown) != 1 or double.shape[grown[0]] != 2 * single.shape[grown[0]]:
        raise RowsError
    layout = RowLayout(grown[0], single.shape[grown[0]])
    if layout.entries > 1:  # the rows' entries could be interleaved, as in [tokens * rows, width]
        error = measures.distance(layout.by_row(double)[1:], layout.by_row(single))
        if error > tolerances.SAME_ROW * measures.norm(single):
            raise RowsError
    return layout


def _whole_batch(runner: LayerRunner, make_baselines: MakeBaselines) -> ModelBatching:
    rows = torch.arange(runner.inputs.rows)
    at_input = runner.discover(runner.inputs.pick(rows), len(rows))
    baselines = make_baselines(runner.lookups)
    try:
        at_baseline = runner.observe(runner.inputs.pick(rows, baselines), len(rows))
    except user_code.SubjectError as error:
        raise GradproofError(f"The model takes the inputs, but not their baseline. {PADDING_HINT}\n{error}") from error
    layouts = _guessed_layouts(at_input, len(rows))
    return ModelBatching(baselines, layouts, at_input, at_baseline, whole_batch_only=True)


def _guessed_layouts(forward: ObservedForward, rows: int) -> dict[str, RowLayout]:
    """From the shapes alone, where no second batch size can be tried."""
    layouts = {}
    for name, output in forward.outputs.items():
        if rows in output.shape:
            layouts[name] = RowLayout(output.shape.index(rows), 1)
        elif output.ndim and len(output) % rows == 0:
            layouts[name] = RowLayout(0, len(output) // rows)
        else:
            raise GradproofError(
                f"{name} returns the shape {list(output.shape)}, without the {rows} rows. Explain one row at a time."
            )
    return layouts


def is_out_of_memory(error: BaseException | None) -> bool:
    """Whether an error, or any that caused it, is a lack of memory."""
    while error is not None:
        if isinstance(error, MemoryError | torch.OutOfMemoryError):
            return True
        # torch's allocators for the CPU and for MPS raise a plain RuntimeError, so only its text tells.
        text = str(error).lower() if isinstance(error, RuntimeError) else ""
        if "out of memory" in text or "allocate memory" in text:
            return True
        error = error.__cause__
    return False
