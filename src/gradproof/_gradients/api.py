"""`check_gradients`: validates the call, guards the user's state, and runs the stages for each derivative."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from gradproof import _torch
from gradproof._gradients import (
    behind_zeros,
    caches,
    coverage,
    far_strides,
    idle_nodes,
    learning_signal,
    other_calls,
    stages,
    unchecked,
)
from gradproof._gradients import exhaustive as whole_jacobian
from gradproof._gradients import forward_mode as tangents
from gradproof._gradients.checked import CheckedRun
from gradproof._gradients.first_runs import NothingToCheckError
from gradproof._numerics import placement
from gradproof._overrides import OVERRIDES, announce
from gradproof._report import Coverage, Finding, GradproofError, Report, ReportBuilder
from gradproof._run import arguments, parts
from gradproof._run.arguments import Globs
from gradproof._run.guard import Guard
from gradproof._run.interrupts import interruptible
from gradproof._run.keywords import with_keyword_hints
from gradproof._run.subject import Subject
from gradproof._shadow import room
from gradproof._shadow.recording import Recording
from gradproof._sources import offloading


@dataclass(frozen=True)
class _GradientOptions:
    """The arguments of `check_gradients` that say what to check of each subject."""

    allow: tuple[str, ...]
    order: int
    forward_mode: bool
    exhaustive: bool
    optimizers: Sequence[torch.optim.Optimizer]


@with_keyword_hints
@interruptible
@offloading.with_weights_in_place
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

    Example:
        >>> import torch
        >>> import gradproof as gp
        >>> x = torch.linspace(-1, 1, 5, requires_grad=True)
        >>> gp.check_gradients(torch.sin, x).verdict
        'pass'

        This backward forgets a factor of 2:

        >>> class Square(torch.autograd.Function):
        ...     @staticmethod
        ...     def forward(ctx, x):
        ...         ctx.save_for_backward(x)
        ...         return x * x
        ...
        ...     @staticmethod
        ...     def backward(ctx, grad):
        ...         return grad * ctx.saved_tensors[0]
        >>> gp.check_gradients(Square, x).findings[0].message.split(". ")[0]
        'The gradient that SquareBackward returns is 2.00 times too small'
    """
    __tracebackhide__ = True
    if order not in (1, 2) or isinstance(order, bool):
        raise GradproofError(f"order must be 1 or 2, not {order!r}.")
    builder = ReportBuilder()
    with placement.chosen(shadow_device, builder):
        claim = examine(
            builder,
            fn,
            args,
            kwargs,
            allow=allow,
            include=include,
            seed=seed,
            order=order,
            forward_mode=forward_mode,
            exhaustive=exhaustive,
        )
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
    optimizers: Sequence[torch.optim.Optimizer] = (),
    order: int = 1,
    forward_mode: bool = False,
    exhaustive: bool = False,
) -> str:
    """Add the gradient check to a report in the making. Returns what a pass would claim."""
    function = arguments.function(fn)
    args, keywords = arguments.inputs(args, kwargs)
    options = _GradientOptions(arguments.globs("allow", allow), order, forward_mode, exhaustive, optimizers)
    included = None if include is None else arguments.globs("include", include)
    seed = arguments.seed(seed)

    with (
        room.for_check([function], [room.BY_PARTS, room.FREEZE], backward=included is None),
        _torch.inconclusive_if_blind(builder),
        Guard(seed) as guard,
        torch.inference_mode(False),
        torch.enable_grad(),
    ):
        whole = Subject(function, args, keywords, guard, seed, loss=loss)
        if included is None:
            _check_subject(whole, options, builder)
        else:
            _check_parts(whole, included, options, builder)
    builder.note_idle(options.allow, "surrogate")
    return coverage.claim(builder.coverage, order)


def _check_parts(whole: Subject, included: tuple[str, ...], options: _GradientOptions, builder: ReportBuilder) -> None:
    """Check each call site that `include=` picked by itself. Not all of them need have a gradient."""
    everything = Coverage()
    for part in parts.split(whole, included):
        if not everything.entries:  # the whole model has just run
            coverage.expect(whole, everything)
        own = ReportBuilder()
        try:
            _check_subject(part, options, own)
        except NothingToCheckError:
            builder.note(f"{part.root[0] if part.root else 'The root'} has no gradient to check.")
        else:
            builder.absorb(own)
    left_out = [item for item in everything.entries if item not in builder.coverage.entries]
    builder.coverage.exclude(left_out, "include= leaves it out.")
    builder.note(f"Only the call sites {list(included)} were checked, each on the inputs that it gets in the model.")


def _check_subject(subject: Subject, options: _GradientOptions, builder: ReportBuilder) -> None:
    """Check the derivatives at the user's own point, and then whatever that point hides."""
    subject.writes_are_outputs = True
    coverage.expect_gradients(subject, builder.coverage)
    checked = _check_derivatives(subject, options, builder)
    builder.sites += [site for site in subject.sites.called if site["site"] or not subject.root]
    if checked is None:
        return
    caches.check(subject, checked, builder)
    if not builder.findings:
        checked = behind_zeros.check(subject, checked, partial(_check_derivatives, subject, options), builder)
    if checked is not None and not builder.findings:
        _check_the_rest(subject, checked, options, builder)


def _check_the_rest(subject: Subject, checked: CheckedRun, options: _GradientOptions, builder: ReportBuilder) -> None:
    """The gradients are right. Look at the code that they did not reach, and at whether the model can learn."""
    idle_nodes.check(subject, checked, builder)
    learning_signal.check_registered(subject, checked, options.optimizers, builder)
    learning_signal.check_draws(checked, builder)
    builder.notes += subject.notes_of_idle_hooks()
    unchecked.warn_of_nan(subject, builder)
    unchecked.account(subject, checked, builder)


def _check_derivatives(subject: Subject, options: _GradientOptions, builder: ReportBuilder) -> CheckedRun | None:
    """Check each derivative that was asked for. None unless they all held."""
    checked = _check_backward(subject, options, builder)
    coverage.expect(subject, builder.coverage)
    if checked is None:  # the other derivatives would only inherit a fault of the first
        return None
    coverage.tick_off(subject, checked, builder.coverage)
    other_calls.check(subject, checked, builder)
    far_strides.check(subject, checked, builder)
    if builder.findings:
        return None
    if options.forward_mode:
        announce("checking forward mode")
        tangents.check(subject, checked.recording, builder, in_shadow=_has_exact_derivative(checked.recording, options))
    if options.order == 2:
        _check_second_derivative(subject, checked.recording, options, builder)
    return None if builder.findings or builder.doubts else checked


def _check_backward(subject: Subject, options: _GradientOptions, builder: ReportBuilder) -> CheckedRun | None:
    """Check the backward of a subject. None unless it held."""
    earlier_findings = len(builder.findings)
    checked = stages.run(subject, options.allow, builder)
    if checked is not None and (options.exhaustive or OVERRIDES.exhaustive):
        _check_whole_jacobian(subject, checked.recording, options, builder)
    return checked if len(builder.findings) == earlier_findings and not builder.doubts else None


def _check_whole_jacobian(
    subject: Subject, recording: Recording, options: _GradientOptions, builder: ReportBuilder
) -> None:
    try:
        whole_jacobian.check(subject, recording, options.allow, builder)
    except whole_jacobian.TooLargeError as error:
        if options.exhaustive:
            raise
        # The override asks it of every check in a test run, whatever its size.
        builder.note(f"Not checked exhaustively. {error.reason}")


def _has_opaque(recording: Recording) -> bool:
    return any(node.opaque for node in recording.tape.nodes)


def _has_exact_derivative(recording: Recording, options: _GradientOptions) -> bool:
    """Whether the shadow sees the whole forward, and no surrogate may stand in for a part of its derivative."""
    if _has_opaque(recording) or options.allow:
        return False
    return not any(cut.documented for cut in recording.tape.cuts if cut.reads)


def _check_second_derivative(
    subject: Subject, recording: Recording, options: _GradientOptions, builder: ReportBuilder
) -> None:
    """Check the gradient as a function in its own right."""
    start = len(builder.findings)
    second = _check_backward(subject.second_order(through_opaque=_has_opaque(recording)), options, builder)
    if second is not None:
        coverage.coarsen(builder.coverage, second.coarsest)
    builder.findings[start:] = [_in_second_derivative(finding) for finding in builder.findings[start:]]


def _in_second_derivative(finding: Finding) -> Finding:
    message = f"In the second derivative: {finding.message}"
    return replace(finding, message=message, evidence=finding.evidence | {"order": 2})
