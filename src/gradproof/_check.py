"""`check`: everything that needs no reference."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import nn

from gradproof._engine import arguments
from gradproof._gradients import examine
from gradproof._report import Draft, Report
from gradproof._views.terminal import listing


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
) -> Report:
    """Check that a model's outputs and gradients are finite, and that its gradients are right.

    Args:
        model: A module or a function.
        args: A tuple of arguments, or a lone tensor.
        kwargs: Keyword arguments.
        loss: Turns the output into a scalar. Without it the backward starts from a seeded random gradient, which
            tests more.
        optimizer: One or several. Trainable parameters that none of them holds are listed in the notes.
        allow: Globs of call sites whose surrogate gradients are deliberate.
        include: Globs of call sites to check one by one, instead of the whole.
        seed: Seeds the probes, and the model's random draws.

    Returns:
        A report that is true only on a pass.

    Raises:
        GradproofError: There is nothing to check, the model raises, or the work is too large.
    """
    __tracebackhide__ = True
    arguments.loss(loss)
    optimizers = arguments.optimizers(optimizer)
    draft = Draft()
    claim = examine(draft, model, args, kwargs, loss=loss, allow=allow, include=include, seed=seed)
    if optimizers and isinstance(model, nn.Module):
        held = {id(p) for each in optimizers for group in each.param_groups for p in group["params"]}
        missing = [name for name, p in model.named_parameters() if p.requires_grad and id(p) not in held]
        if missing:
            draft.note(f"No optimizer holds {listing(missing)}.")
    return draft.finish(arguments.title(model), claim)
