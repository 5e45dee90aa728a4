"""Accounts for what a gradient check that held has not verified: why not, and whether that leaves the verdict open."""

import cmath
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gradproof._gradients import coverage
from gradproof._gradients.checked import CheckedRun
from gradproof._numerics import measures
from gradproof._report import Finding, Kind, Part, ReportBuilder, Status
from gradproof._report.words import listing
from gradproof._run import tree
from gradproof._run.subject import Subject
from gradproof._shadow import graph
from gradproof._shadow.recording import Leaf

_EMPTY = "Every output is empty, so no backward was tested. Pass a batch with at least one row."
_ALL_ZERO = (
    "Nothing gets a gradient other than zero at these inputs, so no backward was tested. Try other inputs, "
    "or look for what makes the output constant, such as a softmax over one logit."
)
_USED_BEFORE = (
    "The run uses a tensor that was computed from it before the check began, as a cache would. Clear that tensor."
)


def account(subject: Subject, checked: CheckedRun, builder: ReportBuilder) -> None:
    """Give each item that is still open its status, and add the notes."""
    if reason := _why_vacuous(subject, checked):
        builder.doubt(reason)
        return
    _account_for_leaves(subject, checked, builder)
    _account_for_outputs(subject, builder)
    sites = builder.coverage.having(Status.NOT_CHECKED, Part.SITE)
    builder.coverage.skip(sites, "No gradient passes through it at these inputs.")
    if not subject.root:  # a part that `include=` picked knows the names of the whole model's tensors
        _account_for_constants(subject, builder)


def _why_vacuous(subject: Subject, checked: CheckedRun) -> str | None:
    """Why a run that held says nothing, if it does not. One part of a model may well be idle, as an unused expert."""
    if subject.root:
        return None
    if not any(output.numel() for output in checked.real.outputs):
        return _EMPTY
    should_learn = checked.weights or (checked.recording.tape.samples and not checked.with_zero_gradient)
    return _ALL_ZERO if should_learn and not checked.with_gradient else None


def _account_for_leaves(subject: Subject, checked: CheckedRun, builder: ReportBuilder) -> None:
    recording = checked.recording
    still_open = set(builder.coverage.having(Status.NOT_CHECKED))

    def skip(leaves: list[Leaf], reason: str) -> list[str]:
        items = [item for leaf in leaves if (item := coverage.of_tensor(subject, leaf.tensor)) in still_open]
        builder.coverage.skip(items, reason)
        still_open.difference_update(items)
        return [item.name for item in items]

    skip([leaf for leaf in recording.leaves if not leaf.tensor.numel()], "It is empty.")
    for sample in recording.tape.samples:  # there is a note or a warning about each of these
        skip(recording.feeding([sample.mark.ref.buffer], sample.mark.position), "It only steers a random draw.")
    zero = skip(checked.with_zero_gradient, "Its gradient is zero at these inputs, and finite differences agree.")
    if zero and checked.with_gradient:  # or else the formula check has a note
        builder.note(f"The gradient of {listing(zero)} is exactly zero at these inputs, and rightly so.")

    skip(checked.with_gradient, "Its gradient is too small to be measured beside the others.")  # which has a note

    used = recording.feeding([output.value.ref.buffer for output in recording.outputs], recording.tape.forward_end)
    if steering := skip(used, "It only steers the run, or its gradient is cut on purpose."):
        builder.note(f"No gradient reaches {listing(steering)}, which only steers the run or is cut off on purpose.")
    if unused := skip(recording.leaves, "The outputs do not depend on it."):
        pronoun = "it" if len(unused) == 1 else "them"
        builder.note(f"No gradient reaches {listing(unused)}, and the outputs do not depend on {pronoun}.")

    # The tape lacks the way from these to a result that the user computed earlier.
    behind_results = graph.leaves_behind([leaf.tensor.grad_fn for leaf in recording.leaves])
    items = [coverage.of_tensor(subject, tensor) for tensor in behind_results]
    builder.coverage.miss([item for item in items if item in still_open], _USED_BEFORE)


def _account_for_outputs(subject: Subject, builder: ReportBuilder) -> None:
    builder.coverage.skip(map(coverage.of_output, subject.output_names), "It is empty.")
    builder.coverage.skip(map(coverage.of_output, subject.left_out), "It requires no gradient.")
    if subject.left_out:
        builder.note(f"Left out because they require no gradient: {listing(subject.left_out)}.")
    builder.coverage.skip(map(coverage.of_output, subject.plain_outputs), "It is no tensor, so it has no gradient.")
    if subject.plain_outputs:
        builder.note(f"Left out because they are no tensors: {listing(subject.plain_outputs)}.")


def _account_for_constants(subject: Subject, builder: ReportBuilder) -> None:
    named = subject.named()
    frozen = [tensor for _, tensor in named if isinstance(tensor, nn.Parameter) and not tensor.requires_grad]
    if names := _skip_tensors(subject, frozen, "It is frozen.", builder):
        builder.note(f"Frozen, so not checked: {names}.")
    sparse = [tensor for _, tensor in named if tensor.requires_grad and tensor.layout != torch.strided]
    weights = [coverage.of_tensor(subject, tensor) for tensor in sparse if isinstance(tensor, nn.Parameter)]
    builder.coverage.miss(weights, "A sparse weight is held constant. Freeze it for the check, to leave it out.")
    if names := _skip_tensors(subject, sparse, "A sparse tensor is held constant.", builder):
        builder.note(f"Sparse inputs are held constant, so not checked: {names}.")


def _skip_tensors(subject: Subject, tensors: Sequence[Tensor], reason: str, builder: ReportBuilder) -> str:
    items = [coverage.of_tensor(subject, tensor) for tensor in tensors]
    builder.coverage.skip(items, reason)
    return listing([item.name for item in items])


def warn_of_nan(subject: Subject, builder: ReportBuilder) -> None:
    """Look for NaN in the outputs that have no gradient. A metric may be 0 / 0 on purpose, so it is no finding."""
    if not subject.left_out and not subject.plain_outputs:
        return
    subject.reset()
    others = {*subject.left_out, *subject.plain_outputs}
    names = [name for name, value in tree.walk(subject.call(), "output") if name in others and _has_nan(value)]
    if names:
        message = f"There is NaN in {listing(names)}, which has no gradient."
        builder.warn(Finding(kind=Kind.NON_FINITE_VALUE, message=message, names=tuple(names), phase="forward"))


def _has_nan(value: Any) -> bool:
    if isinstance(value, Tensor):
        return bool(measures.dense(value).isnan().any())
    return bool(np.isnan(value).any()) if isinstance(value, np.ndarray) else cmath.isnan(value)
