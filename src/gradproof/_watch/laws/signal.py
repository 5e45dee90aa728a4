"""The loss counts some labels, and its gradients are not all zero."""

from collections import Counter
from weakref import WeakSet

from gradproof._numerics.tolerances import training as rules
from gradproof._report import Kind
from gradproof._run.frames import Line
from gradproof._watch import samples
from gradproof._watch.events import Backward, Update
from gradproof._watch.findings import Problem
from gradproof._watch.law import Law, Streaks
from gradproof._watch.registry import Weight

_NO_LABELS = (
    "No label is left in the loss: all are ignored or masked, so the step learns nothing. Check the truncation, the "
    "masking of the prompt, and ignore_index."
)


class LossGivesSignal(Law):
    """A gradient that has once been more than zero is left alone: a hinge loss that is satisfied gives none."""

    title = "the loss has labels, and gradients that are not zero"

    def start(self) -> None:
        self._no_labels = self.streaks(within=2 * rules.IN_A_ROW)
        self._all_zero = self.streaks()
        self._some_zero = Streaks(self.clock, rules.STUCK_STEPS)
        self._alive: WeakSet[Weight] = WeakSet()
        self._has_learned = False
        self._backwards: Counter[str] = Counter()
        self._flat: dict[int, str] = {}
        self._line: Line | None = None

    def before_backward(self, backward: Backward) -> None:
        if backward.graph is None:
            return
        counts = samples.read(
            [count.reshape(()) for count in map(samples.plain, backward.graph.label_counts()) if count is not None]
        )
        has_no_labels = bool(counts) and not any(counts)
        self._backwards.update(all=1, empty=has_no_labels, zero=backward.value == 0, nan=backward.is_non_finite)
        self._line = backward.line
        if self.clock.step and not self._alive.issuperset(backward.leaves):
            self._flat |= backward.graph.behind_flat_operators()

    def before_update(self, update: Update) -> None:
        seen, self._backwards = self._backwards, Counter()
        moves = [move for move in update.moves if move.has_gradient and self.run.ledger[move.weight].fresh]
        is_all_zero = not any(move.gradient_norm for move in moves)
        if seen["all"]:
            self._judge_labels(seen, is_all_zero)
        self._alive.update(move.weight for move in moves if move.gradient_norm)
        self._has_learned = self._has_learned or not is_all_zero
        if moves and not seen["empty"]:
            self.tested = True
            dead = [move.weight for move in moves if move.weight not in self._alive and update.rates[move.group] != 0]
            self._judge_zeros(update, dead, is_all_zero, loss_is_zero=seen["zero"] == seen["all"])
        self._flat = {}

    def _judge_labels(self, seen: Counter[str], is_all_zero: bool) -> None:
        is_empty = seen["empty"] == seen["all"]
        began = self._no_labels.count(None, is_empty and (is_all_zero or bool(seen["nan"])))
        if began is not None:
            self._tell(Kind.NO_LABELS, _NO_LABELS, began)
        elif seen["empty"] and seen["nan"] and self._has_learned and not self.told:
            message = "A batch has no label left, so its mean loss is NaN. Drop such samples, or skip the batch."
            self._tell(Kind.NO_LABELS, message, self.clock.step, certain=False)

    def _judge_zeros(self, update: Update, dead: list[Weight], is_all_zero: bool, loss_is_zero: bool) -> None:
        is_hopeless = is_all_zero and loss_is_zero and not self._has_learned
        if (began := self._all_zero.count(update.stepper, is_hopeless)) is not None:
            self._tell(Kind.NO_LABELS, f"The loss is exactly 0 from the start. {_NO_LABELS}", began)
        began = self._some_zero.count(update.stepper, bool(dead) and not is_hopeless)
        if began is None:
            return
        flat = [weight for weight in dead if id(weight.tensor) in self._flat]
        # The bias of a critic, or one before a norm, rightly has no effect.
        matrices = [weight for weight in dead if weight.tensor.ndim > 1]
        if not flat and not matrices:
            return
        if flat:
            cause = f"Every path to the loss goes through {self._flat[id(flat[0].tensor)]}(), whose derivative is zero."
            advice = "Pass the gradient around it, as in x + (f(x) - x).detach()."
        else:
            cause, advice = "They may be multiplied by zero, or lie behind dead units.", "Check their initialisation."
        self.tell(
            Problem(
                kind=Kind.CUT_GRADIENT,
                message=lambda names: f"The gradient of {names} is exactly zero in every step. {cause} {advice}",
                line=self._line,
                phase="backward",
                certain=bool(flat) or not self._has_learned,
                weights=flat or matrices,
                step=began,
            )
        )

    def _tell(self, kind: Kind, message: str, step: int, certain: bool = True) -> None:
        self.tell(Problem(kind=kind, message=message, line=self._line, phase="input", certain=certain, step=step))
