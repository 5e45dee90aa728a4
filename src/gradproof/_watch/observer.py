"""Listens to torch while a training loop runs, and keeps the watcher's own failures away from it.

Every listener makes the user's call itself, as it was given. What it does before and after goes through `_safely`.
"""

import os
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from gradproof import _torch
from gradproof._run import arguments, taps
from gradproof._watch.deep_look import DeepLook
from gradproof._watch.dispatcher import Dispatcher
from gradproof._watch.events import Update
from gradproof._watch.flow import Flow
from gradproof._watch.registry import Stepper

Call = Callable[..., Any]
listener = _torch.skipped_by_compiler

NEEDED = (
    _torch.MODULE_CALLS,
    _torch.BACKWARDS,
    _torch.OPTIMIZER_STEPS,
    _torch.NEW_OPTIMIZERS,
    _torch.SCALER_STEPS,
    _torch.SCALED_LOSSES,
    _torch.UNSCALINGS,
    _torch.CLEARINGS,
    _torch.NORM_CLIPS,
    _torch.VALUE_CLIPS,
    _torch.SCHEDULER_STEPS,
    _torch.SEEDINGS,
    _torch.FUNCTION_CALLS,
    _torch.COMPILED_CALLS,
    _torch.NODE_HOOKS,
    _torch.OPERATORS,
)


class Observer:
    """Turns torch's calls into those of a `Dispatcher`.

    Args:
        dispatcher: It hears of each event.
        after_event: Called where it is safe to raise into the user's loop.
        on_error: Gets an error of the watcher's own, after which the observer is deaf.
    """

    def __init__(
        self, dispatcher: Dispatcher, after_event: Callable[[], None], on_error: Callable[[Exception], None]
    ) -> None:
        self._events = dispatcher
        self._after_event = after_event
        self._on_error = on_error
        self._process, self._thread = os.getpid(), threading.get_ident()
        self._deep: DeepLook | None = None
        self._old_looks: list[DeepLook] = []
        self._stepper: Stepper | None = None
        self._update: Update | None = None
        self._scaler: GradScaler | None = None
        self._busy = self._deaf = self._in_forward = self._in_backward = self._has_stepped = False
        self._loop_is_compiled = False
        self._lifted_clips = ExitStack()
        dispatcher.run.shielded = self._shielded
        dispatcher.on_step_end, dispatcher.on_step_start = self._end_deep_look, self._begin_deep_look

    def listen(self, stack: ExitStack) -> None:
        """Listen until `stack` is closed."""
        stack.callback(self._stop)
        stack.enter_context(self._lifted_clips)
        hooks = _torch.StepHooks(_torch.uncompiled(self._before_step), _torch.uncompiled(self._after_step))
        stack.enter_context(_torch.OPTIMIZER_STEPS.installed(hooks))
        listeners: dict[taps.Tap, _torch.Around] = {
            taps.MODULES: self._around_module,
            taps.BACKWARDS: self._around_backward,
            taps.NEW_OPTIMIZERS: self._around_new_optimizer,
            taps.SCALER_STEPS: self._around_scaler_step,
            taps.SCALED_LOSSES: self._around_scale,
            taps.UNSCALINGS: self._around_unscale,
            taps.CLEARINGS: self._around_clearing,
            taps.NORM_CLIPS: self._around_clip,
            taps.VALUE_CLIPS: self._around_clip,
            taps.SCHEDULER_STEPS: self._around_scheduler,
            taps.SEEDINGS: self._around_seeding,
            taps.COMPILED_CALLS: self._around_compiled,
        }
        for tap, each in listeners.items():
            stack.enter_context(tap.listening(each))

    def finish(self, finished: bool) -> None:
        """Let the laws say what they can only say at the end."""
        self._end_deep_look()
        self._safely(self._events.end_run, finished)

    def _stop(self) -> None:
        self._deaf = True
        self._end_deep_look()
        self._update = self._stepper = None

    def _safely(self, function: Call, *args: Any) -> Any:
        """Run a part of the watcher, unless one is running. Returns None if it did not run, or failed."""
        if self._busy or self._deaf or os.getpid() != self._process:  # a loader's workers inherit the patches
            return None
        flow = None if self._deep is None else self._deep.flow
        self._busy = True
        try:
            if flow is not None:
                flow.paused = True
            return function(*args)
        except Exception as error:
            self._give_up(error)
            return None
        finally:
            self._busy = False
            if flow is not None:
                flow.paused = False

    _torch.skipped_by_compiler(_safely, callees=True)

    def _shielded(self, hook: Callable[..., None]) -> Callable[..., None]:
        @listener
        def shielded_hook(*args: Any) -> None:
            self._safely(hook, *args)

        return shielded_hook

    def _give_up(self, error: Exception) -> None:
        if not self._deaf:
            self._stop()
            self._on_error(error)

    # Deep looks

    def _deep_look(self) -> DeepLook | None:
        run = self._events.run
        for look in self._old_looks:
            look.close()
        if self._deep is None and run.clock.deep and self._events.looking:
            flow = Flow(run.registry, self._events.on_op, self._give_up)
            self._deep = DeepLook(flow, run.registry, self._safely)
        return self._deep

    def _begin_deep_look(self) -> None:
        """It sees what is drawn or computed before the first forward. Step 0 would add all of the script's set-up."""
        is_plain_code = threading.get_ident() == self._thread and not self._loop_is_compiled
        if is_plain_code and not self._in_backward and (deep := self._deep_look()) is not None:
            deep.flow.mode.put_in_place()

    @listener
    def _in_deep_look(self, method: Callable[[DeepLook], None]) -> None:
        if self._deep is not None:
            self._safely(method, self._deep)

    def _end_deep_look(self) -> None:
        """A step may end within `backward`, where torch has lifted the mode and will put it back. So try again."""
        looks, self._deep = [*self._old_looks, *filter(None, [self._deep])], None
        self._old_looks = [look for look in looks if look.flow.mode.is_lifted]
        for look in looks:
            look.close()

    @listener
    def _around_compiled(self, _: None, call: Call, args: Any, kwargs: Any) -> None:
        if threading.get_ident() == self._thread and not self._busy and not self._in_backward:
            if not self._in_forward:
                self._loop_is_compiled = True
                self._lift_clips()
            for look in filter(None, [self._deep, *self._old_looks]):
                look.before_compiled_code()

    def _lift_clips(self) -> None:
        """A compiled step that clips must find the function that it was compiled with. An eager backward ends this."""
        self._lifted_clips.close()
        self._lifted_clips.enter_context(taps.NORM_CLIPS.lifted())
        self._lifted_clips.enter_context(taps.VALUE_CLIPS.lifted())

    # Forwards and backwards

    @listener
    def _around_module(self, module: nn.Module, call: Call, args: Any, kwargs: Any) -> Any:
        if self._in_forward and self._deep is None:  # by far the most common case
            return call(*args, **kwargs)
        if self._busy or self._deaf or self._in_backward or threading.get_ident() != self._thread:
            return call(*args, **kwargs)
        forward = None if self._in_forward else self._safely(self._events.begin_forward, module, args, kwargs)
        if forward is None:
            return call(*args, **kwargs) if self._deep is None else self._deep.around_module(module, call, args, kwargs)
        deep = self._safely(self._deep_look)
        if _torch.is_compiled(module):
            call = _without_module_tap(call)
        self._in_forward = True
        try:
            result = call(*args, **kwargs) if deep is None else deep.around_forward(forward, call)
        finally:
            self._in_forward = False
        self._safely(self._events.end_forward, forward)
        self._after_event()
        return result

    @listener
    def _around_backward(self, kind: _torch.BackwardKind, call: Call, args: Any, kwargs: Any) -> Any:
        if self._in_backward or self._busy:  # a checkpoint's backward runs one of its own
            return call(*args, **kwargs)
        if self._loop_is_compiled and not _torch.compiles_next_call():
            self._lifted_clips.close()
        roots = [root for root in args[0] if isinstance(root, Tensor)]
        deep = self._deep
        backward = self._safely(self._events.begin_backward, roots, deep and deep.flow) if kind.accumulates else None
        self._in_backward = True
        try:
            result = call(*args, **kwargs)
        finally:
            self._in_backward = False
        if backward is not None:
            self._safely(self._events.end_backward, backward)
            if deep is not None:
                self._safely(deep.count_backward)
            self._after_event()
        return result

    # Steps

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        """A closure makes the gradients within the step, so the optimizer gets one that tells us of them."""
        if self._busy or len(_torch.running_steps()) > 1:  # a subclass's or a wrapper's step calls another
            return None
        self._has_stepped, self._update = True, None
        self._stepper = self._safely(self._events.take_turn, optimizer)
        self._after_event()
        if self._stepper is None:
            return None
        if callable(kwargs.get("closure")):
            return args, kwargs | {"closure": self._telling(optimizer, kwargs["closure"])}
        if len(args) > 1 and callable(args[1]):
            return (args[0], self._telling(optimizer, args[1]), *args[2:]), kwargs
        self._begin_update(optimizer)
        return None

    def _telling(self, optimizer: Optimizer, closure: Call) -> Call:
        @listener
        def telling_closure(*args: Any, **kwargs: Any) -> Any:
            if self._update is not None:
                self._safely(self._events.before_further_closure, self._update)
            result = closure(*args, **kwargs)
            if self._update is None:
                self._begin_update(optimizer)
            return result

        return telling_closure

    @listener
    def _begin_update(self, optimizer: Optimizer, skipped: bool = False) -> None:
        self._update = self._safely(self._events.begin_update, optimizer, self._stepper, self._scaler, skipped)
        self._in_deep_look(DeepLook.rest)
        self._after_event()

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if not self._busy and len(_torch.running_steps()) <= 1:
            self._end_update()

    @listener
    def _end_update(self) -> None:
        update, self._update = self._update, None
        self._in_deep_look(DeepLook.wake)
        if update is not None:
            self._safely(self._events.end_update, update)
            self._after_event()

    @listener
    def _around_scaler_step(self, scaler: GradScaler, call: Call, args: Any, kwargs: Any) -> Any:
        optimizer = self._safely(_optimizer_of, scaler, args, kwargs)
        if optimizer is None:
            return call(*args, **kwargs)
        if self._events.looking:
            self._safely(self._events.before_unscale, scaler, optimizer)
        self._scaler, self._has_stepped = scaler, False
        try:
            result = call(*args, **kwargs)
            if not self._has_stepped:  # a step that the scaler skips fires no hook
                self._stepper = self._safely(self._events.take_turn, optimizer)
                if self._stepper is not None:
                    self._begin_update(optimizer, skipped=True)
                    self._end_update()
        finally:
            self._scaler = None
        return result

    # The calls that only need noting

    @listener
    def _around_unscale(self, scaler: GradScaler, call: Call, args: Any, kwargs: Any) -> Any:
        optimizer = self._safely(_optimizer_of, scaler, args, kwargs) if self._events.looking else None
        if optimizer is not None and self._scaler is None:
            self._safely(self._events.before_unscale, scaler, optimizer)
        result = call(*args, **kwargs)
        if optimizer is not None:
            self._safely(self._events.after_unscale, optimizer)
        return result

    @listener
    def _around_scale(self, scaler: GradScaler, call: Call, args: Any, kwargs: Any) -> Any:
        scaled = call(*args, **kwargs)
        self._safely(self._events.note_scaled, scaler, _argument(0, "outputs", args, kwargs), scaled)
        return scaled

    @listener
    def _around_clip(self, _: None, call: Call, args: Any, kwargs: Any) -> Any:
        given = _argument(0, "parameters", args, kwargs)
        if not self._events.looking or self._busy or given is None:
            return call(*args, **kwargs)
        tensors = [given] if isinstance(given, Tensor) else list(given)  # a generator can be read only once
        self._safely(self._events.before_clip, tensors, _limit_of_clip(args, kwargs))
        self._in_deep_look(DeepLook.rest)
        result = call(tensors, *args[1:], **{key: value for key, value in kwargs.items() if key != "parameters"})
        self._in_deep_look(DeepLook.wake)
        return result

    @listener
    def _around_clearing(self, _: Any, call: Call, args: Any, kwargs: Any) -> Any:
        if self._events.looking:
            self._safely(self._events.note_clearing)
        return call(*args, **kwargs)

    @listener
    def _around_new_optimizer(self, optimizer: Optimizer, call: Call, args: Any, kwargs: Any) -> Any:
        result = call(*args, **kwargs)
        self._safely(self._events.note_optimizer, optimizer)
        return result

    @listener
    def _around_scheduler(self, scheduler: Any, call: Call, args: Any, kwargs: Any) -> Any:
        result = call(*args, **kwargs)
        self._safely(self._events.after_scheduler, scheduler)
        return result

    @listener
    def _around_seeding(self, _: None, call: Call, args: Any, kwargs: Any) -> Any:
        self._safely(self._events.on_seed)
        return call(*args, **kwargs)


@listener
def _argument(index: int, name: str, args: Any, kwargs: Any) -> Any:
    return args[index] if index < len(args) else kwargs.get(name)


@listener
def _limit_of_clip(args: Any, kwargs: Any) -> Any:
    return args[1] if len(args) > 1 else kwargs.get("clip_value", kwargs.get("max_norm"))


def _optimizer_of(scaler: GradScaler, args: Any, kwargs: Any) -> Optimizer | None:
    """The optimizer that a scaler was given, without a framework's wrapper. None if the scaler is switched off."""
    given = _argument(0, "optimizer", args, kwargs)
    return arguments.optimizers(given)[0] if scaler.is_enabled() and isinstance(given, Optimizer) else None


@listener
def _without_module_tap(call: Call) -> Call:
    """The compiler must always find torch's own `Module.__call__`, or it compiles again."""

    @listener
    def lifted(*args: Any, **kwargs: Any) -> Any:
        with taps.MODULES.lifted():
            return call(*args, **kwargs)

    return lifted
