"""The straight path from the baseline to the input, and the target's value and gradient at any points on it.

The *moving* tensors are those that get attributions: float inputs, and the outputs of the chosen layers. At position
`t` each of them is `at_baseline + t * (at_input - at_baseline)`. All other inputs keep their real values.
"""

import gc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from gradproof._explain.batching import ModelBatching, RowLayout, is_out_of_memory
from gradproof._explain.quadrature import PathSample
from gradproof._explain.runner import LayerRunner, ObservedForward
from gradproof._numerics import measures
from gradproof._report import GradproofError
from gradproof._run import user_code
from gradproof._shadow import graph

T = TypeVar("T")

_LARGEST_DEFAULT_BATCH = 128
_MOVING_ELEMENTS_PER_BATCH = 2**20
_POINTS_PER_ROW = 4
"""Late rounds of refinement want only a few points of each row, and enough rows go together to fill a batch then."""


class PathPosition(NamedTuple):
    """A row within some `PathEnds`, and a position on its path: 0 at the baseline and 1 at the input."""

    row: int
    position: float


@dataclass(frozen=True)
class PathEnds:
    """Some rows at both ends of the path. Each tensor has them in dim 0.

    Attributes:
        rows: Their numbers among all rows.
        at_input: The moving tensors by name, as is `at_baseline`.
    """

    rows: Tensor
    input_scores: Tensor
    baseline_scores: Tensor
    at_input: dict[str, Tensor]
    at_baseline: dict[str, Tensor]


class IntegrationPath:
    """Evaluates many points of many rows in each forward.

    Attributes:
        batch_size: How many points go into one forward. It halves when the memory runs out.
        first_batch_size: What it was at the start.
        sites: The call site of each output of the chosen layers.
    """

    def __init__(self, runner: LayerRunner, batching: ModelBatching, batch_size: int | None) -> None:
        self.runner = runner
        self.batching = batching
        self.sites = batching.at_input.sites
        self._inputs = runner.inputs
        self._moving_inputs = [] if runner.has_named_layers else list(filter(self._moves, self._inputs.tensors))
        if not self._moving_inputs and not batching.layouts:
            raise GradproofError(
                "There is nothing to attribute to: no input is a float, and none feeds an embedding module. Name "
                "the modules whose outputs matter with layers=, and give baselines=."
            )
        if batching.at_baseline is None:  # not even two rows fit in memory
            batch_size = 1
        self.batch_size = self.first_batch_size = batch_size or self._default_batch_size()
        self._checked_for_series = False

    def ends(self, first_row: int) -> PathEnds:
        """The ends of the next rows from `first_row`: as many as are refined together."""
        return self._halving_on_out_of_memory(lambda: self._ends(first_row))

    def evaluate(self, ends: PathEnds, classes: Tensor, wanted: Sequence[PathPosition]) -> list[PathSample]:
        """A sample at each wanted position, of the score of that row's class."""
        found: dict[PathPosition, PathSample] = {}
        while waiting := [point for point in wanted if point not in found]:
            found |= self._halving_on_out_of_memory(lambda: self._evaluate_batch(ends, classes, waiting))
        return [found[point] for point in wanted]

    def _moves(self, name: str) -> bool:
        """Whether an input gets attributions. A float mask does only if it was given another baseline than itself."""
        baseline = self.batching.baselines.get(name)
        if baseline is None or not baseline.is_floating_point() or not self._inputs.has_rows(name):
            return False
        return name not in self._inputs.structural or not torch.equal(baseline, self._inputs.tensors[name])

    def _default_batch_size(self) -> int:
        outputs = self.batching.at_input.outputs
        per_row = sum(self._inputs.tensors[name][0].numel() for name in self._moving_inputs)
        per_row += sum(layout.by_row(outputs[name])[0].numel() for name, layout in self.batching.layouts.items())
        return max(1, min(_LARGEST_DEFAULT_BATCH, _MOVING_ELEMENTS_PER_BATCH // max(per_row, 1)))

    def _halving_on_out_of_memory(self, work: Callable[[], T]) -> T:
        while True:
            try:
                return work()
            except (GradproofError, RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                if self.batching.whole_batch_only:
                    raise GradproofError("The memory runs out with the smallest batch. Pass fewer rows.") from error
                if self.batch_size == 1:
                    raise GradproofError(
                        "The memory runs out with the smallest batch. Use a shorter input or a larger device."
                    ) from error
            # Only here is the error gone, whose traceback holds the tensors of the failed forward.
            self.batch_size //= 2
            gc.collect()
            if torch.cuda.is_initialized():
                torch.cuda.empty_cache()

    def _ends(self, first_row: int) -> PathEnds:
        total = self._inputs.rows
        count = total if self.batching.whole_batch_only else max(1, self.batch_size // _POINTS_PER_ROW)
        rows = torch.arange(first_row, min(first_row + count, total))
        # Where the first forwards covered all rows, they need not run again.
        is_known = self.batching.at_baseline is not None and (self.batching.whole_batch_only or total == 1)
        input_scores, at_input = self._end(rows, {}, self.batching.at_input if is_known else None)
        baseline_scores, at_baseline = self._end(
            rows, self.batching.baselines, self.batching.at_baseline if is_known else None
        )
        if any(at_input[name].shape != at_baseline[name].shape for name in at_input):
            raise GradproofError("The layers have other shapes at the baseline. Choose other layers= or baselines=.")
        return PathEnds(rows, input_scores, baseline_scores, at_input, at_baseline)

    def _end(
        self, rows: Tensor, replacements: Mapping[str, Tensor], known: ObservedForward | None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The scores and the moving tensors at one end. A `known` forward may have further rows behind these."""
        tensors = self._inputs.pick(rows, replacements)
        moving = {name: tensors[name].clone() for name in self._moving_inputs}  # the model may write to its inputs
        with torch.no_grad():
            forward = known or self.runner.observe(tensors, len(rows))
        for name, layout in self.batching.layouts.items():
            output = forward.outputs.get(name)
            if output is None or (known is None and output.shape[layout.dim] % len(rows)):
                raise GradproofError(
                    f"{name} does not run alike for all inputs and their baselines. Choose other layers=."
                )
            moving[name] = layout.by_row(output)[: len(rows)]
        return forward.scores[: len(rows)], moving

    def _evaluate_batch(
        self, ends: PathEnds, classes: Tensor, waiting: list[PathPosition]
    ) -> dict[PathPosition, PathSample]:
        """As many of the waiting positions as go into one forward and backward."""
        batch = self._next_batch(waiting, len(ends.rows))
        rows = torch.tensor([point.row for point in batch])
        positions = torch.tensor([point.position for point in batch], dtype=torch.float64)
        leaves, directions = _interpolate(ends, rows, positions)
        with torch.enable_grad():
            scores = self._scores_at(leaves, ends.rows[rows])
            values = scores.gather(1, classes[rows, None].to(scores.device))[:, 0]
            gradients = user_code.backward([values], [torch.ones_like(values)], list(leaves.values()))
        integrands = _integrands(gradients, directions)
        slopes = integrands.sum(1, dtype=torch.float64)
        return {
            point: PathSample(value, slope, integrand.clone())  # a view would keep the whole batch alive
            for point, value, slope, integrand in zip(batch, values.tolist(), slopes.tolist(), integrands, strict=True)
        }

    def _next_batch(self, waiting: list[PathPosition], rows: int) -> list[PathPosition]:
        if not self.batching.whole_batch_only:
            return waiting[: self.batch_size]
        # Each row must be there once, in its place. One that wants nothing stays at its input.
        positions = {point.row: point.position for point in waiting}
        return [PathPosition(row, positions.get(row, 1.0)) for row in range(rows)]

    def _scores_at(self, leaves: dict[str, Tensor], rows: Tensor) -> Tensor:
        """Run the numbered rows with `leaves` in place of the moving tensors. The model gets copies to write to."""

        def replace(name: str, computed: Tensor) -> Tensor:
            if name not in leaves:
                return computed
            if not self._checked_for_series:
                _refuse_series(name, computed, leaves)
            return _in_place_of(computed, name, leaves[name], self.batching.layouts[name])

        tensors = self._inputs.pick(rows) | {name: leaves[name].clone() for name in self._moving_inputs}
        scores = self.runner.run(tensors, len(rows), replace)
        self._checked_for_series = True
        return scores


def _interpolate(ends: PathEnds, rows: Tensor, positions: Tensor) -> tuple[dict[str, Tensor], list[Tensor]]:
    """Each moving tensor at these positions as a leaf of autograd, and its direction: input minus baseline."""
    leaves = {}
    directions = []
    for name, at_input in ends.at_input.items():
        wide = torch.promote_types(at_input.dtype, torch.float32)
        start = ends.at_baseline[name][rows.to(at_input.device)].to(wide)
        stop = at_input[rows.to(at_input.device)].to(wide)
        direction = torch.where(start == stop, 0, stop - start)  # equal infinities would give NaN
        position = positions.to(wide).to(start.device).view(-1, *[1] * (at_input.ndim - 1))
        leaves[name] = torch.addcmul(start, direction, position).to(at_input.dtype).requires_grad_()
        directions.append(direction)
    return leaves, directions


def _integrands(gradients: Sequence[Tensor | None], directions: Sequence[Tensor]) -> Tensor:
    """Gradient times direction for all moving elements, in the shape [points, elements]."""
    parts = []
    for gradient, direction in zip(gradients, directions, strict=True):
        if gradient is None:
            part = torch.zeros_like(direction)
        else:  # an element that does not move has no attribution, even where its gradient is NaN
            part = torch.where(direction == 0, 0, measures.dense(gradient) * direction)
        parts.append(part.reshape(len(part), -1).cpu())
    return torch.cat(parts, 1)


def _in_place_of(computed: Tensor, name: str, leaf: Tensor, layout: RowLayout) -> Tensor:
    """A copy of `leaf`, laid out as the output that the layer computed."""
    replacement = layout.as_in_model(leaf).clone(memory_format=torch.contiguous_format)
    if replacement.shape != computed.shape:
        raise GradproofError(f"The shape of {name} changes along the path. Choose other layers=.")
    return replacement


def _refuse_series(name: str, computed: Tensor, leaves: Mapping[str, Tensor]) -> None:
    """Refuse a layer whose output is computed from another moving tensor."""
    upstream = {id(leaf) for leaf in graph.leaves_behind([computed.grad_fn])}
    for other, leaf in leaves.items():
        if id(leaf) in upstream:
            raise GradproofError(
                f"{other} and {name} are in series: one feeds the other, so their attributions would count the same "
                "effect twice. Choose one with layers=, where 'name#0' is a module's first call alone."
            )
