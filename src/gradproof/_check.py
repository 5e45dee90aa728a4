"""`check`: everything that needs no reference."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import nn

from gradproof._gradients import examine
from gradproof._numerics import placement
from gradproof._report import Report, ReportBuilder
from gradproof._run import arguments
from gradproof._ties import audit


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
            them holds is only a note.
        allow: Globs of call sites whose surrogate gradients are deliberate.
        include: Globs of call sites to check one by one, instead of the whole.
        seed: Seeds the probes, and the model's random draws.
        shadow_device: "cpu" runs the float64 shadow there while the model stays on its own device. That is the default
            where the device has no float64.

    Returns:
        A report that is true only on a pass.

    Raises:
        GradproofError: There is nothing to check, the model raises, or the work is too large.
    """
    __tracebackhide__ = True
    arguments.loss(loss)
    optimizers = arguments.optimizers(optimizer)
    builder = ReportBuilder()
    with placement.chosen(shadow_device, builder):
        claim = examine(builder, model, args, kwargs, loss=loss, allow=allow, include=include, seed=seed)
    if isinstance(model, nn.Module):
        ties = audit(model, optimizers)
        ties.resolutions.clear()  # sound ties say nothing about gradients
        builder.findings[:0], ties.findings = ties.findings, []
        builder.absorb(ties)
    return builder.finish(arguments.title(model), claim)
