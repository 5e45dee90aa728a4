"""`check_invariants`: validates its arguments, has each property judged, and writes the report."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn

from gradproof import _torch
from gradproof._invariants import findings
from gradproof._invariants.judge import Failure, Judge, Judgement
from gradproof._invariants.properties import PROPERTIES, Property
from gradproof._invariants.runner import Runner
from gradproof._invariants.target import DEFAULT_MASK, Options, Target
from gradproof._invariants.trials import UntestableError
from gradproof._numerics.tolerances.invariants import EXACT
from gradproof._overrides import announce
from gradproof._report import GradproofError, Item, Part, Report, ReportBuilder, closest
from gradproof._report.words import listing
from gradproof._run import arguments, reachable, sites, tree
from gradproof._run.arguments import Globs
from gradproof._run.guard import Guard
from gradproof._run.interrupts import interruptible
from gradproof._sources import hf, hf_promises

NAMES = tuple(prop.name for prop in PROPERTIES)


@interruptible
def check_invariants(
    model: nn.Module,
    args: Tensor | tuple[Any, ...] | list[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    expect: str | Iterable[str] | None = None,
    batch_dim: int = 0,
    sequence_dim: int = 1,
    mask: str | None = None,
    decode: Callable[..., Any] | None = None,
    accumulate: Callable[[Any, list[tuple[Any, ...]]], object] | None = None,
    make_model: Callable[[], nn.Module] | None = None,
    loss: Callable[[Any], Tensor] | None = None,
    allow: Globs = (),
    seed: int = 0,
) -> Report:
    """Check that a model gives the same answer when it is run in ways that should not matter. It needs no reference.

    Both runs are made in float64, so a leak below the model's own rounding is found, and rounding is never blamed.

    Args:
        model: It is left as it was.
        args: A batch of its inputs, and `kwargs` the keywords. A Hugging Face model needs none.
        kwargs: See `args`.
        expect: The properties to test, of "batch", "causal", "padding", "packing", "cache", "accumulation",
            "checkpointing", "reload" and "repeat". By default those that its signature or config promises.
        batch_dim: The dim of the input that has its rows.
        sequence_dim: The dim of the input that has its positions.
        mask: The keyword that marks real positions with 1. By default "attention_mask".
        decode: `decode(model, *args)` computes the whole output piece by piece.
        accumulate: `accumulate(model, micro_batches)` runs forward and backward on a list of `args` tuples.
        make_model: Builds the model anew, so that "reload" also finds a tensor that is never saved.
        loss: Turns the output into one number, for "checkpointing".
        allow: Globs of call sites, or names of properties, at which a difference is meant.
        seed: Seeds every random draw.

    Returns:
        A report with at most one finding for each property. `evidence["property"]` names it, and `evidence["script"]`
        shows it in plain torch.

    Raises:
        GradproofError: An argument is wrong, or the model raises on its own inputs.

    Example:
        >>> import torch, gradproof as gp
        >>> model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Softmax(dim=1))
        >>> (finding,) = gp.check_invariants(model, torch.randn(2, 6, 4), expect=["batch", "causal"]).findings
        >>> finding.evidence["property"], finding.site
        ('causal', '1')
    """
    __tracebackhide__ = True
    model, seed = arguments.module(model, "check_invariants"), arguments.seed(seed)
    given = tree.replace(arguments.inputs(args, kwargs), Tensor.detach)
    if not any(given) and (promises := hf_promises.read(model)) is not None:
        given = (), hf.inputs_for(promises.model)
    _require_types(
        batch_dim, sequence_dim, mask, {"decode": decode, "accumulate": accumulate, "make_model": make_model}
    )
    arguments.loss(loss)
    options = Options(
        expect=_expected(expect),
        batch_dim=batch_dim,
        sequence_dim=sequence_dim,
        mask=mask or DEFAULT_MASK,
        decode=decode,
        accumulate=accumulate,
        make_model=make_model,
        loss=loss,
        allow=arguments.globs("allow", allow),
    )
    builder = ReportBuilder()
    weights = [each for _, each in reachable.module_tensors("", model)]  # which refuses a model that lacks its values
    with _torch.inconclusive_if_blind(builder), _torch.unnoticed(weights), Guard(seed) as guard:
        _check(Target(Runner(model, guard, seed), *given, options), builder)
    builder.note_idle(options.allow, "finding or warning")
    held = [item.name for item in builder.coverage.verified(Part.PROPERTY)]
    claim = f"These hold: {', '.join(held)}" if held else "The calls before the accepted difference agree"
    return builder.finish(f"invariants of {arguments.title(model)}", claim)


def _expected(expect: Any) -> tuple[str, ...] | None:
    if expect is None:
        return None
    names = tuple(expect) if isinstance(expect, Iterable) and not isinstance(expect, str) else (expect,)
    for name in names:
        if name not in NAMES:
            hint = closest(name, NAMES, cutoff=0.6)
            raise GradproofError(
                f"There is no property {name!r:.40}.{hint} The properties: {', '.join(sorted(NAMES))}."
            )
    if not names:
        raise GradproofError("expect= is empty, so nothing would be checked. Leave it out to check what is promised.")
    return names


def _require_types(batch_dim: Any, sequence_dim: Any, mask: Any, functions: dict[str, Any]) -> None:
    for name, dim in (("batch_dim", batch_dim), ("sequence_dim", sequence_dim)):
        if type(dim) is not int:
            raise GradproofError(f"{name}= takes the number of a dim, not {dim!r:.40}.")
    if mask is not None and not isinstance(mask, str):
        raise GradproofError(
            'mask= takes the name of a keyword, such as "padding_mask". Put the mask itself in kwargs.'
        )
    for name, function in functions.items():
        if function is not None and (not callable(function) or isinstance(function, nn.Module)):
            raise GradproofError(f"{name}= must be a function, not {type(function).__name__}.")


def _check(target: Target, builder: ReportBuilder) -> None:
    if target.why_inexact:
        builder.note(f"The model ran in its own dtypes, so the check is coarser: {target.why_inexact}.")
    left_out: dict[str, list[str]] = {}
    for prop in (kind(target) for kind in PROPERTIES):
        reason = None
        if target.options.expect is None:
            reason = prop.why_not_promised() or _check_property(prop, builder)
        elif target.expects(prop.name):
            reason = _check_property(prop, builder)
        if reason is not None and target.expects(prop.name):
            builder.coverage.miss([_item(prop)], _sentence(reason))
        elif reason is not None:
            builder.coverage.skip([_item(prop)], _sentence(reason))
            left_out.setdefault(reason, []).append(prop.name)
    for reason, names in left_out.items():
        builder.note(f"Left out {', '.join(names)}: {reason}.")
    _note_windows(target, builder)


def _item(prop: Property) -> Item:
    return Item(Part.PROPERTY, prop.name)


def _sentence(reason: str) -> str:
    return f"{reason[0].upper()}{reason[1:]}." if reason.split()[0].isalpha() else f"{reason}."


def _check_property(prop: Property, builder: ReportBuilder) -> str | None:
    """Returns why it could not be tested, if it could not."""
    announce(f"testing {prop.name}")
    try:
        judgement = Judge(prop).judge()
    except UntestableError as error:
        return str(error)
    _note_asides(prop, judgement, builder)
    if judgement.failure is not None:
        _report_failure(prop, judgement.failure, builder)
        return None
    reasons = (f"{reason} (tried {what})" for what, reason in judgement.untested.items())
    reason = next(reasons, "the input is too small to vary")
    if judgement.is_in_doubt:
        builder.coverage.miss([_item(prop)], _sentence(reason))
    elif judgement.resolution is None:
        return reason
    else:
        builder.coverage.verify([_item(prop)], judgement.resolution)
        if judgement.resolution > EXACT and prop.target.why_inexact is None:
            builder.note(
                f"{prop.name} holds only to {judgement.resolution:.0e}, since a stored table is rounded or an operator "
                "has no float64 form."
            )
        for reason, what in {reason: what for what, reason in reversed(judgement.untested.items())}.items():
            builder.note(f"{prop.name} was not tested {what}: {reason}.")
    return None


def _note_asides(prop: Property, judgement: Judgement, builder: ReportBuilder) -> None:
    """They mean nothing where the property is broken anyway."""
    for aside in judgement.asides if judgement.failure is None else ():
        if aside.outcome.trial.at_most == "warning":
            builder.warn(findings.finding(prop, aside))
        else:
            builder.note(f"{findings.change(aside.outcome)}. {aside.excuse}")


def _report_failure(prop: Property, failure: Failure, builder: ReportBuilder) -> None:
    target, item = prop.target, [_item(prop)]
    target.broken.add(prop.name)
    finding = findings.finding(prop, failure)
    named = sites.Sites({"": target.model})
    globs = target.options.allow
    if any(fnmatchcase(prop.name, glob) for glob in globs) or any(
        named.matches(site, globs) for site in failure.culprit.stack
    ):
        builder.accept(f"{prop.name} at {finding.site or 'the model'}")
        builder.coverage.exclude(item, "It broke, and allow= accepts that. A later fault may hide behind it.")
        right = [Item(Part.SITE, site, "forward") for site in failure.culprit.right_sites]
        builder.coverage.verify(right, failure.outcome.tolerance)
        return
    is_finding = failure.excuse is None or target.expects(prop.name)
    told = builder.findings if is_finding else builder.warnings
    causes = [each for each in told if each.evidence["property"] in prop.follows_from and each.site == finding.site]
    if causes:
        also = [*causes[0].evidence.get("also_breaks", []), prop.name]
        told[told.index(causes[0])] = replace(causes[0], evidence=causes[0].evidence | {"also_breaks": also})
    else:
        told.append(finding)
    if is_finding:
        builder.coverage.fail(item)
    else:
        builder.coverage.exclude(item, "It broke in a way that may be by design. See the warning.")


def _note_windows(target: Target, builder: ReportBuilder) -> None:
    """What a window does at its edge shows only on an input that is longer."""
    target.runner.reset()
    length = target.inputs.length and target.inputs.real_row().length
    settings = [each for module in target.model.modules() for each in sites.settings(module).items()]
    settings += [] if target.hf is None else vars(target.hf.model.config.get_text_config()).items()
    widths = {value for name, value in settings if name.endswith(("window", "window_size")) and type(value) is int}
    if wider := sorted(width for width in widths if width >= length > 0):
        builder.note(
            f"The input has {length} positions, which fit within the model's sliding window of "
            f"{listing(list(map(str, wider)))}. Pass a longer one to test the window's edge."
        )
