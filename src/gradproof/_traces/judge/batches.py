"""Did both runs get the same data, and if not, what went wrong in the loader?"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from gradproof._compare.alignment import CallPair, TensorPair
from gradproof._compare.discrepancy import Cause, Describable, Discrepancy, FixedWords
from gradproof._compare.drift.step import StepComparison
from gradproof._compare.roles import CANDIDATE, REFERENCE, Both, Role
from gradproof._numerics.tolerances import drift as rules
from gradproof._report import Kind
from gradproof._run import evidence
from gradproof._run.distance import Distance
from gradproof._run.model import MicroBatch, Run
from gradproof._run.rank_errors import ranks_at_fault

ReadStep = Callable[[Role, int], Run | None]
"""Gives one side's step of some number, if it was recorded."""

_FAR_APART, _SAME_NORM = 0.1, 1e-6
"""Two tensors that are this far apart, with norms this close, probably hold the same values in another order."""


@dataclass(frozen=True)
class OtherBatch(Cause):
    """An input of the model differs."""

    kind = Kind.DIFFERENT_BATCH
    name: str
    effect: Describable

    def describe(self) -> str:
        return f"The runs get different data: {self.name} {self.effect.describe()}."


@dataclass(frozen=True)
class _OtherInputShape:
    shapes: Both[list[int]]

    def describe(self) -> str:
        return f"has shape {self.shapes.candidate}, and the reference's {self.shapes.reference}"


@dataclass(frozen=True)
class _NonFiniteInput:
    role: Role

    def describe(self) -> str:
        return f"holds NaN or infinity in the {self.role}"


@dataclass(frozen=True)
class _Reordered:
    distance: Distance

    def describe(self) -> str:
        return f"{self.distance.describe()} and has the same norm, so it may be in another order"


@dataclass(frozen=True)
class _OtherCounts:
    counts: Both[int]

    def describe(self) -> str:
        return (
            f"The candidate has {self.counts.candidate} micro-batches in this step, and the reference "
            f"{self.counts.reference}. If a step did not end, look for a missing optimizer.step(), or at what record "
            "got as optimizer=."
        )


class _Words(FixedWords):
    OTHER_VALUES = "has other values"
    OTHER_ORDER = "The step has the same calls in another order."
    CANDIDATE_AHEAD = "The candidate has the reference's next batch, so it skipped one."
    REFERENCE_AHEAD = (
        "The reference has the candidate's next batch, so it skipped one, or the candidate got an extra one."
    )
    REPEATED = "The candidate repeats its previous batch."
    UNKNOWN = "Look at the data loader, its seed and its preprocessing."


def first_fault(step: StepComparison, lined_up: list[Both[MicroBatch]], read: ReadStep) -> Discrepancy | None:
    """The first micro-batch with an input that differs by more than a cast."""
    for top, both in zip(step.tops, lined_up, strict=True):
        differing = {tensor: effect for tensor in top.inputs if (effect := _difference(step, top, tensor))}
        effects = _other_shapes(top) | {tensor.name: effect for tensor, effect in differing.items()}
        if effects:
            cause, why = OtherBatch(*next(iter(effects.items()))), _explanation(step, both, read)
            found = Discrepancy(cause, "input", top, tuple(effects), hints=(why,))
            measured = [tensor for tensor in differing if all(value.has_data for value in tensor.values)]
            return _with_evidence(step, found, measured[0]) if measured else found
    return None


def _other_shapes(top: CallPair) -> dict[str, Describable]:
    paired = {tensor.name for tensor in top.inputs}
    names = [name for name in top.candidate.inputs if name in top.reference.inputs and name not in paired]
    shapes = {name: Both(*(call.inputs[name].value.shape for call in top.calls)) for name in names}
    return {name: _OtherInputShape(both) for name, both in shapes.items() if both.reference != both.candidate}


def _difference(step: StepComparison, top: CallPair, tensor: TensorPair) -> Describable | None:
    reference, candidate = tensor.values
    limit = rules.input_limit(max(reference.eps, candidate.eps), step.history.output_error, top is not step.tops[0])
    if not (reference.has_data and candidate.has_data):
        return None if math.isclose(reference.norm, candidate.norm, rel_tol=limit + _SAME_NORM) else _Words.OTHER_VALUES
    distance = step.values(tensor)
    if reference.non_finite != candidate.non_finite:
        return _NonFiniteInput(CANDIDATE if candidate.non_finite > reference.non_finite else REFERENCE)
    if distance.same_bits or (distance.relative <= limit and not step.exact):
        return None
    same_norm = math.isclose(reference.norm, candidate.norm, rel_tol=_SAME_NORM)
    return _Reordered(distance) if same_norm and distance.relative > _FAR_APART else distance


def _with_evidence(step: StepComparison, found: Discrepancy, tensor: TensorPair) -> Discrepancy:
    facts = {"tensor": tensor.name, "error": step.values(tensor).relative, **evidence.worst_element(*tensor.values)}
    return found.with_evidence(**facts).with_ranks(ranks_at_fault(*tensor.values))


def _explanation(step: StepComparison, both: Both[MicroBatch], read: ReadStep) -> Describable:
    """Look for each side's batch among the neighbouring ones."""
    counts = step.runs.map(lambda run: sum(batch.grad_enabled for batch in run.micro_batches))
    sizes = both.map(lambda batch: sum(port.value.count for port in batch.inputs.values()))
    if counts.reference != counts.candidate and sizes.reference != sizes.candidate:
        return _OtherCounts(counts)
    contents = step.runs.map(lambda run: sorted(map(digests, run.micro_batches)))
    if len(step.tops) > 1 and contents.reference == contents.candidate:
        return _Words.OTHER_ORDER

    def holds(role: Role, offset: int, wanted: MicroBatch) -> bool:
        runs = [read(role, step.number + offset)]
        if offset > 0 and len(step.tops) > 1:  # the next batch may be in this very step
            runs.append(step.runs[role])
        others = [batch for run in runs if run is not None for batch in run.micro_batches if batch not in both]
        return digests(wanted) in map(digests, others)

    if holds(REFERENCE, +1, both.candidate):
        return _Words.CANDIDATE_AHEAD
    if holds(CANDIDATE, +1, both.reference):
        return _Words.REFERENCE_AHEAD
    return _Words.REPEATED if holds(CANDIDATE, -1, both.candidate) else _Words.UNKNOWN


def digests(batch: MicroBatch) -> list[str]:
    """What tells one micro-batch's data from another's."""
    return sorted(port.value.digest for port in batch.inputs.values())
