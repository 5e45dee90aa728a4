"""A sequence's answer does not depend on the others in its row, whose borders are position ids that restart."""

import itertools
from collections.abc import Iterator

import torch

from gradproof._invariants.dependence import Dependence
from gradproof._invariants.inputs import Inputs
from gradproof._invariants.locate import Culprit
from gradproof._invariants.outcomes import Comparer, Outcome
from gradproof._invariants.properties.base import SEVERAL_ROWS, Property
from gradproof._invariants.target import POSITIONS
from gradproof._invariants.trials import Job, Part, Trial, UntestableError

_FEWEST_POSITIONS = 4


class Packing(Property):
    """A packed row has no mask, since a model that gets one may not look for borders."""

    name = "packing"
    advice = "Check that this call gets the borders, and that it clears its state and restarts its positions at each."
    follows_from = ("batch", "causal")
    axis = "position"

    def why_not_promised(self) -> str | None:
        hf = self.target.hf
        if not self.target.takes(POSITIONS):
            return f"the forward takes no {POSITIONS}"
        return None if hf is None or (hf.is_causal and not hf.is_two_sided) else "only decoders are packed this way"

    def start(self) -> Inputs:
        self.require_positions(self.target.inputs, _FEWEST_POSITIONS)
        if not self.target.takes(POSITIONS) and self.target.inputs.positions is None:
            raise UntestableError(f"the forward takes no {POSITIONS}")
        if self.target.first_position is None:
            raise UntestableError(f"no {POSITIONS} that count up give the model's own result. Pass them in kwargs")
        return self.target.inputs

    def trials(self, inputs: Inputs) -> Iterator[Trial]:
        length = inputs.real_row().length
        if length < _FEWEST_POSITIONS:
            return
        borders = [[length // 2 - 1 | 1], sorted({max(length // 4, 1), 3 * length // 4 - 1})]
        for each in borders:
            yield from self._trials(inputs.real_rows(1), [each], row=0)
        if self.target.layout(inputs).rows_error is None:
            yield from self._trials(inputs.real_rows(2), borders, row=1)

    def _trials(self, inputs: Inputs, borders: list[list[int]], row: int) -> Iterator[Trial]:
        """For each sequence of one row. `borders` has those of all rows."""
        inputs = inputs if self.target.requires_mask else inputs.without("mask")
        spans = [list(itertools.starmap(range, itertools.pairwise([0, *each, inputs.length]))) for each in borders]
        table = torch.tensor([[position - span.start for span in each for position in span] for each in spans])
        packed = Job(self.target.with_positions(inputs, table))
        for span in spans[row]:
            yield Trial(
                f"between a sequence alone and packed at positions {span.start} to {span.stop - 1} of {inputs.length}",
                Job(packed.inputs.take_rows([row]).take_positions(span)),
                packed,
                Part([0]),
                Part([row], span),
                traits=(SEVERAL_ROWS,) if inputs.rows > 1 else (),
                with_pooled=False,
                must_read=packed.inputs.positions,
            )

    def excuse(self, outcome: Outcome, culprit: Culprit) -> str | None:
        if culprit.has_right_sibling:  # so the model means to keep the sequences apart
            return None
        return (
            f"{POSITIONS} alone may not tell this model where a sequence ends. Pass the boundaries as it expects them, "
            "such as seq_idx, cu_seq_lens_q or a block-diagonal mask, or do not pack."
        )

    def describe(self, comparer: Comparer, outcome: Outcome, dependence: Dependence | None) -> str | None:
        if dependence is None:
            return None
        if not dependence.leaks:
            return "It depends on where the sequence lies in the row, and not on the data of the others."
        output, source = dependence.main_leak
        return f"Position {output} depends on position {source}, which is in another sequence."
