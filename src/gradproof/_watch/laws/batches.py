"""The batches of a run do not come again in the same order."""

import functools
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from gradproof._numerics.tolerances import training as rules
from gradproof._report import Kind
from gradproof._run.frames import Line
from gradproof._watch.events import Forward
from gradproof._watch.findings import Problem
from gradproof._watch.law import Law
from gradproof._watch.registry import Model

_REMEMBERED = 64
"""Of the first batches, with which a later epoch begins again, and as many of the latest."""


@dataclass
class _Order:
    """The first batch of each step of one model.

    Attributes:
        last_seen: The turn at which each remembered digest last came.
        period: How many turns ago the latest batch last came, and `run` for how many batches that has been so.
    """

    turns: int = 0
    last_seen: dict[float, int] = field(default_factory=dict)
    period: int = 0
    run: int = 0
    began: int = 0


class BatchesMoveOn(Law):
    """It compares digests of the model's inputs, so it does not matter where they come from."""

    title = "batches do not repeat in order"
    only_in_looks = False
    untested = "Too few batches were seen."

    def start(self) -> None:
        self._orders: WeakKeyDictionary[Model, _Order] = WeakKeyDictionary()
        self._has_batch = False

    def after_forward(self, forward: Forward) -> None:
        if forward.digest is not None and not self._has_batch:
            self._has_batch = True
            order = self._orders.setdefault(forward.site.model, _Order())
            self.run.readings.later(forward.digest, functools.partial(self._add, order, self.clock.step, forward.line))

    def end_step(self) -> None:
        self._has_batch = False

    def _add(self, order: _Order, step: int, line: Line | None, digest: float) -> None:
        self.tested = self.tested or order.turns >= rules.REPEATED_BATCHES
        period = order.turns - order.last_seen.get(digest, order.turns)
        if period and period == order.period:
            order.run += 1
        else:
            order.period, order.run, order.began = period, 1, step
        order.last_seen[digest] = order.turns
        order.turns += 1
        if len(order.last_seen) > 2 * _REMEMBERED:
            del order.last_seen[list(order.last_seen)[_REMEMBERED]]
        if period and order.run == rules.REPEATED_BATCHES:
            problem = Problem(
                kind=Kind.REPEATED_BATCHES,
                message=_message(period),
                line=line,
                phase="input",
                certain=False,
                step=order.began,
                evidence={"period": period},
            )
            self.tell(problem)


def _message(period: int) -> str:
    if period == 1:
        return (
            "Every step gets the same batch. Unless that is meant, make the loader's iterator once, outside the loop, "
            "and check that nothing seeds the sampling anew."
        )
    return (
        f"The same batches come in the same order every {period} steps. Shuffle anew for each epoch: shuffle=True, "
        "sampler.set_epoch(epoch), and no fixed seed within the loop."
    )
