"""The straight path from the baseline to the input, and the value and gradient at any points on it."""

import gc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from gradproof._explain import reasons
from gradproof._explain.quadrature import Point
from gradproof._explain.runner import Runner, Seen
from gradproof._explain.targets import RowsError
from gradproof._numerics import measures
from gradproof._report import GradproofError
from gradproof._run import user_code
from gradproof._shadow import graph

T = TypeVar("T")


class Layout(NamedTuple):
    """Where a tensor has its rows: along `dim`, with `each` entries for a row."""

    dim: int
    each: int

    def by_row(self, tensor: Tensor) -> Tensor:
        """With the rows in dim 0."""
        moved = tensor.movedim(self.dim, 0)
        return moved if self.each == 1 else moved.reshape(-1, self.each, *moved.shape[1:])

    def as_in_model(self, tensor: Tensor) -> Tensor:
        """Undo `by_row`."""
        return (tensor if self.each == 1 else tensor.flatten(0, 1)).movedim(0, self.dim)


@dataclass
class Ends:
    """Some rows at both ends of the path: the scores, and whatever moves, with the rows in dim 0."""

    rows: Tensor
    real_scores: Tensor
    base_scores: Tensor
    real: dict[str, Tensor]
    base: dict[str, Tensor]


class Path:
    """Evaluates many points of many rows in each forward.

    Attributes:
        aligned: The model or the target works only on the very rows that it was given, so each forward has those.
        size: How many points go into one forward. It halves when the memory runs out.
        layouts: Of all that moves: float inputs, then the outputs of sites.
        sites: The site of each output.
    """

    def __init__(self, runner: Runner, baselines_for: Callable[[], dict[str, Tensor]], size: int | None) -> None:
        self._runner, self._inputs = runner, runner.inputs
        self._series_checked, self.size = False, size or 0
        self._first: tuple[Seen, Seen] | None = None
        self.baselines: dict[str, Tensor] = {}
        with torch.no_grad():
            try:
                self.aligned, (seen, layouts) = False, self._probe(baselines_for)
            except (user_code.SubjectError, RowsError) as error:
                if _out_of_memory(error):
                    raise GradproofError("The memory runs out with one row. Use a shorter input.") from error
                self.aligned, (seen, layouts) = True, self._probe_aligned(baselines_for)
        floats = [n for n, t in self.baselines.items() if t.is_floating_point() and self._inputs.has_rows(n)]
        floats = [
            n
            for n in floats
            if n not in self._inputs.structural or not torch.equal(self.baselines[n], self._inputs.tensors[n])
        ]
        self._floats = [name for name in self._inputs.tensors if name in floats] * (runner.globs is None)
        self.layouts, self.sites = dict.fromkeys(self._floats, Layout(0, 1)) | layouts, seen.sites
        if not self.layouts:
            raise GradproofError(
                "There is nothing to attribute to: no input is a float, and none feeds an embedding module. Name "
                "the modules whose outputs matter with layers=, and give baselines=."
            )
        elements = sum(self._inputs.tensors[name][0].numel() for name in self._floats)
        elements += sum(layout.by_row(seen.outputs[name])[0].numel() for name, layout in layouts.items())
        self.size = self.size or max(1, min(128, 2**20 // max(elements, 1)))

    def ends(self, start: int) -> Ends:
        """The next rows from `start`: as many as are refined together."""
        return self._halving(lambda: self._ends(start))

    def evaluate(self, ends: Ends, classes: Tensor, requests: Sequence[tuple[int, float]]) -> list[Point]:
        """The point for each (row within `ends`, position from 0 to 1)."""
        found: dict[tuple[int, float], Point] = {}
        while waiting := [request for request in requests if request not in found]:
            found |= self._halving(lambda: self._evaluate_some(ends, classes, waiting))
        return [found[request] for request in requests]

    def _evaluate_some(
        self, ends: Ends, classes: Tensor, waiting: list[tuple[int, float]]
    ) -> dict[tuple[int, float], Point]:
        positions = dict(waiting)
        batch = (
            [(row, positions.get(row, 1.0)) for row in range(len(ends.rows))] if self.aligned else waiting[: self.size]
        )
        rows, alphas = (
            torch.tensor([row for row, _ in batch]),
            torch.tensor([alpha for _, alpha in batch], dtype=torch.float64),
        )
        leaves, steps = {}, {}
        for name, real in ends.real.items():
            wide = torch.promote_types(real.dtype, torch.float32)
            start, stop = (end[rows.to(real.device)].to(wide) for end in (ends.base[name], real))
            steps[name] = torch.where(start == stop, 0, stop - start)
            moved = torch.addcmul(start, steps[name], alphas.to(wide).to(start.device).view(-1, *[1] * (real.ndim - 1)))
            leaves[name] = moved.to(real.dtype).requires_grad_()

        def change(name: str, natural: Tensor) -> Tensor:
            if name not in leaves:
                return natural
            if not self._series_checked:
                _refuse_series(name, natural, leaves)
            moved = self.layouts[name].as_in_model(leaves[name]).clone(memory_format=torch.contiguous_format)
            if moved.shape != natural.shape:
                raise GradproofError(f"The shape of {name} changes along the path. Choose other layers=.")
            return moved

        with torch.enable_grad():
            tensors = self._inputs.picked(ends.rows[rows]) | {name: leaves[name].clone() for name in self._floats}
            scores = self._runner.run(tensors, len(batch), change)
            values = scores.gather(1, classes[rows, None].to(scores.device))[:, 0]
            gradients = user_code.backward([values], [torch.ones_like(values)], list(leaves.values()))
        self._series_checked = True
        parts = [
            torch.zeros_like(step) if gradient is None else torch.where(step == 0, 0, measures.dense(gradient) * step)
            for gradient, step in zip(gradients, steps.values(), strict=True)
        ]
        densities = torch.cat([part.reshape(len(batch), -1).cpu() for part in parts], 1)
        figures = zip(
            values.tolist(), densities.sum(1, dtype=torch.float64).tolist(), map(torch.clone, densities), strict=True
        )
        return {request: Point(*each) for request, each in zip(batch, figures, strict=True)}

    def _halving(self, work: Callable[[], T]) -> T:
        while True:
            try:
                return work()
            except (GradproofError, RuntimeError, MemoryError) as error:
                if not _out_of_memory(error):
                    raise
                if self.size == 1 or self.aligned:
                    hint = "Pass fewer rows" if self.aligned else "Use a shorter input or a larger device"
                    raise GradproofError(f"The memory runs out with the smallest batch. {hint}.") from error
            self.size //= 2
            gc.collect()
            if torch.cuda.is_initialized():
                torch.cuda.empty_cache()

    def _ends(self, start: int) -> Ends:
        count = self._inputs.rows if self.aligned else max(1, self.size // 4)
        rows = torch.arange(start, min(start + count, self._inputs.rows))
        tensors = self._inputs.picked(rows), self._inputs.picked(rows, self.baselines)
        found = [{name: each[name].clone() for name in self._floats} for each in tensors]
        with torch.no_grad():
            probed = self._first if self.aligned or self._inputs.rows == 1 else None
            both = probed or [self._runner.look(each, len(rows)) for each in tensors]
        for moving, seen in zip(found, both, strict=True):
            for name in [name for name in self.layouts if name not in self._floats]:
                if name not in seen.outputs or (
                    seen.outputs[name].shape[self.layouts[name].dim] % len(rows) and not probed
                ):
                    raise GradproofError(
                        f"{name} does not run alike for all inputs and their baselines. Choose other layers=."
                    )
                moving[name] = self.layouts[name].by_row(seen.outputs[name])[: len(rows)]
        if any(found[0][name].shape != found[1][name].shape for name in self.layouts):
            raise GradproofError("The layers have other shapes at the baseline. Choose other layers= or baselines=.")
        return Ends(rows, both[0].scores, both[1].scores[: len(rows)], *found)

    def _probe(self, baselines_for: Callable[[], dict[str, Tensor]]) -> tuple[Seen, dict[str, Layout]]:
        """Run the first row alone, then behind its baseline: where do the rows lie, and are they independent?"""
        first = torch.zeros(1, dtype=torch.int64)
        alone = self._runner.discover(self._inputs.picked(first), 1)
        self.baselines = baselines_for()
        real, base = self._inputs.picked(first), self._inputs.picked(first, self.baselines)
        both = {n: torch.cat([base[n], t]) if self._inputs.has_rows(n) else base[n] for n, t in real.items()}
        try:
            pair = self._runner.look(both, 2)
        except user_code.SubjectError as error:
            if not _out_of_memory(error):
                raise
            self.size = 1
            return alone, {name: _guessed(name, output, 1) for name, output in alone.outputs.items()}
        scores = measures.finite(pair.scores)
        limit = max(1e-3, 16 * measures.eps(scores.dtype)) * measures.peak(scores)
        if (
            scores.shape[1] != alone.scores.shape[1]
            or measures.peak(scores[1] - measures.finite(alone.scores[0])) > limit
        ):
            raise RowsError
        layouts = {}
        for name, output in alone.outputs.items():
            other = pair.outputs.get(name, output.new_empty(0))
            dims = [
                dim for dim, sizes in enumerate(zip(output.shape, other.shape, strict=False)) if sizes[0] != sizes[1]
            ]
            if len(dims) == 1 and other.ndim == output.ndim and other.shape[dims[0]] == 2 * output.shape[dims[0]]:
                layout = layouts[name] = Layout(dims[0], output.shape[dims[0]])
                if layout.each > 1 and measures.distance(
                    layout.by_row(other)[1:], layout.by_row(output)
                ) > 0.05 * measures.norm(output):
                    raise RowsError
            elif other.shape != output.shape or measures.distance(other, output):
                raise RowsError
        self._first = alone, pair
        return alone, layouts

    def _probe_aligned(self, baselines_for: Callable[[], dict[str, Tensor]]) -> tuple[Seen, dict[str, Layout]]:
        rows = torch.arange(self._inputs.rows)
        real = self._runner.discover(self._inputs.picked(rows), len(rows))
        self.baselines = baselines_for()
        try:
            self._first = real, self._runner.look(self._inputs.picked(rows, self.baselines), len(rows))
        except user_code.SubjectError as error:
            raise GradproofError(
                f"The model takes the inputs, but not their baseline. {reasons.PADDING}\n{error}"
            ) from error
        return real, {name: _guessed(name, output, len(rows)) for name, output in real.outputs.items()}


def _guessed(name: str, output: Tensor, rows: int) -> Layout:
    if rows in output.shape:
        return Layout(output.shape.index(rows), 1)
    if output.ndim and not len(output) % rows:
        return Layout(0, len(output) // rows)
    raise GradproofError(
        f"{name} returns the shape {list(output.shape)}, without the {rows} rows. Explain one row at a time."
    )


def _refuse_series(name: str, natural: Tensor, leaves: Mapping[str, Tensor]) -> None:
    behind = {id(leaf) for leaf in graph.leaves_behind([natural.grad_fn])}
    for other, leaf in leaves.items():
        if id(leaf) in behind:
            raise GradproofError(
                f"{other} and {name} are in series: one feeds the other, so their attributions would count the same "
                "effect twice. Choose one with layers=, where 'name#0' is a module's first call alone."
            )


def _out_of_memory(error: BaseException | None) -> bool:
    while error is not None:
        words = str(error).lower() if isinstance(error, RuntimeError) else ""
        if (
            isinstance(error, MemoryError | torch.OutOfMemoryError)
            or "out of memory" in words
            or "allocate memory" in words
        ):
            return True
        error = error.__cause__
    return False
