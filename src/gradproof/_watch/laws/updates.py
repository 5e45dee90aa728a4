"""A weight that an optimizer steps on a gradient changes, and stays changed."""

import statistics
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary, WeakSet

import numpy as np
from numpy.typing import NDArray

from gradproof._numerics import measures, tolerances
from gradproof._numerics.tolerances import training as rules
from gradproof._report import Finding, Kind
from gradproof._watch import samples
from gradproof._watch.events import Move, Update
from gradproof._watch.findings import Problem
from gradproof._watch.law import Law
from gradproof._watch.registry import Stepper, Weight
from gradproof._watch.samples import Sample

_FEWEST_UNDONE = 8
"""Elements with fewer different values than these may simply be held at their bounds."""


@dataclass
class _Motion:
    """Which sampled elements of a weight have had a gradient, and which have moved."""

    pushed: NDArray[np.bool_]
    moved: NDArray[np.bool_]

    @property
    def stuck_share(self) -> float:
        return float((self.pushed & ~self.moved).sum() / max(self.pushed.sum(), 1))


@dataclass
class _Window:
    """The updates of one optimizer at a full rate, since step `since`."""

    since: int
    updates: int = 0
    motions: WeakKeyDictionary[Weight, _Motion] = field(default_factory=WeakKeyDictionary)


@dataclass
class _Rates:
    last: list[float] = field(default_factory=list)
    peak: dict[int, float] = field(default_factory=dict)


class UpdatesArrive(Law):
    """It knows no optimizer's rule. It asks only that a gradient leads to some change, sooner or later."""

    title = "updates arrive in the weights"
    only_in_looks = False

    def start(self) -> None:
        self._windows: WeakKeyDictionary[Stepper, _Window] = WeakKeyDictionary()
        self._rates: WeakKeyDictionary[Stepper, _Rates] = WeakKeyDictionary()
        self._has_worked: WeakKeyDictionary[Stepper, set[int]] = WeakKeyDictionary()
        self._last: WeakKeyDictionary[Weight, tuple[Stepper, int, Sample, Sample]] = WeakKeyDictionary()
        self._undone = self.streaks(rules.CUT_STEPS)
        self._is_settled = self._is_stuck_in_warm_up = False
        self._may_be_waiting: tuple[Finding, WeakSet[Weight]] | None = None

    def after_update(self, update: Update) -> None:
        full = self._groups_at_full_rate(update)
        moves = [m for m in update.moves if m.before is not None and m.after is not None and m.gradient_norm]
        if update.skipped or not moves:
            return
        self._judge_undoing(update, moves)
        if not full:
            self._note_warm_up(moves)
        moves = _with_real_gradients([move for move in moves if move.group in full])
        self._withdraw_if_moving(moves)
        if not moves or self._is_settled:
            return
        window = self._windows.setdefault(update.stepper, _Window(self.clock.step))
        window.updates += 1
        for move in moves:
            _add(window, move)
        stuck = self._stuck(update, window)
        self.tested = self.tested or not stuck
        if not stuck:
            del self._windows[update.stepper]
        elif window.updates < rules.STUCK_STEPS:
            self.clock.look_again()
        else:
            self._is_settled = True
            self._tell_stuck(update, window, stuck)

    def _withdraw_if_moving(self, moves: list[Move]) -> None:
        """Some optimizers gather gradients for a number of steps before their first update."""
        if self._may_be_waiting is None:
            return
        finding, stuck = self._may_be_waiting
        shares = _stuck_shares([move for move in moves if move.weight in stuck])
        if shares and max(shares) < rules.STUCK_SHARE:
            self.run.findings.withdraw(finding, f"The weights have begun to move by step {self.clock.step}.")
            self._may_be_waiting = None

    def _note_warm_up(self, moves: list[Move]) -> None:
        """In half precision, updates that round away now may or may not do so at the full rate."""
        self.untested = "The rate was still warming up."
        shares = _stuck_shares(_with_real_gradients([move for move in moves if _is_half(move.weight)]))
        self._is_stuck_in_warm_up = any(share >= rules.STUCK_SHARE for share in shares)

    def _groups_at_full_rate(self, update: Update) -> set[int]:
        """Those that are neither early in a warm-up nor late in a decay."""
        rates, full = self._rates.setdefault(update.stepper, _Rates()), set()
        now = [1.0 if rate is None else rate for rate in update.rates]
        for number, (rate, group) in enumerate(zip(now, update.optimizer.param_groups, strict=False)):
            rates.peak[number] = max(rate, rates.peak.get(number, 0.0))
            is_rising = number >= len(rates.last) or rate > rates.last[number]
            aim = group.get("max_lr", group.get("initial_lr")) if is_rising else None
            if rate > 0 and rate >= rules.FULL_RATE * max(rates.peak[number], aim if isinstance(aim, float) else 0.0):
                full.add(number)
        rates.last = now
        return full

    def _stuck(self, update: Update, window: _Window) -> list[Weight]:
        """In half precision any weight counts. In float32 only a group that has never moved does."""
        shares = {weight: motion.stuck_share for weight, motion in window.motions.items() if motion.pushed.any()}
        stuck = {weight for weight, share in shares.items() if share >= rules.STUCK_SHARE}
        worked = self._has_worked.setdefault(update.stepper, set())
        groups = update.stepper.weights
        for group in {groups[weight] for weight in shares if weight in groups}:
            members = [weight for weight in shares if groups.get(weight) == group]
            moving = sum(weight.tensor.numel() for weight in members if weight not in stuck)
            if moving > (1 - rules.STUCK_SHARE) * sum(weight.tensor.numel() for weight in members):
                worked.add(group)
        return [w for w in shares if w in stuck and (_is_half(w) or groups.get(w) not in worked)]

    def _tell_stuck(self, update: Update, window: _Window, stuck: list[Weight]) -> None:
        stuck.sort(key=lambda weight: -window.motions[weight].stuck_share)
        rate = update.rates[update.stepper.weights.get(stuck[0], 0)]
        at_rate = "" if rate is None else f" at a rate of {rate:.2g}"
        is_stock = type(update.optimizer).__module__.startswith(("torch.", "transformers."))
        if _is_half(stuck[0]):
            cause = (
                f"Updates{at_rate} are below the spacing of {measures.dtype_name(stuck[0].tensor.dtype)}, and round "
                "away. Keep the trained weights in float32, and use autocast for speed."
            )
        elif is_stock:
            cause = f"Updates{at_rate} are too small for the dtype. Check the rate, and the scale of the loss."
        else:
            cause = f"Check that {type(update.optimizer).__name__}.step changes them in place, and the rate."
        share = window.motions[stuck[0]].stuck_share
        problem = Problem(
            kind=Kind.LOST_UPDATE,
            message=lambda names: (
                f"{'All' if share == 1 else 'Most'} elements of {names} get gradients but have not changed in "
                f"{window.updates} steps. {cause}"
            ),
            line=update.line,
            phase="update",
            # Other optimizers may keep what was rounded away, and add it later.
            certain=is_stock or not _is_half(stuck[0]),
            weights=stuck,
            step=window.since,
            evidence={"stuck_share": share},
        )
        finding = self.tell(problem)
        if finding is not None and share == 1 and not is_stock:
            self._may_be_waiting = finding, WeakSet(stuck)

    def _judge_undoing(self, update: Update, moves: list[Move]) -> None:
        undone, is_known = [], False
        for move in moves:
            assert move.before is not None and move.after is not None
            stepper, turn, before, after = self._last.get(move.weight, (None, 0, move.before, move.before))
            self._last[move.weight] = update.stepper, update.stepper.updates, move.before, move.after
            if stepper is not None and (stepper is not update.stepper or turn == update.stepper.updates - 1):
                is_known = True
                is_back = stepper is update.stepper and samples.are_equal(move.before, before)
                if is_back and len(np.unique(before[before != after])) >= _FEWEST_UNDONE:
                    undone.append(move.weight)
        if is_known and (began := self._undone.count(update.stepper, bool(undone))) is not None:
            problem = Problem(
                kind=Kind.LOST_UPDATE,
                message=lambda names: (
                    f"Each step changes {names}, and by the next they have their old values again. Look for code that "
                    "loads, resets or copies into them within the loop."
                ),
                line=update.line,
                phase="update",
                weights=undone,
                step=began,
                key="undone",
            )
            self.tell(problem)

    def doubt(self) -> str | None:
        if self._windows and not self.tested:
            return "Some weights have not moved, and the run was too short to tell whether that lasts."
        if self._is_stuck_in_warm_up and not self.tested:
            return "Updates round away in half precision, but the rate is still warming up. Watch past the warm-up."
        return super().doubt()


def _is_half(weight: Weight) -> bool:
    return tolerances.is_half(measures.eps(weight.tensor.dtype))


def _with_real_gradients(moves: list[Move]) -> list[Move]:
    sizes = [move.gradient_norm / move.weight.tensor.numel() ** 0.5 for move in moves]
    floor = rules.NEGLIGIBLE_GRADIENT * statistics.median(sizes or [0.0])
    return [move for move, size in zip(moves, sizes, strict=True) if size >= floor]


def _stuck_shares(moves: list[Move]) -> list[float]:
    """For each weight, the share of its sampled elements that this one update left as they were."""
    window = _Window(since=0)
    for move in moves:
        _add(window, move)
    return [motion.stuck_share for motion in window.motions.values()]


def _add(window: _Window, move: Move) -> None:
    assert move.before is not None
    moved = move.before != move.after
    pushed = moved if move.gradient is None or move.is_sparse else move.gradient != 0
    if (motion := window.motions.get(move.weight)) is None:
        window.motions[move.weight] = _Motion(pushed, moved)
    else:
        motion.pushed, motion.moved = motion.pushed | pushed, motion.moved | moved
