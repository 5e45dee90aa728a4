"""`check_invariants`: validates its arguments, and guards the model while it is checked."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from gradproof import _torch
from gradproof._invariants import verdicts
from gradproof._invariants.properties import PROPERTIES
from gradproof._invariants.runner import Runner
from gradproof._invariants.target import DEFAULT_MASK, Options, Target
from gradproof._report import GradproofError, Part, Report, ReportBuilder, closest
from gradproof._run import arguments, reachable, tree
from gradproof._run.arguments import Globs
from gradproof._run.guard import Guard
from gradproof._run.interrupts import interruptible
from gradproof._run.keywords import with_keyword_hints
from gradproof._shadow import room
from gradproof._sources import hf, hf_promises, offloading

NAMES = tuple(prop.name for prop in PROPERTIES)


@with_keyword_hints
@interruptible
@offloading.with_weights_in_place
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
    positional, keywords = tree.replace(arguments.inputs(args, kwargs), Tensor.detach)
    if not positional and not keywords and (promises := hf_promises.read(model)) is not None:
        keywords = hf.inputs_for(promises.model)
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
    with (
        room.for_check([model], ["name fewer properties in expect="], backward=False),
        _torch.inconclusive_if_blind(builder),
        _torch.unnoticed(weights),
        Guard(seed) as guard,
    ):
        verdicts.check_all(Target(Runner(model, guard, seed), positional, keywords, options), builder)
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
