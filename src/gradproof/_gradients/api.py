"""`check_gradients`: validates the call, guards the user's state, and runs the stages."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch

from gradproof import _torch
from gradproof._gradients import exhaustive as jacobian
from gradproof._gradients import forward_mode as tangents
from gradproof._gradients import stages
from gradproof._numerics import placement
from gradproof._overrides import OVERRIDES, announce
from gradproof._report import GradproofError, Report, ReportBuilder
from gradproof._run import arguments, parts
from gradproof._run.arguments import Globs
from gradproof._run.guard import Guard
from gradproof._run.subject import Subject


def check_gradients(
    fn: Callable[..., Any],
    args: Any,
    kwargs: Mapping[str, Any] | None = None,
    *,
    order: int = 1,
    forward_mode: bool = False,
    exhaustive: bool = False,
    allow: Globs = (),
    include: Globs | None = None,
    seed: int = 0,
    shadow_device: str | torch.device | None = None,
) -> Report:
    """Check that the backward of `fn(*args, **kwargs)` is the derivative of its forward, and is accurate.

    Pass the real sizes and dtypes: there is no need for float64 and no tolerance to choose. Every argument,
    parameter and captured tensor that requires a gradient is checked.

    Args:
        fn: A function, a module or an `autograd.Function`.
        args: A tuple of arguments, or a lone tensor.
        kwargs: Keyword arguments.
        order: 2 also checks the gradient of the gradient.
        forward_mode: Also check forward-mode tangents.
        exhaustive: Also compare every entry of the Jacobian. For small inputs.
        allow: Globs of call sites whose surrogate gradients are deliberate.
        include: Globs of call sites to check one by one, instead of the whole.
        seed: Seeds the probes, and the random draws of `fn`.
        shadow_device: "cpu" runs the float64 shadow there while `fn` stays on its own device. That is the default
            where the device has no float64.

    Returns:
        A report that is true only on a pass.

    Raises:
        GradproofError: There is nothing to check, `fn` raises, or the work is too large.
    """
    __tracebackhide__ = True
    if order not in (1, 2) or isinstance(order, bool):
        raise GradproofError(f"order must be 1 or 2, not {order!r}.")
    builder = ReportBuilder()
    options = {"order": order, "forward_mode": forward_mode, "exhaustive": exhaustive}
    with placement.chosen(shadow_device, builder):
        claim = examine(builder, fn, args, kwargs, allow=allow, include=include, seed=seed, **options)  # type: ignore[arg-type]
    return builder.finish(f"gradients of {arguments.title(fn)}", claim)


def examine(
    builder: ReportBuilder,
    fn: Callable[..., Any],
    args: Any,
    kwargs: Mapping[str, Any] | None,
    *,
    allow: Globs,
    include: Globs | None,
    seed: int,
    loss: Callable[[Any], Any] | None = None,
    order: int = 1,
    forward_mode: bool = False,
    exhaustive: bool = False,
) -> str:
    """Add the gradient check to a draft. Returns what a pass would claim."""
    function, (args, keywords) = arguments.function(fn), arguments.inputs(args, kwargs)
    allowed, included = (
        arguments.globs("allow", allow),
        None if include is None else arguments.globs("include", include),
    )
    seed = arguments.seed(seed)

    count = 0
    with _torch.inconclusive_if_blind(builder), Guard(seed) as guard, torch.inference_mode(False), torch.enable_grad():
        whole = Subject(function, args, keywords, guard, seed, loss=loss)
        for subject in [whole] if included is None else parts.split(whole, included):
            try:
                _examine(subject, allowed, builder, order, forward_mode, exhaustive)
                count += len(subject.leaves)
                builder.sites += [site for site in subject.sites.called if site["site"] or not subject.root]
            except stages.NothingToCheckError:
                if included is None:
                    raise
                builder.note(f"{subject.root[0] if subject.root else 'The root'} has no gradient to check.")
    builder.note_idle(allowed, "surrogate")
    if included is not None:
        builder.note(
            f"Only the call sites {list(included)} were checked, each on the inputs that it gets in the model."
        )
    what = "first and second derivatives" if order == 2 else "gradients"
    return (
        f"The {what} of {count} tensor{'s' * (count != 1)} match finite differences" + " in both modes" * forward_mode
    )


def _examine(
    subject: Subject, allow: tuple[str, ...], builder: ReportBuilder, order: int, forward_mode: bool, exhaustive: bool
) -> None:
    before = len(builder.findings)
    for derivative in range(1, order + 1):
        recording = stages.run(subject, allow, builder)
        if recording is not None and len(builder.findings) == before and (exhaustive or OVERRIDES.exhaustive):
            try:
                jacobian.check(subject, recording, allow, builder)
            except jacobian.TooLargeError as error:
                if exhaustive:
                    raise
                builder.note(f"Not checked exhaustively. {str(error).partition(' Use ')[0]}")
        if derivative == 2:
            found = builder.findings[before:]
            builder.findings[before:] = [
                replace(f, message=f"In the second derivative: {f.message}", evidence=f.evidence | {"order": 2})
                for f in found
            ]
        if recording is None or len(builder.findings) > before:
            return
        tape = recording.tape
        subject.has_opaque = any(node.opaque for node in tape.nodes)
        if forward_mode and derivative == 1:
            announce("checking forward mode")
            exact = not (subject.has_opaque or allow or any(cut.documented for cut in tape.cuts if cut.reads))
            tangents.check(subject, recording, exact, builder)
            before = len(builder.findings)
        if derivative < order:
            subject = subject.second_order()
