"""`check_ties`: validates the call, and runs the audits that it has the material for."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

from gradproof import _torch
from gradproof._report import GradproofError, Report, ReportBuilder
from gradproof._report.words import listing
from gradproof._run import arguments
from gradproof._ties import checkpoints, expectation, optimizers, saved, shares
from gradproof._ties.owners import Ties
from gradproof._ties.registry import Registry, how, names
from gradproof._ties.rules import Rules, resolve


def check_ties(
    model: nn.Module,
    *,
    optimizer: Optimizer | Iterable[Optimizer] | None = None,
    expected: Ties | nn.Module | Iterable[Iterable[str]] | None = None,
    checkpoint: Mapping[str, Any] | str | os.PathLike[str] | None = None,
    rules: Rules | None = None,
    args: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    loss: Callable[[Any], Any] | None = None,
    seed: int = 0,
) -> Report:
    """Check that weights which should be one are one, and that nothing treats them as two.

    Args:
        model: A module. It may be on the meta device, unless inputs are given.
        optimizer: One or several, which together should step each trainable weight once.
        expected: The ties that it should have: a `Ties`, a healthy model, or lists of names. By default what a
            Hugging Face model declares.
        checkpoint: A state dict that is about to be loaded, or its file or folder.
        rules: As for `param_groups`.
        args: Inputs. With them the report shows each use's share of a tied weight's gradient.
        kwargs: Keyword inputs.
        loss: Turns the output into a scalar. Without it the backward starts from a seeded random gradient.
        seed: Seeds that gradient, and the model's random draws.

    Returns:
        A report that is true only on a pass.

    Raises:
        GradproofError: An argument has the wrong form, or the checkpoint cannot be read.
    """
    __tracebackhide__ = True
    registry = Registry(arguments.module(model, "check_ties"))
    arguments.loss(loss)
    inputs = None if args is None and kwargs is None else arguments.inputs(() if args is None else args, kwargs)
    if loss is not None and inputs is None:
        raise GradproofError("loss= is for the shares of the gradient, which need inputs. Give args= too.")
    given, table = arguments.optimizers(optimizer), None if checkpoint is None else saved.read(checkpoint)
    builder, against = _audit(registry, given, expected, partial_is_fine=False)
    if table is not None:
        checkpoints.judge(registry, table, builder)
        against.append("the checkpoint")
    if rules is not None:
        resolved = resolve(registry, rules)
        builder.findings += resolved.conflicts
        builder.notes += resolved.notes
        against.append("the rules")
    if builder.ties:
        builder.notes.insert(0, f"Tied: {listing([' = '.join(row['names'][:6]) for row in builder.ties])}.")
    if inputs is not None and builder.ties and _torch.is_sharded(model):
        builder.note(
            "The shares of the gradient were not measured, since the model is sharded. Measure them before that."
        )
    elif inputs is not None and builder.ties:
        with _torch.inconclusive_if_blind(builder):
            shares.measure(registry, inputs, loss, arguments.seed(seed), builder)
    count = len(builder.ties)
    claim = f"The model has {count or 'no'} tied weight{'s' * (count != 1)} and no half tie"
    claim += (
        f", and agrees with {' and '.join(filter(None, [', '.join(against[:-1]), against[-1]]))}" if against else ""
    )
    if "the expected ties" not in against:
        builder.note("Without expected=, a tie that was lost or never wanted cannot be told.")
    return builder.finish(f"ties of {arguments.title(model)}", claim)


def audit(model: nn.Module, given: Sequence[Optimizer]) -> ReportBuilder:
    """The part of `check` that is about ties."""
    return _audit(Registry(model), given, None, partial_is_fine=True)[0]


def _audit(
    registry: Registry, given: Sequence[Optimizer], expected: Any, partial_is_fine: bool
) -> tuple[ReportBuilder, list[str]]:
    builder = ReportBuilder()
    wanted = expectation.read(expected, registry, builder)
    expectation.judge(registry, wanted, builder)
    if given:
        optimizers.judge(registry, given, partial_is_fine, builder)
    builder.ties = [{"names": list(names(group)), "how": how(group)} for group in registry.groups if len(group) > 1]
    if registry.slots:
        builder.compared(0.0)
    else:
        builder.notes += ["The model has no parameters or buffers."] * (not partial_is_fine)
    return builder, ["the expected ties"] * bool(wanted.scopes) + ["the optimizer"] * bool(given)
