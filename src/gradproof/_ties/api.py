"""`check_ties`: validates the call, and runs the audits that it has the material for."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

from gradproof import _torch
from gradproof._report import Coverage, GradproofError, Item, Part, Report, ReportBuilder
from gradproof._report.words import counted, listing
from gradproof._run import arguments
from gradproof._run.interrupts import interruptible
from gradproof._run.keywords import with_keyword_hints
from gradproof._ties import checkpoint_files, checkpoints, expectation, optimizers, shares, structure, unregistered
from gradproof._ties.expectation import ExpectedTies
from gradproof._ties.owners import Ties
from gradproof._ties.registry import WeightRegistry, names_of, sharing
from gradproof._ties.rules import Rules, apply_rules

_MOST_NAMES_SHOWN = 6
_RULES = Item(Part.RUN, "the rules")

_Arguments = tuple[tuple[Any, ...], dict[str, Any]]


@with_keyword_hints
@interruptible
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

    Example:
        >>> import gradproof as gp
        >>> from torch import nn
        >>> model = nn.Sequential(nn.Embedding(10, 4), nn.Linear(4, 10))
        >>> model[1].weight = model[0].weight
        >>> gp.check_ties(model).verdict
        'pass'
        >>> _ = model.load_state_dict(model.state_dict(), assign=True)
        >>> [(finding.kind, finding.names) for finding in gp.check_ties(model).findings]
        [('half-tie', ('0.weight', '1.weight'))]
    """
    __tracebackhide__ = True
    registry = WeightRegistry(arguments.module(model, "check_ties"))
    inputs = _validated_inputs(args, kwargs, loss)
    given_optimizers = arguments.optimizers(optimizer)
    saved = None if checkpoint is None else checkpoint_files.read(checkpoint)

    builder = ReportBuilder()
    expected_ties = expectation.read(expected, registry, builder)
    _audit_model(registry, expected_ties, given_optimizers, builder, partial_is_fine=False)
    unregistered.judge(registry, given_optimizers, builder)
    if not registry.slots:
        builder.note("The model has no parameters or buffers.")
    if saved is not None:
        checkpoints.judge(registry, saved, builder)
    if rules is not None:
        _judge_rules(registry, rules, builder)
    if builder.ties:
        builder.notes.insert(0, _describe_ties(registry))
        if inputs is not None:
            _add_shares(registry, inputs, loss, seed, builder)
    if not expected_ties.scopes:
        builder.note("Pass expected= to also find weights that should be tied and are not, or the reverse.")

    claim = _claim(len(builder.ties), bool(expected_ties.scopes), builder.coverage)
    return builder.finish(f"ties of {arguments.title(model)}", claim)


def audit(model: nn.Module, given: Sequence[Optimizer]) -> ReportBuilder:
    """The part of `check` that is about ties. There the `given` optimizers may train only a part of the model."""
    registry = WeightRegistry(model)
    builder = ReportBuilder()
    _audit_model(registry, expectation.read(None, registry, builder), given, builder, partial_is_fine=True)
    return builder


def _validated_inputs(args: Any, kwargs: Any, loss: Any) -> _Arguments | None:
    arguments.loss(loss)
    if args is not None or kwargs is not None:
        return arguments.inputs(() if args is None else args, kwargs)
    if loss is not None:
        raise GradproofError("loss= is for the shares of the gradient, which need inputs. Give args= too.")
    return None


def _audit_model(
    registry: WeightRegistry,
    expected: ExpectedTies,
    given_optimizers: Sequence[Optimizer],
    builder: ReportBuilder,
    *,
    partial_is_fine: bool,
) -> None:
    """Judge the model's ties and its optimizers, and list the ties in the report."""
    structure.judge(registry, expected, builder)
    if given_optimizers:
        optimizers.judge(registry, given_optimizers, builder, partial_is_fine=partial_is_fine)
    builder.ties = [{"names": list(names_of(group)), "how": sharing(group).value} for group in registry.tied_groups]


def _judge_rules(registry: WeightRegistry, rules: Rules, builder: ReportBuilder) -> None:
    applied = apply_rules(registry, rules)
    builder.findings += applied.conflicts
    builder.notes += applied.notes
    if applied.conflicts:
        builder.coverage.fail([_RULES])
    elif applied.parameters:
        builder.coverage.verify([_RULES], 0.0)


def _add_shares(
    registry: WeightRegistry, inputs: _Arguments, loss: Callable[[Any], Any] | None, seed: int, builder: ReportBuilder
) -> None:
    if _torch.is_sharded(registry.model):
        builder.note(
            "The shares of the gradient were not measured, since the model is sharded. Measure them before that."
        )
        gradients = [Item(Part.TIE, group[0].name, "backward") for group in registry.tied_groups]
        builder.coverage.skip(gradients, "The model is sharded, so the shares were not measured.")
        return
    with _torch.inconclusive_if_blind(builder):
        by_owner = shares.measure(registry, inputs, loss, arguments.seed(seed), builder)
        for tie in builder.ties:
            if measured := by_owner.get(tie["names"][0]):
                tie.update(shares=measured.by_site, residual=measured.residual)


def _describe_ties(registry: WeightRegistry) -> str:
    groups = [" = ".join(names_of(group)[:_MOST_NAMES_SHOWN]) for group in registry.tied_groups]
    return f"Tied: {listing(groups)}."


def _claim(ties: int, had_expectation: bool, coverage: Coverage) -> str:
    """What a pass says."""
    was_checked = {
        "the expected ties": had_expectation,
        "the optimizer": bool(coverage.verified(Part.OPTIMIZER)),
        "the checkpoint": bool(coverage.verified(Part.CHECKPOINT)),
        "the rules": _RULES in coverage.verified(),
    }
    count = counted(ties, "tied weight") if ties else "no tied weights"
    claim = f"The model has {count} and no half tie"
    checked = [name for name in was_checked if was_checked[name]]
    if not checked:
        return claim
    *others, last = checked
    if not others:
        return f"{claim}, and agrees with {last}"
    return f"{claim}, and agrees with {', '.join(others)} and {last}"
