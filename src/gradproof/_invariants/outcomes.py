"""Runs the two jobs of a trial, and measures how far apart the parts of their outputs are that must agree."""

import math
import statistics
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from gradproof._invariants.inputs import Inputs, select
from gradproof._invariants.output_axes import Layout, OutputAxes, unflattened
from gradproof._invariants.runner import Jitter, Result, Runner
from gradproof._invariants.trials import Job, Part, Trial, UntestableError
from gradproof._numerics import measures
from gradproof._numerics.tolerances import invariants as rules
from gradproof._numerics.tolerances.masks import MILD_MASK_LEVEL

_TYPICAL_SAMPLE = 2**16
_KEPT_RESULTS = 3


class OtherShapeError(UntestableError):
    """The varied job returns nothing that fits the plain one's output."""


class Pair(NamedTuple):
    """What must agree of one output. `varied_name` is its name in the varied job, which `decode` may choose."""

    name: str
    varied_name: str
    expected: Tensor
    got: Tensor


@dataclass(eq=False)
class Outcome:
    """A trial that has run.

    Attributes:
        errors: That of each output that was compared, and `worst` the first wrong pair, or else the furthest off.
        tolerance: The largest error that rounding explains.
    """

    trial: Trial
    plain: Result
    varied: Result
    worst: Pair
    errors: dict[str, float]
    tolerance: float

    @property
    def error(self) -> float:
        """That of the `worst` pair."""
        return self.errors[self.worst.name]

    @property
    def holds(self) -> bool:
        """Whether the two jobs agree."""
        return self.error <= self.tolerance


class Comparer:
    """Runs trials. Siblings share a job, so it keeps the last few results."""

    def __init__(self, runner: Runner, layout: Layout) -> None:
        self.runner = runner
        self.layout = layout
        self._results: dict[tuple[Job, bool], Result] = {}

    def run(self, trial: Trial) -> Outcome:
        """Raises `SubjectError` or `UntestableError`."""
        outcome = self._outcome(trial, self._result(trial.plain), self._result(trial.varied))
        if not outcome.holds and outcome.worst.name in outcome.plain.folded:
            self.runner.unfold_gradients(f"The gradients change {trial.what}. To say where, the check")
            self._results.clear()
            return self.run(trial)
        if not outcome.holds and self.runner.is_exact and math.isfinite(outcome.error):
            outcome.tolerance = max(outcome.tolerance, self._stored_rounding(outcome))
        return outcome

    def _result(self, job: Job) -> Result:
        key = job, self.runner.wakes_zeros
        result = self._results.pop(key, None) or self.runner.run(job)
        self._results = dict([*self._results.items(), (key, result)][-_KEPT_RESULTS:])
        return result

    def _stored_rounding(self, outcome: Outcome) -> float:
        """The error that rounded constants explain, as when a rotary table is read at other positions."""
        explained = math.inf
        for share in rules.JITTER_SHARES:
            explained = min(explained, outcome.error * self._share_of_rounding(outcome, share))
            if explained < outcome.error:
                return 0.0
        return explained if explained <= rules.MOST_FROM_STORED_ROUNDING else 0.0

    def _share_of_rounding(self, outcome: Outcome, share: float) -> float:
        """How much of each difference the rounding of stored values can make, at the least. A fault hardly moves."""
        trial = outcome.trial
        jitter = Jitter(share, spares_saved=trial.varied.prepare is not None)  # to round those in saving is a fault
        before = self.pairs(trial, outcome.plain.outputs, outcome.varied.outputs)
        after = self.pairs(trial, *(self.runner.run(job, jitter=jitter).outputs for job in (trial.plain, trial.varied)))
        wrong = [
            pairs for pairs in zip(before, after, strict=True) if outcome.errors[pairs[0].name] > outcome.tolerance
        ]
        return min(_relative_change(*pairs) for pairs in wrong) / share

    def _outcome(self, trial: Trial, plain: Result, varied: Result) -> Outcome:
        pairs = self.pairs(trial, plain.outputs, varied.outputs)
        sizes = [typical_size(pair.expected) for pair in pairs]
        if not any(sizes):
            raise UntestableError(_nothing_to_compare(trial, bool(pairs)))
        floor = rules.VANISHING_GRADIENT * statistics.median(filter(None, sizes)) if trial.plain.has_gradients else 0.0
        errors = {pair.name: _error(pair, max(size, floor)) for pair, size in zip(pairs, sizes, strict=True)}
        tolerance = rules.same_answer(max(plain.eps, varied.eps))
        # The first that is wrong is the model's main output, if that is wrong at all.
        worst = next((pair for pair in pairs if errors[pair.name] > tolerance), None)
        return Outcome(trial, plain, varied, worst or max(pairs, key=lambda pair: errors[pair.name]), errors, tolerance)

    def plain_part(self, trial: Trial, name: str, output: Tensor) -> Tensor:
        """What is compared of one output of the plain job, with zeros at padded positions."""
        axes = self.layout.axes.get(name, OutputAxes())
        return _without_padding(_part(output, axes, trial.plain.inputs, trial.plain_part), axes, trial)

    def pairs(self, trial: Trial, plain: dict[str, Tensor], varied: dict[str, Tensor]) -> list[Pair]:
        """The parts that must agree, with zeros at padded positions."""
        found: list[Pair] = []
        for name, varied_name in _matched_names(plain, varied).items():
            axes = self.layout.axes.get(name, OutputAxes())
            if not _is_compared(trial, axes) or (found and _may_be_state(trial, axes, plain[name])):
                continue
            expected = self.plain_part(trial, name, plain[name])
            got = _part(varied[varied_name], axes, trial.varied.inputs, trial.varied_part)
            if axes.resampled is not None and trial.varied_part.positions is not None:
                got = got.narrow(axes.resampled, 0, min(got.shape[axes.resampled], expected.shape[axes.resampled]))
            if got.shape != expected.shape:
                raise OtherShapeError(f"{name} has the shape {list(got.shape)} in place of {list(expected.shape)}")
            found.append(Pair(name, varied_name, expected, _without_padding(got, axes, trial)))
        return found


def _relative_change(before: Pair, after: Pair) -> float:
    """That of the difference between the two jobs."""
    if not measures.is_float(before.got.dtype):
        return 0.0
    first, second = (measures.finite(pair.got - pair.expected) for pair in (before, after))
    return measures.distance(first, second) / measures.norm(first)


def _matched_names(plain: dict[str, Tensor], varied: dict[str, Tensor]) -> dict[str, str]:
    """By name. A `decode` may return the logits alone, and is then matched by shape."""
    if (varied.keys() <= plain.keys() or len(varied.keys() & plain.keys()) > 1) and (varied or not plain):
        return {name: name for name in plain if name in varied}
    for varied_name, tensor in list(varied.items())[:1]:
        if name := next((name for name in plain if plain[name].shape == tensor.shape), None):
            return {name: varied_name}
    shapes = [[list(each.shape) for each in outputs.values()][:3] for outputs in (varied, plain)]
    raise OtherShapeError(f"the result has tensors of the shapes {shapes[0]} in place of {shapes[1]}")


def _is_compared(trial: Trial, axes: OutputAxes) -> bool:
    parts = trial.plain_part, trial.varied_part
    if axes.batch is None:
        return all(part == Part() for part in parts)
    if axes.resampled is not None and (positions := trial.varied_part.positions) is not None:
        return trial.with_pooled and positions[0] == 0 and trial.plain_part.positions is None
    return bool(axes.sequence) or trial.with_pooled


def _may_be_state(trial: Trial, axes: OutputAxes, output: Tensor) -> bool:
    """A further output may be a cache, which rightly holds the padding, or keys that were turned by their position."""
    if trial.varied_part.positions is None:
        return False
    return output.ndim > (3 if axes.sequence else 2)


def _part(tensor: Tensor, axes: OutputAxes, inputs: Inputs, part: Part) -> Tensor:
    try:
        tensor = unflattened(tensor, axes, inputs)
        tensor = tensor if part.rows is None else select(tensor, axes.batch, part.rows)
        for axis in () if part.positions is None else axes.sequence:
            tensor = select(tensor, axis, part.positions or ())
    except (IndexError, RuntimeError) as error:
        raise OtherShapeError(f"an output has the shape {list(tensor.shape)}, which does not fit its input") from error
    return tensor


def _without_padding(part: Tensor, axes: OutputAxes, trial: Trial) -> Tensor:
    inputs = trial.plain.inputs
    if not axes.sequence or not inputs.is_padded:
        return part
    rows, positions = trial.plain_part.rows or range(inputs.rows), trial.plain_part.positions or range(inputs.length)
    real = [set(inputs.real_positions(row)) for row in rows]
    table = torch.tensor([[position not in each for position in positions] for each in real], device=part.device)
    for axis in axes.sequence:
        is_padding = table.reshape(*table.shape, *[1] * (part.ndim - 2)).movedim((0, 1), (axes.batch or 0, axis))
        part = part.masked_fill(is_padding, 0)
    return part


def typical_size(tensor: Tensor) -> float:
    """The mean size of the elements that are neither zero, nor masked, nor infinite."""
    values = measures.real(tensor).flatten()
    for step in (max(len(values) // _TYPICAL_SAMPLE, 1) | 1, 1):  # a sample of a sparse gradient may be empty
        sample = measures.wide(values[::step]).double()
        sample = sample[sample.isfinite() & (sample != 0) & (sample > MILD_MASK_LEVEL)]
        if len(sample):
            return float(sample.abs().mean())
    return 0.0


def element_errors(expected: Tensor, got: Tensor, typical: float) -> Tensor:
    """Each element's difference over its own size plus the typical one. NaN agrees with NaN, and with nothing else."""
    expected, got = (
        each.to(torch.promote_types(each.dtype, torch.float64)) for each in map(measures.wide, (expected, got))
    )
    errors = ((got - expected).abs() / (expected.abs() + typical)).nan_to_num(math.inf, math.inf)
    return errors.masked_fill((got == expected) | (got.isnan() & expected.isnan()), 0)


def _error(pair: Pair, typical: float) -> float:
    if not pair.expected.numel():
        return 0.0
    if pair.expected.dtype == pair.got.dtype == torch.float64:
        # Nearly all pairs agree, and this shows it in two passes over the memory.
        largest = max(float((got - expected).abs().max()) for got, expected in measures.pieces(pair.got, pair.expected))
        if largest <= rules.EXACT * typical and measures.all_finite(pair.got) and measures.all_finite(pair.expected):
            return largest / typical if largest else 0.0
    return float(element_errors(pair.expected, pair.got, typical).max())


def _nothing_to_compare(trial: Trial, has_pairs: bool) -> str:
    if trial.plain.has_gradients:
        return "all gradients are zero or not finite"
    if has_pairs:
        return "all outputs are zero or not finite"
    return f"no output has an entry for each row{'' if trial.with_pooled else ' and position'}"
