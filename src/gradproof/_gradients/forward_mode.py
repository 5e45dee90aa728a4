"""Checks forward-mode derivatives: against finite differences in the shadow, or else against the backward."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from gradproof._gradients import coverage, dual_numbers, nodes
from gradproof._gradients.balance import storing
from gradproof._gradients.dual_numbers import DualRecording, DualResult, Tangents
from gradproof._gradients.step_search import FIRST_STEP
from gradproof._gradients.verdict import STEP_OFF
from gradproof._numerics import measures, patterns
from gradproof._numerics.tolerances import SEVEN_DIGIT_CONSTANT
from gradproof._numerics.tolerances import gradients as tolerances
from gradproof._report import Finding, Kind, ReportBuilder
from gradproof._run import user_code
from gradproof._run.subject import Subject
from gradproof._shadow.recording import Leaf, Recording
from gradproof._shadow.replay import Replay, Shift
from gradproof._shadow.tape import Mark

_MOST_LEAVES_ONE_BY_ONE = 8
_SLOPES_COMPARED = 3
"""Against the backward a direction gives one number, in which an error may be small by chance."""

_JudgeTangents = Callable[[Tangents], Finding | float]
"""Returns a finding that names no tensor yet, or else the resolution of the comparison."""


@dataclass(frozen=True)
class _WrongTangent:
    """`expected` has the finite difference in the wrong elements, and is the same as `got` in the others."""

    result: DualResult
    got: Tensor
    expected: Tensor


@dataclass(frozen=True)
class _TangentComparison:
    """The first wrong tangent of a run, if an output has one, and the coarsest resolution among the outputs."""

    wrong: _WrongTangent | None
    resolution: float

    @property
    def is_resolved(self) -> bool:
        return self.resolution <= tolerances.COARSEST_RESOLUTION


def check(subject: Subject, recording: Recording, builder: ReportBuilder, *, in_shadow: bool) -> None:
    """Check the tangents. Unless `in_shadow`, as with opaque kernels and surrogates, they are held to the backward."""
    leaves = _leaves_with_tangents(subject, recording)
    if not leaves:
        builder.doubt("Forward mode needs a tensor argument or a parameter that requires a gradient.")
        return
    judge = partial(_against_shadow if in_shadow else _against_backward, subject, recording)
    try:
        for _ in range(1 if in_shadow else _SLOPES_COMPARED):
            tangents = {id(leaf.tensor): _random_tangent(leaf.tensor, subject.generator) for leaf in leaves}
            if isinstance(result := judge(tangents), Finding):
                break
        if isinstance(result, Finding):
            at_fault = _leaves_at_fault(judge, leaves, tangents)
            builder.findings.append(replace(result, names=tuple(leaf.name for leaf in at_fault)))
        elif result == math.inf:
            builder.doubt("Finite differences cannot resolve the forward-mode tangents at these inputs. Try others.")
        else:
            _tick_off(subject, recording, leaves, result, builder)
    except user_code.SubjectError as error:
        builder.doubt(f"Forward mode cannot run. {error}")


def _tick_off(
    subject: Subject, recording: Recording, moved: list[Leaf], resolution: float, builder: ReportBuilder
) -> None:
    for leaf in recording.leaves:
        item = coverage.of_tensor(subject, leaf.tensor, "forward")
        if leaf not in moved:
            builder.coverage.skip([item], "A captured or expanded tensor cannot be given a tangent.")
        elif leaf.gradient is not None:
            builder.coverage.verify([item], resolution)


def _leaves_with_tangents(subject: Subject, recording: Recording) -> list[Leaf]:
    """The leaves that can be swapped for dual numbers. A captured tensor cannot."""
    swappable = {id(tensor) for _, tensor in subject.arguments}
    swappable |= {id(parameter) for root in subject.sites.roots.values() for parameter in root.parameters()}
    return [leaf for leaf in recording.leaves if id(leaf.tensor) in swappable and not leaf.value.ref.overlaps()]


def _random_tangent(tensor: Tensor, generator: torch.Generator) -> Tensor:
    return measures.random_signed_sizes(tensor, generator) * (measures.rms(tensor) or 1.0)


def _leaves_at_fault(judge: _JudgeTangents, leaves: list[Leaf], tangents: Tangents) -> list[Leaf]:
    """The leaves whose tangent alone shows the fault, or all if none does."""
    if len(leaves) == 1:
        return leaves
    zeros = {key: torch.zeros_like(tangent) for key, tangent in tangents.items()}
    at_fault = []
    for leaf in leaves[:_MOST_LEAVES_ONE_BY_ONE]:
        alone = zeros | {id(leaf.tensor): tangents[id(leaf.tensor)]}
        if isinstance(judge(alone), Finding):
            at_fault.append(leaf)
    return at_fault or leaves


def _against_shadow(subject: Subject, recording: Recording, tangents: Tangents) -> Finding | float:
    run = dual_numbers.record(subject, recording, tangents)
    aside = {
        key: measures.random_signed_sizes(each, subject.generator) * measures.rms(each)
        for key, each in tangents.items()
    }
    comparison = _compare(run, tangents, offset=[])
    if comparison.wrong or not comparison.is_resolved:  # at a kink any one-sided slope is fair, so look beside it
        comparison = _compare(run, tangents, offset=_shifts(run, aside, STEP_OFF))
    if comparison.wrong:
        return _wrong_tangent_finding(subject, comparison.wrong)
    return max(comparison.resolution, SEVEN_DIGIT_CONSTANT) if comparison.is_resolved else math.inf


def _shifts(run: DualRecording, direction: Tangents, amount: float) -> list[Shift]:
    return [Shift(run.leaves[key], pattern, amount) for key, pattern in direction.items()]


def _replayed(run: DualRecording, shifts: list[Shift]) -> dict[Mark, Tensor]:
    """The value and the tangent of every result, in the shadow."""
    found: dict[Mark, Tensor] = {}
    marks = [mark for result in run.results for mark in (result.value, result.tangent) if mark is not None]
    Replay(run.tape, shifts, storing(found, marks)).run()
    return found


def _compare(run: DualRecording, tangents: Tangents, offset: list[Shift]) -> _TangentComparison:
    """Hold every tangent to a central difference along the leaves' tangents, at an `offset` from the inputs."""
    centre, ahead, behind = (
        _replayed(run, _shifts(run, tangents, step) + offset) for step in (0.0, FIRST_STEP, -FIRST_STEP)
    )
    wrong = []
    coarsest = 0.0
    for result in run.results:
        got = _tangent_of(result, centre)
        slope, is_off, floor = _judge_elements(got, centre[result.value], ahead[result.value], behind[result.value])
        if is_off.any():
            wrong.append(_WrongTangent(result, got, torch.where(is_off, slope, got)))
        if result.is_output and measures.rms(got):
            coarsest = max(coarsest, floor / measures.rms(got))
    # A wrong tangent matters only if it reaches an output. Then the first one in the run is the cause.
    reaches_output = any(each.result.is_output for each in wrong)
    return _TangentComparison(wrong[0] if reaches_output else None, coarsest)


def _tangent_of(result: DualResult, tensors: dict[Mark, Tensor]) -> Tensor:
    """A result's tangent, with zeros where it has none or its value is infinite."""
    value = tensors[result.value]
    if result.tangent is None:
        return torch.zeros_like(value)
    return torch.where(value.isfinite(), tensors[result.tangent], 0)


def _judge_elements(got: Tensor, centre: Tensor, ahead: Tensor, behind: Tensor) -> tuple[Tensor, Tensor, float]:
    """The slope of each element, whether its tangent is too far from that, and the error that all of them may have."""
    slope = measures.finite((ahead - behind) / (2 * FIRST_STEP))
    bend = measures.finite((ahead + behind - 2 * centre) / (2 * FIRST_STEP))
    floor = tolerances.tangent_floor(slope, bend, centre, FIRST_STEP)
    is_close = (got - slope).abs() <= tolerances.tangent_limit(slope, bend, floor)  # never so for NaN
    return slope, ~is_close, floor


def _wrong_tangent_finding(subject: Subject, wrong: _WrongTangent) -> Finding:
    result = wrong.result
    shapes = [(name, tuple(tensor.shape)) for name, tensor in subject.arguments]
    cause = patterns.find(wrong.got, wrong.expected, shapes).describe()
    whose = f"of {result.name}" if result.is_output else f"that {result.name}.jvp returns"
    return Finding(
        kind=Kind.WRONG_TANGENT,
        message=f"The forward-mode tangent {whose} {cause}.",
        site=result.place.site if result.place else None,
        phase="forward",
        source=nodes.as_source(result.line),
        evidence={
            "tensor": f"the tangent of {result.name}",
            **measures.worst_element(wrong.got, wrong.expected),
            "cause": cause,
        },
    )


def _against_backward(subject: Subject, recording: Recording, tangents: Tangents) -> Finding | float:
    """Both modes give the same slope `u · Jv`: one as `u · (Jv)`, and the other as `(uJ) · v`."""
    at_outputs = zip(subject.cotangents or (), dual_numbers.output_tangents(subject, tangents), strict=True)
    got = sum(measures.dot(cotangent, measures.finite(each)) for cotangent, each in at_outputs if each is not None)
    at_leaves = _gradients_with_tangents(recording, tangents)
    expected = sum(measures.dot(gradient, tangent) for gradient, tangent in at_leaves)
    change = measures.total(measures.norm(gradient) * measures.rms(tangent) for gradient, tangent in at_leaves)
    limit = tolerances.mode_limit(measures.eps(recording.lowest_dtype))
    if abs(got - expected) <= limit * change:
        return min(limit, tolerances.LOST_ERROR)
    return Finding(
        kind=Kind.WRONG_TANGENT,
        message=f"Forward mode and the backward disagree: along a random direction one gives a slope of {got:.6g}, "
        f"the other {expected:.6g}. Look at the jvp of the custom operators.",
        phase="forward",
        evidence={"got": got, "expected": expected},
    )


def _gradients_with_tangents(recording: Recording, tangents: Tangents) -> list[tuple[Tensor, Tensor]]:
    return [
        (gradient, tangents[id(leaf.tensor)])
        for leaf, gradient in zip(recording.leaves, recording.native.gradients, strict=True)
        if gradient is not None and id(leaf.tensor) in tangents
    ]
