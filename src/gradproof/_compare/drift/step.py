"""One step of two runs, and the distances between their tensors."""

import functools
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeVar

import torch

from gradproof._compare.alignment import Alignment, CallPair, TensorPair, WeightPair
from gradproof._compare.discrepancy import Discrepancy, FixedWords, TensorName
from gradproof._compare.drift import tracked
from gradproof._compare.drift.history import History
from gradproof._compare.roles import CANDIDATE, Both, Role, for_both
from gradproof._numerics import measures
from gradproof._numerics.tolerances import drift as rules
from gradproof._report import Kind
from gradproof._report.coverage import Coverage, Item
from gradproof._run.distance import Distance, Meter, Scales
from gradproof._run.model import Call, Run, Weight

T = TypeVar("T")

_LOWERED = {"tf32": torch.float16, "bf16": torch.bfloat16}
"""What a float32 operator rounds like under each of torch's precision flags. TF32 has the digits of float16."""


class _Where(FixedWords):
    VALIDATION = "This is in a call without gradients, such as a validation pass."


class MadeTensor(NamedTuple):
    """A tensor that `owner`'s own code made. It is seen at the boundary of `at`: the owner itself, or a child."""

    owner: CallPair
    at: CallPair
    tensor: TensorPair

    @property
    def is_output(self) -> bool:
        """Whether the owner returns it."""
        return self.at is self.owner

    @property
    def name(self) -> TensorName:
        """As a message about the owner names it."""
        return TensorName(self.tensor.name, child=None if self.is_output else self.at.site)


@dataclass(frozen=True, eq=False)
class StepComparison:
    """Two aligned runs of one step. It measures each pair of tensors once, when it is first asked.

    Attributes:
        exact: The user demands equal bits.
        coverage: What has been judged of this step so far.
    """

    alignment: Alignment
    history: History
    exact: bool = False
    meter: Meter = field(default_factory=Meter)
    coverage: Coverage = field(default_factory=Coverage)

    def agreed(self, items: Iterable[Item], error: float, limit: float) -> None:
        """Tick off what a tensor stands for, whose `error` was held to a `limit`."""
        self.coverage.verify(items, 0.0 if self.exact else rules.resolution(error, limit))

    @property
    def runs(self) -> Both[Run]:
        """The two runs."""
        return self.alignment.runs

    @property
    def tops(self) -> list[CallPair]:
        """The outermost pair of each micro-batch. It stands for the code around the model."""
        return self.alignment.tops

    @property
    def number(self) -> int:
        """The step's number."""
        return self.runs.candidate.step

    @property
    def scales(self) -> Scales:
        """The factors of the gradient scalers."""
        return self.runs.reference.scale, self.runs.candidate.scale

    @property
    def complete(self) -> bool:
        """Whether both runs hold inputs and weights, which another tool's dump does not."""
        return all(run.complete for run in self.runs)

    @property
    def overflowed(self) -> bool:
        """Whether a gradient scaler skipped this step, so that its gradients mean nothing."""
        return any(run.skipped for run in self.runs)

    @property
    def weights(self) -> list[WeightPair]:
        """The pairs that are surely the same weight, in the order of use."""
        return self._sorted_weights.tracked

    @property
    def parameters(self) -> list[WeightPair]:
        """Those of `weights` that an optimizer could train."""
        return [each for each in self.weights if each.candidate.value.is_float and not each.candidate.buffer]

    def weights_of(self, pair: CallPair) -> list[WeightPair]:
        """Those of `weights` that belong to a pair's own code."""
        return self._weights_by_site.get(pair, [])

    def suspects_of(self, pair: CallPair) -> list[WeightPair]:
        """See `SortedWeights`."""
        return [each for each in self._sorted_weights.suspects if pair in each.homes]

    def untracked_of(self, pair: CallPair) -> Both[list[Weight]]:
        """The parameters of a pair's own code that are not among `weights`, on each side."""
        site = self.alignment.site_weights[pair]

        def of_side(role: Role) -> list[Weight]:
            own = [each.weights[role] for each in site.pairs] + site.spare[role]
            parameters = [weight for weight in own if weight.value.is_float and not weight.buffer]
            return [weight for weight in parameters if weight.name not in self._tracked_names[role]]

        return for_both(of_side)

    def values(self, tensor: TensorPair | WeightPair) -> Distance:
        """Between the two sides of a tensor, or of a weight at the start of the step."""
        return self.meter.distance(*tensor.values)

    def gradients(self, tensor: TensorPair) -> Distance:
        """Between the gradients of a tensor."""
        return self.meter.distance(tensor.reference.gradient, tensor.candidate.gradient, self.scales)

    def weight_gradients(self, weight: WeightPair) -> Distance:
        """Between a weight's gradients as the backward left them."""
        return self.meter.distance(weight.reference.gradient, weight.candidate.gradient, self.scales)

    def applied_gradients(self, weight: WeightPair) -> Distance:
        """Between a weight's gradients as the optimizers got them."""
        return self.meter.distance(weight.reference.applied, weight.candidate.applied, weight.applied_scales)

    def final_values(self, weight: WeightPair) -> Distance:
        """Between the two sides of a weight at the end of the step."""
        return self.meter.distance(weight.reference.final, weight.candidate.final)

    def largest_error(self, tensors: Iterable[TensorPair]) -> float:
        """The largest relative error among some tensors, or 0."""
        return max((self.values(tensor).relative for tensor in tensors), default=0.0)

    @functools.cached_property
    def weight_drift(self) -> float:
        """The relative error that is assumed of a weight which could not be compared: twice that of a usual matrix."""
        matrices = [each for each in self.parameters if len(each.candidate.value.shape) > 1]
        return 2 * median(self.values(each).relative for each in matrices or self.parameters)

    def precision(self, pair: CallPair) -> torch.dtype:
        """The coarsest dtype that a pair's own code is meant to compute in, on either side."""
        weights = self.weights_of(pair)
        dtypes = [value.dtype for each in weights for value in each.values]
        for run, own in zip(self.runs, pair.own, strict=True):
            dtypes += _declared_dtypes(own)
            dtypes += _lowered_dtypes(run, may_convolve=len(own) > 1 or any(map(_is_for_cudnn, weights)))
        floats = [dtype.to_real() for dtype in dtypes if measures.is_float(dtype)]
        return measures.coarsest(floats or [torch.float32])

    def locate(self, found: Discrepancy) -> Discrepancy:
        """A discrepancy of this step, with its step, its micro-batch and the line of its module."""
        if found.step is not None:
            return found
        found = replace(found, step=self.number)
        if found.phase == "update":
            return found
        if found.pair is None:
            return self._in_micro_batch(found, self.tops[0]) if len(self.tops) == 1 else found
        source = found.source or self.alignment.modules(found.pair).candidate.source
        return self._in_micro_batch(replace(found, source=source), found.pair.top)

    def _in_micro_batch(self, found: Discrepancy, top: CallPair) -> Discrepancy:
        """Micro-batches are counted as the training loop does. "call" also counts the validation passes."""
        run = self.runs.candidate
        training = run.training_batches()
        if len(training) == len(run.micro_batches):
            return found.with_evidence(micro_batch=self.tops.index(top)) if len(self.tops) > 1 else found
        batch = self.alignment.micro_batch(top, CANDIDATE)
        if batch is None:
            return found
        if batch not in training:
            if found.phase == "backward" or found.kind == Kind.DIFFERENT_WEIGHTS:
                return found
            found = found.with_hint(_Where.VALIDATION)
        elif len(training) > 1:
            found = found.with_evidence(micro_batch=training.index(batch))
        return found.with_evidence(call=run.micro_batches.index(batch))

    @functools.cached_property
    def _sorted_weights(self) -> tracked.SortedWeights:
        return tracked.sort_weights(self.alignment)

    @functools.cached_property
    def _tracked_names(self) -> Both[set[str]]:
        return for_both(lambda role: {each.weights[role].name for each in self.weights})

    @functools.cached_property
    def _weights_by_site(self) -> dict[CallPair, list[WeightPair]]:
        found: dict[CallPair, list[WeightPair]] = {}
        for weight in self.weights:
            for home in weight.homes:
                found.setdefault(home, []).append(weight)
        return found


def median(values: Iterable[float]) -> float:
    """The median, or 0 of nothing."""
    return statistics.median(list(values) or [0.0])


def leading(faults: Sequence[T], error: Callable[[T], float]) -> T:
    """The one that a finding about several describes: the first, unless that would hide one that is far worse."""
    worst = max(faults, key=error)
    return worst if rules.is_far_worse(error(worst), error(faults[0])) else faults[0]


def overall_error(distances: Iterable[Distance]) -> float:
    """The relative error of some tensors, taken as one long vector."""
    distances = list(distances)
    return measures.total(each.error for each in distances) / (measures.total(each.size for each in distances) or 1)


def _declared_dtypes(own: list[Call]) -> Iterator[torch.dtype]:
    for call in own + [child for each in own for child in each.children]:
        yield from (port.value.dtype for port in call.ports)
        if call.autocast is not None:
            yield call.autocast


def _lowered_dtypes(run: Run, may_convolve: bool) -> list[torch.dtype]:
    device = run.environment.get("device")
    operators = ("matmul", "convolution") if may_convolve else ("matmul",)
    flags = (str(run.environment.get(f"{device} float32 {operator}")) for operator in operators)
    return [_LOWERED[flag] for flag in flags if flag in _LOWERED]


def _is_for_cudnn(weight: WeightPair) -> bool:
    """Convolutions and torch's recurrent layers follow the convolutions' flag."""
    return len(weight.candidate.value.shape) > 2 or "_hh" in weight.name
