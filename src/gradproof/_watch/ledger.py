"""For each weight, where the gradient in its `.grad` came from, and what has happened to it since.

The ledger compares samples, so it does not matter how a gradient was cleared or scaled. It is kept only during looks.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum
from weakref import WeakKeyDictionary

import numpy as np

from gradproof._numerics import measures
from gradproof._numerics.tolerances import training as rules
from gradproof._run.frames import Line
from gradproof._watch import samples
from gradproof._watch.events import Backward, Position
from gradproof._watch.registry import Registry, Stepper, Weight
from gradproof._watch.samples import Sample

_MOST_DELIVERIES = 64


class Change(Enum):
    """What became of a gradient outside any backward."""

    NONE = "none"
    CLEARED = "cleared"
    SCALED = "scaled"
    REWRITTEN = "rewritten"


@dataclass(eq=False)
class Delivery:
    """What is remembered of one backward.

    Attributes:
        batch: A digest of the inputs of its forwards.
        used_by: The optimizers that have stepped on a part of what it delivered.
    """

    line: Line | None
    position: Position | None
    weights: set[Weight]
    has_other_leaves: bool
    is_scaled: bool
    batch: float | None
    used_by: set[Stepper] = field(default_factory=set)


@dataclass(eq=False)
class Account:
    """One weight's gradient, since an optimizer last used it.

    Attributes:
        known: Its whole past is known. That is so once it has been seen empty or used.
        fresh: The backwards that it holds and that no optimizer has used.
        lost: Those that were cleared before any optimizer used them, and `cleared_at` the line, if that is known.
        used_by: The optimizer that has already stepped on a part of what it holds.
        change: What happened to it since the last backward.
        carries_scale: A gradient scaler's factor is still in it.
        shrunk_late: It was clipped after its step, and with `shrunk_in_vain` then cleared.
    """

    sample: Sample | None = None
    known: bool = False
    fresh: list[Delivery] = field(default_factory=list)
    lost: list[Delivery] = field(default_factory=list)
    cleared_at: Line | None = None
    used_by: Stepper | None = None
    change: Change = Change.NONE
    carries_scale: bool = False
    shrunk_late: bool = False
    shrunk_in_vain: bool = False

    @property
    def is_empty(self) -> bool:
        """Whether the sample holds nothing that could be lost or left over."""
        return self.sample is None or not self.sample.any()

    @property
    def is_distinctive(self) -> bool:
        """Whether the sample can be recognised. One number is a multiple of any other, and may come twice."""
        if self.sample is None:
            return False
        sizes = np.abs(self.sample[self.sample != 0])
        return bool((sizes != sizes[:1]).any())


class Ledger:
    """The accounts of all weights."""

    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._accounts: WeakKeyDictionary[Weight, Account] = WeakKeyDictionary()
        self._last_clearing: Line | None = None

    def __getitem__(self, weight: Weight) -> Account:
        account = self._accounts.get(weight)
        if account is None:
            account = self._accounts[weight] = Account()
        return account

    def forget(self) -> None:
        """The looks have ended, so anything may happen unseen."""
        self._accounts.clear()

    def note_clearing(self, line: Line | None) -> None:
        """A `zero_grad` is about to run. It only lends its line: the samples tell what it cleared."""
        self.reconcile(weight for weight, account in self._accounts.items() if account.sample is not None)
        self._last_clearing = line

    def reconcile(self, weights: Iterable[Weight] | None = None) -> None:
        """Find out what has happened to some gradients, or all, since they were last seen."""
        for weight, now in self._sample(weights):
            account = self[weight]
            if account.known and samples.are_equal(account.sample, now):
                continue
            if now is None or not now.any():
                self._clear(account)
            elif not samples.are_equal(account.sample, now):
                self._alter(account, now, measures.eps(weight.tensor.dtype))
            account.sample = now

    def _clear(self, account: Account) -> None:
        if account.fresh and not account.is_empty:
            account.lost = account.lost[-_MOST_DELIVERIES:] + account.fresh
            account.cleared_at = self._last_clearing
        account.shrunk_in_vain = account.shrunk_in_vain or (account.shrunk_late and not account.fresh)
        account.fresh, account.used_by, account.known = [], None, True
        account.change, account.carries_scale = Change.NONE, False

    def _alter(self, account: Account, now: Sample, eps: float) -> None:
        if account.used_by is not None and not account.fresh and account.sample is not None:
            account.shrunk_late = account.is_distinctive and _is_shrunk(now, account.sample)
        if account.sample is not None and _is_multiple(now, account.sample, eps):
            account.change = Change.SCALED if account.change is Change.NONE else account.change
            # To scale a gradient that has been used, and then add to it, is momentum by hand.
            account.used_by = account.used_by if account.fresh and account.is_distinctive else None
        else:  # the user's own code has put it together, from whatever it chose
            account.change, account.used_by, account.lost = Change.REWRITTEN, None, []

    def deliver(self, backward: Backward, batch: float | None) -> Delivery:
        """Enter a backward that has just run."""
        delivery = Delivery(
            backward.line, backward.position, set(), backward.has_other_leaves, backward.scaler is not None, batch
        )
        for weight, now in self._sample(None):
            account = self[weight]
            if now is not None and (weight in backward.leaves or not samples.are_equal(account.sample, now)):
                delivery.weights.add(weight)
                account.fresh = [*account.fresh[-_MOST_DELIVERIES:], delivery]
                account.change, account.carries_scale = Change.NONE, delivery.is_scaled
            account.sample = now
        return delivery

    def unscale(self, weights: Iterable[Weight]) -> None:
        """A gradient scaler has just taken its factor out."""
        for weight, now in self._sample(weights):
            self[weight].sample, self[weight].carries_scale = now, False

    def use(self, stepper: Stepper) -> None:
        """An optimizer has stepped on these gradients, and may have changed them itself."""
        for weight, now in self._sample(stepper.weights):
            for delivery in self[weight].fresh:
                delivery.used_by.add(stepper)
            account = self._accounts[weight] = Account(now, known=True)
            account.used_by = None if account.is_empty else stepper

    def _sample(self, weights: Iterable[Weight] | None) -> list[tuple[Weight, Sample | None]]:
        chosen = [w for w in (self._registry.weights if weights is None else weights) if w.tensor.is_leaf]
        return list(zip(chosen, samples.take([weight.tensor.grad for weight in chosen]), strict=True))


def _is_shrunk(now: Sample, before: Sample) -> bool:
    """As any clip leaves it: each element has its sign, and is no larger."""
    return bool((np.sign(now) == np.sign(before)).all() and (np.abs(now) <= np.abs(before)).all())


def _is_multiple(now: Sample, before: Sample, eps: float) -> bool:
    with np.errstate(all="ignore"):
        factor = (now @ before) / (before @ before)
        if not math.isfinite(factor):
            return False
        return samples.rms(now - factor * before) <= rules.same_direction(eps) * samples.rms(now)
