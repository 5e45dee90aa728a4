"""An optimizer that takes over a run in the middle has the state that the run had."""

import functools
from collections import deque
from typing import NamedTuple
from weakref import WeakKeyDictionary

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from gradproof._numerics.tolerances import training as rules
from gradproof._report import Kind
from gradproof._run.frames import Line
from gradproof._watch import samples
from gradproof._watch.events import Update
from gradproof._watch.findings import Problem
from gradproof._watch.law import Law
from gradproof._watch.registry import Stepper

_REMEMBERED_STEPS = 256
_FEWEST_STEPS = 3
"""A scheduler that is this far ahead of its optimizer has been restored, and not merely stepped too early."""

_ADVICE = "Save optimizer.state_dict() with the weights, and load it after the optimizer is built."


class _Left(NamedTuple):
    """Weights as an optimizer has left them after a step.

    Attributes:
        is_under_way: It had made enough steps for its state to matter.
        takeovers: The first few steps in which one optimizer after another took them over with no state.
    """

    kind: str
    digest: float
    is_under_way: bool
    takeovers: tuple[int, ...]


class StateSurvivesResume(Law):
    """A resume shows in a schedule that is under way, or in weights that an earlier optimizer of this run has left."""

    title = "optimizer state survives a resume"
    only_in_looks = False

    def start(self) -> None:
        self._began_empty: WeakKeyDictionary[Stepper, Line | None] = WeakKeyDictionary()
        self._left: deque[_Left] = deque(maxlen=_REMEMBERED_STEPS)
        self._takeovers: WeakKeyDictionary[Stepper, tuple[int, ...]] = WeakKeyDictionary()
        self._first_values: samples.Reading | None = None

    def before_update(self, update: Update) -> None:
        is_first = not update.stepper.updates or (update.stepper in self._began_empty and update.skipped)
        if is_first and not update.optimizer.state:
            self._began_empty[update.stepper] = update.stepper.made_at or update.line
            self._first_values = _digest(update.optimizer)
        self.tested = True

    def after_update(self, update: Update) -> None:
        if not update.optimizer.state:  # plain SGD has nothing to lose
            return
        kind = _kind(update.optimizer)
        if self._first_values is not None and update.stepper in self._began_empty:
            line, step = self._began_empty[update.stepper], self.clock.step
            self.run.readings.later(
                self._first_values, functools.partial(self._judge_takeover, kind, update.stepper, line, step)
            )
        self._first_values = None
        if (digest := _digest(update.optimizer)) is not None:
            is_under_way = update.stepper.updates >= _FEWEST_STEPS
            self.run.readings.later(digest, functools.partial(self._remember, kind, update.stepper, is_under_way))

    def _remember(self, kind: str, stepper: Stepper, is_under_way: bool, digest: float) -> None:
        self._left.append(_Left(kind, digest, is_under_way, self._takeovers.get(stepper, ())))

    def _judge_takeover(self, kind: str, stepper: Stepper, line: Line | None, step: int, digest: float) -> None:
        earlier = [each for each in self._left if (each.kind, each.digest) == (kind, digest)]
        if not earlier:
            return
        takeovers = self._takeovers[stepper] = (*earlier[0].takeovers, step)[: rules.IN_A_ROW]
        if any(each.is_under_way for each in earlier):
            message = (
                "A new optimizer takes over weights that an earlier one has trained, but not its state, such as Adam's "
                f"moments. {_ADVICE}"
            )
            self._tell(message, stepper, line, step)
        elif len(takeovers) == rules.IN_A_ROW:
            message = (
                "The optimizer is built again every step or two, and so loses its state, such as Adam's moments. "
                "Build it once, before the loop."
            )
            self._tell(message, stepper, line, takeovers[0])

    def after_scheduler(self, scheduler: LRScheduler, line: Line | None) -> None:
        for stepper, made_at in list(self._began_empty.items()):
            if stepper.optimizer() is not scheduler.optimizer or not stepper.updates:
                continue
            del self._began_empty[stepper]
            if scheduler.optimizer.state and scheduler.last_epoch >= stepper.updates + _FEWEST_STEPS:
                message = (
                    f"The schedule goes on from its step {scheduler.last_epoch - 1}, but the optimizer has started "
                    f"with no state. {_ADVICE}"
                )
                self._tell(message, stepper, made_at, max(self.clock.step - stepper.updates, 0))

    def _tell(self, message: str, stepper: Stepper, line: Line | None, step: int) -> None:
        problem = Problem(
            kind=Kind.LOST_OPTIMIZER_STATE,
            message=message,
            line=line,
            phase="update",
            certain=False,
            weights=[weight for weight in stepper.weights if weight.stepped],
            step=step,
        )
        self.tell(problem)


def _kind(optimizer: Optimizer) -> str:
    """An optimizer for another phase has another class, rate or number of weights."""
    trainable = sum(tensor.requires_grad for group in optimizer.param_groups for tensor in group["params"])
    rate = optimizer.defaults.get("lr")
    return f"{type(optimizer).__name__} {trainable} {rate if isinstance(rate, float) else ''}"


def _digest(optimizer: Optimizer) -> samples.Reading | None:
    """Of its last trainable weight, which stands for all."""
    tensors = (tensor for group in reversed(optimizer.param_groups) for tensor in reversed(group["params"]))
    last = next((tensor for tensor in tensors if tensor.requires_grad), None)
    return None if last is None else samples.digest([last], most=samples.SAMPLE_SIZE)
