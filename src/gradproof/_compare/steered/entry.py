"""Takes the arguments of `compare` to the steered search."""

from typing import Any

import torch

from gradproof import _torch
from gradproof._compare.exact.inputs import Task
from gradproof._compare.roles import Both
from gradproof._compare.steered import run
from gradproof._compare.steered.request import Request
from gradproof._compare.steered.selection import Selection
from gradproof._overrides import announce
from gradproof._report import ReportBuilder
from gradproof._run.guard import Guard
from gradproof._sources import formats
from gradproof._sources.eager import is_quantised


def applies(models: Both[Any]) -> bool:
    """Whether either is a graph, or the candidate a quantised copy."""
    return any(map(formats.is_graph, models)) or is_quantised(models.candidate, models.reference)


def compare(task: Task, allow: tuple[str, ...], include: tuple[str, ...] | None, builder: ReportBuilder) -> None:
    """Compare the two models of a task. The backward is compared if gradients are enabled."""
    with Guard(task.seed, weights=False) as guard, _torch.full_float32():
        builder.absorb(run.compare(request := _request(task, allow, include, guard)))
    builder.notes += [note for source in request.sources for note in source.notes]


def _request(task: Task, allow: tuple[str, ...], include: tuple[str, ...] | None, guard: Guard) -> Request:
    """Load both models."""
    announce("loading both models")
    models = task.functions
    sources = Both(
        formats.source_of(models.reference, "The reference", models.candidate, guard),
        formats.source_of(models.candidate, "The candidate", models.reference, guard),
    )
    # Only a torch module has call sites and lines to name, so it is the one that is steered.
    if formats.is_graph(models.reference) and not formats.is_graph(models.candidate):
        sources, models = Both(sources.candidate, sources.reference), Both(models.candidate, models.reference)
        sources.reference.notes.append(
            f"The messages call the torch model the reference, and say how {sources.candidate.noun} differs from it."
        )
    selection = Selection(allow, include)
    return Request(sources, task.inputs, models.reference, selection, torch.is_grad_enabled(), task.loss, task.seed)
