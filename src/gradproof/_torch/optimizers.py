"""The calls of a training loop: optimizers, gradient scalers, clipping, schedulers and seeding."""

import functools
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.amp import GradScaler
from torch.nn.utils import clip_grad
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from gradproof._torch.interception import (
    Around,
    Interception,
    around_function,
    around_method,
    intercepts,
    patched,
    probe_tensor,
)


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


def _scaler_method(subject: str, name: str) -> Interception[Around]:
    def probe(install: Callable[[Around], AbstractContextManager[Any]]) -> bool:
        return intercepts(install, lambda: getattr(GradScaler("cpu"), name)(None))

    return Interception(subject, functools.partial(around_method, GradScaler, name), probe)


@contextmanager
def _install_clearings(around: Around) -> Iterator[None]:
    with around_method(Optimizer, "zero_grad", around), around_method(torch.nn.Module, "zero_grad", around):
        yield


def _probe_clearings(install: Callable[[Around], AbstractContextManager[Any]]) -> bool:
    owners: list[Any] = [_Idle([probe_tensor()], {}), torch.nn.Identity()]
    return all(intercepts(install, lambda owner=owner: owner.zero_grad()) for owner in owners)  # type: ignore[misc]


def _probe_schedulers(install: Callable[[Around], AbstractContextManager[Any]]) -> bool:
    unbuilt = object.__new__(torch.optim.lr_scheduler.LambdaLR)
    return intercepts(install, lambda: unbuilt.step())


@contextmanager
def _install_norm_clips(around: Around) -> Iterator[None]:
    """The second is the public name of the first, by which accelerate calls it."""
    with (
        around_function(clip_grad, "_clip_grads_with_norm_", around),
        around_function(torch.nn.utils, "clip_grads_with_norm_", around),
    ):
        yield


def _probe_new(install: Callable[[Around], AbstractContextManager[Any]]) -> bool:
    return intercepts(install, lambda: torch.optim.SGD([probe_tensor()]))


OPTIMIZER_STEPS: Interception[StepHooks] = Interception("the steps of optimizers", _install_steps, _probe_steps)

# A step that the scaler skips fires no hook of the optimizer's.
SCALER_STEPS = _scaler_method("the steps of a gradient scaler", "step")
SCALED_LOSSES = _scaler_method("losses being scaled", "scale")
UNSCALINGS = _scaler_method("gradients being unscaled", "unscale_")

# An optimizer's first hook fires after the first forward, which is too late to learn which model it trains.
NEW_OPTIMIZERS: Interception[Around] = Interception(
    "optimizers being made", functools.partial(around_method, Optimizer, "__init__"), _probe_new
)

CLEARINGS: Interception[Around] = Interception("calls of zero_grad()", _install_clearings, _probe_clearings)

# The patch is below `clip_grad_norm_`, so it sees that function's aliases. Its arguments begin with the weights and
# the limit, as those of `clip_grad_value_` do.
NORM_CLIPS: Interception[Around] = Interception(
    "calls of clip_grad_norm_()",
    _install_norm_clips,
    lambda install: intercepts(install, lambda: torch.nn.utils.clip_grad_norm_(probe_tensor(), 1.0)),
)

VALUE_CLIPS: Interception[Around] = Interception(
    "calls of clip_grad_value_()",
    functools.partial(around_function, torch.nn.utils, "clip_grad_value_"),
    lambda install: intercepts(install, lambda: torch.nn.utils.clip_grad_value_(probe_tensor(), 1.0)),
)

SCHEDULER_STEPS: Interception[Around] = Interception(
    "the steps of schedulers", functools.partial(around_method, LRScheduler, "step"), _probe_schedulers
)


def _probe_seedings(install: Callable[[Around], AbstractContextManager[Any]]) -> bool:
    """To call `manual_seed` would seed every device, so this reads its code instead."""
    seeding = getattr(torch.random, "_manual_seed_impl", torch.random.manual_seed)
    return "manual_seed_all" in seeding.__code__.co_names and intercepts(install, lambda: torch.cuda.manual_seed_all(0))


# `torch.manual_seed` calls this under any alias, with or without a GPU, just before it seeds the CPU's generator.
SEEDINGS: Interception[Around] = Interception(
    "calls of manual_seed()", functools.partial(around_function, torch.cuda, "manual_seed_all"), _probe_seedings
)
