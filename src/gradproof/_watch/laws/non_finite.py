"""Losses, gradients and weights stay finite, and a gradient scaler does not skip for ever."""

import math
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from gradproof import _torch
from gradproof._numerics.tolerances import training as rules
from gradproof._report import Kind, Phase
from gradproof._run.frames import Line
from gradproof._watch import births, samples
from gradproof._watch.births import Birth, NodeWatch
from gradproof._watch.events import Backward, Forward, Update
from gradproof._watch.findings import Problem
from gradproof._watch.flow import Op
from gradproof._watch.law import Law
from gradproof._watch.registry import Stepper, Weight

_MOST_LOSS_NODES = 64
_LARGEST_CHECKED = 2**16
"""While all is well, only gradients up to this size are checked at the loss's nodes."""

_SENTINEL_ELEMENTS = 2**14
_MOST_SENTINELS = 8


@dataclass
class _Suspect:
    """A backward in which NaN may have been born.

    Attributes:
        node: The first of the loss's own nodes to return a gradient that is not finite.
        has_no_labels: Then the loss is 0 / 0, which `LossGivesSignal` tells.
    """

    forwards: list[Forward]
    line: Line | None
    step: int
    loss_is_finite: bool
    has_no_labels: bool
    node: str | None = None


@dataclass
class _Skips:
    """Updates in a row that a scaler has skipped."""

    since: int
    first_scale: float
    count: int = 0
    problem: Problem | None = None


class ValuesStayFinite(Law):
    """On the CPU each step is checked. On an accelerator that would be a wait, so the looks find out afterwards."""

    title = "values stay finite, and the scaler lets steps through"
    only_in_looks = False

    def start(self) -> None:
        self._suspect: _Suspect | None = None
        self._nodes: NodeWatch | None = None
        self._lines: dict[str, Line | None] = {}
        self._bad_gradients: list[Weight] = []
        self._sentinels: WeakKeyDictionary[Stepper, list[Weight]] = WeakKeyDictionary()
        self._skips: WeakKeyDictionary[Stepper, _Skips] = WeakKeyDictionary()
        self._has_updated = False
        self._first_bad_loss: int | None = None

    def on_op(self, op: Op, inputs: list[Tensor], result: Tensor) -> None:
        """A node does not know its line, so remember those of the loss's operators."""
        if op.node is not None:
            self._lines[op.node] = op.line

    def on_loss(self, step: int, loss: float) -> None:
        if not math.isfinite(loss) and self._first_bad_loss is None:
            self._first_bad_loss = step

    def before_backward(self, backward: Backward) -> None:
        if self._suspect is not None and not self._suspect.loss_is_finite and self._suspect.step == self.clock.step:
            return  # an earlier micro-batch was first
        graph, has_no_labels = backward.graph, False
        if graph is not None:
            counts = graph.label_counts() if backward.is_non_finite else []
            has_no_labels = any(float(_torch.local(count)) == 0 for count in counts)
            in_models = [forward.nodes for forward in backward.forwards if forward.nodes] or [range(0)]
            oldest, newest = in_models[0].start, in_models[-1].stop
            nodes = [node for number, node in graph.numbers.items() if not oldest <= number < newest]
            largest = math.inf if backward.is_non_finite else _LARGEST_CHECKED
            self._nodes = NodeWatch(nodes[:_MOST_LOSS_NODES], self.run.shielded, largest)
        self._suspect = _Suspect(
            backward.forwards, backward.line, self.clock.step, not backward.is_non_finite, has_no_labels
        )

    def after_backward(self, backward: Backward) -> None:
        nodes, self._nodes = self._nodes, None
        if nodes is not None and self._suspect is not None:
            nodes.close()
            self._suspect.node = None if nodes.culprit is None else nodes.culprit[0]
        if backward.delivered and not self._bad_gradients:  # before a clip spreads it to all
            accounts = ((weight, self.run.ledger[weight].sample) for weight in self.run.registry.weights)
            self._bad_gradients = [w for w, sample in accounts if w in backward.delivered and not _is_finite(sample)]

    def before_update(self, update: Update) -> None:
        self.tested = True
        suspect = self._suspect
        bad = self._non_finite_gradients(update)
        if update.skipped:
            self._count_skip(update, self._bad_gradients or bad)
        else:
            self._skips.pop(update.stepper, None)
            self._has_updated = True
        if bad and not update.skipped:
            self._tell_birth(suspect, self._bad_gradients or bad, update.line, certain=True)
            self.run.spoiled = True
        elif suspect is not None and not suspect.loss_is_finite and not suspect.has_no_labels and not self.told:
            was_mended = bool(self._bad_gradients) and not update.skipped
            self._tell_birth(suspect, [], update.line, certain=not was_mended)

    def after_update(self, update: Update) -> None:
        spoiled = [move for move in update.moves if not _is_finite(move.after) and _is_finite(move.before)]
        if spoiled:
            weights = [move.weight for move in spoiled]
            self._tell(Birth("update", "", update.line, weight=weights[0]), weights, self.clock.step, certain=True)
            self.run.spoiled = True

    def end_step(self) -> None:
        self._suspect, self._bad_gradients = None, []

    def end_run(self, finished: bool) -> None:
        for skips in self._skips.values():
            if skips.problem is not None and skips.count >= rules.HOPELESS_SKIPS and not self._has_updated:
                self.tell(skips.problem)
        if self._suspect is not None and not self._suspect.loss_is_finite and not self.told:
            self._tell_birth(self._suspect, [], self._suspect.line, certain=True)
        self._suspect = None

    def doubt(self) -> str | None:
        if self._skips and not self._has_updated:
            return "The scaler has skipped every step so far, and may yet find its scale. Watch more steps."
        return None

    def _non_finite_gradients(self, update: Update) -> list[Weight]:
        if update.moves:
            # NaN in a backward reaches all weights before it, so a few small ones stand for the rest.
            self._sentinels[update.stepper] = _sentinels([move.weight for move in update.moves if move.has_gradient])
            doubtful = [move.weight for move in update.moves if not math.isfinite(move.gradient_norm)]
        else:
            is_sure = self._suspect is not None and not self._suspect.loss_is_finite
            doubtful = list(update.stepper.weights) if is_sure or self._is_sentinel_hit(update) else []
        return [weight for weight in doubtful if not births.is_finite(weight.tensor.grad)]  # a norm may overflow

    def _is_sentinel_hit(self, update: Update) -> bool:
        with _torch.invisible():
            gradients = [samples.plain(weight.tensor.grad) for weight in self._sentinels.get(update.stepper, [])]
            here = [each for each in gradients if each is not None and samples.is_on_cpu(each)]
            total = samples.peek(torch.stack(_torch.norms(here)).sum()) if here else None
        return total is not None and not math.isfinite(total)

    # The scaler

    def _count_skip(self, update: Update, weights: list[Weight]) -> None:
        if update.scaler is None:
            return
        if not self.clock.looking:  # a skip now and then is how the scaler finds its scale
            skips = self._skips.setdefault(update.stepper, _Skips(self.clock.step, math.inf))
            skips.count += 1
            if skips.count > 1:
                self.clock.look_again()
            return
        scale = update.scaler.get_scale()
        skips = self._skips.setdefault(update.stepper, _Skips(self.clock.step, scale))
        skips.count, skips.first_scale = skips.count + 1, scale if math.isinf(skips.first_scale) else skips.first_scale
        is_stuck = skips.count >= rules.HOPELESS_SKIPS and scale >= skips.first_scale
        is_endless = skips.count >= rules.ENDLESS_SKIPS and scale < 1
        if any(finding.kind == Kind.SKIPPED_STEP for finding in self.told):
            return
        self.clock.look_again()
        if is_stuck or is_endless or skips.count == rules.HOPELESS_SKIPS:
            skips.problem = self._endless_skipping(update, skips, scale, weights, is_stuck)
            if is_stuck or is_endless:
                self.tell(skips.problem)

    def _endless_skipping(
        self, update: Update, skips: _Skips, scale: float, weights: list[Weight], is_stuck: bool
    ) -> Problem:
        start = f"The gradient scaler has skipped {skips.count} steps in a row, so nothing is learned."
        if is_stuck:
            message = f"{start} Its scale stays at {scale:g}. Make the scaler once, and call update() after each step."
            return Problem(kind=Kind.SKIPPED_STEP, message=message, line=update.line, phase="update", step=skips.since)
        birth = self._birth(self._suspect, update.line)
        cause = birth.describe(self.run.findings)
        return Problem(
            kind=Kind.SKIPPED_STEP,
            message=f"{start} At a scale of {scale:g} the gradients are still not finite. {cause}",
            line=birth.line or update.line,
            phase="update",
            weights=weights,
            sites=[birth.site] if birth.site else [],
            step=skips.since,
        )

    # The birth

    def _birth(self, suspect: _Suspect | None, line: Line | None) -> Birth:
        if suspect is None:
            return Birth("backward", births.UNKNOWN, line)
        if suspect.loss_is_finite and suspect.node is not None:
            return Birth("backward", suspect.node, self._lines.get(suspect.node, suspect.line))
        birth, is_complete = births.in_forwards(self.run.registry, suspect.forwards, suspect.loss_is_finite)
        if birth is not None:
            return birth
        phase: Phase = "backward" if suspect.loss_is_finite else "forward"
        operator = (suspect.node or births.IN_THE_LOSS) if is_complete else births.UNKNOWN
        return Birth(phase, operator, self._lines.get(suspect.node or "", suspect.line))

    def _tell_birth(self, suspect: _Suspect | None, weights: list[Weight], line: Line | None, certain: bool) -> None:
        if not any(finding.evidence["certain"] for finding in self.told):
            birth = self._birth(suspect, line)
            step = self.clock.step if birth.weight is None or self._first_bad_loss is None else self._first_bad_loss
            weights = [birth.weight] if birth.weight else weights if birth.phase == "backward" else []
            self._tell(birth, weights, step, certain)

    def _tell(self, birth: Birth, weights: list[Weight], step: int, certain: bool) -> None:
        kind = Kind.NON_FINITE_GRADIENT if birth.phase == "backward" else Kind.NON_FINITE_VALUE
        problem = Problem(
            kind=kind,
            message=birth.describe(self.run.findings),
            line=birth.line,
            phase=birth.phase,
            certain=certain,
            weights=weights,
            sites=[birth.site] if birth.site and birth.weight is None else [],
            step=step,
            evidence={"node": birth.operator} if "Backward" in birth.operator else {},
        )
        self.tell(problem)


def _is_finite(sample: samples.Sample | None) -> bool:
    return sample is None or bool(np.isfinite(sample).all())


def _sentinels(weights: list[Weight]) -> list[Weight]:
    """Small weights from all along the model, the first of them among them."""
    small = [weight for weight in weights if weight.tensor.numel() <= _SENTINEL_ELEMENTS] or weights[:1]
    return small[:: math.ceil(len(small) / _MOST_SENTINELS) or 1]
