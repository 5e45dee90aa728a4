"""`record`: counts the steps of a training run, and watches the chosen ones."""

import functools
import os
import re
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from types import FrameType, TracebackType
from typing import Any, Literal, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gradproof import _torch
from gradproof._report import GradproofError, closest
from gradproof._run import arguments, interrupts, taps
from gradproof._run.arguments import Globs
from gradproof._traces.capture import disk
from gradproof._traces.capture.scope import Scope
from gradproof._traces.capture.watcher import StepWatcher, warn
from gradproof._traces.store import folder


def record(
    model: nn.Module,
    path: str | os.PathLike[str],
    *,
    steps: int | Iterable[int] | None = None,
    optimizer: Optimizer | Iterable[Optimizer] | None = None,
    detail: Literal["full", "sketch"] = "full",
    include: Globs | None = None,
    exclude: Globs | None = None,
    overwrite: bool = False,
    first_step: int = 0,
) -> "Recorder":
    """Record a training run inside a `with`, for `diff` and `open_trace`. The run's bits do not change.

    In a distributed run every rank calls it, with the same path. It adds no collective.

    A step ends when each optimizer has stepped or a gradient scaler has skipped it, at `recorder.step()` when no
    optimizer is given, and at the end of the `with`. A step that cannot be written is lost with a warning.
    After the first step, a line on stderr says how fast the disk will fill.

    Args:
        model: The module to watch.
        path: A new or empty folder.
        steps: Which steps to record, counted from 0. By default all.
        optimizer: One or several.
        detail: "full" keeps every tensor, "sketch" about 5 KB of each.
        include: Globs of the only call sites to record, with the weights inside them.
        exclude: Globs of call sites and weights to leave out.
        overwrite: Replace a trace that is at `path`. Nothing else is ever removed.
        first_step: The number of the first step, for a run that resumes from a checkpoint. `diff` can also find it
            from the weights.

    Raises:
        GradproofError: An argument is wrong, or something is at `path`.

    Example:
        >>> import torch, gradproof as gp
        >>> model = torch.nn.Linear(8, 2)
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> with gp.record(model, "run", optimizer=optimizer, steps=[0, 2]):
        ...     for batch in torch.randn(3, 4, 8):
        ...         optimizer.zero_grad()
        ...         model(batch).square().mean().backward()
        ...         optimizer.step()
        >>> gp.open_trace("run").steps
        [0, 2]
    """
    arguments.module(model, "record")
    scope = Scope.of(path, steps, detail, include, exclude, overwrite)
    scope.sites.add("", model)
    if type(first_step) is not int or not 0 <= first_step < 10**17:
        raise GradproofError(f"first_step must be a whole number from 0, not {first_step!r:.40}.")
    optimizers = arguments.optimizers(optimizer)
    if not all(isinstance(each, Optimizer) for each in optimizers):
        raise GradproofError(
            "optimizer= must be a torch optimizer. For another kind, leave it out and call recorder.step()."
        )
    require_matches(scope)
    return Recorder(scope, optimizers, first_step)


def require_matches(scope: Scope) -> None:
    """A glob of `include=` that names nothing would record nothing."""
    names = [
        *scope.sites.modules(),
        *(name for root in scope.sites.roots.values() for name, _ in root.named_parameters()),
    ]
    for glob in scope.include or ():
        if not any(scope.sites.matches(name, [re.sub(r"#[\d*?]+$", "", glob)]) for name in names):
            raise GradproofError(
                f"include={glob!r} matches no module of the model.{closest(glob, scope.sites.modules())}"
            )


class _Update(NamedTuple):
    """An optimizer's step that has begun, with torch's frame around it and the number of groups updated before."""

    optimizer: Optimizer
    frame: FrameType | None
    groups_before: int


class Recorder:
    """The context that `record` returns."""

    _NEEDED: tuple[_torch.Interception[Any], ...] = (
        _torch.MODULE_CALLS,
        _torch.BACKWARDS,
        _torch.NODE_HOOKS,
        _torch.OPTIMIZER_STEPS,
        _torch.SCALER_STEPS,
    )

    def __init__(self, scope: Scope, optimizers: list[Optimizer], first_step: int = 0) -> None:
        self._scope, self._optimizers, self._number = scope, optimizers, first_step
        self._first_step = first_step
        self._state: Literal["new", "open", "closed"] = "new"
        self._whole_run, self._this_step = ExitStack(), ExitStack()
        self._watcher: StepWatcher | None = None
        self._stepped: list[Optimizer] = []
        self._running: list[_Update] = []
        self._skips: list[int] = []
        self._reached = self._advanced = False
        self._updates = 0
        self._written: list[int] = []
        self._blind_spots = [each.why_blind() for each in self._NEEDED if not each.works()]

    def __enter__(self) -> Self:
        if self._state != "new":
            raise GradproofError("A recorder works once. Call gp.record again, with another folder.")
        folder.create(self._scope.path, self._scope.detail, self._scope.overwrite, self._scope.seat)
        for reason in self._blind_spots:  # the training must go on, so this is no error
            warn(f"records too little, and a diff of this trace will be inconclusive: {reason}.")
        try:
            self._state, self._torch_before = "open", _torch.ThreadState.now()
            hooks = _torch.StepHooks(_torch.uncompiled(self._before_update), _torch.uncompiled(self._after_update))
            self._whole_run.enter_context(_torch.OPTIMIZER_STEPS.installed_if_working(hooks))
            self._whole_run.enter_context(taps.SCALER_STEPS.listening(self._around_scaler))
            self._begin()
        except BaseException:
            self._close()
            raise
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        try:
            if self._watcher is not None:
                self._watcher.step.interrupted = error is not None and not isinstance(error, SystemExit)
            self._end(even_if_idle=False)
        finally:
            with self._whole_run, self._this_step:  # also if Ctrl-C comes before `_close` gets to them
                self._close()
            interrupts.repair(self._torch_before, error)
        if error is not None and not self._written:
            folder.release_if_empty(self._scope.path)
        elif not self._written:
            self._warn_of_nothing()
        elif self._updates > 1 and not self._advanced:
            warn(f"recorded {self._updates} updates as one step. Pass the model's own optimizer as optimizer=.")

    def step(self) -> None:
        """End the present step. With an optimizer that happens by itself, and this call does nothing."""
        if self._state != "open":
            raise GradproofError(
                "recorder.step() works only inside the with: write `with gp.record(...) as recorder:`."
            )
        if not self._optimizers:
            self._advance()

    def _warn_of_nothing(self) -> None:
        warn(f"recorded nothing in {self._scope.path}: the run ended in step {self._number}.")

    def _close(self) -> None:
        self._state = "closed"
        self._running.clear()
        with self._whole_run, self._this_step:
            if self._watcher is not None:
                self._watcher.abandon()

    def _begin(self) -> None:
        if self._scope.steps is None or self._number in self._scope.steps:
            self._watcher = StepWatcher(self._scope, self._number, self._expects_optimizer)
            self._this_step.enter_context(taps.MODULES.listening(self._around_module))
            self._this_step.enter_context(taps.BACKWARDS.listening(_torch.uncompiled(self._around_backward)))

    def _around_module(self, module: nn.Module, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        watcher = self._watcher
        return run(*args, **kwargs) if watcher is None else watcher.around_module(module, run, args, kwargs)

    def _around_backward(self, kind: _torch.BackwardKind, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        watcher = self._watcher
        return run(*args, **kwargs) if watcher is None else watcher.around_backward(kind, run, args, kwargs)

    def _end(self, even_if_idle: bool) -> None:
        self._this_step.close()
        if self._watcher is not None:
            self._watcher.step.skips = self._skips
            self._watcher.step.first_step = self._first_step
            self._watcher.step.blind_spots += self._blind_spots
            if self._watcher.finish(even_if_idle):
                self._written.append(self._number)
                if even_if_idle and len(self._written) == 1:
                    disk.forecast(self._scope, self._watcher.step)
        self._watcher = None

    def _advance(self) -> None:
        self._end(even_if_idle=True)
        self._number, self._advanced = self._number + 1, True
        self._stepped.clear()
        self._running[:] = [each._replace(groups_before=0) for each in self._running]
        self._begin()

    def _forget_failed_updates(self, frames: list[FrameType]) -> None:
        """An optimizer's step that raised does not count. The next one that returns ends the training step."""
        if self._running and self._running[0].frame not in [None, *frames]:
            if self._watcher is not None:
                self._watcher.undo_update(self._running[0].groups_before)
            self._running.clear()

    def _expects_optimizer(self) -> bool:
        return bool(self._optimizers)

    def _awaits_model(self) -> bool:
        """Whether the model may first be met in an optimizer's closure, after that step has begun."""
        return False

    def _concerns(self, optimizer: Optimizer) -> bool:
        """An optimizer that was not given still tells its settings, if it trains the model."""
        return optimizer in self._optimizers or (self._watcher is not None and self._trains_model(optimizer))

    def _trains_model(self, optimizer: Optimizer) -> bool:
        held = {id(p) for group in optimizer.param_groups for p in group["params"]}
        return any(id(p) in held for root in self._scope.sites.roots.values() for p in root.parameters())

    def _before_update(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if not (self._concerns(optimizer) or (self._awaits_model() and _has_closure(args, kwargs))):
            return
        watcher, frames, self._reached = self._watcher, _torch.running_steps(), True
        self._forget_failed_updates(frames)
        groups = 0 if watcher is None else len(watcher.step.groups)
        self._running.append(_Update(optimizer, frames[0] if frames else None, groups))
        is_outermost = len(self._running) == 1  # a subclass's step may call its parent's
        if watcher is not None and is_outermost:
            watcher.safely(watcher.weights.measure_state, optimizer)
        if is_outermost and not _has_closure(args, kwargs):
            self._observe(optimizer)
        elif watcher is not None:
            watcher.updating = groups + len(optimizer.param_groups)

    def _after_update(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        frames = _torch.running_steps()
        while len(self._running) > 1 and self._running[-1].frame not in [None, *frames]:
            self._running.pop()  # an inner step raised, and the outer one caught that
        if self._running and self._running[-1].optimizer is optimizer:
            self._running.pop()
            if not self._running and self._concerns(optimizer):
                if _has_closure(args, kwargs):
                    self._observe(optimizer)
                self._note_fused_skip(getattr(optimizer, "found_inf", False))
                self._count(optimizer)

    def _around_scaler(self, scaler: torch.amp.GradScaler, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        optimizer = next(iter(arguments.optimizers(args[0] if args else kwargs.get("optimizer"))), None)
        if optimizer is None or not scaler.is_enabled() or not self._concerns(optimizer):
            return run(*args, **kwargs)
        if self._watcher is not None:
            self._watcher.step.scale = scaler.get_scale() or 1.0
        self._reached = False
        result = run(*args, **kwargs)
        if not self._reached:
            self._note_skip(self._number, skipped=True)
            self._count(optimizer)
        return result

    def _observe(self, optimizer: Optimizer) -> None:
        if self._watcher is not None:
            self._watcher.safely(self._watcher.weights.find)
            self._watcher.safely(self._watcher.weights.before_optimizer_step, optimizer)

    def _note_fused_skip(self, found_inf: Tensor | bool) -> None:
        """A fused optimizer skips its update on the device, where the scaler has left it a flag."""
        note, watcher = functools.partial(self._note_skip, self._number), self._watcher
        if not (isinstance(found_inf, Tensor) and watcher is not None and watcher.read_later(found_inf, note)):
            note(bool(found_inf))

    def _note_skip(self, number: int, skipped: bool) -> None:
        if skipped and number not in self._skips[-1:]:
            self._skips.append(number)

    def _count(self, optimizer: Optimizer) -> None:
        self._updates += 1
        if optimizer in self._optimizers:
            again = optimizer in self._stepped  # then another one is idle, and the step must not wait for it
            self._stepped.append(optimizer)
            if again or len(self._stepped) == len(self._optimizers):
                self._advance()


def _has_closure(args: Any, kwargs: Any) -> bool:
    """Then the gradients are made within the optimizer's step."""
    return any(callable(arg) for arg in [*args[1:], kwargs.get("closure")])
