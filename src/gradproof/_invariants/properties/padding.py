"""The answer at real positions does not depend on the amount, the side or the content of the padding."""

import functools
from collections.abc import Iterator
from dataclasses import replace

import torch

from gradproof._invariants.dependence import Dependence
from gradproof._invariants.inputs import Inputs, stacked
from gradproof._invariants.locate import Culprit
from gradproof._invariants.outcomes import Comparer, Outcome
from gradproof._invariants.properties.base import SEVERAL_ROWS, Property
from gradproof._invariants.target import DEFAULT_MASK, POSITIONS
from gradproof._invariants.trials import Job, Part, Trial
from gradproof._report.words import counted

_LEFT, _RIGHT = "with left padding", "with right padding"
_MOST_ROWS = 4
_CURE = f"To avoid that, pass {POSITIONS}=(mask.cumsum(1) - 1).clamp(min=0), plus the model's first position if not 0."


class Padding(Property):
    """No padded input is longer than the user's own, which may be as long as the model allows."""

    name = "padding"
    advice = (
        "Apply the padding mask right before the attention, convolution or pooling that mixes positions. A bias or a "
        "soft cap that comes after the mask undoes it. Before a max or a softmax, fill with -inf and not with 0."
    )
    follows_from = ("batch", "causal")
    axis = "position"

    def why_not_promised(self) -> str | None:
        target, keyword = self.target, self.target.options.mask
        is_known = target.takes(keyword) or target.inputs.mask is not None or keyword != DEFAULT_MASK
        if is_known and target.inputs.length:
            return None
        return f"the forward takes no {keyword} for its positions. If it has another name, give that in mask= (--mask)"

    def start(self) -> Inputs:
        self.require_positions(self.target.inputs)
        return self.target.with_mask(self.target.inputs).first_rows(_MOST_ROWS * 4)

    def trials(self, inputs: Inputs) -> Iterator[Trial]:
        layout, row = self.target.layout(inputs), inputs.real_row()
        if layout.length_error is not None:
            yield self._content_trial(inputs)
            return
        spare = max(inputs.length // 3, 1)
        real = row.take_positions(range(min(row.length, inputs.length - spare)))
        yield Trial(
            "with a mask that hides nothing", Job(real.without("mask")), Job(real), is_optional=True, is_proof=False
        )
        # An odd and an even amount, of which the second holds data in place of the padding's usual value.
        amounts = {spare: True, max(spare - 1, 1): False} if spare > 1 else {1: False}
        counted_real = self._counted(real)
        plain, counted_plain = Job(real), Job(counted_real)
        for amount, is_blank in amounts.items():
            yield self._trial(plain, Job(self._padded(real, 0, amount, is_blank)), 0)
        for amount, is_blank in amounts.items():
            yield self._trial(counted_plain, Job(self._padded(counted_real, amount, 0, is_blank)), 0)
        if counted_real is not real:
            uncounted = self._trial(plain, Job(self._padded(real, spare, 0, is_blank=True)), 0)
            is_users_way = any(0 not in inputs.real_positions(each) for each in range(inputs.rows))
            yield replace(uncounted, excuse=_CURE, at_most="warning" if is_users_way else "note", traits=())
        if layout.rows_error is None:
            yield from self._batch_trials(inputs, counted_real)

    def _batch_trials(self, inputs: Inputs, real: Inputs) -> Iterator[Trial]:
        """Rows with unlike padding: the user's own, and ours on either side."""
        batches = [self._counted(inputs)] if inputs.is_padded else []
        if real.length > 1 and not any(axes.sequence and axes.batch is None for axes in real.axes.values()):
            short = real.take_positions(range(real.length // 2)).with_other_data(like=inputs)
            missing = real.length - short.length
            batches += [stacked([real, self._padded(short, left, missing - left, True)]) for left in (0, missing)]
        for batch in batches:
            varied = Job(batch)
            for row in [row for row in range(batch.rows) if batch.real_positions(row)][-_MOST_ROWS:]:
                yield self._trial(Job(batch.real_row(row)), varied, row)

    def _trial(self, plain: Job, varied: Job, row: int) -> Trial:
        inputs, real = varied.inputs, varied.inputs.real_positions(row)
        is_left = any(inputs.real_positions(each)[:1] not in ([0], []) for each in range(inputs.rows))
        amount, side = counted(inputs.length - len(real), "position"), "left" if is_left else "right"
        return Trial(
            f"with {amount} of {side} padding{' in a padded batch' if inputs.rows > 1 else ''}",
            plain,
            varied,
            Part([0]),
            Part([row], real),
            traits=(_LEFT if is_left else _RIGHT, *([SEVERAL_ROWS] if inputs.rows > 1 else [])),
            # A pooler may rightly read position 0, which is then padding.
            with_pooled=not is_left or not self.target.layout(inputs).has_positions,
            must_read=inputs.mask,
        )

    def _content_trial(self, inputs: Inputs) -> Trial:
        """For a model that takes only one length."""
        real = range(inputs.length - max(inputs.length // 3, 1))
        table = (torch.arange(inputs.length) < len(real)).expand(inputs.rows, -1)
        masked = inputs.with_table(inputs.mask or "", table)
        varied, part = masked.with_other_data(positions=range(len(real), inputs.length)), Part(range(inputs.rows), real)
        return Trial("with the data in the padding", Job(masked), Job(varied), part, part, must_read=inputs.mask)

    def _counted(self, inputs: Inputs) -> Inputs:
        """With position ids, without which many models count the padding by design."""
        return inputs if inputs.positions is not None else self.target.with_positions(inputs)

    def _padded(self, row: Inputs, left: int, right: int, is_blank: bool) -> Inputs:
        return padded(row, left, right, self._blank if is_blank else None)

    @functools.cached_property
    def _blank(self) -> int:
        hf, data = self.target.hf, self.target.inputs.data
        padding = None if hf is None or data.is_floating_point() else hf.tokens.padding
        return padding or 0

    def excuse(self, outcome: Outcome, culprit: Culprit) -> str | None:
        trial, target = outcome.trial, self.target
        if trial.must_read in outcome.varied.unread:
            return f"The model never reads {target.options.mask}, so run rows of unlike lengths one by one."
        if target.hf is not None and target.inputs.data.is_floating_point():
            return (
                "Many models of sound mask only their attention. Pad as the model was trained, or run rows one by one."
            )
        is_pooled = not target.layout(trial.varied.inputs).has_positions
        if is_pooled and not culprit.is_in_block and self._holds_with_pad_token(trial):
            return "The head finds the last token by pad_token_id and not by the mask, so always pad with that token."
        is_uncounted = trial.varied.inputs.positions is None or trial.with_pooled
        if _LEFT in trial.traits and is_uncounted and not culprit.is_in_block:
            return "The model counts positions from the start of the row, padding included, so pad on the right."
        return super().excuse(outcome, culprit)

    def _holds_with_pad_token(self, trial: Trial) -> bool:
        """Whether a failed trial holds once its padding is the token that the model names for that."""
        target, inputs = self.target, trial.varied.inputs
        token = None if target.hf is None else target.hf.tokens.padding
        if token is None or inputs.mask is None or inputs.tensors[inputs.mask].shape != inputs.data.shape:
            return False
        as_meant = inputs.with_tensor(inputs.main, inputs.data.masked_fill(inputs.tensors[inputs.mask] == 0, token))
        return Comparer(target.runner, target.layout(inputs)).run(replace(trial, varied=Job(as_meant))).holds

    def describe(self, comparer: Comparer, outcome: Outcome, dependence: Dependence | None) -> str | None:
        if not outcome.trial.varied.inputs.is_padded:
            return "If this mask marks the padding with 1, wrap the model so that it marks the real positions."
        if dependence is None:
            return None
        if not dependence.leaks:
            return "It depends on the amount of padding, and not on its data."
        output, source = dependence.main_leak
        return f"Position {output} depends on position {source}, which is padding."


def padded(row: Inputs, left: int, right: int, blank: int | None) -> Inputs:
    """A row that has a mask, with padding that holds `blank`, or else other data."""
    longer = row.take_positions([0] * left + list(range(row.length)) + [row.length - 1] * right)
    is_real = [left <= position < left + row.length for position in range(longer.length)]
    added = [position for position, real in enumerate(is_real) if not real]
    longer = longer.with_table(row.mask or "", torch.tensor([is_real]))
    return longer.with_other_data(positions=added) if blank is None else longer.with_value(blank, added)
