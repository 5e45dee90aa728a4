"""A weight whose gradient the user masks, or that is frozen, does not move."""

import functools
from contextlib import ExitStack
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from gradproof import _torch
from gradproof._numerics.tolerances import training as rules
from gradproof._report import Kind
from gradproof._watch import samples
from gradproof._watch.events import Backward, Move, Update
from gradproof._watch.findings import Problem
from gradproof._watch.law import Law
from gradproof._watch.registry import Weight
from gradproof._watch.samples import Sample

_MOST_TRIES = 8
"""Counting reads a whole gradient, so a weight that is not masked within this many updates is left alone."""


@dataclass
class _Suspect:
    """A weight of which some sampled elements have had no gradient since they had the values `start`.

    Attributes:
        delivered: How many elements of the whole gradient the last backward made other than zero.
        masked: In how many updates the optimizer got fewer.
    """

    start: Sample
    since: int
    idle: NDArray[np.bool_]
    delivered: int = 0
    masked: int = 0
    tries: int = 0


class MaskedWeightsStayPut(Law):
    """It is normal for unused rows of an embedding to decay. So the gradient must have been there, and be gone."""

    title = "masked and frozen weights stay as they are"

    def start(self) -> None:
        self._suspects: WeakKeyDictionary[Weight, _Suspect] = WeakKeyDictionary()
        self._hooks = ExitStack()

    def before_backward(self, backward: Backward) -> None:
        self._hooks.close()
        for weight, suspect in self._open(backward):
            suspect.delivered = 0
            if _torch.has_hooks(weight.tensor):  # it may be a hook that masks
                handle = _torch.hook_first(weight.tensor, self.run.shielded(functools.partial(_count, suspect)))
                self._hooks.callback(handle.remove)

    def after_backward(self, backward: Backward) -> None:
        self._hooks.close()
        for weight, suspect in self._open(backward):
            _count(suspect, weight.tensor.grad)

    def close(self) -> None:
        self._hooks.close()

    def _open(self, backward: Backward) -> list[tuple[Weight, _Suspect]]:
        suspects = self._suspects.items() if backward.leaves else ()
        return [(weight, each) for weight, each in suspects if weight in backward.leaves and each.tries < _MOST_TRIES]

    def before_update(self, update: Update) -> None:
        moves = [move for move in update.moves if move.gradient is not None and move.before is not None]
        self.tested = self.tested or bool(moves)
        drifting = [move.weight for move in moves if self._drifts(move)]
        if drifting:
            problem = Problem(
                kind=Kind.MASKED_DECAY,
                message=lambda names: (
                    f"Elements of {names} keep changing although their gradient is masked or frozen to zero, since "
                    "weight decay and momentum still act on them. Give them weight_decay=0, set .grad to None, or put "
                    "their values back after each step."
                ),
                line=update.line,
                phase="update",
                certain=False,
                weights=drifting,
                step=self._suspects[drifting[0]].since,
            )
            self.tell(problem)

    def _drifts(self, move: Move) -> bool:
        assert move.gradient is not None and move.before is not None
        suspect = self._suspects.get(move.weight)
        idle = move.gradient == 0 if suspect is None else suspect.idle & (move.gradient == 0)
        if not idle.any() or move.is_sparse:
            self._suspects.pop(move.weight, None)
            return False
        if suspect is None:
            self._suspects[move.weight] = _Suspect(move.before, self.clock.step, idle)
            return False
        suspect.idle = idle
        is_frozen = not move.weight.tensor.requires_grad
        if suspect.tries >= _MOST_TRIES and not is_frozen:
            return False
        suspect.tries += 1
        suspect.masked += is_frozen or _non_zero(move.weight.tensor.grad) < suspect.delivered
        has_moved = (move.before != suspect.start)[idle].any()
        if has_moved and 0 < suspect.masked < rules.IN_A_ROW:
            self.clock.look_again()
        return bool(has_moved) and suspect.masked >= rules.IN_A_ROW


def _count(suspect: _Suspect, gradient: Tensor | None) -> None:
    suspect.delivered = max(suspect.delivered, _non_zero(gradient))


def _non_zero(gradient: Tensor | None) -> int:
    with _torch.invisible():
        values = samples.plain(gradient)
        return 0 if values is None else int(values.count_nonzero())
