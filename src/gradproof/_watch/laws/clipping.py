"""Gradients are clipped once: after the last backward and the unscaling, and before the step."""

import math
from dataclasses import dataclass
from weakref import WeakKeyDictionary, WeakSet

from torch.amp import GradScaler

from gradproof._numerics.tolerances import training as rules
from gradproof._report import Kind
from gradproof._run import frames
from gradproof._run.frames import Line
from gradproof._watch import samples
from gradproof._watch.events import Backward, Clip, Update
from gradproof._watch.findings import Problem
from gradproof._watch.law import Law, Streaks
from gradproof._watch.ledger import Change
from gradproof._watch.registry import Stepper, Weight


@dataclass
class _Clipped:
    """The last clip of a weight since its last step.

    Attributes:
        effective: The weights that had a new gradient when it ran.
        overtaken: A backward has added to this weight's gradient since.
    """

    clip: Clip
    effective: set[Weight]
    overtaken: bool = False


class ClipsAreInOrder(Law):
    """Calls of torch's functions are seen as such. Clipping by hand shows as a factor in the ledger."""

    title = "clipping comes between the last backward and the step"
    only_in_looks = False
    untested = "No gradient was clipped."

    def start(self) -> None:
        self._order = self.streaks()
        # A clip changes the gradients only in the steps in which they are large.
        self._bites = Streaks(self.clock, within=3 * rules.IN_A_ROW)
        self._clipped: WeakKeyDictionary[Weight, _Clipped] = WeakKeyDictionary()
        self._changed_midway: WeakSet[Weight] = WeakSet()

    def before_clip(self, clip: Clip) -> None:
        self.tested = True
        accounts = {weight: self.run.ledger[weight] for weight in clip.weights}
        effective = {w for w, account in accounts.items() if account.fresh or account.change is Change.REWRITTEN}
        for weight in clip.weights:
            self._clipped[weight] = _Clipped(clip, effective)
        is_held = any(not stepper.weights.keys().isdisjoint(accounts) for stepper in self.run.registry.steppers)
        is_frozen = bool(accounts) and not any(weight.tensor.requires_grad for weight in accounts)
        began = self._order.count(clip.line, self.run.has_stepped and not (effective or is_held or is_frozen))
        if began is not None:
            given = (
                "weights that no optimizer trains" if accounts else "no weights, as from a generator that is used up"
            )
            self._tell(
                f"The clip is given {given}, so it does nothing. Pass model.parameters().", None, clip.line, began
            )

    def before_backward(self, backward: Backward) -> None:
        for weight in backward.leaves:
            account = self.run.ledger[weight]
            was_cut_down = account.change is Change.SCALED or (
                account.change is not Change.NONE and weight in self._clipped
            )
            if account.fresh and was_cut_down:
                self._changed_midway.add(weight)
            elif not account.fresh:
                self._changed_midway.discard(weight)

    def after_backward(self, backward: Backward) -> None:
        for weight in backward.delivered:
            if weight in self._clipped:
                self._clipped[weight].overtaken = True

    def before_unscale(self, stepper: Stepper, scaler: GradScaler) -> None:
        accounts = {weight: self.run.ledger[weight] for weight in stepper.weights}
        changed = [w for w, account in accounts.items() if account.carries_scale and account.change is not Change.NONE]
        if not changed:
            return
        clip = next((self._clipped[weight].clip for weight in changed if weight in self._clipped), None)
        # To divide by a count is fine in any order. A clip by hand differs in that it leaves the same norm each time.
        limit = clip.limit if clip else math.hypot(*samples.norms([weight.tensor.grad for weight in stepper.weights]))
        scale = scaler.get_scale()
        key = (stepper, f"{limit:.{rules.SAME_NORM_DIGITS}g}")
        began = self._bites.count(key, limit < rules.TINY_CLIP * scale) if clip or self.clock.step < 64 else None
        if began is not None:
            message = (
                f"The gradients are clipped to {limit:.3g} while they still carry the loss scale of {scale:g}, so they "
                f"end at {limit / scale:.1e}. Call scaler.unscale_(optimizer) before the clip."
            )
            self._tell(message, stepper, clip.line if clip else frames.own_line(), began)

    def before_update(self, update: Update) -> None:
        fresh = [move.weight for move in update.moves if self.run.ledger[move.weight].fresh]
        # A clip that also covered the gradients of another optimizer was made for that one.
        clips = [each for weight in fresh if (each := self._clipped.get(weight)) is not None]
        clips = [each for each in clips if not each.overtaken or each.effective <= update.stepper.weights.keys()]
        if clips:
            self._judge_order(update, clips)
        elif fresh:
            self._judge_late_shrinking(update, fresh)
        if fresh:
            self._judge_midway(update, clips, any(weight in self._changed_midway for weight in fresh))
        for move in update.moves:
            self._clipped.pop(move.weight, None)
            self._changed_midway.discard(move.weight)

    def _judge_order(self, update: Update, clips: list[_Clipped]) -> None:
        began = self._order.count(update.stepper, all(each.overtaken for each in clips))
        if began is not None:
            message = (
                "The step uses gradients that were computed after the clip, so they are not clipped. Clip after the "
                "last backward and before the step."
            )
            self._tell(message, update.stepper, clips[0].clip.line, began)

    def _judge_late_shrinking(self, update: Update, fresh: list[Weight]) -> None:
        """A clip by hand, of gradients that have been used and are about to be cleared."""
        accounts = [self.run.ledger[weight] for weight in fresh]
        is_late = any(each.shrunk_in_vain for each in accounts) and all(each.change is Change.NONE for each in accounts)
        if (began := self._bites.count((update.stepper, "late"), is_late)) is not None:
            message = (
                "The gradients are clipped after the step has used them, and are then cleared, so that has no effect. "
                "Clip after the last backward and before the step."
            )
            self._tell(message, update.stepper, update.line, began)

    def _judge_midway(self, update: Update, clips: list[_Clipped], is_changed: bool) -> None:
        began = self._bites.count(update.stepper, is_changed)
        if began is not None:
            message = (
                f"The sum of the gradients is {'clipped' if clips else 'rescaled'} between two micro-batches, so the "
                "earlier ones count for less than the later. Do that once, just before the step."
            )
            self._tell(
                message, update.stepper, clips[0].clip.line if clips else update.line, began, certain=bool(clips)
            )

    def end_step(self) -> None:
        if not self.clock.looking:
            self._clipped.clear()

    def _tell(self, message: str, stepper: Stepper | None, line: Line | None, began: int, certain: bool = True) -> None:
        problem = Problem(
            kind=Kind.MISPLACED_CLIP,
            message=message,
            line=line,
            phase="update",
            certain=certain,
            weights=[] if stepper is None else stepper.trainable,
            step=began,
        )
        self.tell(problem)
