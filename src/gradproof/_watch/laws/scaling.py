"""A gradient scaler's factor goes into every gradient of a step, and comes out again before the update."""

from gradproof._report import Kind
from gradproof._watch.events import Backward, Update
from gradproof._watch.findings import Problem
from gradproof._watch.law import Law
from gradproof._watch.ledger import Account, Change


class ScalesCancel(Law):
    """Steps that the scaler skips are the matter of `ValuesStayFinite`."""

    title = "the loss scale is taken out once"
    untested = "No loss was scaled."

    def start(self) -> None:
        self._wrong = self.streaks()
        self._has_seen_scaling = False

    def before_backward(self, backward: Backward) -> None:
        self._has_seen_scaling = self._has_seen_scaling or backward.scaler is not None

    def before_update(self, update: Update) -> None:
        accounts = [account for move in update.moves if (account := self.run.ledger[move.weight]).fresh]
        accounts = [account for account in accounts if not account.is_empty]
        if not self._has_seen_scaling or not accounts or update.skipped:
            return
        self.tested = True
        message = _mistake(accounts, update)
        began = self._wrong.count(update.stepper, message is not None)
        if began is not None and message is not None:
            self.tell(Problem(kind=Kind.WRONG_SCALE, message=message, line=update.line, phase="update", step=began))


def _mistake(accounts: list[Account], update: Update) -> str | None:
    unscales_itself = getattr(update.optimizer, "grad_scale", None) is not None  # as a fused optimizer does
    if not unscales_itself and any(account.carries_scale and account.change is Change.NONE for account in accounts):
        if update.scaler is None:
            return "The optimizer steps on gradients that still carry the loss scale. Call scaler.step(optimizer)."
        return (
            "A backward adds scaled gradients after scaler.unscale_(), and those are never unscaled. Unscale after "
            "the last micro-batch."
        )
    plain = next((each for account in accounts for each in account.fresh if not each.is_scaled), None)
    if plain is not None and update.scaler is not None:
        return (
            f"The loss at {plain.line} is not scaled, but its gradients are divided by the scale all the same. Write "
            "scaler.scale(loss).backward()."
        )
    return None
