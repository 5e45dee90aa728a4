"""The labels of a sequence are the next tokens if they are tokens at all, and its padding has none.

The labels are read from the gradient of the logits, which is negative at the label and zero where there is none. So it
does not matter how the loss is written.
"""

from collections import deque
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from gradproof import _torch
from gradproof._numerics.tolerances import training as rules
from gradproof._report import Kind
from gradproof._run.frames import Line
from gradproof._watch.events import Backward
from gradproof._watch.findings import Problem
from gradproof._watch.flow import Op
from gradproof._watch.law import Law, NextToken, Streaks

_PRODUCTS = ("linear", "matmul", "einsum", "addmm", "mm")
_MOST_CANDIDATES = 3
_SHIFTS = (1, 0, 2, -1, 3)
_FEWEST_LABELS = 8
_NO_LABEL = -1


@dataclass
class _Logits:
    """A tensor that may be the logits for some `ids`, which are the embedded tokens of its shape, the latest first."""

    ids: list[Tensor]
    handle: Any = None
    labels: list[Tensor] = field(default_factory=list)


class LabelsFitInputs(Law):
    """Two deep looks must agree."""

    title = "labels are shifted by one, and leave out the padding"
    untested = "No loss over the positions of a sequence of tokens was seen."

    def start(self) -> None:
        self._seen = Streaks(self.clock, needed=2)
        self._ids: deque[Tensor] = deque(maxlen=8)
        self._candidates: deque[_Logits] = deque()
        self._is_done = False

    def on_op(self, op: Op, inputs: list[Tensor], result: Tensor) -> None:
        if self._is_done:
            return
        if op.name == "embedding" and inputs[0].ndim == 2:
            self._ids.appendleft(inputs[0])
        elif op.tracked and (op.name in _PRODUCTS or not inputs) and len(op.shape) in (2, 3) and result.grad_fn:
            self._consider(result)

    def _consider(self, logits: Tensor) -> None:
        ids = [each for each in self._ids if logits.shape[:-1] in (each.shape, (each.numel(),))]
        if not ids or not _torch.is_dense(logits):
            return
        candidate = _Logits(ids)
        hook = self.run.shielded(lambda gradient: candidate.labels.append(_labels(gradient, ids[0].shape)))
        candidate.handle = logits.register_hook(hook)
        self._candidates.append(candidate)
        if len(self._candidates) > _MOST_CANDIDATES:
            self._candidates.popleft().handle.remove()

    def after_backward(self, backward: Backward) -> None:
        found = [(each.ids, each.labels[0]) for each in self._candidates if each.labels]
        found = [(ids, labels) for ids, labels in found if int((labels != _NO_LABEL).sum()) >= _FEWEST_LABELS]
        if not found:
            return
        self.end_step()
        self.tested = self._is_done = True
        line = _line_of_loss(backward)
        pairs = [(each, labels) for ids, labels in reversed(found) for each in ids if not _are_positions(each)]
        self._judge_shift(pairs, line)
        if pairs:
            self._judge_padding(*pairs[0], line)

    def end_step(self) -> None:
        self._is_done = False
        self._ids.clear()
        while self._candidates:
            self._candidates.pop().handle.remove()

    def close(self) -> None:
        self.end_step()

    def _judge_shift(self, pairs: list[tuple[Tensor, Tensor]], line: Line | None) -> None:
        """Any head that predicts the next token will do, since further heads may predict later ones."""
        tries = ((shift, axis, ids, labels) for shift in _SHIFTS for axis in (1, 0) for ids, labels in pairs)
        shift, axis, ids, labels = next((each for each in tries if _are_shifted(*each)), (None, 0, None, None))
        if shift == 1 and ids is not None and labels is not None:
            self.run.next_token = NextToken(ids, axis, labels != _NO_LABEL)
        if (began := self._seen.count("shift", shift not in (None, 1))) is not None:
            if shift == 0:
                what = (
                    "the token that it was given, which it can simply copy. For next-token prediction, shift them once."
                )
            else:
                what = (
                    f"the token {shift} positions later, and not the next. Shift once: transformers' models shift the "
                    "labels themselves, so give them labels equal to input_ids."
                )
            self._tell(Kind.SHIFTED_LABELS, f"The label of each position is {what}", line, began, shift=shift)

    def _judge_padding(self, ids: Tensor, labels: Tensor, line: Line | None) -> None:
        padding = _deep_in_padding(ids) & (labels != _NO_LABEL)
        share = float(padding.sum() / (labels != _NO_LABEL).sum())
        is_counted = share >= rules.PADDING_SHARE and len(labels[padding].unique()) == 1
        if (began := self._seen.count("padding", is_counted and int(padding.any(1).sum()) > 1)) is not None:
            message = (
                f"{share:.0%} of the positions in the loss are padding (token {int(ids[padding][0])}), which is easy "
                "to predict and drowns the rest. Set their labels to -100, or pass ignore_index."
            )
            self._tell(Kind.PADDING_IN_LOSS, message, line, began, share=share)

    def _tell(self, kind: Kind, message: str, line: Line | None, began: int, **evidence: Any) -> None:
        self.tell(
            Problem(kind=kind, message=message, line=line, phase="input", certain=False, step=began, evidence=evidence)
        )


def _labels(gradient: Tensor, shape: torch.Size) -> Tensor:
    """A cross entropy pulls up one class at each position, and pushes down all others by as much in all."""
    with _torch.invisible():
        lowest, labels = gradient.min(-1)
        lowest = lowest.float()
        is_counted = lowest < 0
        is_balanced = gradient.sum(-1, dtype=torch.float32).abs() <= -rules.BALANCED_GRADIENT * lowest
        is_cross_entropy = (is_balanced | ~is_counted).float().mean() >= rules.MATCHING_LABELS
        return torch.where(is_counted & is_cross_entropy, labels, _NO_LABEL).reshape(shape)


def _are_positions(ids: Tensor) -> bool:
    """Or token types: they count up, or take only a few values."""
    steps = ids[:, 1:] - ids[:, :-1]
    return (
        bool((ids == ids[:1]).all() and len(ids) > 1)
        or int(ids.max()) <= 1
        or bool((steps == 1).all() and not ids[:, 0].any())
    )


def _are_shifted(shift: int, axis: int, ids: Tensor, labels: Tensor) -> bool:
    """Whether the label at each position is the token `shift` places on. Runs of one token would fit any shift."""
    ids, labels = ids.movedim(axis, 1), labels.movedim(axis, 1)
    length = ids.shape[1]
    own = slice(max(-shift, 0), length - max(shift, 0))
    wanted = ids[:, max(shift, 0) : length + min(shift, 0)]
    counted = (labels[:, own] != _NO_LABEL) & ~_deep_in_padding(ids)[:, own]
    if length <= abs(shift) or int(counted.sum()) < _FEWEST_LABELS:
        return False
    return float((labels[:, own] == wanted)[counted].float().mean()) >= rules.MATCHING_LABELS


def _deep_in_padding(ids: Tensor) -> Tensor:
    """The positions whose token and the next lie in a run of one token, the same in all rows, at either end."""
    runs = []
    for rows in (ids, ids.flip(1)):
        pad = rows[:, 0].mode().values
        runs.append((rows == pad).cumprod(1).bool())
    left, right = runs[0], runs[1].flip(1)
    deep = torch.zeros_like(left)
    deep[:, :-1] = left[:, 1:] | right[:, :-1]
    return deep


def _line_of_loss(backward: Backward) -> Line | None:
    ops = [] if backward.root is None else backward.root.ancestors()
    losses = (op.line for op in ops if op.name in ("cross_entropy", "nll_loss", "log_softmax"))
    return next(losses, backward.line)
