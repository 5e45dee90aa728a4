"""A step uses the gradients that were delivered since the last one: all of them, and no others."""

from weakref import WeakSet

from gradproof._numerics.tolerances import training as rules
from gradproof._report import Kind
from gradproof._watch import samples
from gradproof._watch.events import Update
from gradproof._watch.findings import Message, Problem
from gradproof._watch.law import Law, Streaks
from gradproof._watch.ledger import Account, Delivery
from gradproof._watch.registry import Stepper, Weight


class GradientsAreCleared(Law):
    """No gradient is applied twice, and none that was meant for another optimizer."""

    title = "gradients are cleared between steps"

    def start(self) -> None:
        # Not in a row, since a loop that clears every other step is as wrong as one that never does.
        self._streaks_by_cause = self.streaks(within=2 * rules.IN_A_ROW)
        self._waiting: WeakSet[Stepper] = WeakSet()

    def before_update(self, update: Update) -> None:
        accounts = {move.weight: self.run.ledger[move.weight] for move in update.moves}
        accounts = {weight: account for weight, account in accounts.items() if account.known and not account.is_empty}
        if not accounts or update.stepper in self._waiting:
            return
        self.tested = self.tested or update.stepper.updates > 0
        old = {weight: account for weight, account in accounts.items() if _is_old(weight, account)}
        twice = [w for w, account in old.items() if account.used_by is not update.stepper and not account.fresh]
        foreign = [weight for weight, account in accounts.items() if _holds_anothers(account, update.stepper)]
        for weights, tell in ((twice, self._twice), ([] if twice else list(old), self._old), (foreign, self._foreign)):
            began = self._streaks_by_cause.count((update.stepper, tell), bool(weights))
            if began is not None:
                tell(update, weights, began)

    def after_update(self, update: Update) -> None:
        """Some optimizers accumulate by themselves, and only every few of their steps is a real one."""
        if update.moves and not update.skipped and all(samples.are_equal(m.before, m.after) for m in update.moves):
            self._waiting.add(update.stepper)
        else:
            self._waiting.discard(update.stepper)

    def _old(self, update: Update, weights: list[Weight], began: int) -> None:
        is_all = len(weights) >= sum(not self.run.ledger[move.weight].is_empty for move in update.moves)

        def message(names: str) -> str:
            return (
                f"The gradients{'' if is_all else f' of {names}'} still hold what the last step has used, so each step "
                "applies the earlier ones again. Call this optimizer's zero_grad() once after each of its steps."
            )

        self._tell(Kind.UNCLEARED_GRADIENT, message, update, weights, began)

    def _twice(self, update: Update, weights: list[Weight], began: int) -> None:
        def message(names: str) -> str:
            return f"Two optimizers hold {names}, and both step on the same gradient. Give each weight to only one."

        self._tell(Kind.STEPPED_TWICE, message, update, weights, began)

    def _foreign(self, update: Update, weights: list[Weight], began: int) -> None:
        line = self.run.ledger[weights[0]].fresh[0].line

        def message(names: str) -> str:
            return (
                f"The gradients of {names} also hold what the backward at {line} left there, which was for another "
                "optimizer. Call this optimizer's zero_grad() just before its own backward."
            )

        self._tell(Kind.UNCLEARED_GRADIENT, message, update, weights, began)

    def _tell(self, kind: Kind, message: Message, update: Update, weights: list[Weight], began: int) -> None:
        self.tell(Problem(kind=kind, message=message, line=update.line, phase="update", weights=weights, step=began))


def _is_old(weight: Weight, account: Account) -> bool:
    """That of a replaced weight is never cleared by its model, and is the matter of `WeightsAreStepped`."""
    return account.used_by is not None and not weight.replaced and (bool(account.fresh) or account.is_distinctive)


def _holds_anothers(account: Account, stepper: Stepper) -> bool:
    """As a critic holds the generator's gradient. A trunk that two tasks share has no backward of its own."""
    if len(account.fresh) < 2 or account.used_by is not None:
        return False
    first, last = account.fresh[0], account.fresh[-1]
    is_anothers = bool(first.used_by) and stepper not in first.used_by and first.position != last.position
    return is_anothers and any(each.weights <= stepper.weights.keys() for each in account.fresh)


class GradientsAreUsed(Law):
    """No backward is cleared before anything has used it."""

    title = "no gradient is cleared before its step"

    def start(self) -> None:
        self._certain = self.streaks()
        self._likely = Streaks(self.clock)

    def before_update(self, update: Update) -> None:
        accounts = {move.weight: self.run.ledger[move.weight] for move in update.moves}
        lost, kept = _lost_and_kept(list(accounts.values()))
        if not lost and not kept:
            return
        self.tested = True
        wasted = [delivery for delivery in lost if self._is_wasted(delivery, kept)]
        gets_nothing = all(account.is_empty for account in accounts.values())
        certain = wasted if gets_nothing else _micro_batches(wasted, kept)
        for streaks, deliveries in ((self._certain, certain), (self._likely, wasted)):
            began = streaks.count(update.stepper, bool(deliveries))
            if began is not None and not any(finding.evidence["certain"] for finding in self.told[-1:]):
                weights = [weight for weight, account in accounts.items() if deliveries[0] in account.lost]
                self._tell(update, weights, deliveries, len(kept), streaks is self._certain, began)

    def _is_wasted(self, delivery: Delivery, kept: list[Delivery]) -> bool:
        """It is not if it served another optimizer, an attack on the inputs, or a second pass over the same batch."""
        if delivery.used_by or (kept and delivery.has_other_leaves):
            return False
        if delivery.batch is not None and any(delivery.batch == other.batch for other in kept):
            return False
        holders = (self.run.ledger[weight] for weight in delivery.weights if weight.stepped or not self.clock.step)
        return not any(delivery in account.fresh and not account.is_empty for account in holders)

    def _tell(
        self, update: Update, weights: list[Weight], wasted: list[Delivery], kept: int, certain: bool, began: int
    ) -> None:
        if not kept:
            message = (
                "The gradients are cleared between the backward and the step, so the step gets none. Call zero_grad() "
                "before the backward, or after the step."
            )
        else:
            message = (
                f"The step uses only {kept} of {kept + len(wasted)} backward passes: the gradients from "
                f"{wasted[0].line} are cleared before any optimizer has used them. Call zero_grad() once for each "
                "step, and not for each micro-batch."
            )
        line = self.run.ledger[weights[0]].cleared_at or update.line
        self.tell(
            Problem(
                kind=Kind.LOST_GRADIENT,
                message=message,
                line=line,
                phase="backward",
                certain=certain,
                weights=weights,
                step=began,
            )
        )


def _lost_and_kept(accounts: list[Account]) -> tuple[list[Delivery], list[Delivery]]:
    """The backward passes since the last step whose gradients were cleared, and those whose gradients are there."""
    lost = [delivery for account in accounts for delivery in account.lost]
    kept = [delivery for account in accounts if not account.is_empty for delivery in account.fresh]
    return list(dict.fromkeys(lost)), list(dict.fromkeys(kept))


def _micro_batches(wasted: list[Delivery], kept: list[Delivery]) -> list[Delivery]:
    """Those that are rounds of the same loop as a kept one. A backward elsewhere may have been a measurement."""
    return [each for each in wasted if any(each.position == other.position for other in kept)]
