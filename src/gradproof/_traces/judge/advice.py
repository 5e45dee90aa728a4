"""Causes that lie in the training loop, and show at whichever site is first to feel them."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from gradproof._compare.alignment import CallPair, TensorPair
from gradproof._compare.diagnosis import WrongBackward
from gradproof._compare.discrepancy import Cause, Discrepancy, FixedWords
from gradproof._compare.drift.causes import WrongLoss
from gradproof._compare.drift.step import StepComparison
from gradproof._compare.roles import Role
from gradproof._numerics import measures
from gradproof._numerics.tolerances import drift as rules
from gradproof._report import Kind
from gradproof._report.words import listing
from gradproof._run.distance import Distance, distance
from gradproof._run.model import Backward, Description
from gradproof._run.values import Value
from gradproof._traces.judge.accumulation import Joiner, Pieces

_OF_GRADIENTS = (Kind.DIFFERENT_GRADIENT, Kind.CUT_GRADIENT)
_MOST_FACTORS_SHOWN = 8


class Advice(FixedWords):
    """Further sentences for a finding."""

    WEIGHTING = (
        "The runs split the batch differently, so look first at the weight of each micro-batch's loss: it must be "
        "that micro-batch's share of all rows, or of all tokens if their numbers differ."
    )
    OTHER_DRAWS = "It draws random numbers, which fall on other rows in micro-batches. Switch dropout off to compare."
    PADDING_COUNTS = "The micro-batches are padded to other lengths, so look for code that lets the padding count."
    DIVIDED_LOSS = "Look too at how the loss is divided among micro-batches."
    PENALTY = "The loss holds a gradient, as a gradient penalty does, so look at the weight of that term."
    INNER_GRAD = "The traced model calls autograd.grad without create_graph=True, so no gradient passes that result."


@dataclass(frozen=True)
class BatchStatistics:
    """A hint: a BatchNorm sees other rows at a time in each run."""

    path: str
    across_ranks: bool

    def describe(self) -> str:
        """The sentences."""
        if self.across_ranks:
            each, cure = "rank's rows", "SyncBatchNorm"
        else:
            each, cure = "micro-batch", "a norm of single rows such as GroupNorm"
        return (
            f"{self.path or 'The model'} is a BatchNorm, which takes its batch statistics from each {each} alone, so "
            f"a split batch cannot equal a whole one. Use {cure}, or put it in eval mode."
        )


@dataclass(frozen=True)
class OtherWeighting(Cause):
    """Each micro-batch's gradient is right but for a factor."""

    kind = Kind.DIFFERENT_GRADIENT
    factors: list[float]

    def describe(self) -> str:
        factors = [f"{factor:.3g}" for factor in self.factors]
        if set(factors) == {str(len(factors))}:
            return (
                f"The forward agrees, but the gradient of each of the candidate's {len(factors)} micro-batches is "
                f"{factors[0]} times the reference's. Divide each loss by the number of micro-batches."
            )
        shown = listing(factors, _MOST_FACTORS_SHOWN)
        return (
            f"The forward agrees, but the micro-batches are weighted differently: the candidate's gradients are "
            f"{shown} times the reference's. Weight each micro-batch's loss by its share of the whole batch. A mean of "
            "means is wrong where they differ in their numbers of rows or tokens: sum the losses, and divide by the "
            "total count."
        )


@dataclass(frozen=True)
class MissingCreateGraph(Cause):
    """One run takes a gradient as a constant, where the other differentiates through it."""

    kind = Kind.DIFFERENT_GRADIENT
    role: Role
    backward: Backward

    def describe(self) -> str:
        function = "backward" if self.backward.accumulates else "autograd.grad"
        return (
            f"The {self.role} calls {function} without create_graph=True, and the {self.role.other} with it. The "
            "result is then a constant, so whatever is made of it, such as a gradient penalty, trains nothing."
        )


def with_advice(step: StepComparison, found: Discrepancy, joiner: Joiner | None) -> Discrepancy:
    """The same discrepancy with what the loop adds to it, or its real cause."""
    if found.kind in _OF_GRADIENTS and (better := _missing_create_graph(step, found)):
        return better
    if norm := _batch_norm_at_fault(step, found, joiner):
        return replace(found, hints=(norm,)).with_evidence(cause="batch statistics")
    if joiner is None:
        return _with_likely_term(step, found)
    if found.kind == Kind.DIFFERENT_GRADIENT:
        return _weighting(step, found, joiner)
    if found.phase != "forward" or found.pair is None or found.kind == Kind.DIFFERENT_WEIGHTS:
        return found
    if all(call.rng_digest for call in found.pair.calls):
        return found.with_hint(Advice.OTHER_DRAWS)
    return found if joiner.real is None else found.with_hint(Advice.PADDING_COUNTS)


def _with_likely_term(step: StepComparison, found: Discrepancy) -> Discrepancy:
    """A gradient that is wrong as it enters the model, or leaves a loss in the root, points at how the loss is made."""
    if not isinstance(found.cause, WrongLoss | WrongBackward) or found.site:
        return found
    if all(any(each.creates_graph for each in run.backwards) for run in step.runs):
        return found.with_hint(Advice.PENALTY)
    accumulates = any(len(run.training_batches()) > 1 for run in step.runs)
    return found.with_hint(Advice.DIVIDED_LOSS) if accumulates else found


def _missing_create_graph(step: StepComparison, found: Discrepancy) -> Discrepancy | None:
    for role, accumulates in itertools.product(reversed(Role), (False, True)):
        ours, theirs = (
            [each for each in step.runs[side].backwards if each.accumulates == accumulates]
            for side in (role, role.other)
        )
        plain = [each for each in ours if not each.creates_graph]
        plain_too = [each for each in theirs if not each.creates_graph]
        if len(plain) > len(plain_too) and len(ours) - len(plain) < len(theirs) - len(plain_too):
            culprit = next((each for each in plain if each not in plain_too), plain[0])
            pairs = (pair for pair in step.alignment.walk() if not pair.outside)
            pair = next((pair for pair in pairs if pair.calls[role].site == culprit.site), None)
            cause, source = MissingCreateGraph(role, culprit), culprit.source
            return replace(found, cause=cause, pair=pair, source=source, hints=()).with_evidence(cause="create_graph")
    return None


def _batch_norm_at_fault(step: StepComparison, found: Discrepancy, joiner: Joiner | None) -> BatchStatistics | None:
    """The finding's own site, or any BatchNorm if no site could be compared."""
    across_ranks = len({run.rank.data_size if run.rank else 1 for run in step.runs}) > 1
    if (joiner is None and not across_ranks) or found.phase not in ("forward", "backward"):
        return None
    modules = step.runs.candidate.modules
    if found.site is None:
        paths = [] if any(top.children for top in step.tops) else list(modules)
    else:
        assert found.pair is not None
        paths = [call.path for call in found.pair.own.candidate] if found.phase == "forward" else []
    norms = [path for path in paths if _uses_batch_statistics(step.runs.candidate.module(path), joiner is None)]
    return BatchStatistics(norms[0], joiner is None) if norms else None


def _uses_batch_statistics(module: Description, across_ranks: bool) -> bool:
    settings = module.settings
    is_batch_norm = "BatchNorm" in module.type or ("track_running_stats" in settings and "Instance" not in module.type)
    is_live = settings.get("training", True) or settings.get("track_running_stats") is False
    return is_batch_norm and is_live and not (across_ranks and "Sync" in module.type)


def _weighting(step: StepComparison, found: Discrepancy, joiner: Joiner) -> Discrepancy:
    """Fit a factor to each micro-batch's part of the first gradient of the backward."""
    first = next((each for each in _from_the_end(step.tops[0]) if each.candidate in joiner.pieces), None)
    if first is None:
        return replace(found, hints=(Advice.WEIGHTING,))
    parts, whole = _distances(step, first, joiner.pieces[first.candidate]), step.gradients(first)
    along, is_cause = (
        measures.total(abs(part.along) for part in parts),
        not rules.is_far_worse(found.error, whole.relative),
    )
    if not (is_cause and whole.error and along >= rules.MOSTLY_SCALING * whole.error):
        return found
    factors = [part.ratio for part in parts if math.isfinite(part.ratio)]
    cause = OtherWeighting(factors)
    return replace(found.without_site(), cause=cause, names=(), hints=()).with_evidence(
        cause="weighting", factors=factors
    )


def _from_the_end(pair: CallPair) -> Iterator[TensorPair]:
    """The outputs whose gradients both runs have, in the order of the backward."""
    for child in reversed(pair.children):
        yield from (each for each in child.outputs if all(port.gets_gradient for port in each.ports) and not each.mixed)
        yield from _from_the_end(child)


def _distances(step: StepComparison, tensor: TensorPair, pieces: Pieces) -> list[Distance]:
    """Between the gradients of each stretch of rows that both runs keep together."""
    ends = sorted({end for sizes in pieces.sizes for end in itertools.accumulate(sizes)})
    gradients = [port.gradient for port in tensor.ports if port.gradient is not None]
    ours, theirs = (gradient.tensor().tensor_split(ends[:-1], pieces.dim) for gradient in gradients)
    return [distance(Value.of(a), Value.of(b), step.scales) for a, b in zip(ours, theirs, strict=True)]
