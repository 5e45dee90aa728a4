"""`check`: everything that needs no reference."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from gradproof._gradients import examine
from gradproof._numerics import placement
from gradproof._report import Coverage, Part, Report, ReportBuilder
from gradproof._run import arguments
from gradproof._run.interrupts import interruptible
from gradproof._run.keywords import with_keyword_hints
from gradproof._sources import offloading
from gradproof._ties import audit


@with_keyword_hints
@interruptible
@offloading.with_weights_in_place
def check(
    model: Callable[..., Any],
    args: Any,
    kwargs: Mapping[str, Any] | None = None,
    *,
    loss: Callable[[Any], Any] | None = None,
    optimizer: torch.optim.Optimizer | Iterable[torch.optim.Optimizer] | None = None,
    allow: str | Iterable[str] = (),
    include: str | Iterable[str] | None = None,
    seed: int = 0,
    shadow_device: str | torch.device | None = None,
) -> Report:
    """Check that a model's outputs and gradients are finite, that its gradients are right, and that its ties hold.

    Args:
        model: A module or a function.
        args: A tuple of arguments, or a lone tensor.
        kwargs: Keyword arguments.
        loss: Turns the output into a scalar. Without it the backward starts from a seeded random gradient, which
            tests more.
        optimizer: One or several. They are audited as in `check_ties`, but an untied parameter that none of
            them holds is only a note, unless the model keeps it where `parameters()` does not look.
        allow: Globs of call sites whose surrogate gradients are deliberate.
        include: Globs of call sites to check one by one, instead of the whole.
        seed: Seeds the probes, and the model's random draws.
        shadow_device: "cpu" runs the float64 shadow there while the model stays on its own device. That is the default
            where the device has no float64.

    Returns:
        A report that is true only on a pass.

    Raises:
        GradproofError: There is nothing to check, the model raises, or the work is too large.

    Example:
        >>> import torch
        >>> import gradproof as gp
        >>> model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh())
        >>> gp.check(model, torch.ones(2, 4)).verdict
        'pass'
        >>> report = gp.check(model, torch.full((2, 4), torch.nan))
        >>> report.findings[0].kind, report.findings[0].names
        ('non-finite-value', ('args[0]',))
    """
    __tracebackhide__ = True
    arguments.loss(loss)
    optimizers = arguments.optimizers(optimizer)
    builder = ReportBuilder()
    with placement.chosen(shadow_device, builder):
        claim = examine(
            builder, model, args, kwargs, loss=loss, optimizers=optimizers, allow=allow, include=include, seed=seed
        )
    if isinstance(model, nn.Module):
        _add_audit_of_ties(builder, audit(model, optimizers))
    return builder.finish(arguments.title(model), claim)


def _add_audit_of_ties(builder: ReportBuilder, ties: ReportBuilder) -> None:
    # A report lists the cause first, and a broken tie may be why a gradient is wrong.
    builder.findings = ties.findings + builder.findings
    # Sound ties say nothing about gradients, so they must not earn a pass alone, nor make a weight seem verified.
    kept = (Part.TIE, Part.OPTIMIZER) if builder.coverage.verified() else ()
    coverage = Coverage({item: entry for item, entry in ties.coverage.entries.items() if item.part in kept})
    builder.absorb(replace(ties, findings=[], coverage=coverage))
