"""Optimizers and gradient scalers: when one is made, and when it steps."""

import functools
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from gradproof._torch.interception import Around, Interception, intercepts, patched, probe_tensor


class StepHooks(NamedTuple):
    """What to call with `(optimizer, args, kwargs)` before and after the step of any optimizer."""

    before: Callable[..., Any]
    after: Callable[..., Any]


@contextmanager
def _install_steps(hooks: StepHooks) -> Iterator[None]:
    with register_optimizer_step_pre_hook(hooks.before), register_optimizer_step_post_hook(hooks.after):
        yield


def running_steps() -> list[FrameType]:
    """The frames of torch's wrappers around `Optimizer.step`, innermost first.

    A step that raises fires no hook at its end. Only its frame, which has left the stack, tells that it is over.
    """
    home, frames = sys.modules[Optimizer.__module__].__file__, []
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code.co_filename == home:
            frames.append(frame)
        frame = frame.f_back
    return frames


def _around_method(owner: type, name: str, around: Around) -> AbstractContextManager[None]:
    original = getattr(owner, name)

    @functools.wraps(original)
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return around(self, functools.partial(original, self), args, kwargs)

    return patched(owner, name, method)


class _Idle(Optimizer):
    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Torch's own imports the compiler, which takes seconds."""

    def step(self, closure: Any = None) -> Any:
        """Torch wraps this in its hooks."""


def _probe_steps(install: Callable[[StepHooks], AbstractContextManager[Any]]) -> bool:
    optimizer, seen = _Idle([probe_tensor()], {}), []
    hooks = StepHooks(lambda *_: seen.append("before"), lambda *_: seen.append("after"))
    with _without_other_step_hooks(), install(hooks):
        optimizer.step()
    return seen == ["before", "after"]


@contextmanager
def _without_other_step_hooks() -> Iterator[None]:
    """The user's own global hooks, such as a profiler's count of steps, must not hear of a probe."""
    home = sys.modules[Optimizer.__module__]
    with (
        patched(home, "_global_optimizer_pre_hooks", OrderedDict()),
        patched(home, "_global_optimizer_post_hooks", OrderedDict()),
    ):
        yield


def _probe_scaler(install: Callable[[Around], AbstractContextManager[Any]]) -> bool:
    scaler: Any = GradScaler("cpu")
    return intercepts(install, lambda: scaler.step(None))


def _probe_new(install: Callable[[Around], AbstractContextManager[Any]]) -> bool:
    return intercepts(install, lambda: torch.optim.SGD([probe_tensor()]))


OPTIMIZER_STEPS: Interception[StepHooks] = Interception("the steps of optimizers", _install_steps, _probe_steps)

# A step that the scaler skips fires no hook of the optimizer's.
SCALER_STEPS: Interception[Around] = Interception(
    "the steps of a gradient scaler", functools.partial(_around_method, GradScaler, "step"), _probe_scaler
)

# An optimizer's first hook fires after the first forward, which is too late to learn which model it trains.
NEW_OPTIMIZERS: Interception[Around] = Interception(
    "optimizers being made", functools.partial(_around_method, Optimizer, "__init__"), _probe_new
)
